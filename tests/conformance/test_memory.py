"""Recall, with nested observations and masks. A policy without memory cannot expect more than a half."""

import pytest
from outcomes import no_stray_warnings

import canter
from canter.envs.probes import Recall

pytestmark = no_stray_warnings

# Plenty of exploration, or an agent settles on one answer before it has learned to remember.
EXPLORING = {"warmup_steps": 600, "epsilon": "1:0.3", "entropy_weight": 0.02, "alpha": 0.2, "learn_alpha": False}
LEARNING = {"steps": 2_400, "lr": 5e-3, "batch_size": 64, "rollout_steps": 16, "update_every_steps": 2}


@pytest.mark.parametrize(("setting", "value"), [("memory", "gru"), ("memory", "lstm"), ("frame_stack", 2)])
def test_learns_to_recall(subject, setting, value):
    if not subject.has(setting):
        pytest.skip(f"{subject} does not take {setting}")
    kwargs = subject.recall_kwargs | {"delay": 1}
    remembering = {setting: value} | ({"sequence_steps": 2} if setting == "memory" else {})
    run = subject.train(Recall, env_kwargs=kwargs, compile="on", **EXPLORING | LEARNING | remembering)
    assert canter.evaluate(run.policy, Recall, env_kwargs=kwargs, episodes=20).mean >= 0.8
