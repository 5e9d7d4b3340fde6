"""The settings that a tuning varies, and the values that it may give them."""

import itertools
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from canter.agents.settings import AgentSettings
from canter.core.errors import SettingError, suggestion
from canter.core.schedule import Schedule, parse_real
from canter.core.seeds import derive_generator
from canter.core.settings import Setting, coerce, plain, settings_of
from canter.runs.settings import RunSettings
from canter.studies.folder import show_grid
from canter.studies.planning.outline import short_name

MOST_CHOICES = 1_000
_CHECKED_COMBINATIONS = 64
_FORMS = "a list of choices, or a range such as { low = 1e-4, high = 1e-2, log = true }"

Point = Mapping[str, Any]
"""What was drawn for each setting: a number from its range, or the label of a choice."""


@dataclass(frozen=True)
class Choices:
    values: dict[str, Any]  # As they were given, by label.

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def extremes(self) -> list[Any]:
        return list(self.values)

    def value(self, drawn: str) -> Any:
        return self.values[drawn]

    def __str__(self) -> str:
        return ", ".join(self.values)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool
    shape: Schedule | None  # A schedule to be scaled, so that its level is the number drawn.

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.whole else math.inf

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def value(self, drawn: float) -> Any:
        """Rounded, since people read it: to three figures of the width, or of the number on a logarithmic scale."""
        if self.whole:
            return drawn
        scale = min(self.high - self.low, drawn if self.log else math.inf)
        number = min(max(round(drawn, 2 - math.floor(math.log10(scale))), self.low), self.high)
        return number if self.shape is None else str(self.shape.with_level(number))

    def __str__(self) -> str:
        scale = " on a logarithmic scale" * self.log
        return f"{self.low:.12g} to {self.high:.12g}{scale}{f', shaped like {self.shape}' if self.shape else ''}"


@dataclass(frozen=True)
class SearchSpace:
    dimensions: dict[str, Choices | Range]
    base: AgentSettings  # What a trial has wherever the space says nothing.

    @property
    def size(self) -> float:
        return math.prod(float(dimension.size) for dimension in self.dimensions.values())

    def values_at(self, point: Point) -> dict[str, Any]:
        return {name: dimension.value(point[name]) for name, dimension in self.dimensions.items()}

    def settings_at(self, point: Point) -> dict[str, Any]:
        """Its values without those that have no effect, such as `memory_size` where `memory` is none."""
        values = self.values_at(point)
        idle = replace(self.base, **values).inapplicable()
        return {name: value for name, value in values.items() if name not in idle}

    def check(self, resolve: Callable[[dict[str, Any]], object]) -> None:
        """Tries every choice and each end of each range, and combinations of those, before any run starts."""
        unused = dict.fromkeys(self.dimensions, "")
        for point in self._extreme_points():
            values = self.values_at(point)
            try:
                resolve(self.settings_at(point))
            except SettingError as error:
                shown = show_settings(values)
                raise SettingError(f"The space allows {shown:.400}, which is not valid. {error}") from None
            idle = replace(self.base, **values).inapplicable()
            unused = {name: idle[name] for name in unused if name in idle}
        for name, reason in unused.items():
            raise SettingError(f"The space has {name}, which cannot apply: {reason}.")

    def _extreme_points(self) -> Iterator[Point]:
        extremes = {name: dimension.extremes for name, dimension in self.dimensions.items()}
        if math.prod(map(len, extremes.values())) <= _CHECKED_COMBINATIONS:
            yield from (dict(zip(extremes, each, strict=True)) for each in itertools.product(*extremes.values()))
            return
        count, random = max(_CHECKED_COMBINATIONS, *map(len, extremes.values())), derive_generator(0, "space")
        orders = {name: random.permutation(count) for name in extremes}
        for index in range(count):
            yield {name: each[orders[name][index] % len(each)] for name, each in extremes.items()}


