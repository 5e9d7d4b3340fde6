"""Rewards that a function gives to finished episodes, in other processes."""

import math
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, checkpoint_steps, no_stray_warnings
from processes import in_process
from quick import At
from waiting import is_gone, wait_until

import canter
from canter.agents import DQN
from canter.cli import main
from canter.core.errors import RunError, SettingError
from canter.envs.late_reward import with_late_reward
from canter.envs.probes import CueMatching

pytestmark = no_stray_warnings

SETTINGS = {"steps": 120, "num_envs": 2, "preset": "none", "compile": "off", "progress": False, "hidden": (8,)}
SETTINGS |= {"batch_size": 8, "warmup_steps": 0, "update_every_steps": 4, "log_every_steps": 30}
SETTINGS |= {"eval_every_steps": 0, "reward_workers": 0, "pending_episodes": 3}


class Tokens(gymnasium.Env):
    """Episodes of 2 to 6 steps, each worth 1. It refills one array with random numbers, which name its steps."""

    observation_space, action_space = spaces.Box(0, 2**20, (1,)), spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.obs = self.np_random.integers(2, 7), np.zeros(1, np.float32)
        return self.observe(), {"left": self.left}

    def step(self, action):
        self.left -= 1
        ended, cut = self.left == 0, self.obs[0] % 2 == 0
        return self.observe(), 1.0, ended and not cut, ended and cut, {"left": self.left}

    def observe(self):
        self.obs[0] = self.np_random.integers(2**20)
        return self.obs


def tokens(episode):
    return {"token": episode.obs[1:, 0], "action": episode.action}


def train(out="run", algorithm="dqn", env=Tokens, late_reward=tokens, **settings):
    return canter.train(algorithm, env, out=out, late_reward=late_reward, **SETTINGS | settings)


class Watch(canter.Callback):
    """Keeps the journal, and how many episodes had ended, been stored and been learned from before each step."""

    def __init__(self):
        self._counts, self._updates = [], 0

    def on_update(self, training, metrics):
        self._updates += 1

    def on_step(self, training):
        self._journal = journal = training.parts.storages[0]
        self._counts.append((len(journal.arrivals(0)), self._updates))


def test_whatever_the_delays_each_transition_is_delivered_once_with_its_own_reward(monkeypatch):
    def sleepy(episode):
        time.sleep(int(episode.obs[0, 0]) % 5 / 100)
        Path(f"worker-{os.getpid()}").touch()
        gymnasium.make("Simulator-v0")  # Only this process has registered it.
        return tokens(episode)

    spec = gymnasium.envs.registration.EnvSpec("Simulator-v0", Tokens)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    watch = Watch()
    run = train("pooled", late_reward=sleepy, reward_workers=2, callbacks=[watch])
    rows = watch._journal.read(0, watch._journal.stop)
    steps = ~rows["first"]
    assert rows["reward"][steps].tolist() == (1 + rows["obs/obs"][steps, 0] + 5 + rows["action"][steps]).tolist()
    assert len(set(rows["obs/obs"][steps, 0].tolist())) == steps.sum() == run.episodes["length"].sum() > 110
    assert 0 < rows["terminated"].sum() == len(run.episodes) - rows["truncated"].sum() < len(run.episodes)
    assert run.episodes["return"].sum() == rows["reward"].sum(dtype=float)
    assert run.metrics["updates"].max() == steps.sum() // 4
    workers = [int(path.name.partition("-")[2]) for path in Path().glob("worker-*")]
    assert len(set(workers) - {os.getpid()}) == 2
    wait_until(lambda: all(map(is_gone, workers)))
    train("inline")
    assert_same_run("pooled", "inline")


def test_episodes_wait_their_turn_and_credits_pace_the_updates():
    watch = Watch()
    run = train(num_envs=1, update_every_steps=1, batch_size=16, callbacks=[watch])
    ends, lengths = run.episodes["step"].tolist(), run.episodes["length"].tolist()
    delivered = updates = 0
    for step, counts in enumerate(watch._counts, 1):
        assert counts == (delivered, updates)
        if step in ends[3:]:
            delivered += (length := lengths[ends.index(step) - 3])
            updates += min(delivered - updates, math.ceil(1.25 * length)) if delivered > 16 else 0
    assert any(0 < done < due for due, done in watch._counts)
    assert run.metrics["updates"].max() == sum(lengths)


