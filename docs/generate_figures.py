"""Writes the scores and rates that benchmarks/ keeps into the README and the pages of evidence. It trains nothing."""

import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from canter.analysis.intervals import mean_interval
from canter.analysis.style import COLOURS, GREY, label_axes, panel_grid, save_figure

ROOT = Path(__file__).resolve().parents[1]
LEARNING, SPEED = ROOT / "benchmarks/learning", ROOT / "benchmarks/speed"
PAGES = [ROOT / name for name in ("README.md", "docs/evidence/results.md", "docs/evidence/performance.md")]
BLOCK = re.compile(r"(<!-- make docs: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)

SCRIPT = runpy.run_path(str(LEARNING / "run.py"))
WORKLOADS = runpy.run_path(str(SPEED / "workloads.py"))
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "torchrl": "TorchRL", "rejax": "Rejax"}
HEADLINE_SPEEDS = {
    "ppo-cartpole": "PPO, CartPole",
    "ppo-cheetah": "PPO, HalfCheetah",
    "dqn-cartpole": "DQN, CartPole",
    "sac-cheetah": "SAC, HalfCheetah",
    "ppo-breakout": "PPO, Breakout",
    "dqn-breakout": "DQN, Breakout",
}
HEADLINE_SCORES = [
    ("ppo", "HalfCheetah-v5"),
    ("ppo", "Hopper-v5"),
    ("ppo", "Walker2d-v5"),
    ("ppo", "LunarLander-v3"),
    ("sac", "HalfCheetah-v5"),
    ("dqn", "PongNoFrameskip-v4"),
]

Rows = list[list[str]]


def show(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 200 else f"{score:.1f}"


def scores(*studies: str) -> Rows:
    """One table for these studies of benchmarks/learning."""
    results, marks = {}, {}
    for name in studies:
        results |= SCRIPT["read_results"](LEARNING / "results" / f"{name}.csv")
        marks |= SCRIPT["read_marks"](LEARNING / "marks" / f"{name}.toml")
    shown = SCRIPT["read_results"](LEARNING / "results/published.csv")  # A run that is in both stands there alone.
    keys = [key for key, row in results.items() if key not in shown or row["curve"] != shown[key]["curve"]]
    rows = SCRIPT["table"](keys, results, marks)[0]
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def published_tasks() -> Iterator[tuple[str, str, dict[str, Any], pd.DataFrame]]:
    """Each method and environment, in the order of the marks, with its mark and its runs."""
    results = pd.read_csv(LEARNING / "results/published.csv")
    for (method, env), mark in SCRIPT["read_marks"](LEARNING / "marks/published.toml").items():
        yield method, env, mark, results[(results["method"] == method) & (results["env"] == env)]


def published() -> Rows:
    rows = [["Method", "Task", "Steps", "Each seed", "Mean (95% interval)", "Mark", "Published"]]
    for method, env, mark, runs in published_tasks():
        seeds = runs["score"].to_numpy()
        interval = " ({} to {})".format(*map(show, mean_interval(seeds))) if len(seeds) > 1 else ""
        is_met = SCRIPT["verdict"](mark, seeds.tolist(), {})[1]
        goal = f"{mark['mean']:,}" + ", missed" * (not is_met) if "mean" in mark else ""
        measured = [f"{runs['steps'].iloc[0]:,}", "; ".join(map(show, seeds)), f"**{show(seeds.mean())}**{interval}"]
        rows.append([method, env, *measured, goal, mark.get("published", "")])
    return rows


def headline_scores() -> Rows:
    runs = {(method, env): each for method, env, _, each in published_tasks()}
    names = [f"{method.upper()}, {re.sub(r'(NoFrameskip)?-v.$', '', env)}" for method, env in HEADLINE_SCORES]
    chosen = [runs[task] for task in HEADLINE_SCORES]
    return [
        ["", *names],
        ["Steps", *(f"{each['steps'].iloc[0]:,}" for each in chosen)],
        ["Return", *(show(each["score"].mean()) for each in chosen)],
    ]


def rates_of(workload: str) -> pd.DataFrame:
    """A row for each run of the benchmark and a column for each side, with the `ratio` to that run's fastest peer."""
    kept = pd.read_csv(SPEED / "results.csv")
    rates = kept[kept["workload"] == workload].pivot(index="time", columns="side", values="rate")
    peers = rates[list(WORKLOADS["WORKLOADS"][workload].peers)]
    return rates.assign(ratio=rates["canter"] / peers.max(axis=1, skipna=False))


def show_ratio(ratios: pd.Series) -> str:
    spread = f" ({ratios.min():.1f} to {ratios.max():.1f})" if len(ratios) > 1 else ""
    return f"**{ratios.median():.1f}**{spread}"


def speeds() -> Rows:
    rows = [["Workload", "Canter", "Fastest peer", "Ratio", "Runs", "Of the limit", "Mark"]]
    for name, workload in WORKLOADS["WORKLOADS"].items():
        rates = rates_of(name)
        medians = rates.median()
        peer = medians[list(workload.peers)].idxmax()
        share = (rates["canter"] / rates["limit"]).median() if "limit" in rates else np.nan
        verdict = workload.verdict(medians["ratio"], share, all_peers=True).strip("*")
        mark = f"{workload.mark:g}" + f", {verdict}" * (verdict != "met") if workload.mark else ""
        measured = [f"{medians['canter']:,.0f}", f"{PEERS[peer]} {medians[peer]:,.0f}", show_ratio(rates["ratio"])]
        rows.append([f"`{name}`", *measured, str(len(rates)), "" if np.isnan(share) else f"{share:.0%}", mark])
    return rows


def headline_speeds() -> Rows:
    return [list(HEADLINE_SPEEDS.values()), [show_ratio(rates_of(name)["ratio"]) for name in HEADLINE_SPEEDS]]


TABLES = {each.__name__: each for each in (scores, published, headline_scores, speeds, headline_speeds)}


def refreshed(page: str) -> str:
    def block(found: re.Match[str]) -> str:
        name, *arguments = found[2].split()
        return f"{found[1]}\n{SCRIPT['markdown'](TABLES[name](*arguments))}\n\n{found[3]}"

    return BLOCK.sub(block, page)


def draw_published(path: Path) -> None:
    tasks = list(published_tasks())
    drawing, panels = panel_grid([f"{method}: {env.split('/')[-1]}" for method, env, _, _ in tasks], columns=4)
    for axes, (_, _, mark, runs) in zip(panels, tasks, strict=True):
        for run in runs.itertuples():
            curve = np.array(run.curve.split(), float)
            axes.plot((np.arange(len(curve)) + 0.5) * run.steps / len(curve) / 1000, curve, color=COLOURS[0], lw=1)
        axes.plot(runs["steps"] / 1000, runs["score"], "D", color=COLOURS[1], markersize=4)
        if "mean" in mark:
            axes.axhline(mark["mean"], color=GREY, linestyle="--", lw=1)
    label_axes(panels, "Thousands of steps", "Return")
    save_figure(drawing, path)


if __name__ == "__main__":
    if SCRIPT["markdown"](published()) not in PAGES[1].read_text("utf-8"):  # The same picture may have other bytes.
        draw_published(PAGES[1].with_name("results.png"))
    for page in PAGES:
        page.write_text(refreshed(page.read_text("utf-8")), "utf-8")
