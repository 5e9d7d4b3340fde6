import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from canter.core.errors import EnvError
from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions
from canter.envs.stepping.writer import StepWriter

SPACE = Dict(
    price=Box(-np.inf, np.inf, (3,), np.float64),
    level=Box(0, 9, ()),
    day=Discrete(7, start=1),
    grid=MultiDiscrete([2, 3]),
    open=MultiBinary(2),
    view=Box(0, 255, (8, 8), np.uint8),
)
OBS = {"price": np.ones(3), "level": 2, "day": 1, "grid": [1, 2], "open": [0, 1], "view": np.zeros((8, 8), np.uint8)}
INFO = {"action_mask": np.int8([0, 1]), "cost": 3}
STEP = {"obs": OBS, "reward": 1.0, "terminated": False, "truncated": False, "info": INFO}


def new_reader(masked=True):
    options = EnvOptions(info_keys=("cost",))
    return StepWriter(Codec.from_spaces(SPACE, Discrete(2), options, masked), 3, options)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": OBS | {"price": np.array([0, np.nan, 0])}}, r"'price' holds NaN at \[1\]"),
        ({"obs": OBS | {"price": [0, 0, -np.inf]}}, r"'price' holds -inf at \[2\]"),
        ({"obs": OBS | {"price": np.full(3, 1e39)}}, "'price' holds .* small enough for float32"),
        ({"obs": OBS | {"level": np.array(np.nan)}}, "'level' holds NaN"),
        ({"obs": OBS | {"price": np.ones(1)}}, r"'price' has shape \(1,\), but its space declares \(3,\)"),
        ({"obs": OBS | {"price": np.ones((1, 3))}}, r"'price' has shape \(1, 3\)"),
        ({"obs": OBS | {"price": 1.0}}, r"'price' has shape \(\)"),
        ({"obs": OBS | {"price": None}}, "'price' is None"),
        ({"obs": OBS | {"price": np.array(["1", "2", "3"])}}, "'price' .* not numeric"),
        ({"obs": OBS | {"price": [1, [2, 3], 4]}}, "'price' is not a regular array"),
        ({"obs": OBS | {"day": 0}}, "'day' holds 0"),
        ({"obs": OBS | {"day": 8}}, "'day' holds 8"),
        ({"obs": OBS | {"day": 1.5}}, "'day' holds 1.5"),
        ({"obs": OBS | {"grid": np.array([2, 2])}}, r"'grid' holds 2 at \[0\]"),
        ({"obs": OBS | {"open": np.int8([0, -1])}}, "'open' holds -1"),
        ({"obs": OBS | {"view": np.full((8, 8), 0.5)}}, "'view' holds 0.5"),
        ({"obs": OBS | {"view": np.full((8, 8), 256)}}, "'view' holds 256"),
        ({"obs": {key: OBS[key] for key in OBS if key != "day"}}, "'day' is missing"),
        ({"obs": np.zeros(3)}, "is missing: found a ndarray"),
        ({"reward": float("nan")}, "reward is NaN"),
        ({"reward": np.float32("inf")}, "reward is inf"),
        ({"reward": np.ones(2)}, r"reward has shape \(2,\)"),
        ({"reward": None}, "reward is None"),
        ({"terminated": np.zeros(2, bool)}, "terminated is array"),
        ({"truncated": {}}, "truncated is {}"),
        ({"info": []}, r"info is \[\]"),
        ({"info": INFO | {"action_mask": [0, 0]}}, "mask is all false"),
        ({"info": INFO | {"action_mask": [0, 0]}, "truncated": True}, "mask is all false"),
        ({"info": {"cost": 3}}, "mask .* is missing"),
        ({"info": {"action_mask": [1, 1], "costs": 3}}, r"info\['cost'\] is missing.*Did you mean 'costs'"),
        ({"info": INFO | {"cost": np.nan}}, r"info\['cost'\] holds NaN"),
        ({"info": INFO | {"cost": [1, 2]}}, r"info\['cost'\] has shape \(2,\)"),
    ],
)
def test_a_fault_names_the_field_the_environment_and_the_step(change, message):
    writer = new_reader()
    writer.write_step(2, **STEP)
    with pytest.raises(EnvError, match=f"^Environment 2, at step 2: .*{message}"):
        writer.write_step(2, **STEP | change)
    writer.write_step(0, **STEP)


