"""What a tensor environment gets wrong is named, in one long compiled call as in a single eager step."""

import re
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from in_tensors import Corridor

import canter
from canter.core.errors import EnvError
from canter.envs.diagnosis import diagnose
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions

QUICK = {"num_envs": 3, "steps": 600, "hidden": (4,), "eval_every_steps": 0, "progress": False}


class Clockwork(canter.TensorEnv):
    """Its state is each copy's number and the time. It goes wrong in copy 1 at its 50th step, as `fault` says."""

    observation_space = spaces.Dict(x=spaces.Box(-99, 99, (2,)), kind=spaces.Discrete(3))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=""):
        self.fault = fault

    def broken(self, state, fault):
        return (state[:, 0] == 1) & (state[:, 1] == 50) & (self.fault == fault)

    def reset(self, count, random):
        return torch.stack([torch.arange(count), torch.zeros(count)], -1)

    def step(self, state, action, random):
        state = state + torch.tensor([0.0, 1.0])
        cost = torch.where(self.broken(state, "info"), torch.inf, 0)
        return state, torch.where(self.broken(state, "reward"), torch.nan, 1), False, {"cost": cost}

    def observe(self, state):
        return {"x": state / ~self.broken(state, "obs")[:, None], "kind": 3 * self.broken(state, "category")}

    def mask(self, state):
        return ~self.broken(state, "mask")[:, None].expand(-1, 2)


MESSAGES = {
    "reward": "the reward is NaN",
    "obs": "observation 'x' holds inf",
    "category": "observation 'kind' holds 3",
    "mask": "the action mask is all false",
    "info": r"info\['cost'\] holds inf",
}


@pytest.mark.parametrize(("fault", "compile"), [*((fault, "off") for fault in MESSAGES), ("reward", "on")])
def test_a_bad_value_is_named_with_its_copy_and_step_before_any_update_has_it(fault, compile):
    settings = QUICK | {"warmup_steps": 9, "update_every_steps": 3, "n_step": 1, "replay_newest": 0, "batch_size": 64}
    with pytest.raises(EnvError, match=f"Environment 1, at step 150: {MESSAGES[fault]}"):
        canter.train("dqn", Clockwork(fault), info_keys=("cost",), compile=compile, **settings)


def changed(**methods):
    return type("Changed", (Clockwork,), methods)


def returning(function):
    return changed(step=lambda self, state, action, random: function(state))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (returning(lambda state: (state, state[:, :1], False)), r"step.*reward has shape \(3, 1\).*need \(3,\)"),
        (returning(lambda state: (state, 0.0, state[:, 0])), "terminated has dtype torch.float32"),
        (returning(lambda state: (state, 0.0, False, False, {})), "returned 5 values.*max_episode_steps"),
        (returning(lambda state: (state.double(), 0.0, False)), "state is torch.float64.*was torch.float32"),
        (returning(lambda state: ({"x": state}, 0.0, False)), "changed the structure of the state"),
        (changed(reset=lambda self, count, random: {"time": 0}, mask=None), r"state\['time'\] is a int"),
        (changed(observe=lambda self, state: {"x": state[0], "kind": state[:, 0]}), r"'x' has shape \(2,\)"),
        (changed(mask=lambda self, state: state[:, :1] >= 0), r"action mask has shape \(3, 1\)"),
        (changed(max_episode_steps=2.5), "max_episode_steps is 2.5"),
        (changed(action_space=None), "has no action_space"),
    ],
)
def test_a_wrong_structure_is_named_at_the_start(env, message, tmp_path):
    with pytest.raises(EnvError, match=message):
        canter.train("ppo", env, **QUICK)
    assert not list(tmp_path.glob("runs/*"))


def test_a_state_whose_structure_changes_later_is_named_with_its_step():
    def step(self, state, action, random):
        return state + torch.tensor([0.0, 1.0]) if state[0, 1] < 4 else (state, state), 0.0, False

    with pytest.raises(EnvError, match=r"at step 15: step\(\) changed the structure of the state"):
        canter.train("ppo", changed(step=step), **QUICK)


class Reading(Clockwork):
    def mask(self, state):
        return torch.ones(len(state), 2) if state.sum().item() >= 0 else None  # This line.


def test_check_says_whether_it_compiles_and_if_not_at_which_line():
    good, slow = (diagnose(EnvFactory(env), EnvOptions(), seconds=0.1) for env in (Corridor, Reading))
    assert (good.compiles, good.resumes_exactly, good.faults, good.warnings) == (True, True, [], [])
    assert (slow.compiles, slow.faults) == (False, [])
    file, line = re.search(r"See (.*):(\d+)", " ".join(slow.warnings)).groups()
    assert Path(file).read_text().splitlines()[int(line) - 1].endswith("# This line.")


def test_check_names_noise_that_does_not_come_from_random():
    noisy = returning(lambda state: (state, torch.rand(len(state)), False))
    assert "It leaves rand to PyTorch" in " ".join(diagnose(EnvFactory(noisy), EnvOptions(), seconds=0.1).warnings)


def test_check_finds_a_fault_that_one_copy_would_hide():
    summing = returning(lambda state: (state, state.sum(0)[:1], False))
    assert "reward has shape (1,)" in diagnose(EnvFactory(summing), EnvOptions(), seconds=0.1).faults[0]


def test_asynchronous_is_refused():
    with pytest.raises(canter.CanterError, match="asynchronous cannot apply to a TensorEnv"):
        canter.train("dqn", Clockwork, asynchronous=True, **QUICK)


def test_an_index_beyond_a_table_is_the_environments_fault_in_a_long_call_too():
    def step(self, state, action, random):
        return state + torch.tensor([0.0, 1.0]), self.table[state[:, 1].long()], False

    with pytest.raises(IndexError) as caught:
        canter.train("ppo", changed(step=step, table=torch.ones(49)), compile="on", **QUICK)
    assert caught.value.__notes__ == ["The environment, at step 150: raised by step()."]
