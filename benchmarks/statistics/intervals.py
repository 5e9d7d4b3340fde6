"""Measures how often the 95% intervals hold the true value, on simulated scores.

    python benchmarks/statistics/intervals.py [--trials 500]

Each shape of shapes.py has 500 trials on one environment and 250 on five, for a standard error of 1 to 2.5 points.
"""

import argparse
import zlib

import numpy as np
from shapes import SEEDS, SHAPES, print_table

from canter.analysis.intervals import difference_interval, mean_interval
from canter.analysis.scores import AVERAGES, bootstrap, mean_difference, probability_of_improvement

ENVS = 5
POPULATION = 400_000
ADVANTAGE = 0.2  # Of the first method over the second.


def averages(strata):
    return np.stack([average(strata) for average in AVERAGES.values()])


def contrasts(first, second):
    return np.stack([mean_difference(first, second), probability_of_improvement(first, second)])


def draw(shape, random, seeds, envs):
    """Two methods' scores. Each environment has a level of its own."""
    return [[shape(random, seeds) + env / 4 + shift for env in range(envs)] for shift in (ADVANTAGE, 0)]


def coverage(name, seeds, envs, trials):
    shape, random = SHAPES[name], np.random.default_rng([zlib.crc32(name.encode()), seeds, envs])
    first, second = draw(shape, random, POPULATION, envs)
    truth = np.concatenate([averages(first), contrasts(first, second)])
    hits = []
    for _ in range(trials):
        first, second = draw(shape, random, seeds, envs)
        _, low, high = np.hstack([bootstrap(averages, first), bootstrap(contrasts, first, second)])
        hits.append([*((low <= truth) & (truth <= high))])
        if envs == 1:
            by_t = (mean_interval(first[0]), truth[0]), (difference_interval(first[0], second[0]), truth[3])
            hits[-1] += [low <= true <= high for (low, high), true in by_t]
    return np.mean(hits, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    names = ["mean", "median", "iqm", "difference", "probability", "mean, by t", "difference, by Welch"]
    for envs, count in ((1, trials), (ENVS, trials // 2)):
        rows = {}
        for shape in SHAPES:
            shares = np.stack([coverage(shape, seeds, envs, count) for seeds in SEEDS], axis=1)
            rows |= {f"{name}; {shape}": row for name, row in zip(names, shares, strict=False)}
        print_table(f"Coverage on {envs} environments, {count:,} trials", dict(sorted(rows.items())))


if __name__ == "__main__":
    main()
