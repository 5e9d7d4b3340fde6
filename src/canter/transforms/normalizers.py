"""Keeps an agent's statistics of observations and rewards up to date with the storage."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.arrays import Array
from canter.core.ranks import on_any_rank
from canter.experience.batches import CHANNELS
from canter.experience.experience import Experience
from canter.experience.storage import Storage, by_stream
from canter.experience.teams import without_absent
from canter.experience.transform import Pipeline, Transform
from canter.transforms.context import Context
from canter.transforms.hindsight import ACHIEVED, DESIRED

_MEASURE_EVERY_ROWS = 512  # Statistics move slowly, and are cheaper in bulk.


class Normalizers:
    """Rewards are measured before learning, and observations after it, so that PPO's first probability ratio is 1."""

    def __init__(self, context: Context, pipeline: Pipeline, transforms: Sequence[Transform]) -> None:
        """It comes after all `transforms`, since the scale must fit the rewards that they give."""
        agent, storage = context.agent, context.storage
        self._agent, self._storage, self._spec, self._pipeline = agent, storage, context.spec, pipeline
        self._other_modules = [module for each in transforms for module in each.modules()]
        self._goals_change = any(each.changes_goals for each in transforms)
        self._measured = 0  # Rows before this one are in the statistics.
        self._measure_every = min(_MEASURE_EVERY_ROWS, storage.capacity // 4)
        self._put_off: Array | None = None  # Rows whose observations are measured after learning.
        self._discounted_sums = np.zeros(context.streams)
        self._scale_is_known = not agent.given_settings.normalize_reward

    def before_learning(self, experience: Experience) -> None:
        storage, self._put_off = self._storage, None
        # While there are few rows, each doubling of them is worth measuring.
        has_enough = storage.stop - self._measured >= min(self._measured, self._measure_every)
        if not on_any_rank(has_enough or self._has_first_reward()):
            return
        rows, self._measured = storage.held(self._measured), storage.stop
        if self._agent.obs_statistics.empty:  # Raw units would wreck the first updates.
            self._measure_observations(rows)
        else:
            self._put_off = rows
        experience.return_range = self._measure_rewards(rows)

    @property
    def rows_to_spare(self) -> int:
        """How many more may come before `before_learning` has something to do."""
        waiting = self._storage.stop - self._measured
        return min(self._measured, self._measure_every) - waiting - 1 if self._scale_is_known else 0

    def measure(self, data: Storage) -> None:
        """Takes in the logged data that a run has beside its own steps, before any of those."""
        measurer = copy.copy(self)
        measurer._storage, measurer._discounted_sums = data, np.zeros(1)
        measurer._pipeline = self._pipeline.over(data, dataclasses.replace(self._spec, mirror=None))
        measurer._measure_observations(rows := data.held(0))
        measurer._measure_rewards(rows)

    def after_learning(self) -> None:
        if self._put_off is not None:
            self._measure_observations(self._put_off)

    def _has_first_reward(self) -> bool:
        """A rare first reward must set the scale before it is learned from."""
        self._scale_is_known = self._scale_is_known or bool(self._agent.reward_scale.peak > 0)
        if self._scale_is_known:
            return False
        return bool(self._storage.take("reward", np.arange(self._measured, self._storage.stop)).any())

    def _measure_observations(self, rows: Array) -> None:
        agent, statistics = self._agent, self._agent.obs_statistics
        rows = without_absent(self._storage, rows)
        if statistics.names and on_any_rank(len(rows) > 0):
            leaves = {name: self._storage.take(f"obs/{name}", rows) for name in statistics.reads}
            if DESIRED in leaves and self._goals_change:
                # Achieved goals get shown as desired ones, and would be outliers if those lie in a narrower range.
                leaves[DESIRED] = np.concatenate([leaves[DESIRED], self._storage.take(f"obs/{ACHIEVED}", rows)])
            statistics.absorb(leaves, (*agent.modules(), *self._other_modules), not agent.given_settings.clip_obs)

    def _measure_rewards(self, rows: Array) -> tuple[float, float]:
        """Gives the extremes of these rows' running discounted sums, in a batch's units of reward."""
        sums = self._running_sums(rows)
        if len(sums) and self._agent.given_settings.normalize_reward:
            self._agent.reward_scale.absorb(sums)
        self._spec.divisor.fill_(divisor := float(self._agent.reward_scale.divisor))
        return (sums.min().item() / divisor, sums.max().item() / divisor) if len(sums) else (0.0, 0.0)

    def _running_sums(self, rows: Array) -> Array:
        storage, running = self._storage, self._discounted_sums
        streams, firsts, rewards = (storage.take(name, rows) for name in ("stream", "first", "reward"))
        self._spec.clip_in_place(rewards)
        if self._pipeline.shapes_rewards:
            sources = storage.frames(storage.previous(rows), self._spec.frames)
            whole = ~firsts & (sources[:, 0] >= storage.start)
            rewards[whole] = self._pipeline.rewards(rows[whole])
        for name, price in self._spec.prices.items():
            rewards -= price.item() * storage.take(CHANNELS + name, rows)
        discounts = np.full(len(rows), self._spec.gamma)
        if "elapsed" in storage.columns:
            discounts **= storage.take("elapsed", rows)
        order = by_stream(streams)
        streams, is_step = streams[order], ~firsts[order]
        sums, factors = rewards[order].astype(np.float64) * is_step, discounts[order] * is_step
        begins = np.diff(streams, prepend=-1) > 0  # Where a stream's rows do, and its sum goes on from the last call.
        sums[begins] += factors[begins] * running[streams[begins]]
        factors[begins], reach = 0, 1
        while factors.any():  # Each pass doubles how far back every sum has looked.
            sums[reach:] += factors[reach:] * sums[:-reach]
            factors[reach:] = factors[reach:] * factors[:-reach]
            reach *= 2
        running[streams] = sums  # Of each, the last stays.
        return np.asarray(sums[is_step])

    def state_dict(self) -> dict[str, Any]:
        return {
            "measured": self._measured,
            "discounted_sums": np.array(self._discounted_sums),
            "reward_divisor": self._spec.divisor.item(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._measured, self._discounted_sums = state["measured"], np.array(state["discounted_sums"])
        self._spec.divisor.fill_(state["reward_divisor"])
