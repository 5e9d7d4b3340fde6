"""Data beside an environment, teachers, and actions that were overridden."""

import functools
from pathlib import Path

import gymnasium
import numpy as np
import plant
import pytest
import quick
import torch
from gymnasium import spaces
from outcomes import StopAt, assert_same_run

import canter
from canter import CanterError
from canter.agents import DQN, PPO
from canter.data.reading import read_log
from canter.envs.probes import Recall
from canter.runs.config import resolve_config
from canter.runs.config_file import comparable
from canter.training.examples.phases import Phases

REPLAY = plant.QUIET | {"steps": 200, "warmup_steps": 20, "preset": "none"}
MARKED = {
    "obs": np.zeros((40, 4)),
    "action": np.arange(40) % 2,
    "reward": np.full(40, -7.0),
    "episode": np.arange(40) // 8,
}


def balance(obs):
    return int(obs[2] + 0.3 * obs[3] > 0)


class Watched(DQN):
    def sample(self, experience):
        BATCHES.append(batch := super().sample(experience))
        return batch


BATCHES = []


@pytest.fixture
def batches():
    yield BATCHES
    BATCHES.clear()


@pytest.mark.parametrize("more", [{}, {"priority_exponent": 0.5}, {"memory": "gru", "sequence_steps": 4}])
def test_half_of_every_batch_is_data_after_the_replay_has_wrapped(batches, more):
    settings = REPLAY | {"batch_size": 256, "replay_capacity": 50, "n_step": 1, "normalize_reward": False}
    canter.train(Watched, "CartPole-v1", data=MARKED, **settings | more)
    for batch in batches[-10:]:
        own, logged = (
            half[weight > 0] for half, weight in zip(batch.reward.chunk(2, -1), batch.weight.chunk(2, -1), strict=True)
        )
        assert batch.reward.numel() == 256
        assert set(own.tolist()) == {1}
        assert set(logged.tolist()) == {-7}


def test_both_halves_are_shaped_scaled_and_folded_alike(batches):
    settings = REPLAY | {"n_step": 2, "gamma": 0.5, "reward_shaping": lambda steps: steps.reward.abs().clamp(max=1) * 3}
    run = canter.train(Watched, "CartPole-v1", data=MARKED, **settings)
    own, logged = (batches[-1].reward * float(run.agent.reward_scale.divisor)).chunk(2)
    assert [own.max(), logged.max()] == pytest.approx([4.5, 4.5])


def test_no_share_of_data_is_the_plain_run():
    plain, given = (
        canter.train("dqn", "CartPole-v1", **REPLAY, **each) for each in ({}, {"data": MARKED, "data_share": 0})
    )
    assert_same_run(plain.path, given.path)


def test_a_teacher_without_any_phase_is_plain_ppo():
    idle = {"teacher_share": 0, "cloning_updates": 0, "critic_warmup_share": 0, "imitation_weight": 0}
    assert_same_run(quick.train("plain").path, quick.train("taught", teacher=balance, **idle).path)


class Outputs(canter.Callback):
    def __init__(self):
        self.actor, self.critic = {}, {}

    def on_step(self, training):
        found = training.policy.inspect(np.full(4, 0.05))
        self.actor[training.step], self.critic[training.step] = found["probabilities"].tobytes(), found["value"]


def test_the_policy_stands_still_while_the_critic_warms_up():
    seen = Outputs()
    quick.train(teacher=balance, steps=1_280, teacher_share="1:0@96", critic_warmup_share=0.5, callbacks=[seen])
    assert seen.actor[2] != seen.actor[130] == seen.actor[768] != seen.actor[1_280]
    assert seen.critic[130] != seen.critic[768]


@pytest.mark.parametrize(("first", "then", "pull_ends"), [(192, 96, 96), (96, 192, 96)])
def test_the_teachers_pull_never_outlasts_a_run_whose_budget_changes(first, then, pull_ends, monkeypatch):
    weights, real = {}, Phases.imitation_weight
    run = functools.partial(quick.train, teacher=balance, cloning_updates=1)
    run(steps=first, callbacks=[StopAt(50)])
    monkeypatch.setattr(Phases, "imitation_weight", lambda self, step: weights.setdefault(step, real(self, step)))
    run(steps=then)
    assert min(step for step, weight in weights.items() if weight == 0) == pull_ends


class Rows(canter.Callback):
    def on_end(self, training):
        storage = training.parts.storages[0]
        rows = storage.arrivals(0)
        self.taken, self.label = (storage.take(name, rows).tolist() for name in ("action", "extras/teacher_action"))
        self.wanted = list(map(balance, storage.take("obs/obs", storage.previous(rows))))


