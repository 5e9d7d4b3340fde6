"""Off-policy evaluation: what a policy would earn, judged from the data of another."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd

from canter.accel.cpu.program import TraceCache
from canter.accel.devices import using_threads
from canter.analysis.formatting import counted
from canter.core.arrays import Array
from canter.core.code import load_object
from canter.core.console import say
from canter.core.errors import SettingError, suggestion, warn
from canter.core.seeds import derive_seed
from canter.core.settings import CountOrZero, Settings, Share, Within, settings_of
from canter.data.reading import read_log
from canter.evaluation.evaluate import show_return
from canter.offline.clock import clock_of, is_hidden, with_clock
from canter.offline.coverage import check_coverage
from canter.offline.estimators import FQE, DiffGQ1, DiffGQ2, DiffSGQ, DualDICE, GenDICE, GradientDICE, RatioEstimator
from canter.offline.fitting import Estimator, FitSettings, fit
from canter.offline.querying import query_policy
from canter.offline.transitions import EstimatorData
from canter.policies.loading import load
from canter.policies.policy import Policy, TeamPolicy

METHODS: dict[str, type[Estimator]] = {
    "fqe": FQE,
    "diff-sgq": DiffSGQ,
    "diff-gq1": DiffGQ1,
    "diff-gq2": DiffGQ2,
    "gradient-dice": GradientDICE,
    "gen-dice": GenDICE,
    "dual-dice": DualDICE,
}
_DEFAULT_GAMMA = 0.99
_QUANTITIES = {"return": "a discounted return", "rate": "a reward rate"}


class Question(Settings):
    """What to estimate, and with how many seeds."""

    gamma: Share | None = None  # The discount of the return, below 1. None: 0.99.
    rate: bool = False  # Estimate the long-run reward per step, and not the discounted return.
    seeds: Annotated[int, Within(1, 1000)] = 3  # How often each method is fitted.
    seed: CountOrZero = 0  # All of those fits derive from it.
    progress: bool = True  # Show each fit's result as it comes.

    def __post_init__(self) -> None:
        if self.rate and self.gamma is not None:
            raise SettingError("A reward rate has no discount: give gamma or rate, not both.")
        if self.gamma == 1:
            raise SettingError(
                "gamma=1 is not valid: estimates look beyond time limits, where an undiscounted return need not be "
                "finite. Choose gamma < 1, or ask for the reward per step with rate."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """What `estimate` returns: each method's estimate for each seed."""

    gamma: float | None  # None for a reward rate.
    transitions: int
    episodes: int
    values: dict[str, Array]  # By method, one for each seed. NaN where the fit diverged.
    ratios: dict[str, Array]  # By DICE method, [seeds, N]: each transition's density ratio, in the order of the rows.

    @property
    def table(self) -> pd.DataFrame:
        """A row for each method: the mean, std, min and max of the seeds that did not diverge, and how many did."""
        seeds = pd.DataFrame(self.values)
        table = seeds.agg(["mean", "std", "min", "max"]).T.assign(diverged=seeds.isna().sum())
        return table.rename_axis("method")

    def __str__(self) -> str:
        asked = "Reward rate" if self.gamma is None else f"Discounted return (gamma {self.gamma})"
        lines = [f"{asked}, from {self.transitions:,} transitions in {counted(self.episodes, 'episode')}"]
        return "\n".join(lines + [f"  {name:<13} {_summary(values)}" for name, values in self.values.items()])

    __repr__ = __str__


