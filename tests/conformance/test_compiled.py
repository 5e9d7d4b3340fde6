"""The fast path is taken, all of it, and computes what eager code does."""

import numpy as np
import pytest
from outcomes import final_state, no_stray_warnings

import canter

pytestmark = no_stray_warnings


class Witness(canter.Callback):
    def __init__(self):
        self.updates = []

    def on_update(self, training, metrics):
        self.updates.append(metrics)

    def on_end(self, training):
        self.accelerator = training.engine.accelerator


@pytest.mark.parametrize("features", ["vectors", "everything"])
def test_compiled_agrees_with_eager(subject, features):
    assert_compiled_agrees_with_eager(subject, features)


def test_options_compile_and_agree_with_eager(variant):
    assert_compiled_agrees_with_eager(variant, "vectors")


def assert_compiled_agrees_with_eager(subject, features):
    def train(compile_):
        witness = Witness()
        settings = {"compile": compile_, "callbacks": [witness], "steps": 96, "lr": 1e-3, "eval_every_steps": 0}
        if features == "everything":
            return subject.train_with_everything(**settings), witness
        return subject.train(subject.recall(nested=False, masked=False), **settings), witness

    (eager, slow), (compiled, fast) = train("off"), train("on")

    programs, own_methods = fast.accelerator.programs, f"{type(compiled.agent).__name__}."
    assert slow.accelerator is None
    assert "Actor.step" in [program.name for program in programs]
    assert any(program.name.startswith(own_methods) for program in programs)

    assert len(slow.updates) > 1
    for expected, found in zip(slow.updates, fast.updates, strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    np.testing.assert_allclose(compiled.episodes, eager.episodes, atol=1e-4)
    expected = final_state(eager.path)
    for name, found in final_state(compiled.path).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-3, atol=2e-4, err_msg=name)
