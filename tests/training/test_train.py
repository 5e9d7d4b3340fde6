"""What one call of `canter.train` takes, refuses, says and leaves."""

import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from outcomes import StopAt, assert_same_run, differing, no_stray_warnings, stored_policy
from quick import train

import canter
from canter.training.progress import Progress

pytestmark = no_stray_warnings


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("pop", "CartPole-v1", {}, "Did you mean 'ppo'"),
        ("ppo", "Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("ppo", "CartPole-v1", {"gama": 0.9}, "Did you mean 'gamma'"),
        ("ppo", "CartPole-v1", {"warmup_steps": 9}, r"It is a setting of dqn, c51, .* and \d+ others\."),
        ("ppo", "CartPole-v1", {"gamma": 1.5}, "at most 1"),
        ("ppo", "CartPole-v1", {"memory_size": 8}, "the agent has no memory"),
        ("ppo", "CartPole-v1", {"device": "tpu"}, "must be cpu"),
        ("ppo", "CartPole-v1", {"init_from": "nowhere"}, "There is no nowhere"),
        ("ppo", "CartPole-v1", {"callbacks": [print]}, "instances of canter.Callback"),
        ("ppo", "CartPole-v1", {"out": Path(__file__, "run")}, "is a file, not a folder"),
        ("ppo", CartPoleEnv(), {"num_envs": 4}, "is not copied"),
        ("ppo", CartPoleEnv(), {"eval_every_steps": 100}, "Give eval_env"),
        ("dqn", "Pendulum-v1", {"out": "new/run"}, "only discrete.*sac"),
        ("dqn", "CartPole-v1", {"replay_capacity": 10**13}, r"needs .*B of memory, and .*B is available.*would fit"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(algorithm, env, settings, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.train(algorithm, env, **settings)
    assert list(Path().iterdir()) == []


def test_a_missing_extra_is_refused_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(canter.CanterError, match=r"pip install .*\[mujoco\]"):
        canter.train("ppo", "Hopper-v5")
    assert list(Path().iterdir()) == []


def test_keywords_beat_the_file_which_beats_the_preset_which_beats_the_defaults():
    Path("mine.toml").write_text("epochs = 3\ngamma = 0.7\n")
    run = canter.train(
        "ppo", "Acrobot-v1", config="mine.toml", gamma=0.6, compile="off", eval_every_steps=0, callbacks=[StopAt(1)]
    )
    stored = tomllib.loads((run.path / "config.toml").read_text())
    assert [stored[name] for name in ("gamma", "epochs", "gae_lambda", "activation")] == [0.6, 3, 0.94, "tanh"]
    assert run.path == Path("runs/ppo-Acrobot-v1-1")


def test_a_runs_own_config_gives_the_same_run():
    train(seed=3, lr="2e-3:1e-4@100 exp", env_kwargs={"max_episode_steps": 15})
    assert_same_run(canter.train("ppo", "CartPole-v1", config="run/config.toml").path, "run")


@pytest.mark.parametrize(("num_envs", "expected"), [(1, 101), (3, 102)])
def test_the_budget_is_met_to_within_one_step_of_the_parallel_environments(num_envs, expected):
    taken = []

    def counting(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: taken.append(reward) or reward)

    assert train(steps=101, num_envs=num_envs, wrappers=[counting]).steps == len(taken) == expected


@pytest.mark.parametrize(("algorithm", "setting"), [("ppo", "rollout_steps"), ("dqn", "warmup_steps")])
def test_a_run_without_a_single_update_warns(algorithm, setting):
    with pytest.warns(canter.CanterWarning, match=f"without a single update.*{setting}"):
        canter.train(algorithm, "CartPole-v1", steps=16, eval_every_steps=0)


def test_the_best_and_the_kept_policies_are_those_of_their_steps():
    run = train(eval_every_steps=40, eval_episodes=3, keep_policy_every_steps=40, lr=0.03)
    scores = run.metrics.dropna(subset="eval_return").set_index("step")["eval_return"]
    best_step = scores[scores == scores.max()].index[-1]
    assert list(scores.index) == [40, 80, 120, 160, 200, 240]
    assert best_step < 240, "The seed should give a run whose last policy is not its best."
    assert (
        differing(stored_policy("run", "policy-best").weights, stored_policy("run", f"policy-{best_step}").weights)
        == []
    )
    assert differing(stored_policy("run").weights, stored_policy("run", "policy-240").weights) == []


def test_every_hook_of_a_callback_is_called():
    class Recorder(canter.Callback):
        def __init__(self):
            self.steps, self.episodes, self.updates, self.scores, self.ends = [], [], [], [], []

        def on_step(self, training):
            self.steps.append(training.step)

        def on_episode(self, training, episode):
            self.episodes.append([episode.step, episode.return_, episode.length])

        def on_update(self, training, metrics):
            self.updates.append((training.step, "critic_loss" in metrics))

        def on_evaluation(self, training, evaluation):
            self.scores.append(evaluation.mean)

        def on_end(self, training):
            self.ends.append(training.step)

    run = train(callbacks=[seen := Recorder()], eval_every_steps=100, eval_episodes=2)
    assert seen.steps == list(range(2, 241, 2))
    assert seen.episodes == run.episodes.to_numpy().tolist()
    assert seen.updates == [(step, True) for step in range(32, 240, 32)]
    assert seen.scores == run.metrics["eval_return"].dropna().tolist()
    assert seen.ends == [240]


def test_a_misspelt_hook_and_a_state_that_cannot_be_stored_are_refused():
    class Misspelt(canter.Callback):
        def on_episodes(self, training, episode): ...

    with pytest.raises(canter.CanterError, match="Did you mean 'on_episode'"):
        train(callbacks=[Misspelt()])
    callback = canter.Callback()
    callback.state["seen"] = set()
    with pytest.raises(canter.CanterError, match="Cannot store the set"):
        train(callbacks=[callback])
    assert list(Path().iterdir()) == []


def test_success_and_logged_info_reach_the_metrics():
    class Reporting(gymnasium.Wrapper):
        def step(self, action):
            *result, _ = self.env.step(action)
            return *result, {"is_success": True, "fuel": 7}

    metrics = train(wrappers=[Reporting], log_info=("fuel",), eval_every_steps=240, eval_episodes=2).metrics
    assert metrics[["success_rate", "eval_success_rate", "info/fuel"]].mean().tolist() == [1, 1, 7]


def test_plain_output_is_a_banner_a_last_line_and_a_summary(capsys):
    train(progress=True, eval_every_steps=240)
    summary, progress = (text.splitlines() for text in capsys.readouterr())
    assert progress[0].startswith("Training ppo on CartPole-v1 in run")
    assert progress[-1].startswith("240/240 steps")
    assert [line.split()[0] for line in summary] == ["ppo", "return", "random", "in", "length", "curve", "policy"]


def test_progress_lines_wait_for_a_meaningful_rate_and_leave_compiling_out(monkeypatch, capsys):
    clock = {"now": 0.0, "compiling": 0.0}
    monkeypatch.setattr("time.monotonic", lambda: clock["now"])
    progress = Progress(10_000, True, lambda: clock["compiling"])
    for step, now, compiling in [(0, 100, 0), (10, 105.1, 5), (400, 109, 5), (500, 110, 5)]:
        clock.update(now=now, compiling=compiling)
        progress.update(step, 12.0)
    assert capsys.readouterr().err == "400/10,000 steps  return 12.0  100 steps/s  0:01:36 left\n"


@pytest.mark.parametrize(
    ("updates", "ending"),
    [
        # A long update or evaluation is one part of the rate, and not all of it.
        ([(0, 0), (1000, 1), (2000, 2), (2002, 40)], "  50 steps/s  0:02:40 left"),
        ([(0, 0), (1, 4)], "  0.25 steps/s  11:06:36 left"),
        ([(0, 0), (100, 1, True)], "  100 steps/s"),  # It was stopped.
    ],
)
def test_progress_promises_no_absurd_time(updates, ending, monkeypatch, capsys):
    progress = Progress(10_000, True, lambda: 0.0)
    for step, now, *last in updates:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        progress.update(step, 12.0, *last)
    assert capsys.readouterr().err.endswith(ending + "\n")


def test_global_state_is_left_as_found():
    program = """
import logging, os, random, signal, sys, warnings
import gymnasium, numpy, torch

def state():
    return {
        "generators": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
    }

# Libraries add warning filters of their own as they are imported, and threadpoolctl sets a variable.
import matplotlib.figure, scipy.special, sympy, threadpoolctl
torch.set_num_threads(3)
before = state()
import canter
canter.train("ppo", "CartPole-v1", steps=64, rollout_steps=4, epochs=1, compile="on", eval_episodes=2, progress=False)
assert "pandas" not in sys.modules  # Slow to import, and not needed until a table is asked for.
for name, now in state().items():
    if now != before[name]:
        print(name, [each for each in now if each not in before[name]])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