def drive(out, env, stops=(120,), **settings):
    """A Learner's run, which is closed and opened again at each stop."""
    obs, _ = env.reset(seed=0)
    settings = SETTINGS | {"num_envs": 1, "late_reward": tokens, "out": out} | settings
    for stop in stops:
        with canter.Learner("dqn", env.observation_space, env.action_space, **settings) as learner:
            while learner.step < stop:
                obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
                learner.observe(reward, obs, terminated, truncated)
                obs = env.reset()[0] if terminated or truncated else obs
    return learner.run


def test_with_no_delay_it_equals_training_at_the_end_of_each_episode():
    class Paid(gymnasium.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward + float(obs[0]) + action, *rest

    def pairs():
        return gymnasium.wrappers.TimeLimit(Tokens(), 2)

    drive("late", pairs(), pending_episodes=0, update_every_steps=2, batch_size=1)
    without = {"late_reward": None, "reward_workers": None, "pending_episodes": 8}
    run = drive("at-once", Paid(pairs()), update_every_episodes=1, batch_size=1, **without)
    assert run.metrics["updates"].max() == 60
    assert_same_run("late", "at-once", logs=["episodes.csv"])


def test_components_are_logged_evaluations_are_scored_and_the_policy_needs_no_function():
    def late(episode):
        assert episode.info["left"].tolist() == list(reversed(range(len(episode))))
        assert (episode.obs.shape, set(episode.action) <= {5, 6}) == ((len(episode) + 1, 1), True)
        assert episode.terminated == episode.obs[-2, 0] % 2
        return {"twice": 2 * episode.reward, "less": -0.5 * episode.reward}

    run = train(late_reward=late, info_keys=("left",), eval_every_steps=60)
    rows, evaluated = run.metrics.dropna(subset="length"), run.metrics.dropna(subset="eval_return")
    for name, share in {"reward/twice": 2, "reward/less": -0.5, "return": 2.5}.items():
        assert rows[name].tolist() == pytest.approx((share * rows["length"]).tolist())
    assert evaluated["eval_return"].tolist() == pytest.approx((2.5 * evaluated["eval_length"]).tolist())
    wrapper = lambda env: with_late_reward(env, lambda episode: episode.reward)  # noqa: E731
    result = canter.evaluate(canter.load("run"), Tokens, episodes=3, wrappers=[wrapper])
    assert result.returns.tolist() == (2 * result.lengths).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"n_step": 3, "priority_exponent": 0.5, "frame_stack": 2, "replay_capacity": 30, "replay_newest": 2},
        {"asynchronous": True, "steps": 330, "pending_episodes": 50, "memory": "gru", "sequence_steps": 4}
        | {"update_every_steps": 32, "memory_size": 4, "curiosity": "inverse"},
    ],
)
def test_a_run_resumes_exactly(settings):
    whole = train("whole", **settings)
    for step in (14, 77):
        train("cut", callbacks=[StopAt(step)], **settings)
    train("cut", **settings)
    assert_same_run("whole", "cut")
    assert (
        whole.metrics["updates"].max() == whole.episodes["length"].sum() // (SETTINGS | settings)["update_every_steps"]
    )


def test_a_learner_takes_late_rewards_and_keeps_those_that_are_pending():
    assert drive("whole", Tokens()).episodes["length"].sum() > 114
    drive("cut", Tokens(), stops=[5, 61, 120])
    assert_same_run("whole", "cut")


def test_nested_spaces_keep_their_shapes_in_training_and_evaluation_and_a_vector_environment_is_scored():
    def env():
        actions = spaces.Dict(push=spaces.Box(3, 4, (1,)), turn=spaces.Box(-9, -8, (3,)))
        return CueMatching(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3)), actions)

    def late(episode):
        seen.append({name: (each.shape, each.dtype.name) for name, each in (episode.obs | episode.action).items()})
        assert 3 <= episode.action["push"].item() <= 4
        return {}

    seen, settings = [], {"steps": 12, "algorithm": "sac", "late_reward": late, "eval_every_steps": 12}
    vector = lambda: gymnasium.vector.SyncVectorEnv([env, env])  # noqa: E731
    with pytest.raises(SettingError, match="only a plain Gymnasium environment can be evaluated on"):
        train(env=vector, **settings)
    train(env=vector, eval_env=env, eval_episodes=1, **settings)
    floats = {"a": (2, 2), "push": (1, 1), "turn": (1, 3)}
    assert seen == [{name: (shape, "float32") for name, shape in floats.items()} | {"b": ((2,), "int64")}] * 14


