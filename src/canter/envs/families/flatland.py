"""Flatland's trains as a PettingZoo environment, in which a train is asked only where it has a choice."""

import functools
import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from flatland.core.env_observation_builder import DummyObservationBuilder
from flatland.envs.agent_utils import virtual_configuration
from flatland.envs.line_generators import sparse_line_generator
from flatland.envs.malfunction_generators import MalfunctionParameters, ParamMalfunctionGen
from flatland.envs.observations import Node, TreeObsForRailEnv
from flatland.envs.predictions import ShortestPathPredictorForRailEnv
from flatland.envs.rail_env import RailEnv
from flatland.envs.rail_generators import sparse_rail_generator
from flatland.envs.step_utils.states import TrainState
from gymnasium import spaces
from pettingzoo import ParallelEnv

from canter.core.arrays import Array
from canter.core.errors import SettingError

LEFT, FORWARD, RIGHT, STOP = 1, 2, 3, 4  # Flatland's numbers. Its 0, "as before", is never offered.
_PLAIN_TRACK_TRANSITIONS = 2

NODE_FEATURES = 14
_BRANCHES = "LFR"  # Flatland files the way back from a dead end under F, so its B is always empty.
_NEAR_CELLS, _MANY_TRAINS, _PREDICTED_STEPS = 10, 4, 30


def sparse_map(
    trains: int = 5, width: int = 30, height: int = 30, cities: int = 2, breakdown_rate: float = 0.0
) -> RailEnv:
    """Cities joined by at most two tracks, drawn anew at each reset. A breakdown lasts 20 to 50 steps."""
    return RailEnv(
        width=width,
        height=height,
        number_of_agents=trains,
        rail_generator=sparse_rail_generator(max_num_cities=cities, max_rails_between_cities=2),
        line_generator=sparse_line_generator(),
        malfunction_generator=ParamMalfunctionGen(MalfunctionParameters(breakdown_rate, 20, 50))
        if breakdown_rate
        else None,
        obs_builder_object=DummyObservationBuilder(),
    )


@contextmanager
def _without_side_effects() -> Iterator[None]:
    """Flatland seeds Python's generator whenever it seeds its own, and warns each time it places cities on a grid."""
    state = random.getstate()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Could not set all required cities|.*Changing to Grid mode")
            yield
    finally:
        random.setstate(state)