class _Ratios(dict[str, Array]):
    """A method that was left out is fitted once its ratios are asked for by name."""

    def __init__(self, left_out: Iterable[str], fit: Callable[[str], object]) -> None:
        self._fits = dict.fromkeys(left_out, fit)

    def __missing__(self, name: str) -> Array:
        self._fits[name](name)
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def estimate(
    policy: Policy | str | Path,
    data: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    gamma: float | None = None,
    rate: bool = False,
    methods: str | type[Estimator] | Iterable[str | type[Estimator]] | None = None,
    seeds: int = 3,
    seed: int = 0,
    progress: bool = True,
    **settings: Any,
) -> Estimates:
    """The policy's discounted return from the logged starts, or with `rate` its reward per step, with no time limit.

    `policy` is a loaded policy or a run's folder. `data` and `columns` are as for `canter.train`. By default all
    `methods` that can answer are used. Further `settings` go to each of them that has such a setting.

    A termination ends a return, while for a rate a new episode begins. The policy is deterministic unless it was
    loaded with `sample=True`. What it sees and remembers is taken for the environment's whole state,
    with the time since the episode's start if the data plainly depend on that.
    """
    asked = Question(gamma=gamma, rate=rate, seeds=seeds, seed=seed, progress=progress)
    named = [methods] if isinstance(methods, str | type) else list(methods or ())
    kinds = _find_methods(named, asked.rate)
    discount = 1.0 if asked.rate else _DEFAULT_GAMMA if asked.gamma is None else asked.gamma
    method_settings = _settings_for(kinds, settings, discount)
    policy = load(policy) if isinstance(policy, str | Path) else policy
    if not isinstance(policy, Policy):
        raise SettingError(f"{policy!r:.80} is not one of Canter's policies. Give canter.load(folder), or the folder.")
    if isinstance(policy, TeamPolicy) and not policy.interchangeable:
        raise SettingError(
            "This policy acts differently for each agent. Give one seat's, as policy[agent] in Python or with --agent "
            "on the command line, and that agent's transitions."
        )
    without_ratio = _lacking_a_ratio(policy, kinds)
    threads = max(each.threads for each in method_settings.values())
    log = read_log(data, columns)
    given_order = log.given_order
    for note in log.notes if asked.progress else ():
        say(note)
    with using_threads(threads):
        transitions = query_policy(policy, log, discount, asked.seed)
        if doubt := check_coverage(transitions):
            warn(doubt)
        if (clock := clock_of(transitions)) and is_hidden(clock, transitions):
            transitions = with_clock(transitions, clock)
            if asked.progress:
                say(f"The data follow a hidden clock. It is taken to start again after {clock.limit:,} transitions.")

    def fit(name: str) -> Array:
        """Gives the method's estimates, and notes its ratios."""
        if name in without_ratio:
            warn(
                "A deterministic policy with continuous actions has no density ratio to the data, so expect large "
                f"errors from {name}. Rely on fqe, or on diff-sgq for a rate."
            )
        found, traces, rows = [], TraceCache(), []
        for number in range(asked.seeds):
            with using_threads(threads):
                seed = derive_seed(asked.seed, "fit", number)
                model, per_step = fit_estimator(kinds[name], transitions, method_settings[name], seed, traces)
                if isinstance(model, RatioEstimator):
                    rows.append(transitions.by_logged_row(model.ratios(transitions))[given_order])
            found.append(per_step if asked.rate else per_step / (1 - discount))
            if asked.progress:
                say(f"{name}, fit {number + 1} of {asked.seeds}: {_summary(np.array(found[-1:]))}")
        if rows:
            ratios[name] = np.array(rows, np.float32)
        return np.array(found)

    left_out = [] if named else without_ratio
    ratios = _Ratios(left_out, fit)
    values = {name: fit(name) for name in kinds if name not in left_out}
    return Estimates(
        gamma=None if asked.rate else discount,
        transitions=len(transitions),
        episodes=transitions.starts,
        values=values,
        ratios=ratios,
    )


def fit_estimator(
    kind: type[Estimator], data: EstimatorData, settings: FitSettings, seed: int, traces: TraceCache | None = None
) -> tuple[Estimator, float]:
    """The fitted estimator, and the reward per step that it finds.

    That is NaN if the fit diverged: its loss is not finite, or its estimate lies beyond what the logged rewards allow
    by more than their whole range.
    """
    scaled, mean, unit = data.standardized()
    inputs = data.state | data.action
    model, is_finite = fit(lambda: kind(scaled, settings), settings, inputs, scaled.samples, seed, traces)
    with np.errstate(all="ignore"):
        found = model.estimate(scaled) if is_finite else math.nan
    low, high = scaled.reward_range
    margin = (high - low) or math.inf  # An estimate this far beyond what is possible is on its way to overflow.
    return model, mean + unit * found if low - margin <= found <= high + margin else math.nan


def _find_methods(given: Iterable[str | type[Estimator]], rate: bool) -> dict[str, type[Estimator]]:
    question = "rate" if rate else "return"
    able = {name: kind for name, kind in METHODS.items() if question in kind.answers}
    names, found = {kind: name for name, kind in METHODS.items()}, {}
    for each in given:
        kind: Any = each
        if isinstance(each, str):
            kind = load_object(each) if ":" in each else METHODS.get(each.lower().replace("_", "-"))
        if not (isinstance(kind, type) and issubclass(kind, Estimator)):
            raise SettingError(
                f"There is no method {each!r}.{suggestion(str(each), METHODS)} Choose from {', '.join(able)}, "
                "or give a subclass of one."
            )
        name = names.get(kind, kind.__name__)
        if question not in kind.answers:
            wanted, other = _QUANTITIES[question], _QUANTITIES[kind.answers[0]]
            raise SettingError(f"{name} estimates {other}, not {wanted}. For that, choose from {', '.join(able)}.")
        found[name] = kind
    return found or able


def _lacking_a_ratio(policy: Policy, kinds: Mapping[str, type[Estimator]]) -> list[str]:
    """The methods that learn a density ratio, if this policy has none."""
    has_none = policy.codec.spaces.numbers and not policy.sample
    return [name for name, kind in kinds.items() if has_none and issubclass(kind, RatioEstimator)]


def _settings_for(
    kinds: Mapping[str, type[Estimator]], given: Mapping[str, Any], gamma: float
) -> dict[str, FitSettings]:
    known = {name: settings_of(kind.Settings) for name, kind in kinds.items()}
    usable = {setting for each in known.values() for setting in each}
    for setting in given.keys() - usable:
        nearest = suggestion(setting, usable | settings_of(Question).keys() | {"methods"})
        raise SettingError(f"There is no setting {setting!r} for {', '.join(kinds)}.{nearest}")
    return {
        name: kind.settings_for(gamma, {setting: value for setting, value in given.items() if setting in known[name]})
        for name, kind in kinds.items()
    }


def _summary(values: Array) -> str:
    finite = values[np.isfinite(values)]
    if not len(finite):
        return "diverged"
    notes = [f"{show_return(finite.min())} to {show_return(finite.max())} over {len(finite)} seeds"] * (len(finite) > 1)
    notes += [f"{len(values) - len(finite)} of {len(values)} diverged"] * (len(finite) < len(values))
    return show_return(finite.mean()) + (f" ({'; '.join(notes)})" if notes else "")
