"""The lines and the panels that show a run at its end. Training and evaluation are never averaged together."""

import textwrap
from collections.abc import Sequence

import numpy as np

from canter.analysis.curves import Measure
from canter.core.limits import PART, column_of
from canter.evaluation.evaluate import Evaluation, show_return
from canter.explaining.evidence import Evidence
from canter.runs.log_tables import filled
from canter.runs.logs import Finding

_RECENT_EPISODES = 20
_OFFLINE_PANELS = {
    "held_out_log_prob": "Held-out log-likelihood",
    "actor_loss": "Actor's loss",
    "critic_loss": "Critic's loss",
}
_LABEL_WIDTH, _WIDTH = 13, 110


def summary_rows(run: Evidence) -> list[tuple[str, str]]:
    """Each is a label and its text."""
    return [*_returns(run), *_starts(run), *_assessment(run), *_measures(run)]


def summarize(heading: str, rows: Sequence[tuple[str, str]], findings: Sequence[Finding]) -> str:
    width = max(_LABEL_WIDTH, *(len(name) for name, _ in rows))
    lines = [heading, *(f"  {name:<{width}} {text}" for name, text in rows)]
    if findings:
        wrapper = textwrap.TextWrapper(_WIDTH, "  - ", "    ", break_on_hyphens=False)
        lines += ["Findings:", *(wrapper.fill(str(each)) for each in findings)]
    return "\n".join(lines)


def measures_of(run: Evidence) -> list[Measure]:
    """What the curve shows below the returns."""
    of_fit = _OFFLINE_PANELS if run.is_offline else {}
    panels = [Measure(label, filled(run.metrics, name)) for name, label in of_fit.items() if name in run.metrics]
    for name, label in _labels(run).items():
        by_episode = name in run.episodes
        training = (run.episodes["step"], run.episodes[name]) if by_episode else filled(run.metrics, name)
        evaluations, random = filled(run.metrics, f"eval_{name}"), _scores(run.random).get(name)
        if len(training[0]) or len(evaluations[0]):
            panels.append(
                Measure(
                    label if "/" in name else label.capitalize(),
                    training,
                    evaluations,
                    random,
                    by_episode=by_episode,
                    sampled=filled(run.metrics, f"eval_sampled_{name}"),
                    limit=_limits(run).get(name),
                )
            )
    return panels


def _returns(run: Evidence) -> list[tuple[str, str]]:
    recent = run.episodes["return"][-_RECENT_EPISODES:]
    last = f"{show_return(recent.mean())} (the last {len(recent)} episodes" if len(recent) else ""
    if not (run.final and run.random):
        return [("return", f"{last} of training)")] if last else []
    held_out = "held-out " * run.is_held_out
    return [
        (f"{held_out}return", run.final.describe_return() + ", against random opponents" * run.against_random),
        *run.final.rows_by_agent(),
        ("random policy", run.random.describe_return() + ", held out" * run.is_held_out),
        *([("sampled", run.final.sampled.describe_return())] if run.final.sampled else []),
        *([("in training", f"{last})")] if last and not run.against_random else []),
    ]


def _starts(run: Evidence) -> list[tuple[str, str]]:
    """What the run had to beat."""
    rows = [("teacher", str(run.teacher))] if run.teacher else []
    steps, returns = filled(run.metrics, "eval_return")
    if len(steps) and not steps[0]:
        rows.append(("at the start", show_return(returns[0])))
    if (logged := run.logged_returns) is not None:
        rows.append(
            ("logged return", f"{show_return(logged.mean())} (the mean of {len(logged):,} episodes in the data)")
        )
    return rows


def _assessment(run: Evidence) -> list[tuple[str, str]]:
    """Of an offline run, by its own data."""
    columns = {name: filled(run.metrics, name) for name in run.metrics if run.is_offline and name != "step"}
    found = {name: values[-1] for name, (steps, values) in columns.items() if len(steps) and steps[-1] == run.step}
    rows = []
    if "estimated_return" in found:
        logged = found.get("estimated_logged_return")
        beside = "" if logged is None else f", against {show_return(logged)} for the logged behaviour"
        rows.append(("estimate", f"{show_return(found['estimated_return'])}{beside}"))
        gamma, steps = found["estimate_gamma"], found.get("estimate_steps")
        span = f" of {steps:,.0f} steps," if steps else ""
        how = f"Returns{span} discounted by {gamma:g}, fitted to the data (fqe). An estimate, not a measurement."
        rows.append(("", how))
    if "final_held_out_log_prob" in found:
        log_prob = found["final_held_out_log_prob"]
        rows.append(
            ("held out", f"log-likelihood {log_prob:.3g} for each action: an estimate of fit, not of the return")
        )
    apart = [f"{found['choices_apart']:.0%} of its choices are not the logged ones"] if "choices_apart" in found else []
    if "numbers_apart" in found:
        apart.append(f"its actions lie {found['numbers_apart']:.2g} standard deviations from the logged ones")
    return rows + [("strays", "; ".join(apart))] * bool(apart)


def _measures(run: Evidence) -> list[tuple[str, str]]:
    sources = {
        "held out" if run.is_held_out else "in evaluation": _scores(run.final),
        "sampled": _scores(run.final and run.final.sampled),
        "at random": _scores(run.random),
        "in training": _recent_means(run),
    }
    rows = []
    for name, label in _labels(run).items():
        show = "{:.0%}".format if name == "success_rate" else show_return
        limit = _limits(run).get(name)
        shown = [where for where in sources if where != "sampled" or limit is not None]
        if cells := [f"{show(sources[where][name])} {where}" for where in shown if name in sources[where]]:
            rows.append((label, ", ".join(cells) + ("" if limit is None else f"; the limit is {limit:,g}")))
    return rows


def _labels(run: Evidence) -> dict[str, str]:
    """By the name of its column in the metrics."""
    logged = {f"info/{key}": key for key in run.settings["log_info"] if key != "is_success"}
    costs, parts = {column_of(name): name for name in run.limits}, [x for x in run.episodes if x.startswith(PART)]
    return costs | {"length": "length", "success_rate": "success rate"} | dict(zip(parts, parts, strict=True)) | logged


def _limits(run: Evidence) -> dict[str, float]:
    return {column_of(name): limit for name, limit in run.limits.items()}


def _scores(evaluation: Evaluation | None) -> dict[str, float]:
    return evaluation.measures() if evaluation else {}


def _recent_means(run: Evidence) -> dict[str, float]:
    """What is not kept by episode comes from the rows of metrics that hold the last episodes."""
    ends = run.episodes["step"]
    if not len(ends):
        return {}
    means = {}
    for name in _labels(run):
        steps, values = filled(run.metrics, name)
        episodes = np.diff(ends.searchsorted(steps, "right"), prepend=0) * (steps >= ends[-_RECENT_EPISODES:][0])
        if episodes.any():
            means[name] = float(np.average(values, weights=episodes))
    return means | {name: float(column[-_RECENT_EPISODES:].mean()) for name, column in run.episodes.items()}
