"""Reverse RL (Zhang, Veeriah and Whiteson 2020): a drone notices that it has used an unusual amount of energy."""

from itertools import count

import numpy as np
import pandas as pd
from claims import claim, main

from canter import linear
from canter.analysis.panels import panels_figure

STEPS, ONSET, RUNS = 20_000, 10_000, 10


def extra_energy(task, seed):
    """From the onset, half of the steps use 2 more."""
    random = np.random.default_rng(seed)
    for step, t in enumerate(linear.transitions(task, steps=STEPS, runs=RUNS, seed=seed)):
        yield t._replace(reward=t.reward + 2 * random.integers(2, size=RUNS)) if step >= ONSET else t


def other_policy(task, seed):
    """From the onset, the drone mostly goes clockwise."""
    steps, changed = count(), [0.9, 0.1]
    return linear.transitions(
        task,
        steps=STEPS,
        runs=RUNS,
        seed=seed,
        behaviour=lambda state: changed if next(steps) >= ONSET else task.behaviour[state],
    )


def reproduce(seed):
    plan, off_policy = {"steps": 50_000, "runs": RUNS, "seed": seed}, linear.tasks.microdrone(target=0.1)
    on_policy = linear.run(linear.ReverseTD, linear.tasks.microdrone(), **plan)
    claim("ReverseTD, on-policy", on_policy.table.error[0], below=0.5)
    claim("ReverseTD, off-policy", linear.run(linear.ReverseTD, off_policy, **plan).table.error[0], below=0.2)
    result = linear.run(linear.QuantileReverseTD, off_policy, **plan)
    claim("QuantileReverseTD, off-policy", result.table.error[0], below=0.3)

    usual, curves = linear.tasks.microdrone(target=0.1, behaviour=0.1), []
    for title, flight in [("Extra energy", extra_energy), ("Another policy", other_policy)]:
        scores = result.learner.anomaly_scores(flight(usual, seed + 1))
        before, after = np.median(scores[:ONSET].mean(0)), np.median(scores[ONSET:].mean(0))
        claim(f"{title}: the score, which was {before:.2f} before", after, above=before + 0.15)
        low, median, high = np.quantile(scores.reshape(-1, 100, RUNS).mean(1), [0.25, 0.5, 0.75], axis=1)
        curve = {"x": np.arange(50, STEPS, 100), "y": median, "low": low, "high": high}
        curves.append(pd.DataFrame({"panel": title, "label": "QuantileReverseTD", **curve}))
    caption = "The anomaly starts after 10k steps. Means of 100 steps: the median and the middle half of the runs."
    return panels_figure(pd.concat(curves), x_label="Steps", y_label="Anomaly score", caption=caption)


if __name__ == "__main__":
    main(reproduce)
