"""One vector environment whose slots the runs of a seed batch share, and each run's share of it as a source."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from canter.core.arrays import Array, copier
from canter.core.errors import CanterError, EnvError, SettingError
from canter.core.seeds import derive_seed
from canter.envs.random_actions import random_parts
from canter.envs.stepping.envs import Envs, open_envs
from canter.envs.stepping.time_step import TimeStep
from canter.runs.checkpoints import Checkpoints
from canter.runs.config import Config
from canter.training.loop import Loop
from canter.training.resuming import warn_not_exact
from canter.training.sources.collector import Collected
from canter.training.sources.environments import SEED_BATCH_KEY
from canter.training.sources.source import SOURCE_KEY, Source, env_options
from canter.training.sources.teams import AnyCollector

_EPISODES_BEFORE_A_RESET = 20  # For each slot, which loses one. An exact resume is not worth changing the task for.


def slots_each(config: Config) -> int | None:
    """None if the environment cannot be shared. A wrapper might keep statistics, and so tie the members together."""
    source, *others = config.tasks
    return None if others or source.wrappers else source.slots(config.agent.num_envs)


def seed_batch_of(checkpoints: Checkpoints) -> str | None:
    """Names the runs with which this one shared an environment, if it did."""
    return _saved_source(checkpoints).get(SEED_BATCH_KEY)


def _saved_source(checkpoints: Checkpoints) -> dict[str, Any]:
    with suppress(CanterError):  # The run itself says what is wrong with its folder.
        return dict((checkpoints.peek() or {}).get(SOURCE_KEY, {}))
    return {}


class MemberEnvs(Source):
    """A member's slots. They rest once it has ended or failed, since all slots must step together.

    Its actions are chosen and its episodes begun by the batch, for all members at once.
    """

    def __init__(self, shared: "SharedEnvs", rows: range) -> None:
        self.rows, self._shared = rows, shared
        whole, own = shared.envs.time_step, slice(rows.start, rows.stop)
        time_step = TimeStep(
            obs={name: leaf[own] for name, leaf in whole.obs.items()},
            mask=None if whole.mask is None else whole.mask[own],
            info={key: values[own] for key, values in whole.info.items()},
            channels={name: values[own] for name, values in whole.channels.items()},
            **{name: getattr(whole, name)[own] for name in ("first", "reward", "terminated", "truncated")},
        )
        super().__init__(shared.envs.groups, time_step)
        self.actions = {name: part[own] for name, part in shared.actions.items()}
        self.loop: Loop | None = None  # None for a member that has failed, or had finished earlier.
        self.has_rested = False
        self.taken, self.last_infos = 0, dict[int, Any]()  # Of the latest step.
        self.saved: dict[str, Any] | None = None  # What it had in its checkpoint.
        self._copy_actions: list[Callable[[], object]] = []

    def join(self, loop: Loop) -> None:
        self.loop = loop
        self._copy_actions = [copier(own, loop.collector.parts[name]) for name, own in self.actions.items()]

    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> None:
        """`SharedEnvs.start` does the rest, once every member has been here."""
        self.saved = state

    def begin(self, collector: AnyCollector) -> None:
        collector.begin(self.time_step, range(len(self.rows)))

    def act(self, collector: AnyCollector, step: int) -> None:
        collector.act(step)
        for copy in self._copy_actions:
            copy()

    def collect(self, collector: AnyCollector, step: int) -> Collected:
        return collector.record(self.time_step, step, self.last_infos, self.taken)

    def keep_whole_info(self) -> None:
        self._shared.envs.keep_whole_info()

    def rest(self) -> None:
        """Gives its slots legal actions that depend on nothing but their masks, so that a resume repeats them."""
        mask, spaces = self.time_step.mask, self.groups[0].codec.spaces
        for row in range(len(self.rows)) if mask is not None or not self.has_rested else ():
            parts = random_parts(spaces, np.random.default_rng(0), None if mask is None else mask[row])
            for name, part in parts.items():
                self.actions[name][row] = part[0]
        self.has_rested = True

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise SettingError(
            f"{name} cannot be called on an environment that vectorised runs share. "
            "Leave vectorize out, or give a maker that has no num_envs parameter."
        )

    def state_dict(self) -> dict[str, Any]:
        shared = self._shared
        state = {SEED_BATCH_KEY: shared.name, "round": shared.round, "has_rested": self.has_rested}
        if self is shared.keeper:
            state |= {"envs": shared.envs.state_dict(), "episodes": shared.episodes}
        return state


class SharedEnvs:
    """The environment's history is in the checkpoint of the `keeper`, the last member that has not failed.

    That is saved last. So after a kill a member is at most one checkpoint ahead of the history, and steps back.
    """

    def __init__(self, configs: Sequence[Config], slots: int) -> None:
        first, count = configs[0], slots * len(configs)
        members = [(config.run.seed, config.agent.schedules()) for config in configs]
        self.name = hashlib.blake2b(repr((slots, members)).encode(), digest_size=8).hexdigest()
        source = first.tasks[0].with_kwargs({"num_envs": count})
        self.envs: Envs = open_envs(source, env_options(first), count=count, seed=derive_seed(0, self.name))
        if self.envs.count != count or self.envs.groups[0].agents:
            self.envs.close()
            raise EnvError(
                f"{source.name} was given num_envs={count}, and did not make a vector environment of that size. "
                "Make it do so, or rename that parameter."
            )
        parts = self.envs.codec.spaces.parts
        self.actions: dict[str, Array] = {part.name: np.zeros((count, *part.shape), part.dtype) for part in parts}
        self.shares = [MemberEnvs(self, range(start, start + slots)) for start in range(0, count, slots)]
        self.round, self._slots = 0, slots
        self.episodes = 0  # Those that have ended since all slots were reset.
        self._renew_at = 0  # No round before this one can be too long to replay.

    @property
    def keeper(self) -> MemberEnvs | None:
        return next((share for share in reversed(self.shares) if share.loop), None)

    def align(self, members: Sequence[Checkpoints]) -> None:
        """Undoes a save that was killed before it had reached the keeper."""
        kept = self._kept(list(map(_saved_source, members)))
        if kept is not None:
            for checkpoints in members:
                checkpoints.step_back(lambda state: self._is_beside(state[SOURCE_KEY], kept))

    def start(self) -> None:
        """Goes back to where the members were saved, or begins new episodes."""
        states = [share.saved for share in self.shares if share.saved]
        running = [share for share in self.shares if share.loop and share.loop.clock.running]
        kept, reason = self._kept(states), "the runs that share the environment did not all stop at the same step"
        if kept and all(each.saved and self._is_beside(each.saved, kept) for each in running):
            if running and self.envs.load_state_dict(kept["envs"]):
                self.round, self.episodes = kept["round"], kept["episodes"]
                return
            reason = self.envs.inexact_reason or reason
        else:
            self.envs.reset()
        self.round = max((state.get("round", -1) + 1 for state in states), default=0)
        if states and running:
            first = next(filter(None, (share.loop for share in running)))
            whose = f"the seed batch of {first.recorder.parts.config.run.out}"
            warn_not_exact(whose, first.clock.step, f", and starts new episodes: {reason}")
        self._begin_everywhere(running)
        for share in self.shares:
            if share not in running:
                share.rest()

    def step(self) -> None:
        envs = self.envs
        idle = envs.step(self.actions).first.reshape(-1, self._slots).sum(1).tolist()
        self.round += 1
        self.episodes += len(envs.ended)
        for share, count in zip(self.shares, idle, strict=True):
            share.taken, share.last_infos = self._slots - count, {}
        for slot in envs.ended:
            self.shares[slot // self._slots].last_infos[slot % self._slots] = envs.episode_info(slot)

    def restart(self, running: Sequence[MemberEnvs]) -> None:
        restarted: dict[int, list[int]] = {}
        for slot in self.envs.restart():
            restarted.setdefault(slot // self._slots, []).append(slot % self._slots)
        for place, streams in restarted.items():
            if (share := self.shares[place]) in running and share.loop:
                share.loop.collector.begin(share.time_step, streams)
        if self.round >= self._renew_at and self.episodes >= _EPISODES_BEFORE_A_RESET * self.envs.count:
            # An environment that takes a seed only for all slots at once is replayed from its last reset.
            if not self.envs.rounds_left_to_replay:
                self.envs.reset()
                self.episodes = 0
                self._begin_everywhere(running)
            self._renew_at = self.round + self.envs.rounds_left_to_replay

    def _begin_everywhere(self, running: Sequence[MemberEnvs]) -> None:
        for share in running:
            if share.loop:
                share.begin(share.loop.collector)

    def _kept(self, states: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
        histories = [state for state in states if state.get(SEED_BATCH_KEY) == self.name and "envs" in state]
        return max(histories, key=lambda state: state["round"], default=None)

    def _is_beside(self, state: dict[str, Any], kept: dict[str, Any]) -> bool:
        return state.get(SEED_BATCH_KEY) == self.name and state["round"] == kept["round"] and not state["has_rested"]