@pytest.mark.parametrize("share", [0, 1])
def test_dagger_labels_with_the_teacher_whoever_acts(share):
    rows, alone = Rows(), REPLAY | {"warmup_steps": 150}
    run = canter.train("bc", "CartPole-v1", teacher=balance, teacher_share=share, callbacks=[rows], **alone)
    assert rows.label == rows.wanted
    assert (rows.taken == rows.label) == (share == 1)
    assert read_log(run.path).columns["action"].tolist() == rows.taken


@pytest.mark.usefixtures("real_curves")
@pytest.mark.parametrize("given", ["teacher", pytest.param("data", marks=pytest.mark.long)])
@pytest.mark.long
def test_ppo_starts_as_good_as_the_rule_and_stays_so(given):
    canter.offline.collect(balance, "CartPole-v1", "logs", episodes=3)
    start = {given: balance if given == "teacher" else "logs", "env_kwargs": {"max_episode_steps": 200}}
    run = canter.train(
        "ppo", "CartPole-v1", steps=8_000, eval_every_steps=2_000, eval_episodes=3, progress=False, **start
    )
    assert run.metrics["eval_return"].min() > 180
    assert run.episodes["return"].min() > 100
    assert "below its teacher" not in run.summary
    assert ("teacher       200.0" if given == "teacher" else "at the start  200.0") in run.summary
    assert given == "data" or set(run.metrics["teacher_return"].dropna()) == {200}
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")


class Level(gymnasium.Env):
    """Its controller holds the level so exactly that its own steps show no error."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = np.array([0, self.np_random.uniform(-1, 1)], np.float32), 0
        return self.state.copy(), {}

    def step(self, action):
        level, drain = self.state
        self.state[:], self.time = (
            (np.clip(level + action[0] - drain, -9, 9), self.np_random.uniform(-1, 1)),
            self.time + 1,
        )
        return self.state.copy(), -abs(float(self.state[0])), False, self.time == 32, {}


def test_the_first_clone_of_an_exact_controller_corrects_its_own_errors():
    stop = {"steps": 100_000, "callbacks": [StopAt(1_100)], "eval_every_steps": 0, "progress": False}
    run = canter.train("ppo", Level, teacher=lambda obs: np.clip(obs[1:] - obs[:1], -9, 9), **stop)
    assert canter.evaluate(run.policy, Level, episodes=3).mean > -5


@pytest.mark.long
def test_ppo_passes_a_teacher_that_is_wrong_half_the_time():
    make = functools.partial(canter.envs.probes.CueMatching, spaces.Box(-1, 1, (2,)), spaces.Discrete(2))
    run = canter.train(
        "ppo", make, teacher=lambda obs: 0, steps=12_000, rollout_steps=32, progress=False, eval_episodes=40
    )
    assert run.metrics["eval_return"].dropna().iloc[-1] > 0.9 > 0.7 > run.metrics["teacher_return"].max()


class Remembering:
    """It reads a nested observation, keeps the cue, and obeys the mask."""

    def reset(self):
        self.cue = None

    def __call__(self, obs, mask):
        assert isinstance(obs["clock"], tuple)
        self.cue = obs["cue"] - 1 if obs["cue"] else self.cue
        return self.cue if mask[self.cue] else int(mask.argmax())


class Model:
    """As a recurrent and masked model of Stable-Baselines3 answers."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
        assert deterministic
        cue = np.array(observation["cue"] - 1) if episode_start[0] else state[0]
        return np.array(cue if action_masks[cue] else action_masks.argmax()), (cue,)


@pytest.mark.parametrize("teacher", [Remembering, Remembering(), Model()], ids=["class", "instance", "model"])
def test_each_environment_has_the_teachers_memory_to_itself_and_resumes_with_it(teacher):
    train = functools.partial(quick.train, env=Recall, teacher=teacher, teacher_share="1:0@2000", num_envs=4, steps=120)
    unbroken = train("unbroken")
    assert unbroken.episodes["return"][:16].tolist() == [1] * 16
    train("resumed", callbacks=[StopAt(70)])
    assert_same_run(train("resumed").path, unbroken.path)


def test_evaluate_plays_a_model_with_predict():
    assert canter.evaluate(Model(), Recall, episodes=8).mean == 1


def test_a_stored_policy_teaches_another_algorithm():
    first = canter.train("bc", "CartPole-v1", teacher=balance, **REPLAY | {"steps": 600, "lr": 0.02})
    rows = Rows()
    canter.train("dqn", "CartPole-v1", teacher=first.path, callbacks=[rows], **REPLAY | {"steps": 24})
    assert rows.taken[:20] == rows.label[:20]
    assert np.mean(np.equal(rows.label, rows.wanted)[:12]) > 0.7