def read_space(
    given: Any, base: AgentSettings, fixed: Collection[str], earlier: Mapping[str, str] | None = None
) -> SearchSpace:
    """The user's space, or for None the default one. `fixed` names the settings that the user gave a value.

    `earlier` is the space of the tuning that is continued, in words. It takes the place of the default one.
    """
    known, earlier = settings_of(type(base)), earlier or {}
    recalled = {name: _from_words(known[name], words) for name, words in earlier.items() if name in known}
    if given is None:
        names = [name for name in known if name not in fixed and name not in base.inapplicable()]
        found = recalled or {name: _default_dimension(known[name], base) for name in names}
        if not (usual := {name: each for name, each in found.items() if each and name not in fixed}):
            raise SettingError(f"No setting is left to search. Give a space, in which each setting has {_FORMS}.")
        return SearchSpace(usual, base)
    if not (isinstance(given, Mapping) and given):
        raise SettingError(f"space={given!r:.80} is not valid: it must be a table in which each setting has {_FORMS}.")
    dimensions: dict[str, Choices | Range] = {}
    for key, form in given.items():
        name = str(key).replace("-", "_")
        _check_name(name, known, fixed, dimensions)
        try:
            dimensions[name] = _dimension(known[name], form, base, recalled.get(name))
        except SettingError as error:
            raise SettingError(f"In the space, {error}") from None
    return SearchSpace(dimensions, base)


def show_settings(values: Mapping[str, Any]) -> str:
    return show_grid({name: label_of(value) for name, value in values.items()})


def label_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(label_of, value))}]"
    return short_name(value) if callable(value) else str(plain(value))


def _check_name(name: str, known: Mapping[str, Setting], fixed: Collection[str], taken: Collection[str]) -> None:
    if name not in known:
        hint = "" if name in settings_of(RunSettings) else suggestion(name, known)
        raise SettingError(
            f"The space has {name}, which is not one of the algorithm's own settings.{hint} "
            "In a file, all that is not searched goes above [space]."
        )
    if name in fixed:
        raise SettingError(f"{name} is both fixed and in the space. Keep one of them.")
    if name in taken:
        raise SettingError(f"The space has {name} in two spellings. Keep one of them.")


def _dimension(setting: Setting, form: Any, base: AgentSettings, earlier: Choices | Range | None) -> Choices | Range:
    name = setting.name
    if isinstance(form, str) and form.strip().lower() == "auto":
        if usual := earlier or _default_dimension(setting, base):
            return usual
        raise SettingError(f"{name} has no default range. Give it {_FORMS}.")
    if isinstance(form, Mapping):
        return _range(setting, form, earlier.shape if isinstance(earlier, Range) else getattr(base, name))
    if isinstance(form, tuple) and len(form) == 2 and all(isinstance(each, numbers.Real) for each in form):
        raise SettingError(f"{name} is {form}, which could be a range or two choices. Write {_FORMS}.")
    if isinstance(form, str | bytes | set | frozenset) or not isinstance(form, Collection) or not len(form):
        raise SettingError(f"{name} is {form!r:.80}. Give it {_FORMS}; a fixed setting goes outside the space.")
    if len(list(itertools.islice(form, MOST_CHOICES + 1))) > MOST_CHOICES:
        raise SettingError(f"{name} has more choices than the limit of {MOST_CHOICES:,}. Give it a range.")
    values = {}
    for given in form:
        if (label := label_of(value := setting.read(given))) in values:
            raise SettingError(f"{name} has the choice {label} twice. Keep one of them.")
        values[label] = given if setting.takes_code else plain(value)  # Code keeps the name that a file needs.
    return Choices(values)


def _from_words(setting: Setting, words: str) -> Choices | Range | None:
    """The dimension that `str` put into these words. None if it held code, which has to be given again."""
    if setting.takes_code:
        return None
    with suppress(SettingError):
        if found := re.fullmatch(r"(\S+) to (\S+?)( on a logarithmic scale)?(?:, shaped like (.+))?", words):
            low, high, log, shape = found.groups()
            return _range(setting, {"low": low, "high": high, "log": bool(log)}, shape and setting.read(shape))
        return Choices({label: plain(setting.read(label)) for label in re.split(r", (?![^\[]*\])", words)})
    return None


def _range(setting: Setting, form: Mapping[Any, Any], usual: Any) -> Range:
    name = setting.name
    if not {"low", "high"} <= form.keys() <= {"low", "high", "log"}:
        raise SettingError(f"{name} has {', '.join(map(str, form)) or 'nothing'}. Give it {_FORMS}.")
    ends = [setting.read(form[end]) for end in ("low", "high")]
    whole = all(type(end) is int for end in ends) and not _reads_as_real(setting, ends[0] + 0.5)
    try:
        low, high = ends if whole else (parse_real(plain(end)) for end in ends)
    except ValueError:
        raise SettingError(f"{name} cannot have a range, whose ends are numbers. Give it a list of choices.") from None
    try:
        log = coerce(form.get("log", False), bool)
    except ValueError as expected:
        raise SettingError(f"log of {name} is {form['log']!r:.80}, and must be {expected}.") from None
    if not 0 < high - low < math.inf:
        raise SettingError(f"{name} goes from {low} to {high}. Give it a low that is below its high.")
    if log and low <= 0:
        raise SettingError(f"{name} starts at {low}, which a logarithmic scale cannot. Start above 0, or drop log.")
    shape = usual if isinstance(usual, Schedule) and usual.level and not (usual.constant or whole) else None
    return Range(low, high, log, whole, shape)