def failing(fault, **settings):
    """It fails on the twentieth episode, for as long as a file says so."""
    seen = []
    train("whole", late_reward=lambda episode: seen.append(episode.obs[0, 0]) or tokens(episode), **settings)
    marker, token = Path("broken").resolve(), seen[19]
    marker.touch()
    return lambda episode: fault(episode) if marker.exists() and episode.obs[0, 0] == token else tokens(episode)


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        (lambda episode: 1 / 0, 1, "(?s)failed on episode 20 .*test_late_rewards.py.*ZeroDivisionError"),
        (lambda episode: os.kill(os.getpid(), signal.SIGKILL), 2, "ran late_reward on episode 20 .* died"),
        (lambda episode: {"short": [1.0]}, 0, r"shape \(1,\) as 'short' for episode 20 .*one number for each step"),
    ],
)
@pytest.mark.long(but_first=True)
def test_a_failure_names_its_episode_and_loses_nothing(fault, workers, message):
    late_reward = failing(fault)
    with pytest.raises(RunError, match=message):
        train(late_reward=late_reward, reward_workers=workers)
    assert Path("run/episodes.csv").read_text().splitlines() == Path("whole/episodes.csv").read_text().splitlines()[:20]
    Path("broken").unlink()
    starts = []
    train(late_reward=late_reward, callbacks=[At(2, starts.append)])
    assert not starts
    assert_same_run("whole", "run")


@pytest.mark.parametrize(
    ("late_reward", "message"),
    [
        (lambda episode: 3.0, "gave 3.0 as 'late' for episode 1 .*goes on its last step"),
        (lambda episode: None, "gave None"),
        (lambda episode: {"a": ["high"] * len(episode)}, r"gave \['high'"),
        (lambda episode: {"a": episode.reward * np.inf}, "not finite in 'a' for episode 1"),
        (lambda episode: sys.exit(3), "SystemExit: 3"),
        (lambda episode: episode.info["left"], r"info has no 'left'.* add info_keys=\('left',\)"),
    ],
)
def test_a_result_that_is_not_a_number_for_each_step_is_refused(late_reward, message):
    with pytest.raises(RunError, match=message):
        train(late_reward=late_reward)


@pytest.mark.parametrize("settings", [{}, {"pending_episodes": 99}, {"asynchronous": True}], ids=str)
def test_a_signal_saves_the_run_without_waiting_for_a_score(settings):
    def stuck(episode):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(3600)

    late_reward = failing(stuck, **settings)
    assert (
        in_process(lambda: train(late_reward=late_reward, reward_workers=1, **settings)).status == 128 + signal.SIGTERM
    )
    assert checkpoint_steps("run")
    Path("broken").unlink()
    train(late_reward=late_reward, **settings)
    assert_same_run("whole", "run")


def test_without_workers_no_further_episode_is_scored_after_a_signal():
    late_reward = failing(lambda episode: os.kill(os.getpid(), signal.SIGTERM) or tokens(episode), pending_episodes=99)
    assert in_process(lambda: train(late_reward=late_reward, pending_episodes=99)).status == 128 + signal.SIGTERM
    assert len(Path("run/episodes.csv").read_text().splitlines()) == 1 + 20
    train(late_reward=late_reward, pending_episodes=99)
    assert_same_run("whole", "run")


class Slow(DQN):
    def learn(self, experience):
        time.sleep(0.05)
        yield from super().learn(experience)


