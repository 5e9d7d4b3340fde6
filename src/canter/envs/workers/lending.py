"""`env_workers="auto"`: steps the copies in this process, and lends some to workers for as long as that is quicker."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from time import perf_counter
from typing import Any, TypeVar

from canter.core.errors import CanterWarning, warn
from canter.core.memory import available_memory
from canter.envs.contract import Env
from canter.envs.stepping.envs import SpareCores
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.persistent_state import PersistentState, ScatteredState
from canter.envs.stepping.stepper import PlainStepper, Seeds
from canter.envs.workers.group import WorkerLostError
from canter.envs.workers.loan import Loan, Recipe
from canter.workers.load import LoadMeter

Result = TypeVar("Result")

REVIEW_SECONDS = 0.25
LEAST_SHARE_SECONDS = 6e-5  # A worker's part of one round must repay the two messages several times.
LEAST_SECONDS_LEFT = 3.0  # Of the run. A worker needs one or two to start.
_LEAST_STEPPING = 0.15  # Of the run's time.
_WORKER_BYTES = 2**29
# A loan ends after this many reviews in a row at which a round took more than this share of its time at home.
_MOST_LOSSES, _PAYING, _PAYING_WHILE_LEAVING = 3, 0.95, 1.25
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 4.0, 600.0
_FETCH_SECONDS, _FETCH_FACTOR = 1.0, 100  # States are fetched this seldom, and for at most one part in this many.


class LendingStepper(PlainStepper):
    """Times its own steps, and starts or ends a `Loan` by what it finds. Only its speed depends on those timings."""

    def __init__(self, envs: dict[int, Env], recipe: Recipe, spare: SpareCores) -> None:
        super().__init__(envs, recipe.options, recipe.seeds, owned=True)
        self._recipe, self._spare = recipe, spare
        self._loan: Loan | None = None
        self._watch: PersistentState | None = None
        self._meter: LoadMeter | None = None
        self._reviewed_at = perf_counter()
        self._review_at = self._fetch_at = self._reviewed_at + REVIEW_SECONDS
        self._rounds, self._stepping = 0, 0.0  # Since the last review.
        self._round_at_home = math.inf
        self._losses, self._pause, self._lent_at = 0, _FIRST_PAUSE_SECONDS, 0.0

    @property
    def lent(self) -> list[int]:
        """The copies that workers are stepping."""
        return sorted(self._loan.logs) if self._loan else []

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        began = perf_counter()
        if began > self._review_at:
            self._review(began, steps)
            began = perf_counter()
        if self._loan and only is not None:
            self._take_back()
        loan = self._loan and self._begun_loan()
        ended = self._apart(self._step_apart, loan, steps) if loan and loan.logs else super().step(steps, only)
        self._rounds += 1
        self._stepping += perf_counter() - began
        return ended

    def _step_apart(self, loan: Loan, steps: int) -> list[int]:
        try:
            loan.start_step(steps)
        except Exception as error:
            self._give_up(error)
            return super().step(steps)
        ended = super().step(steps, loan.at_home)
        try:
            return sorted(ended + loan.finish_step())
        except Exception as error:
            self._give_up(error)
        return sorted(ended + super().step(steps, loan.logs))

    def reset(self, seeds: Seeds, steps: int) -> None:
        began = perf_counter()
        if loan := self._begun_loan():
            self._apart(self._reset_apart, loan, seeds, steps)
        else:
            super().reset(seeds, steps)
        self._stepping += perf_counter() - began

    def _reset_apart(self, loan: Loan, seeds: Seeds, steps: int) -> None:
        try:
            at_home = loan.start_reset(seeds, steps)
        except Exception as error:
            self._give_up(error)
            return super().reset(seeds, steps)
        super().reset(at_home, steps)
        try:
            return loan.finish_reset()
        except Exception as error:
            self._give_up(error)
        return super().reset({index: seed for index, seed in seeds.items() if index not in at_home}, steps)

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """The caller may keep a part of a copy, or hand it an object of its own. A twin would know of neither."""
        self.keep_at_home()
        return super().call(name, args, kwargs)

    def keep_whole_info(self) -> None:
        self._take_back()  # Workers are told of it as they start.
        super().keep_whole_info()

    def latest_info(self, index: int) -> EpisodeInfo:
        self._end_loan()  # Repeating the last step brings its info.
        return super().latest_info(index)

    def keep_at_home(self) -> None:
        self._take_back()
        self._review_at = math.inf

    def watch_state(self) -> ScatteredState:  # type: ignore[override]
        self._watch = watch = super().watch_state()

        def ask(method: str, *args: Any) -> list[Any]:
            (self._fetch if method == "state_dict" else self._take_back)()
            return [getattr(watch, method)(*args)]

        return ScatteredState(ask)

    def close(self) -> None:
        try:
            if not self._recipe.factory.is_stock:  # Its `close` may report on its steps.
                self._take_back()
        finally:
            self._abandon()
            super().close()

    def _begun_loan(self) -> Loan | None:
        """The loan, unless the program has changed something that the twins would not see."""
        if not (self._loan and self._loan.has_begun):
            return None
        if self._loan.surroundings.have_changed():
            self.keep_at_home()
        return self._loan

    def _apart(self, method: Callable[..., Result], *args: Any) -> Result:
        """Calls a method that uses the workers. If it raises they are in mid-call, so the loan is abandoned."""
        try:
            return method(*args)
        except BaseException:
            self._abandon()
            raise

    def _review(self, now: float, steps: int) -> None:
        seconds, rounds, stepping = now - self._reviewed_at, max(1, self._rounds), self._stepping
        self._reviewed_at, self._review_at, self._rounds, self._stepping = now, now + REVIEW_SECONDS, 0, 0.0
        if self._loan and self._loan.logs:
            self._judge(self._loan, stepping / rounds, now)
            return
        self._round_at_home = stepping / rounds
        seconds_left = (self._spare.budget - steps) / self.count * seconds / rounds
        try:
            if self._loan and not self._loan.has_begun:
                self._loan.begin_if_ready()
            elif not self._loan and stepping >= _LEAST_STEPPING * seconds and seconds_left >= LEAST_SECONDS_LEFT:
                self._lend(now)
            else:
                self._meter = None
        except Exception as error:
            self._give_up(error)

    def _lend(self, now: float) -> None:
        """Starts as many workers as have a core, memory and enough to do."""
        most = min(self._spare.cores, self.count - 1, int(self._round_at_home / LEAST_SHARE_SECONDS) - 1)
        if most < 1 or sys.gettrace():  # A debugger's breakpoints are in this process.
            self._meter = None
            return
        meter, self._meter = self._meter, LoadMeter()
        workers = min(most, meter.free_cores() - 1, available_memory() // _WORKER_BYTES) if meter else 0
        if workers > 0:
            each = math.ceil(self.count / (workers + 1))
            shares = [range(start, min(start + each, self.count)) for start in range(each, self.count, each)]
            self._loan = Loan(self, self._recipe, shares, self._watch)
            self._meter, self._losses, self._lent_at = None, 0, now

    def _judge(self, loan: Loan, round_seconds: float, now: float) -> None:
        """Ends a loan that does not pay, and waits longer each time before trying another."""
        limit = self._round_at_home * (_PAYING if loan.is_complete else _PAYING_WHILE_LEAVING)
        self._losses = self._losses + 1 if round_seconds > limit else 0
        if self._losses >= _MOST_LOSSES:
            if now - self._lent_at > _LONGEST_PAUSE_SECONDS / 10:  # It had paid, so the machine has changed.
                self._pause = _FIRST_PAUSE_SECONDS
            self._review_at = now + self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._take_back()
        elif now >= self._fetch_at:
            self._fetch()
            self._fetch_at = now + max(_FETCH_SECONDS, _FETCH_FACTOR * (perf_counter() - now))

    def _fetch(self) -> None:
        try:
            if self._loan:
                self._loan.fetch()
        except Exception as error:
            self._give_up(error)

    def _take_back(self) -> None:
        self._fetch()
        self._end_loan()

    def _end_loan(self) -> None:
        loan, self._loan = self._loan, None
        if loan:
            loan.end()
            loan.catch_up()

    def _abandon(self) -> None:
        loan, self._loan, self._review_at = self._loan, None, math.inf
        if loan:
            loan.end()

    def _give_up(self, error: Exception) -> None:
        """Takes the copies back for good. The error is dropped: if it was the environment's, it recurs at home."""
        was_lent, self._review_at = bool(self.lent), math.inf
        self._end_loan()
        if isinstance(error, CanterWarning):  # The program has made an error of it.
            raise error
        if was_lent and isinstance(error, WorkerLostError):
            warn(f"{error.finding} The run goes on without workers, and gives the same results.")
