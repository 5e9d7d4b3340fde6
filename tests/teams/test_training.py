"""Whole runs on environments with several agents."""

import functools

import numpy as np
import pytest
from games import ON_POLICY, QUIET, Crowd, Scripted, Together, train
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, differing, no_stray_warnings, stored_policy
from pettingzoo.utils import parallel_to_aec
from subjects import subjects

import canter
from canter.agents.registry import ALGORITHMS
from canter.envs.factory import EnvFactory, opened
from canter.envs.probes import ConstantReward, CueMatching
from canter.evaluation.evaluate import evaluate_on
from canter.policies.weights import learned_weights, whole_state
from canter.runs.checkpoints import Checkpoints

pytestmark = no_stray_warnings


def assert_same_teams(first, second):
    assert_same_run(first, second)
    (one,), (other,) = (Checkpoints(f"{run}/checkpoints").peek()["other_groups"] for run in (first, second))
    assert differing(one["agent"], other["agent"]) == []


class Lengthen(canter.Callback):
    def on_step(self, training):
        if training.step == 30:
            training.call_envs("set_length", 12)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"memory": "lstm", "identity": True, "critic_only": ["state"], "eval_every_steps": 40}),
        ("dqn", {"n_step": 2, "frame_stack": 2, "team_reward": True, "priority_exponent": 0.5}),
        ("sac", {"env_kwargs": {"continuous": True}, "asynchronous": True, "steps": 200}),
        ("ppo", {"asynchronous": True, "steps": 200, "curiosity": "icm"}),
    ],
)
@pytest.mark.long(but_first=True)
def test_a_run_resumes_to_the_bit_while_agents_wait(algorithm, settings):
    run = functools.partial(train, algorithm, Crowd, eval_episodes=2, log_every_steps=25, **settings)
    whole = run(out="whole", callbacks=[Lengthen()])
    for stop in (2, 46, 78):
        assert run(out="broken", callbacks=[Lengthen(), StopAt(stop)]).steps == stop
    run(out="broken", callbacks=[Lengthen()])
    assert_same_teams("whole", "broken")
    assert whole.metrics[["ant/critic_loss", "bee/critic_loss"]].notna().any().all()


def test_workers_give_the_same_run_and_resume_it():
    train("ppo", Crowd, out="here", num_envs=3, critic_only=["state"])
    train("ppo", Crowd, out="there", num_envs=3, critic_only=["state"], callbacks=[StopAt(50)])
    train("ppo", Crowd, out="there", num_envs=3, critic_only=["state"], env_workers=2)
    assert_same_teams("here", "there")


def test_a_game_of_turns_resumes_to_the_bit():
    train("dqn", "tictactoe_v3", out="whole")
    train("dqn", "classic/tictactoe-v3", out="broken", callbacks=[StopAt(46)])
    train("dqn", "tictactoe-v3", out="broken")
    assert_same_run("whole", "broken")


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"rollout_steps": 16, "epochs": 4, "compile": "on"}),
        ("dqn", {"update_every_steps": 4, "batch_size": 32, "epsilon": 0.5}),
        ("td3", {"update_every_steps": 4, "warmup_steps": 200, "n_step": 1, "env_kwargs": {"continuous": True}}),
    ],
)
@pytest.mark.long
def test_every_group_learns_its_task(algorithm, settings):
    run = train(algorithm, Crowd, steps=800, gamma=0.3, hidden=(16,), lr=1e-2, **settings)
    table = canter.evaluate(run.policy, Crowd, episodes=8, env_kwargs=settings.get("env_kwargs"), table=True).table
    decided = table[table["action"].notna()]
    paid = decided.groupby("agent")["reward"].mean().to_dict()
    assert paid == pytest.approx({"ant_0": 1, "ant_1": 1, "bee": 1}, abs=0.1)


@pytest.mark.parametrize("subject", subjects([each for each in ALGORITHMS if each != "bc"], both_kinds=False), ids=str)
@pytest.mark.long
def test_every_algorithm_trains_a_team_that_plays_as_it_did_once_loaded(subject):
    env = functools.partial(Crowd, continuous=subject.continuous)
    short = {"steps": 64, "update_every_steps": 16, "rollout_steps": 2, "epochs": 1, "hidden": (8, 8)}
    run = subject.train(env, identity=True, drop_keys=["noise"], **short)
    assert run.metrics.filter(like="ant/").notna().any().any()
    assert run.metrics.filter(like="bee/").notna().any().any()
    live, loaded = (canter.evaluate(each, env, episodes=1, table=True) for each in (run.policy, canter.load(run.path)))
    assert live.table.equals(loaded.table)


def test_a_study_scores_the_teams_return():
    settings = QUIET | ON_POLICY | {"steps": 40, "score_episodes": 3}
    study = canter.compare(["ppo", "random"], Crowd, seeds=1, jobs=1, out="study", **settings)
    trained = study.runs.set_index("method").loc["ppo"]
    assert trained["score"] == canter.evaluate(canter.load(trained["path"]), Crowd, episodes=3).mean
    assert set(study.runs["status"]) == {"finished"}


class Opposites(Scripted):
    """Both see the same, and each is paid for the action of its own number."""

    def __init__(self):
        super().__init__([dict.fromkeys((0, 1), (word, 0)) for word in ("acts", "loses")])

    def step(self, actions):
        obs, _, *others = super().step(actions)
        return obs, {agent: float(action == agent) for agent, action in actions.items()}, *others

    def _frame(self):
        obs, *others = super()._frame()
        return dict.fromkeys(obs, np.zeros(2, np.float32)), *others


