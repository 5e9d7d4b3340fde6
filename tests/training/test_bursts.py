"""Many steps and rounds in one call give the bits of one step and one update at a time."""

import functools

import gymnasium
import pytest
import torch
from in_tensors import Corridor, Slider

import canter
from canter.accel.cpu.sequence import CallSequence
from canter.training import bursts, recorder
from canter.training.checkpointer import Checkpointer
from canter.training.sources.tensor_collector import TensorCollector

QUIET = {"hidden": (8,), "eval_every_steps": 0, "progress": False, "log_every_steps": 250, "compile": "on"}
DQN = {"warmup_steps": 40, "random_steps": 130, "batch_size": 8, "target_every_steps": 200, "replay_capacity": 300}
CASES = {
    "cycles": ("dqn", Corridor, DQN | {"num_envs": 2, "priority_exponent": 0.5, "n_step": "3:1", "frame_stack": 2}),
    "several rounds a step": (
        "sac",
        Slider,
        {"num_envs": 4, "warmup_steps": 40, "batch_size": 8, "update_every_steps": 2},
    ),
    "rollouts": (
        "ppo",
        Corridor,
        {
            "memory": "gru",
            "memory_size": 4,
            "sequence_steps": 4,
            "rollout_steps": 10,
            "batch_size": 24,
            "num_envs": 4,
            "epochs": 2,
        },
    ),
}


class EveryStep(canter.Callback):
    def on_step(self, training):
        pass

    def on_update(self, training, metrics):
        pass


class StopAt(canter.Callback):
    def on_metrics(self, training, row):
        if training.step < 600:
            training.stop()


def outcome(run):
    tables = [(run.path / name).read_text() for name in ("episodes.csv", "metrics.csv")]
    return tables, {name: each.tolist() for name, each in run.agent.state_dict().items()}


@pytest.fixture
def calls(monkeypatch):
    """How often each `CallSequence.run` made its calls, and how many numbers each time gave."""
    made, run = [], CallSequence.run

    def noting(sequence, times=1):
        made.append((times, len(sequence.numbers.dtype)))
        return run(sequence, times)

    monkeypatch.setattr(CallSequence, "run", noting)
    return made


@pytest.mark.parametrize("case", CASES)
@pytest.mark.long(but_first=True)
def test_the_result_is_that_of_single_steps_however_it_is_interrupted(case, calls):
    algorithm, env, settings = CASES[case]
    train = functools.partial(canter.train, algorithm, env, steps=1_200, log_info=("cost",), **QUIET | settings)
    singly = outcome(train(callbacks=[EveryStep()]))
    assert not calls
    assert outcome(train()) == singly
    assert any(times > 5 and bool(numbers) == (algorithm != "ppo") for times, numbers in calls)
    assert any(times == 1 and numbers for times, numbers in calls)
    train(out="paused", callbacks=[StopAt()])
    assert outcome(train(out="paused"))[1] == singly[1]


@pytest.mark.long
def test_steps_that_are_kept_apart_as_on_a_gpu_give_the_same_result(monkeypatch):
    train = functools.partial(
        canter.train, "dqn", Corridor, steps=900, info_keys=("cost",), **QUIET | CASES["cycles"][2]
    )
    together = outcome(train())
    monkeypatch.setattr(bursts, "TensorCollector", functools.partial(TensorCollector, has_own_copies=True))
    assert outcome(train()) == together


@pytest.mark.gpu
def test_on_a_gpu_too(gpu):
    train = functools.partial(canter.train, "ppo", Corridor, steps=2_400, device=gpu, **QUIET | CASES["rollouts"][2])
    assert outcome(train()) == outcome(train(callbacks=[EveryStep()]))


