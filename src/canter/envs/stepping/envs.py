"""The streams of a run: their seeds, their clock and their history."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import psutil
from gymnasium.vector import VectorEnv

from canter.core.arrays import Array, adder, copier
from canter.core.errors import RunError, SettingError, warn
from canter.core.seeds import derive_seed
from canter.envs.channels import Channels
from canter.envs.codec.observations import beyond_float32
from canter.envs.contract import Env, InTensors
from canter.envs.factory import AnyEnv, EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.persistent_state import PersistentState
from canter.envs.stepping.resuming import ActionLog, Playback
from canter.envs.stepping.stepper import PlainStepper, Stepper, allocate, close_all, digest
from canter.envs.stepping.time_step import TimeStep
from canter.envs.stepping.vector import VectorStepper
from canter.envs.teams.stepper import TeamStepper
from canter.envs.teams.team import Team

_ENOUGH_TO_MEASURE = 4


class SpareCores(NamedTuple):
    """`env_workers="auto"`: up to this many workers may be started, if that pays before the budget is spent."""

    cores: int
    budget: int  # In steps.


def open_envs(
    factory: EnvFactory, options: EnvOptions, *, count: int, seed: int, workers: int | SpareCores = 0, threads: int = 1
) -> "Envs":
    """`count` copies, shared among `workers` processes. An instance or a vector environment has its own count.

    A native engine steps them on up to `threads` threads, which sleep between steps and change no result.
    """
    if count < 1 or (isinstance(workers, int) and workers < 0):
        raise SettingError(f"num_envs={count} and env_workers={workers}: choose at least 1 and at least 0.")
    stepper = _open_stepper(factory, options, count, seed, workers, threads)
    if options.float64_keys is None and (keys := _too_large_for_float32(stepper)):
        stepper.close()
        stepper = _open_stepper(factory, replace(options, float64_keys=keys), count, seed, workers, threads)
    try:
        for message in stepper.env_info.warnings:
            warn(message)
        return Envs(stepper, factory, seed)
    except BaseException:
        stepper.close()
        raise


def _too_large_for_float32(stepper: Stepper) -> tuple[str, ...]:
    """The leaves whose spaces declare more digits, and whose first observations need them."""
    groups = zip(stepper.env_info.groups, stepper.time_step.by_group, strict=True)
    return tuple(
        field.leaf.name
        for group, time_step in groups
        for field in group.codec.fields
        if field.is_declared_finer and beyond_float32(time_step.obs[field.leaf.name]).any()
    )


def _open_stepper(
    factory: EnvFactory, options: EnvOptions, count: int, seed: int, workers: int | SpareCores, threads: int
) -> Stepper:
    def first_seeds(count: int) -> dict[int, int]:
        return {index: _episode_seed(seed, index, 0) for index in range(count)}

    build_seed = seed if options.seed_globals else None
    if workers and isinstance(workers, int):
        from canter.envs.workers.stepper import WorkerStepper

        return WorkerStepper(factory, options, first_seeds(count), workers, build_seed)

    if (native := factory.native_stepper) and not (options.info_keys or options.log_info or Channels.of(options).names):
        return cast(Stepper, native(factory.maker.kwargs | factory.env_kwargs, options, first_seeds(count), threads))

    stepper: Stepper
    if slots := factory.slots(count):
        factory = factory.with_kwargs({"num_envs": slots})
    owned = not factory.is_instance
    first = factory.make(0, seed=build_seed)
    with contextlib.ExitStack() as on_failure:
        envs = {0: first}
        if owned:
            on_failure.callback(close_all, envs)
        if isinstance(first, InTensors):
            stepper = first.stepper_for(count, options, first_seeds(1)[0], owned=owned)
        elif isinstance(first, VectorEnv):
            stepper = VectorStepper(first, options, first_seeds(first.num_envs), owned=owned)
        else:
            if owned:
                envs.update(make_copies(factory, range(1, count), build_seed))
            if isinstance(workers, SpareCores) and len(envs) > 1 and not isinstance(first, Team):
                from canter.envs.workers.lending import LendingStepper
                from canter.envs.workers.loan import Recipe

                recipe = Recipe(factory, options, first_seeds(count), build_seed)
                stepper = LendingStepper(cast(dict[int, Env], envs), recipe, workers)
            else:
                stepper = stepper_for(envs, options, first_seeds(len(envs)), owned=owned)
            stepper.attach(*allocate(stepper.env_info, len(envs)))
        on_failure.pop_all()
    return stepper


def _episode_seed(seed: int, index: int, episode: int) -> int:
    return derive_seed(seed, "episode", index, episode)


class Envs:
    """A run's copies of an environment, however they are stepped.

    Call `reset` or `load_state_dict` once, then `step` and `restart` in turn. Each refills `time_step`.
    """

    def __init__(self, stepper: Stepper, factory: EnvFactory, seed: int) -> None:
        self.env_info = stepper.env_info
        self.codec, self.groups = self.env_info.codec, self.env_info.groups
        self.count = stepper.count
        self.time_step = stepper.time_step
        self.steps = 0
        self.taken = 0  # How many streams made a real step in the latest call. The others spent it on a reset.
        self.ended: list[int] = []  # The streams whose episodes it ended.
        self.inexact_reason: str | None = None  # Why a resume had to start new episodes.
        self.doubt: str | None = None  # Why a resume that went back to mid-episode may still not be exact.
        self.swaps_generators = stepper.swaps_generators
        self.stepper = stepper
        self._keeps_whole_info = False
        self._seed = seed
        self._is_instance = factory.is_instance
        self._reseed_every_steps = factory.reseed_every_steps
        self._parts: Mapping[str, Array] = {}
        self._copy_parts: list[Callable[[], object]] = []
        self._log = ActionLog(stepper.actions, self.count)
        self._add_rewards = adder(self._log.rewards, self.time_step.reward)
        self._episodes = [0] * self.count  # The number of each stream's latest seeded episode.
        self._is_just_opened = True  # The reset made on opening still stands.
        self._to_restart: list[int] = []
        self._idle = 0  # How many streams will spend the next step on restarting.
        # A hash of the first seeded observations; None for an instance, or if seeding does not repeat.
        self.fingerprint = None if factory.is_instance else self._obs_digest()
        # Before the second reset, so that whatever counts resets is seen to change.
        self._persistent = PersistentState({}) if factory.is_instance or factory.is_stock else stepper.watch_state()
        self._eval_persistent = PersistentState({})
        if factory.wrappers or not self._reseed_every_steps:  # A family that is slow to seed is known to repeat.
            self._confirm_fingerprint()

    def reset(self) -> TimeStep:
        """Start new episodes everywhere."""
        everyone = range(self.count)
        if not self._is_just_opened:
            self.stepper.reset(self._next_seeds(everyone), self.steps)
        elif self._log.calls and not self._is_instance:  # Calls since then may change how episodes begin.
            self.stepper.reset(self._seeds(everyone), self.steps)
        self._log.add_starts(everyone)
        self.ended, self._to_restart, self._idle, self._is_just_opened = [], [], 0, False
        return self.time_step

    def step(self, parts: Mapping[str, Array]) -> TimeStep:
        """Step every stream. The result is always `time_step`, refilled; `taken` and `ended` say more of it.

        A mapping that is given again must hold the same arrays, refilled.
        """
        if self._to_restart:
            raise RuntimeError("An episode has ended: call restart() before the next step().")
        if parts is not self._parts:
            self._parts = parts
            self._copy_parts = [copier(own, np.asarray(parts[name])) for name, own in self.stepper.actions.items()]
        for copy in self._copy_parts:
            copy()
        if self.stepper.needs_replay:
            self._log.add_round()
        self.taken = taken = self.count - self._idle
        self.steps += taken
        self._idle = 0
        self.ended = self._to_restart = self.stepper.step(self.steps)
        self._add_rewards()
        return self.time_step

    def restart(self) -> list[int]:
        """Start new episodes where they ended, and say where. Some vector environments do so only at the next step."""
        due, self._to_restart = self._to_restart, []
        if not due:
            return []
        if self.stepper.seeds_each_episode:
            stale = self._log.seeded_long_ago(due, self._log.round, self._reseed_every_steps)
            self._log.add_starts(stale)
            return self.stepper.restart(dict.fromkeys(due) | self._next_seeds(stale), self.steps)
        restarted = self.stepper.restart(self._seeds(due), self.steps)
        self._idle = len(due) - len(restarted)
        return restarted

    def keep_whole_info(self) -> None:
        """From now on `episode_info` has more than the numbers to log, at the price of a copy for each episode."""
        self._keeps_whole_info = True
        self.stepper.keep_whole_info()

    def episode_info(self, index: int) -> EpisodeInfo:
        """The info of the stream's latest step. It has numbers to log only if that step ended its episode."""
        if index in self.ended:
            return self.stepper.episode_infos[index]
        return self.stepper.latest_info(index) if self._keeps_whole_info else EpisodeInfo()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of every environment. A resumed run repeats the call."""
        if name in ("reset", "step", "close"):
            raise SettingError(f"Only the run itself may call an environment's {name}(): call a method of your own.")
        results = self.stepper.call(name, args, kwargs)
        self._log.add_call(name, args, kwargs)
        return results

    @property
    def rounds_left_to_replay(self) -> int:
        return self._log.rounds_left

    @property
    def steps_to_replay(self) -> int:
        """How many steps the environments would take again, if the run were resumed from here."""
        if self.fingerprint is None or self._log.why_incomplete:
            return 0
        return sum(self._log.round - start.round for start in self._log.starts)

    @property
    def own_copies(self) -> list[Env]:
        """The plain Gymnasium environments that were made for this run, in this process. Others give none."""
        if isinstance(self.stepper, PlainStepper) and not self._is_instance:
            self.stepper.keep_at_home()
            return list(self.stepper.envs.values())
        return []

    def save_also(self, persistent: PersistentState) -> None:
        """Also saves and restores this, the state of the environment on which the run is evaluated."""
        self._eval_persistent = persistent

    def holds(self, env: AnyEnv) -> bool:
        """Whether `env` is one of these environments, under whatever wrappers."""
        return self.stepper.holds(env.unwrapped)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "episodes": list(self._episodes),
            "idle": self._idle,
            "fingerprint": self.fingerprint,
            "arrival": self._time_step_digest(),
            "journal": self._log.state_dict(),
            "tensors": self.stepper.get_state(),
            "carried": self._persistent.state_dict() | self._eval_persistent.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Go back to mid-episode and return True; or start new episodes, set `inexact_reason` and return False.

        No call is repeated if `state["withhold_calls"]` gives a reason not to.
        """
        if len(state["episodes"]) != self.count:
            raise RunError(
                f"The run had {len(state['episodes'])} parallel environments and now has {self.count}: "
                "resume it with the same number."
            )
        self.steps, self._episodes, self._idle = state["steps"], list(state["episodes"]), state["idle"]
        self._is_just_opened = False
        self._log.load_state_dict(state["journal"])
        had_calls = bool(self._log.calls)
        self.inexact_reason = self._replay(state)
        self.doubt = self._eval_persistent.restore_idle(persistent := state.get("carried", {}))
        if not (had_calls and state.get("withhold_calls")):  # Or their effects would come back.
            self.doubt = self._persistent.restore(persistent) or self.doubt
        if self.inexact_reason:
            self.inexact_reason += f"; and {self.doubt}" if self.doubt else ""
            self.reset()
        elif self.doubt:
            warn(f"The resume may not be exact: {self.doubt}. Let reset() set all state anew from its seed.")
        return self.inexact_reason is None

    def close(self) -> None:
        self.stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _replay(self, state: Mapping[str, Any]) -> str | None:
        """Returns why the environments are not as they were, if they are not."""
        if self._is_instance:
            return "the environment was handed over as an instance, which is never made to replay actions"
        if self._log.calls and state.get("withhold_calls"):
            self._log.forget_calls()
            return str(state["withhold_calls"])
        if not self.stepper.needs_replay:
            playback = Playback(self.stepper, self._log, self.steps, 0)
            playback.repeat_remaining_calls()
            return self.stepper.set_state(state.get("tensors")) or self._log.lost_calls or playback.failure
        reason = self._log.why_incomplete
        if self.fingerprint is None or state["fingerprint"] != self.fingerprint:
            reason = "the environment does not start the same way twice from the same seed"
        playback = Playback(self.stepper, self._log, self.steps, self._reseed_every_steps)
        if reason is None:
            playback.replay_episodes(self._seeds(range(self.count)))
        playback.repeat_remaining_calls()
        reason = reason or playback.failure
        arrived = self._time_step_digest() == state["arrival"] and (playback.rewards == self._log.rewards).all()
        if reason is None and not arrived:
            return "the same seed and actions led the environment to another observation or reward"
        return reason

    def _confirm_fingerprint(self) -> None:
        """Resets with the same seeds again, and drops the fingerprint if the observations differ."""
        if self.fingerprint is not None:
            self.stepper.reset(self._seeds(range(self.count)), self.steps)
            if self._obs_digest() != self.fingerprint:
                self.fingerprint = None

    def _seeds(self, indices: Iterable[int]) -> dict[int, int]:
        return {index: _episode_seed(self._seed, index, self._episodes[index]) for index in indices}

    def _next_seeds(self, indices: list[int] | range) -> dict[int, int]:
        for index in indices:
            self._episodes[index] += 1
        return self._seeds(indices)

    def _obs_digest(self) -> str:
        return digest(leaf for time_step in (self.time_step, *self.time_step.groups) for leaf in time_step.obs.values())

    def _time_step_digest(self) -> str:
        time_step = self.time_step
        masks = [] if time_step.mask is None else [time_step.mask]
        own = [*time_step.obs.values(), *masks, time_step.first, time_step.reward, *time_step.info.values()]
        return digest([*own, *(array for group in time_step.groups for array in group.arrays())])


