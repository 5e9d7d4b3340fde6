"""Runs a learner on a task, for all runs and all values of its settings at once; and tabulates and plots the result."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from canter.analysis.formatting import counted
from canter.analysis.panels import panels_figure
from canter.analysis.style import save_figure
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.settings import Count, CountOrZero, Settings
from canter.envs.finite import probabilities
from canter.linear.learners.base import Learner
from canter.linear.task import BatchRandom, Task, Transition, require_task, stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASUREMENTS = 100

_DIVERGED = 1000  # An error this many times the scale of the task counts as divergence.
_PLOT_RANGE = 1e6  # Errors are drawn within this factor of that scale, or one exponential curve would flatten the rest.


class _Plan(Settings):
    steps: Count
    runs: Count
    seed: CountOrZero
    measure_every_steps: Count | None = None


def run(
    learner: type[Learner],
    task: Task,
    *,
    steps: int,
    runs: int = 10,
    seed: int = 0,
    measure_every_steps: int | None = None,
    **settings: Any,
) -> "Result":
    """Runs a learner on a task, and measures its error against the exact answer.

    A setting given as a list is swept, and each combination of values is a variant with `runs` runs. A run has the
    same random numbers in every variant and with every learner. The error is measured about a hundred times, or every
    `measure_every_steps`. A run that diverges is reported in the result, and disturbs no other.
    """
    plan = _Plan(steps=steps, runs=runs, seed=seed, measure_every_steps=measure_every_steps)
    _check(learner, task)
    swept = {name: _values(name, given) for name, given in settings.items() if _is_list(given)}
    variants = [
        learner.Settings(**settings | dict(zip(swept, values, strict=True)))
        for values in itertools.product(*swept.values())
    ]
    model = learner(task, variants, plan.runs, plan.seed)
    data = stream(task, BatchRandom(plan.seed, "data", plan.runs, len(variants)), model.behaviour)
    truth = np.asarray(model.truth())

    period = plan.measure_every_steps or math.ceil(plan.steps / _MEASUREMENTS)
    measured_at = [*range(0, plan.steps, period), plan.steps]
    measured = []
    with np.errstate(all="ignore"):
        for count in np.diff(measured_at, prepend=0):
            for transition in itertools.islice(data, count):
                model.update(transition)
            measured.append(_measure(model, truth))
    estimates, errors = (np.stack(part) for part in zip(*measured, strict=True))
    shape = len(measured_at), len(variants), plan.runs
    return Result(
        learner=model,
        variants=[{name: getattr(each, name) for name in swept} for each in variants],
        steps=np.array(measured_at),
        estimates=np.moveaxis(estimates, -1, 1).reshape(*shape, *truth.shape),
        errors=np.where(np.isfinite(errors), errors, np.inf).reshape(shape),
        truth=truth,
    )


def transitions(
    task: Task, *, steps: int, runs: int = 10, seed: int = 0, behaviour: Callable[[Array], ArrayLike] | None = None
) -> Iterator[Transition]:
    """The data that `run` learns from. A `behaviour` maps states [runs] to probabilities [runs, A] or [A]."""
    require_task(task)
    plan = _Plan(steps=steps, runs=runs, seed=seed)
    shape = plan.runs, task.mdp.actions

    def probs(state: Array) -> Array | None:
        if behaviour is None:
            return None
        return np.broadcast_to(probabilities("behaviour", behaviour(state), shape, shape[1:]), shape).T

    return itertools.islice(stream(task, BatchRandom(plan.seed, "data", plan.runs), probs), plan.steps)


def _check(learner: type[Learner], task: Task) -> None:
    if not (isinstance(learner, type) and issubclass(learner, Learner)):
        raise SettingError(f"The learner must be a class such as canter.linear.TD, not {learner!r:.80}.")
    if inspect.isabstract(learner):
        missing = ", ".join(sorted(learner.__abstractmethods__))
        raise SettingError(f"{learner.__name__} lacks {missing}. Define them, or derive it from a learner such as TD.")
    require_task(task)
    if learner.needs and task.is_trajectory != (learner.needs == "a trajectory"):
        remedy = (
            "state_distribution=task.distribution" if task.is_trajectory else "state_distribution=None, dataset=None"
        )
        raise SettingError(f"{learner.__name__} needs {learner.needs}. Give it task.replace({remedy}).")


def _is_list(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or np.ndim(given) > 0


def _values(name: str, given: Any) -> list[Any]:
    if len(given) == 0:
        raise SettingError(f"{name} is an empty list: give it at least one value.")
    return list(given)


def _measure(model: Learner, truth: Array) -> tuple[Array, Array]:
    """A copy of the estimates [..., B], and their errors [B]."""
    estimate = np.array(model.estimate())
    if estimate.shape != (wanted := (*truth.shape, len(model.streams))):
        raise SettingError(
            f"{type(model).__name__}.estimate gave shape {estimate.shape}. It must be {wanted}: that of the truth, "
            "and then the batch."
        )
    return estimate, model.error(estimate - truth[..., None])


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What `run` returns: T measurements of V variants with R runs each."""

    learner: Learner  # As it ended. Its stream `v * R + r` is run r of variant v.
    variants: list[dict[str, Any]]  # [V]: the values of the swept settings.
    steps: Array  # [T], from 0.
    estimates: Array  # [T, V, R, ...]
    errors: Array  # [T, V, R]; infinite after an overflow.
    truth: Array  # [...]

    @property
    def diverged(self) -> Array:
        """[V, R]: whether the last error is over 1,000 times the largest of the first errors, the true values and 1."""
        return np.asarray(self.errors[-1] > _DIVERGED * self._scale)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each variant: the median, min and max of the last errors of its runs, and how many diverged."""
        last = self.errors[-1]
        summary = {"error": np.median(last, 1), "min": last.min(1), "max": last.max(1)}
        settings = {name: _column([variant[name] for variant in self.variants]) for name in self.variants[0]}
        return pd.DataFrame({**settings, **summary, "diverged": self.diverged.sum(1)})

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Each variant's error over the steps. Saves it too, if given a .png, .svg or .pdf path."""
        return plot({type(self.learner).__name__: [self]}, path)

    def __repr__(self) -> str:
        title = f"{type(self.learner).__name__}, {counted(self.errors.shape[2], 'run')} of {self.steps[-1]:,} steps"
        rounded = dict.fromkeys(["error", "min", "max"], "{:.3g}".format)
        rows = self.table.to_string(index=False, float_format="{:g}".format, formatters=rounded)
        return f"{title}. {self.learner.error_name}:\n{rows}"

    @property
    def _scale(self) -> float:
        """The largest of the initial errors, the true values and 1."""
        return float(max(1, self.errors[0].max(), abs(self.truth).max()))

    def _curves(self, name: str) -> Iterator[pd.DataFrame]:
        """For each variant, the median and the middle half of its runs, as `panels_figure` takes them."""
        floor, ceiling = self._scale / _PLOT_RANGE, self._scale * _PLOT_RANGE
        for index, variant in enumerate(self.variants):
            low, median, high = np.quantile(self.errors[:, index].clip(floor, ceiling), [0.25, 0.5, 0.75], axis=1)
            # Drawn along the limit, a curve would seem to have settled there.
            outside = np.pad((median <= floor) | (median >= ceiling), (1, 1), constant_values=(False, True))
            curve = pd.DataFrame({"y": median, "low": low, "high": high})
            curve.loc[outside[:-2] & outside[1:-1] & outside[2:]] = np.nan
            label = ", ".join(filter(None, [name, *(_setting_label(*setting) for setting in variant.items())]))
            yield curve.assign(x=self.steps, label=label)


