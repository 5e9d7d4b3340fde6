"""Metrics of any agent's networks, measured on its newest experience and apart from its updates."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.random import Random
from canter.core.records import Obs
from canter.experience.batches import BatchSpec, ObsBuffer
from canter.experience.storage import Storage
from canter.nets.layers import ACTIVATIONS, evaluating
from canter.nets.optimizers import SGD
from canter.policies.verification import undisturbed
from canter.state.tracked import tracked

NEWEST_ROWS = 2048
_WINDOWS, _WINDOW_STEPS = 64, 32
_MOST_BYTES = 2**21
_MOST_STEPS_APART, _MOST_UPDATES_APART = 40_000, 5_000
_SATURATED = 0.99  # Of a tanh.
_ACTIVATIONS = tuple(ACTIVATIONS.values())


def is_due(last_step: int, step: int, updates: int) -> bool:
    """Between two rows of metrics. At first each is measured, and then so few that it costs a small network 0.5%."""
    period = min(2 ** step.bit_length() // 4, _MOST_STEPS_APART, _MOST_UPDATES_APART * step // max(updates, 1))
    return step // max(period, 1) > last_step // max(period, 1)


class Diagnostics:
    """It changes nothing and draws from none of the run's generators, so a run learns the same without it.

    What cannot be measured is left out: there may be no experience yet, and the user's agent may refuse a batch.
    """

    def __init__(self, agent: Agent, storage: Storage, learns_stored_rewards: bool, device: str) -> None:
        self._agent, self._storage, settings = agent, storage, agent.given_settings
        self._spec = BatchSpec(settings.gamma, settings.frame_stack, clip_reward=settings.clip_reward, device=device)
        self._spec.pointed_set = agent.spaces.pointed_set
        obs_bytes = settings.frame_stack * storage.row_bytes
        self._window_count = int(np.clip(_MOST_BYTES // obs_bytes, 8, _WINDOWS))
        self.learns_stored_rewards = learns_stored_rewards

    def of_networks(self) -> dict[str, float]:
        """`grad_norm`, `dead_units`, and if the agent has values, `mean_value` and `explained_variance`."""
        norms = [each.recent_grad_norm() for each in self._agent.modules() if isinstance(each, SGD)]
        found = {"grad_norm": math.hypot(*norms)} if any(norms) else {}
        with suppress(Exception), _safe_to_call(self._agent, "value", "inspect") as agent:
            obs, reward, discount = self._windows()
            with _noting_dead_units(agent) as dead:
                value = agent.value(obs)
                agent.inspect(obs)
            if dead:
                found["dead_units"] = float(np.concatenate(list(dead.values())).mean())
            if value is not None:
                values = value.double().numpy(force=True).reshape(2, -1) * float(agent.reward_scale.divisor)
                found["mean_value"] = float(values[0].mean())
                return_ = reward + discount * values[1]
                if self.learns_stored_rewards and (variance := return_.var()) > 1e-10 * np.square(return_).max():
                    found["explained_variance"] = float(1 - (return_ - values[0]).var() / variance)
        return found

    def largest_gain(self) -> float:
        """How many times a linear layer magnifies unrelated inputs, at most. A new one has about 1."""
        layers = (layer for layer in self._agent.modules() if type(layer) is nn.Linear)
        return max((float(each.weight.detach().square().sum(1).mean().sqrt()) for each in layers), default=0.0)

    def greedy_numbers(self) -> Array:
        """The numbers in some greedy actions, whose bounds count as -1 and 1. NaN without bounds. [B, D]."""
        if parts := [part for part in self._agent.spaces.parts if part.kind == "number"]:
            with suppress(Exception), undisturbed(), _safe_to_call(self._agent, "act") as agent:
                action: Any = agent.act(self._windows()[0], Random(0, device=self._spec.device), True)
                numbers = getattr(action, "action", action)[:, len(agent.spaces.choices) :].numpy(force=True)
                is_bounded = np.isfinite(np.concatenate([np.subtract(part.high, part.low) for part in parts]))
                return np.where(is_bounded, numbers, np.nan)
        return np.zeros((0, 0))

    def _windows(self) -> tuple[Obs, Array, Array]:
        """Stretches of recent episodes: the first observations and then the last, [2B]; rewards and discounts, [B]."""
        storage, spec = self._storage, self._spec
        rows = storage.arrivals(storage.stop - NEWEST_ROWS)
        rows = rows[np.argsort(storage.take("stream", rows), kind="stable")]
        sources = storage.previous(rows)
        is_held = storage.frames(sources, spec.frames)[:, 0] >= storage.start
        rows, sources = rows[is_held], sources[is_held]
        starts = np.arange(0, len(rows), -(-len(rows) // self._window_count))
        last_steps = np.append(np.flatnonzero(sources[1:] != rows[:-1]), len(rows) - 1)
        ends = np.minimum(starts + _WINDOW_STEPS - 1, last_steps[last_steps.searchsorted(starts)])
        places = starts[:, None] + np.arange(_WINDOW_STEPS)
        is_step, steps = places <= ends[:, None], rows[np.minimum(places, ends[:, None])]
        elapsed = is_step * storage.take("elapsed", steps) if "elapsed" in storage.columns else is_step
        powers = spec.gamma ** (elapsed.cumsum(1) - elapsed)
        reward = (spec.clip_in_place(storage.take("reward", steps)) * is_step * powers).sum(1)
        discount = spec.gamma ** elapsed.sum(1) * ~storage.take("terminated", rows[ends])
        buffer = ObsBuffer(storage, (2 * len(starts),), spec)
        buffer.gather(torch.from_numpy(np.concatenate([sources[starts], rows[ends]])))
        return buffer.record(), reward, discount


@contextmanager
def _safe_to_call(agent: Agent, *methods: str) -> Iterator[Agent]:
    """A pass through the user's code may change the agent, so that gets a copy."""
    layers = (layer for layer in agent.modules() if layer is not agent)
    if all(map(_is_plain, layers)) and all(_is_librarys(getattr(agent, name)) for name in methods):
        with evaluating(agent):
            yield agent
    else:
        with undisturbed(), tracked(agent).code.on_copies(), evaluating(twin := agent.clone()):
            yield twin


def _is_librarys(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("canter.", "torch."))


def _is_plain(layer: nn.Module) -> bool:
    is_altered = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return _is_librarys(type(layer)) and not is_altered


@contextmanager
def _noting_dead_units(agent: Agent) -> Iterator[dict[nn.Module, Array]]:
    """For each activation that runs in the block: which units were never positive, or of a tanh always saturated."""
    dead: dict[nn.Module, Array] = {}

    def note(layer: nn.Module, inputs: object, output: Tensor) -> None:
        values = output.float().numpy(force=True)
        samples = (0, 2, 3) if values.ndim == 4 else -2  # An ensemble's members come before the batch.
        is_idle = np.abs(values) > _SATURATED if isinstance(layer, nn.Tanh) else values <= 0
        dead[layer] = is_idle.all(samples).ravel()

    with ExitStack() as hooks, torch.no_grad():
        for layer in (layer for layer in agent.modules() if isinstance(layer, _ACTIVATIONS)):
            hooks.enter_context(layer.register_forward_hook(note))
        yield dead
