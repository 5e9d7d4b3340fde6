"""Evaluations that are played beside training leave the files that they would have left in its place."""

import itertools
import signal
from pathlib import Path

import psutil
import pytest
import quick
from subjects import without_curve

import canter
from canter.evaluation.worker import EvaluationWorker
from canter.training.recorder import Recorder

SETTINGS = {"env": "Pendulum-v1", "compile": "on", "eval_every_steps": 40, "eval_episodes": 4}
SETTINGS |= {"env_kwargs": {"max_episode_steps": 30}, "checkpoint_every_steps": 0}


def train(out, **settings):
    with without_curve():
        return quick.train(out, **SETTINGS | settings)


def files(folder):
    best = canter.load(folder, best=True).agent.state_dict()
    return Path(folder, "metrics.csv").read_text(), {name: each.tolist() for name, each in best.items()}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    run = train(tmp_path_factory.mktemp("inline"), threads=1)
    scores = run.metrics.eval_return.dropna().tolist()
    assert len(set(scores)) == 6
    assert max(scores) > scores[-1]  # So the best policy is one that training had left behind.
    return files(run.path)


@pytest.fixture(autouse=True)
def _worth_a_worker(monkeypatch):
    monkeypatch.setattr("canter.training.evaluator._LEAST_STEPS_FOR_A_WORKER", 1)
    monkeypatch.setattr("canter.training.evaluator.usable_cores", lambda: 2)
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


@pytest.fixture
def _worker_never_answers(monkeypatch):
    monkeypatch.setattr(EvaluationWorker, "_receive", lambda self: None)


def after_evaluation(monkeypatch, number, action):
    """A callback would keep the evaluations from lagging."""
    evaluate, count = Recorder.evaluate, itertools.count(1)

    def spy(recorder, *args, **kwargs):
        evaluate(recorder, *args, **kwargs)
        if next(count) == number:
            action(recorder.parts.evaluations)

    monkeypatch.setattr(Recorder, "evaluate", spy)


def wait_for(worker):
    """Gives whether it has played all that it was given."""
    while worker._worker and worker._unfinished:
        assert worker._worker.connection.poll(60)
        worker.poll()
    return not worker._unfinished


def test_the_worker_plays_the_same_episodes_and_may_die(expected, monkeypatch):
    def wait_and_kill(evaluations):
        assert wait_for(evaluations._worker)
        evaluations._worker._worker.kill()

    after_evaluation(monkeypatch, 3, wait_and_kill)
    assert files(train("run").path) == expected


def test_it_plays_no_environment_that_the_program_has_patched(monkeypatch):
    monkeypatch.setattr("gymnasium.envs.classic_control.pendulum.angle_normalize", lambda angle: 1e3)
    after_evaluation(monkeypatch, 1, lambda evaluations: wait_for(evaluations._worker))
    assert train("run", steps=80).metrics.eval_return.max() < -1e6


@pytest.mark.usefixtures("_worker_never_answers")
def test_training_gets_only_so_far_ahead(expected, monkeypatch):
    monkeypatch.setattr("canter.training.evaluator._MOST_STEPS_BEHIND", 2 * 4 * 30)
    behind = []
    after_evaluation(monkeypatch, 5, lambda evaluations: behind.extend(evaluations._unreported()))
    assert files(train("run").path) == expected
    assert len(behind) == 2


@pytest.mark.usefixtures("_worker_never_answers")
def test_ctrl_c_loses_no_evaluation(expected, monkeypatch):
    after_evaluation(monkeypatch, 3, lambda evaluations: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train("run")
    assert files(train("run").path) == expected


@pytest.mark.usefixtures("_worker_never_answers")
def test_a_failure_loses_none_either(monkeypatch):
    after_evaluation(monkeypatch, 3, lambda evaluations: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("run")
    assert Path("run/canter.log").read_text().count("Evaluated at step") == 3


@pytest.mark.usefixtures("_worker_never_answers")
def test_whatever_acts_on_a_score_gets_it_at_once():
    class Listens(canter.Callback):
        def on_evaluation(self, training, evaluation):
            training.stop()

    assert train("target", stop_at_return=-1e9).steps == train("callback", callbacks=[Listens()]).steps == 40
