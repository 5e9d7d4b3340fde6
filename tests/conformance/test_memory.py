"""Recall, with nested observations and masks. A policy without memory cannot expect more than a half."""

import pytest
from outcomes import no_stray_warnings
from subjects import OFF_POLICY

import canter

pytestmark = no_stray_warnings

# Plenty of exploration, or an agent settles on one answer before it has learned to remember.
EXPLORING = {"warmup_steps": 600, "epsilon": "1:0.3", "entropy_weight": 0.02, "alpha": 0.2, "learn_alpha": False}
EXPLORING |= {"noise_std": 0.5}
LEARNING = {"steps": 2_400, "lr": 5e-3, "batch_size": 64, "rollout_steps": 16, "update_every_steps": 2}
SLOW_STARTERS = {
    "naive-q": {"steps": 7_200},  # Its gradients barely reach back to the cue.
    "pqn": {"lr": 2e-2, "epochs": 8},
    "iqn": {"warmup_steps": 1_600, "steps": 3_200, "update_every_steps": 1},
    "tqc": {"update_every_steps": 1},
    "flash-sac": {"actor_every_updates": 1, "update_every_steps": 1},  # Its actor starts with next to no noise.
    "dac": {"steps": 4_800},
    **{name: {"steps": 4_800, "lr": 2e-3} for name in ("bi-res-ddpg", "quota-continuous")},
    # Their actors see each step once, and few of the random actions are near the answer.
    **{name: {"steps": 12_000, "num_envs": 16, "rollout_steps": 1, "lr": "5e-3:0"} for name in OFF_POLICY},
}


@pytest.mark.parametrize(("setting", "value"), [("memory", "gru"), ("memory", "lstm"), ("frame_stack", 2)])
@pytest.mark.long
def test_learns_to_recall(subject, setting, value, request):
    if value == "lstm" and subject.name != "dqn" and not request.config.getoption("everything"):
        pytest.skip("make conformance runs it")
    make, remembering = subject.recall(delay=1), {setting: value}
    if subject.tabular and setting == "memory":
        assert not subject.has(setting, value)
        with pytest.raises(canter.CanterError, match=r"cannot apply.*frame_stack"):
            canter.train(subject.name, make, **remembering)
        return
    assert subject.has(setting, value)
    settings = EXPLORING | LEARNING | SLOW_STARTERS.get(subject.name, {}) | remembering
    run = subject.train(make, compile="on", sequence_steps=2, **settings)
    assert canter.evaluate(run.policy, make, episodes=20).mean >= 0.8
