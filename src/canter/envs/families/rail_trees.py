"""Flatland's tree observations as vectors of numbers from 0 to 1."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from flatland.envs.observations import Node, TreeObsForRailEnv
from flatland.envs.predictions import ShortestPathPredictorForRailEnv

from canter.core.arrival import Array

NODE_FEATURES = 14
_BRANCHES = "LFR"  # Flatland files the way back from a dead end under F, so its B is always empty.
_NEAR_CELLS, _MANY_TRAINS, _PREDICTED_STEPS = 10, 4, 30


class RailTrees(TreeObsForRailEnv):  # type: ignore[misc]
    """Whether the train is on the map, then the nodes depth first, with zeros for a branch that is not there."""

    def __init__(self, depth: int) -> None:
        super().__init__(depth, ShortestPathPredictorForRailEnv(_PREDICTED_STEPS))
        self.size = 1 + NODE_FEATURES * sum(len(_BRANCHES) ** level for level in range(depth + 1))
        self._wanted: list[int] = []

    def observe(self, handles: list[int]) -> list[Array]:
        """Trees cost more than the simulation, so only those that are asked for are grown."""
        self._wanted = handles
        trees = self.get_many(self.env.get_agent_handles()) if handles else {}  # All, for their predicted paths.
        return [flatten(trees[each], self.max_depth, self.env.agents[each].state.is_on_map_state()) for each in handles]

    def get(self, handle: int = 0) -> Any:
        return super().get(handle) if handle in self._wanted else None


def flatten(root: Any, depth: int, on_map: bool) -> Array:
    def walk(node: Any, levels: int) -> Iterator[float]:
        there = isinstance(node, Node)  # A missing child is a bare -inf.
        yield from _features(node, root.dist_min_to_target) if there else [0.0] * NODE_FEATURES
        for branch in _BRANCHES if levels else ():
            yield from walk(node.childs.get(branch) if there else None, levels - 1)

    return np.array([on_map, *walk(root, depth)], np.float32)


def _features(node: Any, shortest: float) -> list[float]:
    through = node.dist_to_next_branch + node.dist_min_to_target
    detour = max(0, through - shortest) if math.isfinite(through) else math.inf
    distances = (
        node.dist_own_target_encountered,
        node.dist_other_target_encountered,
        node.dist_other_agent_encountered,
        node.dist_potential_conflict,
        node.dist_unusable_switch,
        node.dist_to_next_branch,
        node.dist_min_to_target,
        detour,
    )
    counts = (node.num_agents_same_direction, node.num_agents_opposite_direction, node.num_agents_ready_to_depart)
    return [
        1.0,
        *map(_nearness, distances),
        *(min(count / _MANY_TRAINS, 1) for count in counts),
        1 - _nearness(node.num_agents_malfunctioning),  # Despite its name, the steps that a breakdown still lasts.
        float(node.speed_min_fractional),
    ]


def _nearness(cells: float) -> float:
    """1 here, and 0 for what is nowhere, which Flatland writes as infinitely far."""
    return _NEAR_CELLS / (_NEAR_CELLS + cells)
