"""Calls the agent's `learn` when it is due, and checks what it gives back."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from canter.accel.bfloat16 import in_bfloat16
from canter.agents.agent import Agent
from canter.agents.footprint import is_out_of_memory, remedy
from canter.agents.overrides import ResultCheck, place_of
from canter.agents.own_networks import NetworkCheck
from canter.agents.registry import algorithm_name
from canter.agents.settings import follow_schedules
from canter.core.errors import DivergedError, SettingError
from canter.core.random import Random
from canter.core.records import Metrics
from canter.core.seeds import derive_generator
from canter.experience.batches import BatchSpec
from canter.experience.experience import Experience
from canter.experience.rollout import Rollout
from canter.experience.sampler import NothingToSampleError
from canter.experience.storage import Storage
from canter.explaining.gradients import measure_gradients, optimizers_of, stop_measuring_gradients
from canter.runs.config import Config
from canter.training.examples.logged import LoggedData
from canter.training.examples.phases import Phases
from canter.training.examples.warm_start import WarmStart, make_warm_start
from canter.training.execution.metrics import Histograms, as_numbers
from canter.training.execution.prioritizer import Prioritizer
from canter.training.execution.rounds import CapturedRound, Numbers, RoundCapturer
from canter.training.execution.schedule import UpdateSchedule, choose_schedule
from canter.training.execution.stores import Stores
from canter.transforms.chain import Transforms
from canter.transforms.context import Context


class Updater:
    """Gives the agent the stores that it needs, and runs its rounds when they are due."""

    def __init__(
        self,
        agent: Agent,
        storage: Storage,
        streams: int,
        config: Config,
        device: str,
        uneven: bool = False,
        data: LoggedData | None = None,
        phases: Phases | None = None,
    ) -> None:
        """With `uneven`, the storage does not get one transition for each step of the clock."""
        self.agent, self.storage, self._device = agent, storage, device
        needs, seed = config.needs(), config.run.seed
        spec = BatchSpec(needs.gamma, needs.frames, needs.sequence_steps, clip_reward=needs.clip_reward, device=device)
        spec.pointed_set = agent.spaces.pointed_set
        spec.spaces, spec.squashes_actions = agent.spaces, agent.takes == "continuous" or agent.squashes_actions
        self.prices = spec.prices = {name: torch.zeros(()) for name in config.run.limits}
        if needs.rollout and config.run.late_reward is not None:
            raise SettingError(
                f"late_reward cannot apply to {algorithm_name(type(agent))}: it learns from fresh rollouts, which "
                "cannot wait for their rewards. Use an agent with a replay, such as dqn or sac."
            )
        self.transforms = Transforms(Context(agent, config, storage, spec, streams))
        self._generator = generator = derive_generator(seed, "sampling")
        pipeline, self._rollout, self.replay = self.transforms.pipeline, None, None
        if needs.rollout:
            self._rollout = Rollout(
                storage, spec, generator, needs.rollout.steps, streams, uneven=uneven, pipeline=pipeline
            )
        stores = Stores(storage, spec, data, config.run.data_share)
        if needs.replay:
            self.replay = stores.replay(needs.replay, generator, pipeline, streams)
        self.warm_start: WarmStart | None = None
        if config.is_taught and phases:
            examples = stores.examples(derive_generator(seed, "examples"), config.run.teacher is not None)
            self.warm_start = make_warm_start(agent, examples, phases, config)
        self._data = None if data is None or data.storage is storage else data.storage
        self._has_teacher = config.run.teacher is not None
        self._budget, self._after_update = config.run.steps, list(self.transforms.after_update)
        self._after_update += [self.warm_start.after_update] if self.warm_start else []
        self.schedule = choose_schedule(needs, storage, self._rollout, config.run)
        self.due, self.period = self.schedule.due, self.schedule.period
        self._prioritizer = Prioritizer(self.replay) if self.replay and self.replay.priorities else None
        self.experience = Experience(self._rollout, self.replay, Random(seed, "learning", device))
        self.experience.held_out = stores.held_out(generator)
        self._uses_bfloat16 = config.run.precision == "bfloat16"
        self._checks = ResultCheck(agent), NetworkCheck(agent)
        self.capturer: RoundCapturer | None = None
        self.histograms, self._logs_gradients = Histograms(), config.run.log_gradients
        if self._logs_gradients and not optimizers_of(agent):
            raise SettingError(
                f"log_gradients cannot apply to {algorithm_name(type(agent))}: none of its attributes is an optimiser "
                "that gradients pass through. Leave it out."
            )

    @property
    def updates(self) -> int:
        return self.experience.updates

    @property
    def has_learned(self) -> bool:
        return bool(self.updates or (self.warm_start and self.warm_start.cloned))

    @property
    def rollout_is_full(self) -> bool:
        return self._rollout is not None and self._rollout.waiting > 0

    def start_from_data(self) -> bool:
        """Before a new run's first step. Gives whether that has left the agent a clone of the data."""
        if self._data is None:
            return False
        self.transforms.normalizers.measure(self._data)
        if self.warm_start is None or self._has_teacher:
            return False
        self.warm_start.clone(0)
        return True

    def learn(self, step: int) -> Iterator[Metrics]:
        """Runs the rounds that are due, and yields the metrics of each update, for `read`."""
        experience = self.experience
        rounds, self.due = self.schedule.rounds(step), self.schedule.due
        if not (rounds and self.storage.stop):  # The agents of a group may all appear late.
            return
        self.transforms.before_learning(experience)
        for _ in range(rounds):
            experience.previous_step, experience.step, experience.is_last = experience.step, step, step >= self._budget
            try:
                yield from self._round()
            except NothingToSampleError:
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                advice = remedy(self.agent.spaces, self.agent.given_settings)
                raise SettingError(f"An update ran out of memory, at step {step:,}. {advice}") from error
        if self.replay is not None:
            self.replay.rest()
        if not (self.warm_start and self.warm_start.freezes_statistics):
            self.transforms.after_learning()
        if self.warm_start:  # Last, since the first steps of its own move the statistics that the clone relies on.
            with suppress(NothingToSampleError):
                self.warm_start.clone(step)

    def rounds_ahead(self, step: int) -> tuple[CapturedRound, int] | None:
        """Just after a round: a captured one, and for how many more steps nothing else is needed when one is due."""
        captured, experience = self.capturer and self.capturer.round, self.experience
        is_regular = type(self.schedule) is UpdateSchedule and self._rollout is None
        if not (captured and self.replay and is_regular and experience.step == step == self.due - self.period):
            return None
        if self.replay.sampler.catch_up() or not captured.holds(experience):
            return None
        crossings = ((step // period + 1) * period for period in captured.periods)
        measured_at = step + self.transforms.normalizers.rows_to_spare // 2 + 1  # A step adds up to two rows.
        return captured, min(self._budget, measured_at, *crossings) - step - 1

    def count_rounds(self, step: int, updates: list[dict[str, float]]) -> list[dict[str, float]]:
        """Takes note of the rounds that were due at this step, and that the caller has run. Gives their metrics."""
        experience = self.experience
        self.schedule.rounds(step)
        self.due, experience.previous_step, experience.step = self.schedule.due, experience.step, step
        return [self.read(metrics, experience.updates, step) for metrics in self._counted(updates)]

    def allow_capture(self, allowed: bool) -> None:
        """A captured round skips Python, so nothing may be waiting to see or to change its updates."""
        self.capturer = RoundCapturer() if allowed and not self._after_update else None

    def set_prices(self, prices: Mapping[str, float]) -> None:
        for name, price in prices.items():
            self.prices[name].fill_(price)

    def prefetching(self) -> AbstractContextManager[None]:
        return self.replay.prefetching() if self.replay else nullcontext()

    def _round(self) -> Iterable[Any]:
        experience, capturer = self.experience, self.capturer
        if self._rollout is not None:
            self._rollout.advance()
        if capturer is None:
            return self._updates(experience)
        if captured := capturer.usable(experience):
            if self.replay is not None:
                self.replay.sampler.catch_up()
            return self._counted(captured.run())
        if not capturer.is_due():
            return self._updates(experience)
        before, updates = experience.updates, capturer.capture(self._updates, experience)
        experience.updates = before
        return self._counted(updates)

    def _counted(self, updates: Iterable[Any]) -> Iterator[Any]:
        for metrics in updates:
            self.experience.updates += 1
            yield metrics

    def _updates(self, experience: Experience) -> Iterator[Metrics]:
        agent, prioritizer = self.agent, self._prioritizer
        if self.replay is not None and self.replay.sampler.follows_rows:
            follow_schedules(agent.settings, self.replay)
            self.replay.take_in_rows()
        if self.warm_start and not self.warm_start.before_round(experience):
            return
        if self._logs_gradients:  # In each round, since `learn` may make new optimisers.
            measure_gradients(agent)
        updates = agent.learn(experience)
        if not isinstance(updates, Iterator):
            raise SettingError(f"{place_of(type(agent).learn)} must `yield` the metrics of each update.")
        for check in self._checks:
            if check.is_due:
                updates = check.watching(updates)
        if prioritizer:
            updates = prioritizer.watching(updates)
        for metrics in in_bfloat16(updates) if self._uses_bfloat16 else updates:
            self.experience.updates += 1
            if not isinstance(metrics, dict):
                raise SettingError(f"{type(agent).__name__}'s update must give a dict of metrics, not {metrics!r:.60}.")
            if prioritizer and "priority" not in metrics:
                raise SettingError(
                    f"priority_exponent cannot apply to {type(agent).__name__}: its updates must give a metric "
                    "named `priority`, with the size of each sample's error."
                )
            if prioritizer:
                prioritizer.assign(metrics["priority"])
            for after_update in self._after_update:
                metrics = {**metrics, **after_update()}
            yield self.histograms.remove_from(metrics)

    @staticmethod
    def copy(metrics: dict[str, Any]) -> dict[str, Any]:
        """An update's metrics as they are now, to `read` after further updates."""
        return {name: x.detach().clone() if isinstance(x, torch.Tensor) else x for name, x in metrics.items()}

    @staticmethod
    def read(metrics: dict[str, Any], update: int, step: int) -> dict[str, float]:
        """An update's metrics as numbers. One that is not finite stops the run."""
        numbers = metrics if type(metrics) is Numbers else as_numbers(metrics)
        if not math.isfinite(sum(numbers.values())):
            faults = " and ".join(f"{name} became {x}" for name, x in numbers.items() if not math.isfinite(x))
            raise DivergedError(
                f"The run stopped because {faults} in update {update:,}, at step {step:,}. The last checkpoint "
                "is as it was. Lower lr, set max_grad_norm, turn on normalize_obs and normalize_reward, "
                "or look for a log or a division in your own equations.",
                step,
            )
        return numbers

    def state_dict(self) -> dict[str, Any]:
        return (
            self.schedule.state_dict()
            | self.transforms.state_dict()
            | ({"warm_start": self.warm_start.state_dict()} if self.warm_start else {})
            | ({"prices": {name: price.item() for name, price in self.prices.items()}} if self.prices else {})
            | ({"histograms": waiting} if (waiting := self.histograms.state_dict()) else {})
            | {
                "updates": self.updates,
                "learned_at": self.experience.step,
                "rollout_used": self._rollout.used if self._rollout else 0,
                "replay": self.replay.get_state() if self.replay else {},
                "kept": {name: tensor.numpy(force=True) for name, tensor in self.experience.kept.items()},
                "return_range": self.experience.return_range,
                "sampling": self._generator.bit_generator.state,
                "random": self.experience.random.state_dict(),
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedule.load_state_dict(state)
        self.transforms.load_state_dict(state)
        self.set_prices(state.get("prices", {}))
        self.histograms.load_state_dict(state.get("histograms", {}))
        if not self._logs_gradients:
            stop_measuring_gradients(self.agent)
        if self.warm_start:
            self.warm_start.load_state_dict(state["warm_start"])
        self.due, self.experience.updates = self.schedule.due, state["updates"]
        self.experience.step, self.experience.return_range = state["learned_at"], tuple(state["return_range"])
        if self.replay is not None:
            self.replay.set_state(state["replay"])
        self.experience.kept = {name: torch.tensor(each, device=self._device) for name, each in state["kept"].items()}
        if self._rollout is not None:
            self._rollout.used = state["rollout_used"]
        self._generator.bit_generator.state = state["sampling"]
        self.experience.random.load_state_dict(state["random"])
