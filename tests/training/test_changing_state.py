"""Wherever state lives, whoever changes it and whenever: compiled is eager, resumed is unbroken, and loaded is live."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import restless
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from outcomes import StopAt, no_stray_warnings

import canter

pytestmark = [no_stray_warnings, pytest.mark.filterwarnings("ignore:.* runs eagerly.* keeps changing")]

STEPS, WARMUP = 40, 8
SETTINGS = {
    "steps": STEPS,
    "warmup_steps": WARMUP,
    "update_every_steps": 2,
    "batch_size": 4,
    "hidden": (4,),
    "activation": "leaky_relu",
    "lr": 0.01,
    "preset": "none",
    "progress": False,
    "eval_every_steps": 0,
}
EXAMPLES = int(os.environ.get("CHANGING_STATE_EXAMPLES", 6))


@st.composite
def change(draw):
    place = draw(st.sampled_from(list(restless.PLACES)))
    who = draw(st.sampled_from(["learn", "callback", *["environment"] * (place in restless.OUTSIDE_THE_AGENT)]))
    first, period = 2 * draw(st.integers(1, STEPS // 2 - 2)), draw(st.sampled_from([1, 6, STEPS]))
    return place, who, tuple(range(first, STEPS, period))


def fresh_program(changes):
    """As a new process would have it."""
    del sys.modules["restless"]
    program = importlib.import_module("restless")
    program.CHANGES = tuple(changes)
    return program


def train(changes, out, compile, stop=None):
    program = fresh_program(changes)
    callbacks = [program.Changing(), *[StopAt(stop)] * bool(stop)]
    return canter.train(program.Restless, program.Counting, out=out, compile=compile, callbacks=callbacks, **SETTINGS)


def scores(policy):
    return np.array([policy.inspect(obs)["scores"] for obs in np.eye(2, dtype=np.float32)])


def assert_exact(changes, stop):
    folder = Path(tempfile.mkdtemp(dir="."))
    eager = train(changes, folder / "eager", "off")
    compiled = train(changes, folder / "compiled", "on")
    live = scores(compiled.policy)
    torch.testing.assert_close(compiled.agent.state_dict(), eager.agent.state_dict(), rtol=1e-4, atol=1e-5)

    train(changes, folder / "resumed", "on", stop)
    resumed = train(changes, folder / "resumed", "on")
    torch.testing.assert_close(resumed.agent.state_dict(), compiled.agent.state_dict(), rtol=0, atol=0)

    loaded = canter.load(compiled.path, algorithm=fresh_program(changes).Restless)
    np.testing.assert_array_equal(scores(loaded), live)


@pytest.mark.parametrize(
    ("inside", "outside", "steps", "stop"),
    [
        ("learn", "learn", (14, 30), 21),
        pytest.param("callback", "callback", tuple(range(11, STEPS)), 24, marks=pytest.mark.long),
        ("callback", "environment", (26,), 31),
    ],
    ids=["twice", "at every step", "once"],
)
@pytest.mark.long(but_first=True)
def test_compiled_is_eager_resumed_is_unbroken_and_loaded_is_live(inside, outside, steps, stop):
    assert_exact(
        [(place, outside if place in restless.OUTSIDE_THE_AGENT else inside, steps) for place in restless.PLACES], stop
    )


@pytest.mark.long
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(change(), min_size=1, max_size=4), st.integers(WARMUP, STEPS - 2))
def test_the_same_holds_for_changes_drawn_at_random(changes, stop):
    assert_exact(changes, stop)