class Flatland(ParallelEnv):  # type: ignore[misc]
    """A train earns 1 when it arrives, and -1 when it is deadlocked. Either ends its episode.

    `make_rail(**kwargs)` builds the `RailEnv`. Between its decisions a train drives on, and keeps its last observation.
    Its `info` has `is_success` and `deadlocked`.
    """

    metadata = {"name": "flatland", "render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        make_rail: Callable[..., RailEnv] = sparse_map,
        depth: int = 2,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if depth not in range(1, 6):
            raise SettingError(f"env_kwargs has depth={depth!r}: a tree is 1 to 5 switches deep.")
        self._make_rail = functools.partial(make_rail, **kwargs)
        self._trees, self.render_mode = RailTrees(depth), render_mode
        with _without_side_effects():
            self.rail_env = self._make_rail()
        self._handles = {f"train_{handle}": handle for handle in range(self.rail_env.number_of_agents)}
        self.possible_agents, self.agents = list(self._handles), list(self._handles)
        self._spaces = spaces.Box(0, 1, (self._trees.size,), np.float32), spaces.Discrete(STOP + 1)
        self._seeds = np.random.default_rng()
        self._obs: dict[str, Array] = {}
        self._renderer: Any = None

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._spaces[0]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Array], dict[str, Any]]:
        if seed is not None:
            self._seeds = np.random.default_rng(seed)
        with _without_side_effects():
            # A new one, since a used one keeps the draws of its breakdowns through a seeded reset.
            self.rail_env, self._renderer = self._make_rail(), None
            try:
                self.rail_env.reset(random_seed=int(self._seeds.integers(2**31)))
            except ValueError as error:
                raise SettingError(f"Flatland cannot draw this map ({error}). Raise its width and height.") from error
        self._trees.reset(self.rail_env)
        self.agents = list(self.possible_agents)
        return self._observe(self.agents), {name: self._info(name) for name in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        present = self.agents
        moves = {
            self._handles[name]: int(actions[name]) if self._has_choice(name) else self._onward(name)
            for name in present
        }
        out_of_time = self.rail_env.step(moves)[2]["__all__"]
        deadlocked = self._deadlocked()
        arrived = {name: self._train(name).state == TrainState.DONE for name in present}
        rewards = {name: float(arrived[name]) - (self._handles[name] in deadlocked) for name in present}
        terminated = {name: reward != 0 for name, reward in rewards.items()}
        truncated = {name: out_of_time and not terminated[name] for name in present}
        self.agents = [name for name in present if not (terminated[name] or truncated[name])]
        infos = {name: self._info(name) for name in present}
        for name in set(present) - set(self.agents):
            infos[name] |= {"is_success": arrived[name], "deadlocked": rewards[name] < 0}
        obs = self._observe([name for name in present if infos[name]["action_required"] or truncated[name]])
        return {name: obs[name] for name in present}, rewards, terminated, truncated, infos

    def shortest_path_action(self, agent: str) -> int:
        """The move that would bring the train to its target soonest, if it were alone."""
        distance = self.rail_env.distance_map.get()[self._handles[agent]]
        ways = self._ways(agent)
        return min(ways, key=lambda move: distance[*ways[move][0], ways[move][1]])

    def render(self) -> Array:
        from flatland.utils.rendertools import RenderTool

        self._renderer = self._renderer or RenderTool(self.rail_env, gl="PILSVG")
        self._renderer.render_env(show=False, show_observations=False)
        return np.asarray(self._renderer.get_image())[..., :3]

    def _train(self, name: str) -> Any:
        return self.rail_env.agents[self._handles[name]]

    def _observe(self, names: list[str]) -> dict[str, Array]:
        trees = self._trees.observe([self._handles[name] for name in names])
        self._obs = self._obs | dict(zip(names, trees, strict=True))
        return self._obs

    def _info(self, name: str) -> dict[str, Any]:
        mask = np.zeros(STOP + 1, np.int8)
        mask[[*self._ways(name), STOP]] = 1
        return {"action_required": name in self.agents and self._has_choice(name), "action_mask": mask}

    def _ways(self, name: str) -> dict[int, Any]:
        """For each move that leads out of the train's cell, the cell and heading that it leads to."""
        if self._train(name).state == TrainState.DONE:
            return {}
        place = virtual_configuration(self._train(name))
        successors = self.rail_env.rail.get_successor_configurations(place)
        if len(successors) == 1:  # A curve or a dead end is taken by going forward.
            return {FORWARD: next(iter(successors))}
        return dict(
            sorted((FORWARD + (heading - place[1] + 1) % 4 - 1, (cell, heading)) for cell, heading in successors)
        )

    def _onward(self, name: str) -> int:
        ways = self._ways(name)
        return FORWARD if FORWARD in ways else next(iter(ways))

    def _has_choice(self, name: str) -> bool:
        """When to depart, which branch to take, and whether to wait before a switch or a crossing."""
        train = self._train(name)
        if train.malfunction_handler.in_malfunction:
            return False
        if not train.state.is_on_map_state():
            return train.state in (TrainState.READY_TO_DEPART, TrainState.MALFUNCTION_OFF_MAP)
        if not train.speed_counter.is_cell_exit(train.speed_counter.max_speed):
            return False
        (cell, _), *other_ways = self._ways(name).values()
        return bool(other_ways) or self.rail_env.rail.get_full_transitions(*cell).bit_count() > _PLAIN_TRACK_TRANSITIONS

    def _deadlocked(self) -> set[int]:
        """The largest set of trains whose every way on is held by another of them."""
        stuck = {train.handle: train.current_configuration for train in self.rail_env.agents}
        stuck = {handle: place for handle, place in stuck.items() if place is not None}
        successors = self.rail_env.rail.get_successor_configurations
        while True:
            held = {cell for cell, _ in stuck.values()}
            still = {
                handle: place for handle, place in stuck.items() if all(cell in held for cell, _ in successors(place))
            }
            if len(still) == len(stuck):
                return set(stuck)
            stuck = still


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
