"""VDN and QMIX: their equations, the batches of whole teams, and runs with them."""

import functools

import numpy as np
import pytest
import torch
from games import Crowd, Scripted, Together, train
from outcomes import StopAt, assert_same_run, final_state, no_stray_warnings
from subjects import WhollyCompiled
from two_step import RISKY, UNIFORM_PLAY, TwoStepGame

import canter
from canter.core.errors import SettingError
from canter.core.records import Obs
from canter.envs.probes import Recall
from canter.nets.mixers import PRESENT, QMIX, VDN, team_mean

pytestmark = no_stray_warnings

MEMORY = {"memory": "gru", "memory_size": 8, "sequence_steps": 4, "burn_in_steps": 1}
LEAVING = [
    {"a": ("acts", 0), "b": ("acts", 0), "c": ("acts", 0)},
    {"a": ("is cut", 1), "b": ("acts", 2), "c": ("acts", 0)},
    {"b": ("acts", 4), "c": ("wins", 8)},
    {"b": ("is cut", 16)},
]
LATE = [{"a": ("acts", 0)}, {"a": ("acts", 1), "b": ("acts", 0)}, {"a": ("wins", 2), "b": ("wins", 4)}]


def teams(present, features=()):
    """An observation for each member of these teams."""
    flags = torch.tensor(present, dtype=torch.bool)
    return Obs(leaves={"obs": torch.as_tensor(features)}, carry={PRESENT: flags.repeat_interleave(flags.shape[1], 0)})


class Features(torch.nn.Module):
    features = 1

    def forward(self, obs):
        return obs.leaves["obs"][..., None]


def test_vdn_sums_those_who_are_present():
    q, obs = torch.tensor([1, 2, 4, -1e8, 16, 32]), teams([[1, 1], [1, 0], [0, 0]])
    assert VDN()(q, obs).tolist() == [3, 3, 4, 4, 0, 0]
    assert team_mean(q, obs).tolist() == [1.5, 1.5, 4, 4, 0, 0]


def test_qmix_by_hand():
    mixer = QMIX(Features()).requires_grad_(False)
    for weight in mixer.parameters():
        weight.zero_()
    mixer.of_member.weight[0] = 1
    mixer.of_state.bias[[0, 32, 64]] = torch.tensor([-2.0, -6, -3])  # Of the first unit: W1's shared part, b1 and w2.
    mixer.of_state.weight[96] = 10  # v.
    value = mixer(torch.tensor([2.0, 3, 5, 99]), teams([[1, 1], [1, 0]], [1.0, 5, 1, 99]))
    first = 3 * (2 * abs(1 - 2) + 3 * abs(5 - 2) - 6) + 10 * (1 + 5) / 2
    second = 3 * np.expm1(5 * abs(1 - 2) - 6) + 10 * (1 + 0) / 2
    assert value.tolist() == pytest.approx([first, first, second, second])


def test_qmix_rises_with_each_members_value():
    q = (5 * torch.randn(60)).requires_grad_()
    QMIX(Features())(q, teams([[1, 1, 1]] * 20, torch.randn(60))).sum().backward()
    assert (q.grad > 0).all()


def steps_drawn(frames, draw=None, **settings):
    """Of each team's step: the time, who acts, the reward, the discount, and who is bootstrapped from."""
    seen = set()

    class Spy(canter.agents.DQN):
        def sample(self, experience):
            batch = draw(experience.replay) if draw else super().sample(experience)
            size = batch.obs.carry[PRESENT].shape[-1]
            columns = (batch.obs.leaves["obs"][..., -1, :], batch.obs.carry[PRESENT], batch.next_obs.carry[PRESENT])
            columns += (batch.reward, batch.discount, batch.weight)
            assert batch.reward.numel() == 16 * size
            by_team = (each.flatten(0, batch.reward.dim() - 1).unflatten(0, (16, size)) for each in columns)
            for obs, present, next_present, reward, discount, weight in zip(*by_team, strict=True):
                assert all((each == each[0]).all() for each in (present, next_present, reward, discount, weight))
                if weight[0]:
                    times, seats = obs[present[0]].T.int().tolist()
                    assert len(set(times)) == 1
                    valued = tuple(next_present[0].nonzero()[:, 0].tolist())
                    seen.add((times[0], tuple(seats), reward[0].item(), discount[0].item(), valued))
            return batch

    usual = {"mixer": "vdn", "gamma": 0.5, "normalize_reward": False, "n_step": 1, "replay_capacity": 50, "steps": 80}
    return train(Spy, lambda: Scripted(frames), **usual | settings), seen


