"""Writes the table and the figure of results/published.csv into the manual. It trains nothing.

python benchmarks/learning/published_summary.py
"""

import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

from canter.analysis.intervals import mean_interval
from canter.analysis.style import COLOURS, GREY, label_axes, panel_grid, save_figure

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "results.md"
HEADER = "| Method | Task | Steps | Each seed | Mean (95% interval) | Mark | Published | Minutes a run |"


def tasks():
    """Each method and environment, in the order of the marks, with its mark and its runs."""
    results = pd.read_csv(HERE / "results" / "published.csv")
    for method, envs in tomllib.loads((HERE / "marks" / "published.toml").read_text()).items():
        for env, mark in envs.items():
            yield method, env, mark, results[(results["method"] == method) & (results["env"] == env)]


def show(score):
    return f"{score:,.0f}" if abs(score) >= 200 else f"{score:.1f}"


def row(method, env, mark, runs):
    goal, published = f"{mark['mean']:,}" if "mean" in mark else "", mark.get("published", "")
    if runs.empty:
        return [method, env, "", "Not run", "", goal, published, ""]
    scores = runs["score"].to_numpy()
    interval = " ({} to {})".format(*map(show, mean_interval(scores))) if len(scores) > 1 else ""
    missed = ", missed" if scores.mean() < mark.get("mean", -np.inf) else ""
    measured = [f"{runs['steps'].iloc[0]:,}", "; ".join(map(show, scores)), f"**{show(scores.mean())}**{interval}"]
    return [method, env, *measured, goal + missed, published, f"{runs['seconds'].median() / 60:.1f}"]


def table():
    rows = (f"| {' | '.join(row(*task))} |" for task in tasks())
    return "\n".join([HEADER, "|---" * (HEADER.count("|") - 1) + "|", *rows]) + "\n"


def figure():
    measured = [(method, env, mark, runs) for method, env, mark, runs in tasks() if len(runs)]
    drawing, panels = panel_grid([f"{method}: {env.split('/')[-1]}" for method, env, _, _ in measured], columns=4)
    for axes, (_, _, mark, runs) in zip(panels, measured, strict=True):
        for run in runs.itertuples():
            curve = np.array(run.curve.split(), float)
            axes.plot((np.arange(len(curve)) + 0.5) * run.steps / len(curve) / 1000, curve, color=COLOURS[0], lw=1)
        axes.plot(runs["steps"] / 1000, runs["score"], "D", color=COLOURS[1], markersize=4)
        if "mean" in mark:
            axes.axhline(mark["mean"], color=GREY, linestyle="--", lw=1)
    label_axes(panels, "Thousands of steps", "Return")
    return drawing


if __name__ == "__main__":
    PAGE.write_text(re.sub(rf"{re.escape(HEADER)}\n(\|.*\n)*", lambda _: table(), PAGE.read_text()))
    save_figure(figure(), PAGE.with_name("results.png"))
