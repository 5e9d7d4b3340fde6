"""Real pictures, by id and with each algorithm's own preset. Only the amount of work is cut down."""

import numpy as np
import pytest
from outcomes import no_stray_warnings
from subjects import OFF_POLICY

import canter
from canter.agents.presets import presets_of
from canter.envs.families.graphics import headless_backend

pytestmark = no_stray_warnings

BRIEF = {"progress": False, "eval_every_steps": 0, "threads": 1, "compile": "off", "epochs": 1, "batch_size": 16}


def assert_learns_from_pixels(viewer, env_id, family, **wishes):
    taught = {"teacher": lambda obs: [0.0] if viewer.continuous else 1} if viewer.name == "bc" else {}
    run = canter.train(viewer.name, env_id, **viewer.applicable(BRIEF | wishes) | taught)
    policy = canter.load(run.path)
    (leaf,) = run.agent.spaces.leaves
    assert (leaf.kind, leaf.dtype, leaf.shape[:2]) == ("image", "uint8", (84, 84))
    assert f'preset = "{family if family in presets_of(viewer.name) else "none"}"' in (
        (run.path / "config.toml").read_text()
    )
    assert run.metrics["updates"].max() > 1
    assert np.isfinite(policy(np.zeros(leaf.shape, np.uint8))).all()
    return run


def test_breakout(discrete_viewer):
    pytest.importorskip("ale_py")
    few_updates = {"num_envs": 8, "rollout_steps": 8, "warmup_steps": 1_000, "update_every_steps": 256}
    few_updates |= {"warmup_steps": 1_960} if discrete_viewer.name in OFF_POLICY else {}  # They learn at every step.
    small = {"steps": 2_000, "replay_capacity": 1_500, "target_every_steps": 500, "acting_quantiles": 4}
    run = assert_learns_from_pixels(discrete_viewer, "ALE/Breakout-v5", "atari", **few_updates | small)
    assert run.agent.settings.frame_stack == 4
    assert len(run.episodes) > 0


@pytest.mark.skipif(not headless_backend(), reason="There is neither EGL nor OSMesa to draw with.")
def test_control(continuous_viewer):
    pytest.importorskip("dm_control")
    few_updates = {"num_envs": 1, "rollout_steps": 8, "warmup_steps": 16, "update_every_steps": 4, "batch_size": 8}
    small = {"steps": 24, "replay_capacity": 100, "hidden": (32,), "env_kwargs": {"pixels": True}}
    task = "dm_control/cartpole-swingup-v0"
    run = assert_learns_from_pixels(continuous_viewer, task, "dm-control-pixels", **few_updates | small)
    assert run.agent.settings.frame_stack == 3
