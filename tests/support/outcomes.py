"""Stopping runs, and comparing what they leave."""

from pathlib import Path

import numpy as np
import pytest

import canter
from canter.runs.checkpoints import Checkpoints
from canter.runs.policy_file import PolicyFile

no_stray_warnings = pytest.mark.filterwarnings("error::canter.CanterWarning")


class StopAt(canter.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, training):
        if training.step >= self.step:
            training.stop()


def final_state(folder):
    """Weights, targets, optimisers and normalisers, as the last checkpoint has them."""
    return Checkpoints(Path(folder, "checkpoints")).peek()["agent"]


def checkpoint_steps(folder):
    return Checkpoints(Path(folder, "checkpoints")).steps()


def stored_policy(folder, name="policy"):
    return PolicyFile.read(Path(folder, f"{name}.safetensors"))


def differing(first, second):
    """The names of the arrays that are not the same, bit for bit."""
    assert first.keys() == second.keys()
    return [name for name in first if np.asarray(first[name]).tobytes() != np.asarray(second[name]).tobytes()]


def assert_same_run(first, second, logs=("episodes.csv", "metrics.csv")):
    assert differing(final_state(first), final_state(second)) == []
    assert differing(stored_policy(first).weights, stored_policy(second).weights) == []
    for name in logs:
        assert Path(first, name).read_text() == Path(second, name).read_text(), name


def snapshot(folder):
    """The contents and the time of each of a run's visible files."""
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