def test_a_signal_between_scores_lets_the_asynchronous_learner_finish_its_lap():
    settings = {"algorithm": Slow, "asynchronous": True}
    late_reward = failing(lambda episode: os.kill(os.getpid(), signal.SIGTERM) or tokens(episode), **settings)
    assert in_process(lambda: train(late_reward=late_reward, **settings)).status == 128 + signal.SIGTERM
    train(late_reward=late_reward, **settings)
    assert_same_run("whole", "run")


def test_a_failure_in_an_evaluation_saves_the_run():
    settings = {"eval_env": lambda: gymnasium.wrappers.TimeLimit(Tokens(), 1), "eval_every_steps": 60}
    with pytest.raises(RunError, match="failed on an evaluation episode"):
        train(late_reward=lambda episode: episode.reward * (1 / (len(episode) - 1)), **settings)
    assert checkpoint_steps("run") == [60]


def test_an_evaluation_whose_info_lacks_a_kept_entry_is_told_so():
    env = with_late_reward(Tokens(), tokens, info_keys=("cost",))
    env.reset(seed=0)
    with pytest.raises(canter.CanterError, match=r"info\['cost'\] is missing"):
        env.step(5)


def test_workers_that_could_never_be_busy_are_warned_of():
    with pytest.warns(canter.CanterWarning) as caught:
        train(steps=2, reward_workers=6)
    assert "at most 5 of the 6 reward_workers" in str(caught[0].message)


@pytest.mark.parametrize("settings", [{}, {"late_reward": None, "pending_episodes": 8, "replay_episodes": 3}])
def test_a_run_whose_episodes_never_end_is_told_why_it_learned_nothing(settings):
    with pytest.warns(canter.CanterWarning, match="without a single update.*too few episodes ended.*a time limit"):
        train(env="MountainCar-v0", reward_workers=None, **settings)


def test_a_recording_says_that_its_return_lacks_the_late_reward(capsys):
    train(env="CartPole-v1", env_kwargs={"max_episode_steps": 2}, late_reward=lambda episode: episode.reward)
    assert main(["record", "run", "frames"]) == 0
    assert "without the late reward" in capsys.readouterr().out


def test_what_cannot_apply_is_refused_before_a_folder_is_made():
    class Both(DQN):
        class Settings(DQN.Settings, canter.RolloutSettings):
            pass

    lock = threading.Lock()
    with pytest.raises(SettingError, match="cannot apply to ppo: it learns from fresh rollouts"):
        canter.train("ppo", Tokens, late_reward=tokens, out="run")
    with pytest.raises(SettingError, match="fresh rollouts"):
        train(algorithm=Both)
    with pytest.raises(SettingError, match="pending_episodes cannot apply: there is no late_reward"):
        train(late_reward=None, reward_workers=None)
    with pytest.raises(SettingError, match="cannot be sent to a worker process"):
        train(late_reward=lambda episode: lock, reward_workers=1)
    assert not Path("run").exists()


def test_workers_leave_when_their_run_is_killed():
    def stuck(episode):
        Path("part").write_text(str(os.getpid()))
        Path("part").rename("pid")
        time.sleep(3600)

    def die(training):
        wait_until(Path("pid").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    settings = SETTINGS | {
        "late_reward": stuck,
        "reward_workers": 1,
        "pending_episodes": 99,
        "callbacks": [At(100, die)],
    }
    assert in_process(lambda: canter.train("dqn", "CartPole-v1", **settings)).status == -signal.SIGKILL
    wait_until(lambda: is_gone(int(Path("pid").read_text())))


def test_the_example_scores_a_known_level_and_saves_samples(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["levels.py", "60"])
    monkeypatch.setattr("canter.envs.late_reward.usable_cores", lambda: 1)
    with pytest.warns(canter.CanterWarning, match="without a single update"):
        example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "levels.py"), run_name="__main__")
    assert {"reward/playable", "reward/winding"} <= set(example["run"].metrics)
    assert len(Path("runs/levels/samples/step-0000060.txt").read_text().split()) == 3 * 5
    walls = np.array([[0, 1, 1, 1, 1], [0, 0, 0, 1, 1], [1, 1, 0, 1, 1], [0, 0, 1, 0, 0]])
    result = example["score"](type("Episode", (), {"obs": walls[:, None]}))
    assert (result["playable"].tolist(), result["winding"].tolist()) == ([True, True, False], [0, 1, 0])