@pytest.mark.parametrize(
    ("env", "teacher", "message"),
    [
        ("CartPole-v1", lambda obs: obs[9], r"teacher raised IndexError.* at step 0"),
        ("CartPole-v1", lambda obs: 2, r"teacher acted illegally at step 0.*holds 2"),
        ("Pendulum-v1", lambda obs: 2.5, r"teacher acted illegally at step 0.*from -2 to 2"),
        ("Pendulum-v1", lambda obs: [np.nan], r"teacher acted illegally.*NaN"),
        (Recall, lambda obs: 3, r"teacher acted illegally at step \d+.*mask forbids"),
        ("CartPole-v1", [0, 1], r"cannot act.*go in `data`"),
    ],
)
def test_a_teacher_that_fails_is_named(env, teacher, message):
    with pytest.raises(CanterError, match=message):
        quick.train(env=env, teacher=teacher)


class Worn(gymnasium.Wrapper):
    """It pays more with each episode, and its cart reads 100 too far."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=5))
        self.episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        return super().reset(**arguments)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs + np.float32([100, 0, 0, 0]), self.episodes, *rest


def test_a_teacher_that_fails_only_on_eval_env_stops_the_run_before_its_first_step():
    first_step = quick.At(2, lambda _: pytest.fail("It has begun to train."))
    with pytest.raises(CanterError, match="teacher's evaluation, before training, raised IndexError"):
        quick.train(
            teacher=lambda obs: [0][int(obs[0] > 50)], eval_env=Worn, eval_every_steps=100, callbacks=[first_step]
        )
    assert not Path("run").exists()


def test_scoring_the_teacher_again_leaves_no_trace_in_a_resumed_run():
    train = functools.partial(quick.train, teacher=balance, eval_env=Worn, eval_every_steps=100, eval_episodes=2)
    train("resumed", callbacks=[StopAt(130)])
    assert_same_run(train("resumed").path, train("unbroken").path)


@pytest.mark.parametrize("given", [{"teacher": balance}, {"data": MARKED}], ids=["teacher", "data"])
@pytest.mark.long(but_first=True)
def test_asynchronous_runs_take_examples_and_resume(given):
    train = functools.partial(quick.train, asynchronous=True, threads=1, steps=1_600, cloning_updates=20, **given)
    train("resumed", callbacks=[StopAt(700)])
    assert_same_run(train("resumed").path, train("unbroken").path)


@pytest.mark.parametrize(("algorithm", "takes_it"), [("dqn", True), ("pqn", True), ("ppo", False)])
def test_an_override_is_stored_by_those_that_can_learn_from_it(algorithm, takes_it):
    env, proposed = gymnasium.make("CartPole-v1"), []
    with canter.Learner(algorithm, env.observation_space, env.action_space, progress=False) as learner:
        obs, _ = env.reset(seed=0)
        for _ in range(5):
            proposed.append(learner.act(obs))
            obs, reward, terminated, *_ = env.step(1 - proposed[-1])
            with pytest.raises(CanterError, match=r"At step \d, observe\(\) was given an invalid action"):
                learner.observe(reward, obs, terminated, action=7)
            learner.observe(reward, obs, terminated, action=1 - proposed[-1])
        stored = learner._parts.storages[0].columns["action"][1:6].tolist()
    assert stored == [1 - each if takes_it else each for each in proposed]


def test_sac_learns_from_what_an_operator_did_in_real_units():
    actions, generator = spaces.Box(10, 20, (1,)), np.random.default_rng(0)
    settings = REPLAY | {"steps": 600, "hidden": (32,), "lr": "1e-2:0", "compile": "on", "batch_size": 64}
    with canter.Learner("sac", spaces.Discrete(1), actions, **settings) as learner:
        while not learner.finished:
            learner.act(0)
            executed = generator.uniform(10, 20, 1)
            learner.observe(-abs(executed.item() - 17), 0, True, action=executed)
    assert learner.policy(0) == pytest.approx(17, abs=0.7)


class Blind(PPO):
    def make_actor(self, body):
        return torch.nn.Sequential(super().make_actor(body))

    def inspect(self, obs):
        return {}


def test_an_agent_that_does_not_show_its_choice_is_told_what_to_write():
    with pytest.raises(CanterError, match="write its imitation_loss"):
        quick.train(algorithm=Blind, teacher=balance)


def test_falling_short_of_a_teacher_that_remembers_is_a_finding():
    run = canter.train("ppo", Recall, teacher=Remembering, steps=600, eval_episodes=40, progress=False)
    assert 'memory="gru"' in {each.name: each.remedy for each in run.findings}["below its teacher"]


def test_what_a_teacher_changes_by_default_is_not_reported_as_a_stored_choice():
    given = {"teacher": lambda obs: 0, "gamma": 0.5}
    stored = resolve_config("dqn", "CartPole-v1", given).values()
    again = resolve_config("dqn", "CartPole-v1", {"teacher": given["teacher"]}, stored=comparable(stored))
    assert (stored["random_steps"], again.agent.random_steps, again.describe_kept()) == (0, 0, "gamma=0.5")
