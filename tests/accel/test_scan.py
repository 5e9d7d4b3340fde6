from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn

import canter
from canter.accel import Accelerator
from canter.core.random import Random


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.visits = function, nn.Parameter(torch.full((3,), 0.5)), torch.zeros(())

    @canter.tensor_only
    def run(self, x, random):
        return self.function(self, x, random)


def both_ways(function, steps=6):
    """Checks two calls, so that noise and state must have moved on alike."""
    x, results, accelerator = torch.arange(3.0 * steps).view(steps, 3) / 10, [], Accelerator()
    for engine in (accelerator, nullcontext()):
        module, random = Holder(function), Random(0)
        with engine:
            results.append([module.run(x, random), module.run(x + 1, random), module.visits, random.normal((1,))])
    torch.testing.assert_close(*results)
    return accelerator


def test_a_discounted_sum_worked_by_hand():
    def step(later, reward):
        return (now := reward + 0.5 * later), now

    first, sums = canter.scan(step, torch.tensor(8.0), torch.tensor([1.0, 2.0, 4.0]), reverse=True)
    assert (first.item(), sums.tolist()) == (4.0, [4.0, 6.0, 8.0])


@pytest.mark.parametrize("reverse", [False, True])
def test_nested_state_and_noise_compile_to_one_loop(reverse):
    @torch.no_grad()
    def walk(module, x, random):
        def step(state, given):
            left, right = state["pair"]
            moved = left * module.weight + random.normal((3,)) + given["x"] * torch.tensor([1.0, 2.0, 3.0])
            heads = random.uniform((2,)) < random.uniform(())
            random.normal((5,))  # Unused, and drawn all the same.
            following = {"count": state["count"] + heads.sum(), "pair": Pair(right, moved)}
            return following, {"heads": heads, "before": left, "moved": moved}

        start = {"pair": Pair(x[0], random.normal((3,))), "count": torch.zeros((), dtype=torch.int64)}
        return canter.scan(step, start, {"x": x}, reverse), random.uniform((2,))

    short, long = (both_ways(walk, steps).programs[0] for steps in (4, 40))
    assert (short.operations, short.left_to_pytorch) == (long.operations, [])


def test_a_number_of_steps_takes_the_place_of_inputs():
    def double(module, x, random):
        return canter.scan(lambda state, _: (2 * state, None), x[0], 10)

    assert both_ways(double).programs[0].operations < 5
    assert double(None, torch.ones(1, 1), None) == (1024, None)


def with_gradients(module, x, random):
    last, _ = canter.scan(lambda state, now: ((state * module.weight + now).tanh(), None), x[0], x)
    return torch.autograd.grad(last.sum(), module.weight)


def with_a_counter(module, x, random):
    return canter.scan(lambda state, now: (state + module.visits.add_(1), random.normal((1,))), x[0], x)


def with_one_inside(module, x, random):
    def step(state, now):
        return canter.scan(lambda inner, each: (inner + each * random.uniform(()), inner), state, now)

    return canter.scan(step, x[0, 0], x)


def iterating(module, x, random):
    factors = iter([1, 1, 1, 2, 1, 1])
    return canter.scan(lambda state, now: (state + next(factors) * now, None), x[0], x)


@pytest.mark.parametrize("function", [with_gradients, with_a_counter, with_one_inside, iterating])
def test_what_one_loop_cannot_do_is_unrolled(function):
    assert len(both_ways(function).programs) == 1


def appending(module, x, random):
    seen = []
    canter.scan(lambda state, now: (state, seen.append(now)), x[0], x)
    return len(seen) * x


def counting(module, x, random):
    clock = SimpleNamespace(ticks=[0])

    def tick():
        clock.ticks[0] += 1
        return clock.ticks[0]

    return canter.scan(lambda state, now: (2 * state if tick() % 4 == 0 else state + now, None), x[0], x)


@pytest.mark.parametrize("function", [appending, counting])
def test_a_step_with_side_effects_runs_eagerly(function):
    with pytest.warns(canter.CanterWarning, match="scan"):
        assert not both_ways(function).programs


@pytest.mark.parametrize(
    ("step", "state", "inputs", "message"),
    [
        (lambda state, _: (state.double(), None), torch.zeros(1), 2, "keep the structure"),
        (lambda state, _: (state, None), {"time": 0}, 2, r"state\['time'\] is 0"),
        (lambda state, _: (state, None), torch.zeros(1), (torch.zeros(2), torch.zeros(3)), r"have \[2, 3\]"),
    ],
)
def test_bad_arguments_are_named(step, state, inputs, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.scan(step, state, inputs)
