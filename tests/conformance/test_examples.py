"""Every algorithm starts from a teacher and takes data, and those for data alone need no environment."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, final_state, no_stray_warnings
from subjects import TINY, Recaller, Subject, subjects

import canter
from canter.agents.registry import OFFLINE
from canter.envs.probes import CueMatching

pytestmark = [no_stray_warnings, pytest.mark.filterwarnings("ignore:All . episodes were identical")]

OFFLINE_SUBJECTS = subjects(OFFLINE, both_kinds=True)


def logged(subject, episodes=40):
    canter.offline.collect(Recaller(subject.continuous), subject.recall(), "logs", episodes=episodes, epsilon=0.5)
    return "logs"


@pytest.mark.long(but_first=True)
def test_it_starts_as_its_teacher_acts(subject):
    actions = spaces.Box(-2, 6, (1,)) if subject.continuous else spaces.Discrete(3)
    make = subject.probe(CueMatching, spaces.Discrete(2) if subject.tabular else spaces.Box(-1, 1, (2,)), actions)

    def teacher(obs):
        """Whatever the rewards would have it do."""
        side = int(np.ravel(obs)[0] > 0)
        return [3.0 * side] if subject.continuous else 2 - side

    policy = subject.train(make, teacher=teacher, steps=256, teacher_share="1:0@100%", cloning_updates=400).policy
    if not subject.tabular:  # A table is not cloned. It only learns from the teacher's steps.
        for seed in range(4):
            obs, _ = make().reset(seed=seed)
            assert policy(obs) == pytest.approx(teacher(obs), abs=0.4)


@pytest.mark.parametrize("given", ["teacher", "data"])
@pytest.mark.long(but_first=True)
def test_a_run_with_examples_resumes_to_the_bit(subject, given):
    examples = {"teacher": Recaller(subject.continuous)} if given == "teacher" else {"data": logged(subject, 6)}
    train = functools.partial(subject.train_with_everything, cloning_updates=4, **examples)
    if subject.tabular and given == "data":
        with pytest.raises(canter.CanterError, match="no network that examples could be cloned into"):
            train()
        return
    train(out="resumed", callbacks=[StopAt(56)])
    assert_same_run(train(out="resumed").path, train().path)


def offline(subject: Subject, **wishes):
    kept = {name: TINY[name] for name in ("progress", "eval_every_steps", "compile", "hidden", "batch_size", "lr")}
    everything = {"memory": "gru", "memory_size": 16, "sequence_steps": 4, "frame_stack": 2, "log_every_steps": 5}
    return canter.train(subject.name, data="logs", **kept | everything | wishes)


@pytest.mark.parametrize("learner", OFFLINE_SUBJECTS, ids=str)
@pytest.mark.long(but_first=True)
def test_without_an_environment_it_resumes_to_the_bit(learner):
    logged(learner, 12)
    offline(learner, updates=12, out="resumed", callbacks=[StopAt(7)])
    assert_same_run(offline(learner, updates=12, out="resumed").path, offline(learner, updates=12).path)


@pytest.mark.parametrize("learner", OFFLINE_SUBJECTS, ids=str)
@pytest.mark.long
def test_without_an_environment_it_compiles_and_learns_to_recall(learner):
    logged(learner, 200)
    eager, compiled = (final_state(offline(learner, updates=4, lr=1e-3, compile=each).path) for each in ("off", "on"))
    for name, found in compiled.items():
        np.testing.assert_allclose(found, eager[name], rtol=1e-3, atol=2e-4, err_msg=name)
    # Its mean is halfway to that of the random actions, and small batches leave it uncertain.
    least, batch_size = (0.7, 512) if str(learner) == "bc-continuous" else (0.9, 128)
    run = offline(learner, updates=1_500, compile="on", frame_stack=1, lr="5e-3:0", batch_size=batch_size)
    canter.export(run.path, "policy.c")  # It checks itself against the policy.
    assert canter.evaluate(canter.load(run.path), learner.recall(), episodes=20).mean >= least