@pytest.mark.parametrize("settings", [{}, MEMORY, {"priority_exponent": 0.5, "frame_stack": 2}, {"replay_episodes": 4}])
def test_a_batch_holds_whole_teams_with_their_reward_and_ending(settings):
    run, seen = steps_drawn(LEAVING, **settings)
    assert seen == {(0, (0, 1, 2), 3, 0.5, (1, 2)), (1, (1, 2), 12, 0.5, (1,)), (2, (1,), 16, 0.5, (1,))}
    assert run.episodes.iloc[0][["return/a", "return/b", "return/c"]].tolist() == [1, 22, 8]


def spread(rows, count):
    return rows[torch.linspace(0, len(rows) - 1, count).long()]


@pytest.mark.parametrize(
    ("draw", "settings"),
    [
        (lambda replay: replay.sample_sequences(8, 2), {}),
        (lambda replay: replay.sample_sequences(8, 2), {"priority_exponent": 0.5}),
        (lambda replay: replay.take(spread(replay.rows(), 16)), {"priority_exponent": 0.5}),
        (lambda replay: replay.take(spread(replay.rows(), 4)), MEMORY),
        (lambda replay: replay.take(replay.rows(newest=8), steps=2), {}),
        (lambda replay: replay.take(replay.sample(16).extras["replay_row"][2::3]), {}),  # The last member's.
    ],
)
def test_sequences_and_chosen_rows_are_of_whole_teams_too(draw, settings):
    seen = steps_drawn(LEAVING, draw, replay_capacity=100, **settings)[1]
    assert seen == {(0, (0, 1, 2), 3, 0.5, (1, 2)), (1, (1, 2), 12, 0.5, (1,)), (2, (1,), 16, 0.5, (1,))}


def add_a_batch(replay):
    batch = replay.sample(4)
    replay.add(batch.obs, batch.action, batch.reward, batch.next_obs)


@pytest.mark.parametrize(
    ("draw", "reason"),
    [
        (add_a_batch, r"replay.add, called at .*test_mixers.py:\d+, cannot combine with mixer"),
        (lambda replay: replay.sample_episodes(2), "a mixer needs teams"),
        (lambda replay: replay.rows(newest=-1), "newest=-1"),
        (lambda replay: replay.take(torch.tensor([10**6])), "row 1000000, which is not among"),
    ],
)
def test_a_replay_of_teams_refuses_what_would_split_them(draw, reason):
    with pytest.raises(SettingError, match=reason):
        steps_drawn(LEAVING, draw)


def test_a_teams_replay_is_no_table():
    with pytest.raises(canter.CanterError, match="no replay of one agent"):
        _ = steps_drawn(LEAVING)[0].replay


def test_n_step_returns_go_on_after_a_member_has_left():
    seen = steps_drawn(LEAVING, n_step=2)[1]
    assert seen == {(0, (0, 1, 2), 9, 0.25, (1,)), (1, (1, 2), 20, 0.25, (1,)), (2, (1,), 16, 0.5, (1,))}


def test_a_member_may_come_late_and_is_not_measured_before():
    run, seen = steps_drawn(LATE)
    assert seen == {(0, (0,), 1, 0.5, (0, 1)), (1, (0, 1), 6, 0, ())}
    assert run.agent.obs_statistics.moments[0].mean[0].item() == pytest.approx(2 / 3, abs=0.05)  # Of all rows, 1.


def recalling():
    """With masks. One leaves before the other."""
    return Together({"quick": Recall(1), "slow": Recall(2)})