def _reads_as_real(setting: Setting, number: float) -> bool:
    """A count that may also be a schedule, as `n_step` may, reads it as a schedule."""
    return setting.accepts(number) and isinstance(setting.read(number), float)


def _changed_schedule(schedule: Schedule, **changes: Any) -> str:
    moved = Schedule(schedule)
    vars(moved).update(changes)
    return str(moved)


# The default space. It goes by the names of settings, so any algorithm that has these gets it. A setting that says
# how much is learned from each step, such as `hidden` or `updates_per_round`, is left alone: more would always win.

_FACTORS = {"lr": 10, "tau": 5, "target_every_steps": 5, "noise_std": 3, "clip": 2}  # Either way from the usual value.
_FACTORS |= {"advantage_weight": 3, "q_weight": 10, "penalty_weight": 10}
_MULTIPLES = {"batch_size": (0.5, 2), "rollout_steps": (0.25, 0.5, 2, 4)}
_ALTERNATIVES = {
    "gamma": (0.95, 0.98, 0.99, 0.995),
    "gae_lambda": (0.8, 0.9, 0.95, 0.98),
    "q_lambda": (0.3, 0.5, 0.65, 0.8, 0.95),
    "entropy_weight": (0.0, 0.001, 0.01, 0.03),
    "n_step": (1, 3, 5),
    "expectile": (0.6, 0.7, 0.8, 0.9),
}
_EXPLORING_SHARES = (0.05, 0.2, 0.5)  # Of the run, over which epsilon falls.
_OFF_AT_ONE = ("tau", "target_every_steps", "batch_size", "rollout_steps")  # 1 means no target network, or no batches.


def _default_dimension(setting: Setting, base: AgentSettings) -> Choices | Range | None:
    """Around the value that the setting has, and without what a subclass's own rules forbid."""
    name, usual = setting.name, getattr(base, setting.name)
    kind = "lr" if name.endswith("_lr") else name
    centre = usual.level if isinstance(usual, Schedule) else usual
    if kind in _ALTERNATIVES and (isinstance(centre, int | float) or centre == "auto"):
        return _allowed(setting, base, _ALTERNATIVES[kind])
    if not isinstance(centre, int | float):
        return None
    if kind == "epsilon" and isinstance(usual, Schedule) and not usual.constant:
        return _allowed(
            setting, base, [_changed_schedule(usual, steps=None, share=share) for share in _EXPLORING_SHARES]
        )
    if centre == 0 or (centre == 1 and kind in _OFF_AT_ONE):
        return None
    if kind in _MULTIPLES:
        return _allowed(setting, base, [round(centre * factor) for factor in _MULTIPLES[kind]])
    if kind in _FACTORS and centre > 0:
        ends = centre / _FACTORS[kind], min([centre * _FACTORS[kind], *(limit.high for limit in setting.limits)])
        low, high = (math.ceil(end) if isinstance(centre, int) else float(f"{end:.3g}") for end in ends)
        with suppress(SettingError):
            around = _range(setting, {"low": low, "high": high, "log": True}, usual)
            if all(_is_allowed(base, name, around.value(end)) for end in around.extremes):
                return around
    return None


def _allowed(setting: Setting, base: AgentSettings, others: Collection[Any]) -> Choices | None:
    allowed = [plain(setting.read(each)) for each in others if _is_allowed(base, setting.name, each)]
    values = {label_of(each): each for each in (*allowed, plain(getattr(base, setting.name)))}
    ordered = sorted(values.items(), key=lambda pair: math.inf if pair[1] == "auto" else Schedule(pair[1]).start)
    return Choices(dict(ordered)) if len(values) > 1 else None


def _is_allowed(base: AgentSettings, name: str, value: Any) -> bool:
    try:
        replace(base, **{name: value})
    except (ValueError, AssertionError):
        return False
    return True