def test_a_fault_at_a_reset_says_so():
    with pytest.raises(EnvError, match="Environment 1, at the reset after step 0: observation 'price' holds NaN"):
        new_reader().write_reset(1, OBS | {"price": np.full(3, np.nan)}, INFO)


def test_a_mask_that_the_reset_lacked_is_not_silently_ignored():
    with pytest.raises(EnvError, match=r"Return it from reset\(\) too"):
        new_reader(masked=False).write_step(0, **STEP)


def test_a_choice_that_had_a_mask_is_not_freed_by_leaving_its_key_out():
    actions = Dict(move=Discrete(2), tool=Discrete(2), wave=Discrete(2))
    writer = StepWriter(Codec.from_spaces(Discrete(1), actions, EnvOptions(), masked=True), 1, EnvOptions())
    for tool in ([0, 1], None):
        writer.write_reset(0, 0, {}, mask={"move": [1, 0], "tool": tool})
    assert writer.time_step.mask[0].tolist() == [1, 0, 1, 1, 1, 1]
    with pytest.raises(EnvError, match="lacks 'tool'"):
        writer.write_reset(0, 0, {}, mask={"move": [1, 0]})


@pytest.mark.parametrize("reward", [2, np.array(2.0), np.float32(2), np.array([2]), np.uint8(2)])
def test_lists_integers_and_arrays_without_axes_just_work(reward):
    writer = new_reader()
    obs = OBS | {"price": [1, 2, 3], "level": np.array(4), "day": np.array(7), "open": (True, False)}
    writer.write_step(1, obs, reward, 0, np.array(True), INFO)
    time_step = writer.time_step
    row = {name: time_step.obs[name][1].tolist() for name in ("price", "level", "day", "grid", "open")}
    assert row == {"price": [1, 2, 3], "level": 4, "day": 7, "grid": [1, 2], "open": [1, 0]}
    assert time_step.reward.tolist() == [0, 2, 0]
    assert (time_step.terminated[1], time_step.truncated[1], time_step.info["cost"][1]) == (False, True, 3)


@pytest.mark.parametrize("info", [{"cost": 1}, {"cost": 1, "action_mask": [0, 0]}])
def test_a_termination_needs_no_mask_and_outranks_a_truncation(info):
    writer = new_reader()
    writer.write_step(0, OBS, 1.0, True, True, info)
    assert writer.time_step.mask[0].all()
    assert (writer.time_step.terminated[0], writer.time_step.truncated[0]) == (True, False)


def test_a_reset_clears_the_step_before_it():
    writer = new_reader()
    writer.write_step(0, **STEP | {"truncated": True})
    writer.write_reset(0, OBS, INFO, mask=[1, 0])
    time_step = writer.time_step
    assert (time_step.first[0], time_step.reward[0], time_step.truncated[0], time_step.info["cost"][0]) == (
        True,
        0,
        False,
        0,
    )
    assert time_step.mask[0].tolist() == [True, False]


@pytest.mark.parametrize("size", [3, 3000])
def test_the_largest_finite_values_pass_and_one_nan_among_them_does_not(size):
    writer = StepWriter(
        Codec.from_spaces(Box(-np.inf, np.inf, (size,)), Discrete(2), EnvOptions(), False), 1, EnvOptions()
    )
    obs = np.full(size, np.finfo(np.float32).max)
    writer.write_reset(0, obs, {})
    obs[-1] = np.nan
    with pytest.raises(EnvError, match=rf"NaN at \[{size - 1}\]"):
        writer.write_reset(0, obs, {})