def test_eager_steps_meet_the_same_episodes():
    settings = QUIET | DQN | {"steps": 400, "random_steps": "all", "num_envs": 2, "n_step": 3}
    compiled, eager = (canter.train("dqn", Corridor, **settings | {"compile": each}) for each in ("on", "off"))
    assert outcome(compiled)[0][0].count("\n") > 30
    for ours, theirs in zip(*(outcome(run)[0][0].split()[1:] for run in (compiled, eager)), strict=True):
        assert list(map(float, ours.split(","))) == pytest.approx(list(map(float, theirs.split(","))), abs=1e-6)
    torch.testing.assert_close(compiled.agent.state_dict(), eager.agent.state_dict(), atol=1e-4, rtol=1e-3)


class Raising(canter.Callback):
    def on_metrics(self, training, row):
        if training.step == 500:
            training.call_envs("set_prize", 100.0)


def test_a_change_to_the_environment_is_seen_at_once_and_after_a_resume():
    settings = QUIET | DQN | {"random_steps": "all", "num_envs": 2, "n_step": 3, "callbacks": [Raising()], "out": "run"}
    canter.train("dqn", Corridor, steps=750, **settings)
    with pytest.warns(canter.CanterWarning, match="Schedules"):
        run = canter.train("dqn", Corridor, steps=1_200, **settings)
    rows = [list(map(float, line.split(","))) for line in outcome(run)[0][0].split()[1:]]
    wins = [(step > 500, return_ > 50) for step, return_, _ in rows if return_ > 0.5]
    assert set(wins) == {(False, False), (True, True)}
    assert max(step for step, return_, _ in rows if return_ > 50) > 750


class Branching(Corridor):
    def move(self, action):
        return action - 1 if action.sum().item() >= 0 else action


def test_an_environment_that_cannot_be_traced_gives_the_same_result_more_slowly():
    settings = QUIET | DQN | {"steps": 200, "random_steps": "all", "num_envs": 2, "n_step": 3}
    with pytest.warns(canter.CanterWarning, match=r"runs eagerly.*test_bursts.py:\d+"):
        slow = canter.train("dqn", Branching, **settings)
    assert outcome(slow)[0][0] == outcome(canter.train("dqn", Corridor, **settings | {"compile": "off"}))[0][0]


class Counting(canter.agents.DQN):
    rounds = 0

    def learn(self, experience):
        self.rounds += 1
        yield from super().learn(experience)


SHIFT = 0.0


class Shifted(canter.agents.DQN):
    def target(self, batch):
        return super().target(batch) + SHIFT


def test_a_learn_of_the_users_runs_in_every_round(calls):
    run = canter.train(Counting, "CartPole-v1", steps=440, preset="none", **QUIET | DQN | {"n_step": 1})
    assert (run.agent.rounds, calls) == (100, [])


def test_an_equation_of_the_users_is_captured_and_follows_what_it_reads(calls, monkeypatch):
    monkeypatch.setitem(globals(), "SHIFT", 0.0)

    def shifting(env):
        def reward(value):
            global SHIFT
            SHIFT = float(len(steps) > 300)
            return steps.append(value) or value

        steps = []
        return gymnasium.wrappers.TransformReward(env, reward)

    settings = QUIET | DQN | {"n_step": 1, "steps": 440, "preset": "none", "wrappers": [shifting]}
    captured = outcome(canter.train(Shifted, "CartPole-v1", **settings))
    assert calls
    assert captured == outcome(canter.train(Shifted, "CartPole-v1", callbacks=[EveryStep()], **settings))


def test_the_usual_checkpoint_waits_until_the_last_is_old(monkeypatch):
    saved, save = [], Checkpointer.save
    monkeypatch.setattr(Checkpointer, "save", lambda self: saved.append(self._parts.clock.step) or save(self))
    monkeypatch.setattr(recorder, "_USUAL_CHECKPOINT_STEPS", 32)
    for seconds, steps in ((999, [96]), (0, [32, 64, 96])):
        saved.clear()
        monkeypatch.setattr(recorder, "_USUAL_CHECKPOINT_SECONDS", seconds)
        canter.train("ppo", Corridor, steps=96, **QUIET | {"compile": "off"})
        assert sorted(set(saved)) == steps
