"""Measures how often some pair of identical methods gets a winner, and how often a real difference is found.

    python benchmarks/statistics/verdicts.py [--trials 2000]

Each shape of shapes.py has 2,000 trials on one environment and 500 on three, so at a true 5% the standard error is 0.5
or 1 point. Real differences have normal scores. The exit status is 1 if a false winner is more frequent than 5% by more
than that noise explains.
"""

import argparse
import sys
import zlib

import numpy as np
from scipy import stats
from shapes import SEEDS, SHAPES, print_table

from canter.analysis.comparisons import LEVEL, holm, judge, judge_by_env, welch_test

ENVS, METHODS = 3, 4
SLOWER = 4  # Permutation tests get so many times fewer trials.


def declared(name, seeds, envs, trials, advantage=0.0, test=judge, against=None):
    """The share of studies with a conclusive pair. `seeds` has a count for each method."""
    random, count = np.random.default_rng([zlib.crc32(name.encode()), *seeds, envs]), 0
    for _ in range(trials):
        raw = {str(method): {} for method in range(len(seeds))}
        normalized = {method: {} for method in raw}
        for env in range(envs):
            scores = [10**env * (SHAPES[name](random, n) + advantage * (m == 0)) for m, n in enumerate(seeds)]
            least, most = min(map(np.min, scores)), max(map(np.max, scores))
            for method, each in zip(raw, scores, strict=True):
                raw[method][env], normalized[method][env] = each, (each - least) / (most - least)
        count += any(pair.is_conclusive for pair in test(raw, normalized, against=against))
    return count / trials


def judge_both_ways(*scores, against):
    return judge(*scores, against=against) + judge_by_env(*scores, against=against)


def declared_by_welch_alone(name, seeds, trials):
    random, count = np.random.default_rng(seeds), 0
    for _ in range(trials):
        scores = [SHAPES[name](random, seeds) for _ in range(METHODS)]
        count += holm([welch_test(a, b) for i, a in enumerate(scores) for b in scores[:i]]).min() <= LEVEL
    return count / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=2000)
    trials, cells = parser.parse_args().trials, []
    for methods, envs in ((2, 1), (METHODS, 1), (2, ENVS), (METHODS, ENVS)):
        count = trials if envs == 1 else trials // SLOWER
        rows = {name: [declared(name, [seeds] * methods, envs, count) for seeds in SEEDS] for name in SHAPES}
        print_table(f"Winners among {methods} identical methods on {envs} environments, {count:,} trials", rows)
        cells += [(share, count) for row in rows.values() for share in row]

    for title, envs, how in (
        ("against one of them, on 1 environment", 1, {"against": ["0"]}),
        (f"against one of them, on {ENVS} environments", ENVS, {"against": ["0"]}),
        (f"on any one of {ENVS} environments", ENVS, {"test": judge_by_env}),
        ("the same, against one of them", ENVS, {"test": judge_by_env, "against": ["0"]}),
        ("overall or on any one environment", ENVS, {"test": judge_both_ways}),
    ):
        count = trials if envs == 1 else trials // SLOWER
        rows = {name: [declared(name, [seeds] * METHODS, envs, count, **how) for seeds in SEEDS] for name in SHAPES}
        print_table(f"Winners among {METHODS} identical methods, {title}, {count:,} trials", rows)
        if how.get("test") is not judge_both_ways:  # Those are two families, each at the level.
            cells += [(share, count) for row in rows.values() for share in row]

    rows = {name: [declared_by_welch_alone(name, seeds, trials) for seeds in SEEDS] for name in SHAPES}
    print_table(f"The same for {METHODS} methods on 1 environment, by Welch's test alone", rows)
    uneven = ((3, 5), (3, 10), (5, 10), (10, 30))
    rows = {name: [declared(name, seeds, 1, trials) for seeds in uneven] for name in SHAPES}
    print_table("The same for 2 methods with unequal seeds", rows, [f"{a}, {b}" for a, b in uneven])
    cells += [(share, trials) for row in rows.values() for share in row]
    rows = {
        f"ahead by {gap} deviations": [declared("normal", [n, n], 1, trials, 0.25 * gap) for n in SEEDS]
        for gap in (1, 2)
    }
    print_table("Real differences that are found, on 1 environment", rows)

    # A share that is truly at the level will be measured above it half the time, so allow for the simulation's noise.
    limits = [stats.binom.ppf(1 - 0.05 / len(cells), count, LEVEL) / count for _, count in cells]
    sys.exit(any(share > limit for (share, _), limit in zip(cells, limits, strict=True)))


if __name__ == "__main__":
    main()