@pytest.mark.parametrize(
    "settings",
    [
        {"mixer": "qmix", "n_step": 2, "priority_exponent": 0.5, "identity": True, "replay_capacity": 101, **MEMORY},
        pytest.param({"mixer": "vdn", "asynchronous": True, "curiosity": "rnd", "steps": 200}, marks=pytest.mark.long),
        pytest.param({"mixer": "qmix", "noisy": True, "tau": 0.1, "compile": "on", **MEMORY}, marks=pytest.mark.long),
    ],
)
def test_a_run_resumes_to_the_bit(settings):
    run = functools.partial(train, "dqn", recalling, **settings)
    run(out="whole")
    assert not run(out="broken", callbacks=[StopAt(46)]).finished
    run(out="broken")
    assert_same_run("whole", "broken")


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"mixer": "vdn"}, {"mixer": "qmix", "priority_exponent": 0.5, **MEMORY}])
def test_it_is_compiled_whole_agrees_with_eager_and_is_exported(settings):
    train("dqn", recalling, out="eager", optimizer_eps=1e-4, **settings)
    train("dqn", recalling, out="compiled", optimizer_eps=1e-4, compile="on", callbacks=[WhollyCompiled()], **settings)
    for name, expected in final_state("eager").items():
        np.testing.assert_allclose(final_state("compiled")[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)
    for name in ("policy.onnx", "policy.c"):
        assert canter.export(canter.load("compiled"), name).checked


@pytest.mark.long
def test_the_mixer_sees_the_state_and_the_policy_plays_without_it():
    run = train("dqn", "simple_spread_v4", mixer="qmix", critic_only=["state"], identity=True)
    assert ("state" in run.agent.q.mixer.body.inputs.names, "state" in run.agent.q.body.inputs.names) == (True, False)
    live, loaded = (
        canter.evaluate(x, "simple_spread_v4", episodes=1).mean for x in (run.policy, canter.load(run.path))
    )
    assert live == loaded


@pytest.mark.long
@pytest.mark.parametrize("mixer", ["vdn", "qmix"])
def test_a_team_learns_to_remember(mixer):
    settings = {"steps": 3_000, "hidden": (32,), "lr": 1e-2, "update_every_steps": 4, "target_every_steps": 50}
    run = train("dqn", recalling, mixer=mixer, compile="on", **MEMORY | settings | {"batch_size": 64})
    assert canter.evaluate(run.policy, recalling, episodes=20).mean == 2


@pytest.mark.long
@pytest.mark.parametrize(("mixer", "earned"), [("vdn", 7), ("qmix", 8)])
def test_only_qmix_finds_the_best_joint_action(mixer, earned):
    run = canter.train("dqn", TwoStepGame, mixer=mixer, progress=False, **UNIFORM_PLAY)
    assert canter.evaluate(run.policy, TwoStepGame, episodes=1).mean == earned
    if mixer == "vdn":  # The best sum under uniform play: 4.5 for the row, and as much for the column, less the mean.
        assert sum(run.policy[agent].inspect(RISKY)["q"][1] for agent in run.policy) == pytest.approx(6.5, abs=0.3)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "reason"),
    [
        ("dqn", "CartPole-v1", {}, "this has one agent"),
        ("dqn", Crowd, {}, r"share one policy, and these form the groups \['ant', 'bee'\]"),
        ("c51", TwoStepGame, {}, "C51, which has its own target"),
        ("ppo", TwoStepGame, {}, "It is a setting of dqn"),
        ("dqn", TwoStepGame, {"munchausen": True}, "cannot combine with munchausen"),
        ("dqn", TwoStepGame, {"replay_newest": 1}, "cannot combine with replay_newest"),
        ("dqn", lambda: Scripted(LATE), {"frame_stack": 2}, "after step 0 an agent acts that did not"),
        ("dqn", lambda: Scripted([LATE[0], {"a": ("waits", 0)}, *LATE[1:]]), {}, "at step 2 all the agents wait"),
    ],
)
def test_what_cannot_be_mixed_is_refused(algorithm, env, settings, reason):
    with pytest.raises(SettingError, match=reason):
        train(algorithm, env, mixer="qmix", **settings)


@pytest.mark.parametrize("mixer", ["vdn", "qmix"])
def test_init_from_brings_the_mixer_along(mixer):
    tiny = {"steps": 30, "warmup_steps": 20, "batch_size": 4, "compile": "off", "eval_every_steps": 0}
    canter.train("dqn", TwoStepGame, out="first", mixer=mixer, hidden=(8,), progress=False, **tiny)
    second = canter.train("dqn", TwoStepGame, out="second", init_from="first", progress=False, **tiny)
    assert second.agent.settings.mixer == mixer