@pytest.mark.parametrize(
    ("settings", "policies", "best"),
    [({}, 1, 1), ({"identity": True}, 1, 2), ({"share_policy": False}, 2, 2), ({"groups": {"first": [0]}}, 2, 2)],
)
def test_agents_act_differently_only_with_an_identity_or_a_policy_each(settings, policies, best):
    run = train("ppo", Opposites, steps=200, lr=3e-2, **settings)
    assert len(run.agents) == policies
    assert canter.evaluate(canter.load(run.path), Opposites, episodes=1).mean == best


def test_groups_are_named_and_the_rest_go_by_their_spaces():
    envs = {name: ConstantReward() for name in ("red_0", "red_1", "blue_0", "blue_1", "odd")}
    envs["big"] = CueMatching(spaces.Discrete(4), spaces.Discrete(2))
    run = train("ppo", Together(envs), num_envs=1, steps=8, groups={"left": ["red_*", "odd"]})
    assert run.policy.groups == {"left": ("red_0", "red_1", "odd"), "blue": ("blue_0", "blue_1"), "big": ("big",)}
    first, second, _ = (next(agent.actor.parameters()) for agent in run.agents.values())
    assert not first.equal(second)
    with pytest.raises(canter.CanterError, match=r"each of the groups .*'left'.*`agents`"):
        _ = run.agent


def test_a_stored_team_has_every_tensor_of_every_group():
    run = train("ppo", Crowd, out="run", critic_only=["state"])
    loaded = canter.load("run")
    for group, seat in (("ant", "ant_1"), ("bee", "bee")):
        assert differing(learned_weights(run.agents[group]), learned_weights(loaded[seat].agent)) == []
        assert [leaf.name for leaf in loaded[seat].agent.spaces.leaves if leaf.critic_only] == ["state"]

    warm = train("ppo", Crowd, steps=2, callbacks=[StopAt(2)], critic_only=["state"], init_from="run")
    changed = differing(learned_weights(warm.agents["bee"]), stored_policy("run").team[1].weights)
    assert [name for name in changed if not name.startswith("scheduled.")] == []
    with pytest.raises(canter.CanterError, match=r"groups \['ant', 'bee'\], and none for 'ant_0'"):
        train("ppo", Crowd, share_policy=False, init_from="run")


def test_a_group_that_never_appears_holds_nobody_up():
    frames = [{"a": ("acts", 0)}, {"a": ("wins", 1)}]
    env = functools.partial(Scripted, frames, ["ghost", "a"])
    for algorithm in ("ppo", "dqn"):
        with pytest.warns(canter.CanterWarning, match="policy of ghost is untrained"):
            run = train(algorithm, env, share_policy=False)
        assert run.metrics["a/critic_loss"].notna().any()
        assert all(np.isfinite(array).all() for array in whole_state(run.agents["ghost"]).values())
        assert canter.load(run.path)["ghost"](np.zeros(2)) in range(3)


def test_the_same_game_in_turns_pays_the_same():
    frames = [dict.fromkeys("ab", ("acts", 0)), {"a": ("acts", 1), "b": ("wins", 2)}, {"a": ("is cut", 4)}]
    in_turns = lambda: parallel_to_aec(Named(frames))  # noqa: E731
    episodes = train("ppo", in_turns, steps=24).episodes
    assert episodes.drop(columns="step").drop_duplicates().to_numpy().tolist() == [[7, 3, 5, 2]]


class Named(Scripted):
    metadata, render_mode = {"name": "named"}, None


def test_a_zombie_episode_does_not_depend_on_the_one_before():
    play = functools.partial(evaluate_on, lambda obs: 5, episodes=1, seed=0, max_steps=99)
    with opened(EnvFactory("knights_archers_zombies_v11", {"spawn_delay": 5, "max_cycles": 7})) as env:
        states = [(play(env), env.env.state())[1] for _ in range(2)]
    np.testing.assert_array_equal(*states)


def test_a_changed_team_is_another_run():
    train("ppo", Crowd, out="run")
    with pytest.raises(canter.CanterError, match="identity was False, and is now True"):
        train("ppo", Crowd, out="run", identity=True)


def test_an_instance_trains_but_never_replays():
    env = Crowd()
    train("ppo", env, out="run", num_envs=1, callbacks=[StopAt(31)])
    with pytest.warns(canter.CanterWarning, match="not exact.*instance"):
        assert train("ppo", env, out="run", num_envs=1).steps == 120
    with pytest.raises(canter.CanterError, match="very environment that is trained on"):
        train("ppo", env, num_envs=1, eval_env=env, eval_every_steps=50)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_wait_that_outlasts_the_replay_resumes_to_the_bit(memory):
    waiting = [{"a": ("acts", 1), "b": ("waits", 1)}] * 90
    frames = [dict.fromkeys("ab", ("acts", 0)), *waiting, *[dict.fromkeys("ab", ("acts", 1))] * 5]
    env = functools.partial(Scripted, [*frames, dict.fromkeys("ab", ("wins", 1))])
    short = {"sequence_steps": 2, "burn_in_steps": 1} if memory else {}
    run = functools.partial(train, "dqn", env, num_envs=1, replay_capacity=20, memory=memory, **short)
    run(out="whole")
    run(out="broken", callbacks=[StopAt(80)])
    run(out="broken")
    assert_same_run("whole", "broken")