def plot(
    panels: Mapping[str, Result | Sequence[Result]] | Sequence[Result], path: str | Path | None = None
) -> "Figure":
    """Draws an error curve for each variant of each result: in one panel, or in a panel for each title of a dict."""
    titled = panels if isinstance(panels, Mapping) else {"": panels}
    groups = {title: _listed(given) for title, given in titled.items()}
    if not groups or not all(groups.values()):
        raise SettingError("There is nothing to plot: give each title a result, as in plot({'Baird': [td, etd]}).")
    curves = [
        curve.assign(panel=title)
        for title, results in groups.items()
        for result, name in zip(results, _names(results), strict=True)
        for curve in result._curves(name)
    ]
    error_names = {result.learner.error_name for results in groups.values() for result in results}
    figure = panels_figure(
        pd.concat(curves),
        x_label="Steps",
        y_label=error_names.pop() if len(error_names) == 1 else "Error",
        log_y=True,
        caption="The median and the middle half of the runs. A curve ends when it has risen or fallen a millionfold.",
    )
    if path is not None:
        save_figure(figure, path)
    return figure


def _listed(given: Result | Sequence[Result]) -> list[Result]:
    results = list(given) if isinstance(given, Iterable) else [given]
    for result in results:
        if not isinstance(result, Result):
            raise SettingError(f"Only results of linear.run can be plotted, not {result!r:.80}.")
    return results


def _names(results: Sequence[Result]) -> list[str]:
    """What tells the results of one panel apart, besides their swept settings."""
    if len(results) == 1 and results[0].variants[0]:
        return [""]
    names = [type(result.learner).__name__ for result in results]
    return [f"{name} {place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _column(values: list[Any]) -> "pd.Series[Any]":
    """Keeps None, which pandas would turn into NaN."""
    return pd.Series(values, dtype=object if None in values else None)


def _setting_label(name: str, value: Any) -> str:
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