def _make_copy(factory: EnvFactory, index: int, seed: int | None) -> Env | Team:
    env = factory.make(index, seed=seed)
    if isinstance(env, VectorEnv):
        env.close()
        raise SettingError(
            f"{factory.name} makes a vector environment, which steps its own copies. "
            "Set env_workers=0, or give a maker of one plain environment."
        )
    return env


def make_copies(factory: EnvFactory, indices: Sequence[int], seed: int | None) -> Iterator[tuple[int, Env | Team]]:
    """Stops as soon as the first few show that the rest cannot fit in memory."""
    at_first = 0
    for made, index in enumerate(indices):
        if made == 1:  # The first has loaded what they share.
            at_first = psutil.Process().memory_info().rss
        elif made >= _ENOUGH_TO_MEASURE and made.bit_count() == 1:
            each = (psutil.Process().memory_info().rss - at_first) / (made - 1)
            if each * (len(indices) - made) > (available := psutil.virtual_memory().available):
                raise SettingError(
                    f"Each copy of {factory.name} takes {each / 1e6:,.0f} MB of memory, so only about "
                    f"{made + int(available / each):,} fit. Lower num_envs, or let the copies share their data."
                )
        yield index, _make_copy(factory, index, seed)


def stepper_for(
    envs: dict[int, Any], options: EnvOptions, seeds: Mapping[int, int], *, owned: bool
) -> PlainStepper | TeamStepper:
    kind = TeamStepper if isinstance(envs[min(envs)], Team) else PlainStepper
    return kind(envs, options, seeds, owned=owned)
