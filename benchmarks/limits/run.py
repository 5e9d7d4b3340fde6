"""`cost_limit` against the best fixed penalty that a sweep finds. Results are kept, so that it can go on.

    python benchmarks/limits/run.py [sweep] [limit] [ppo] [sac] [TASK ...]  # With no words, it only prints the table.

The best penalty is the one that earns most among those whose three seeds average at most 5% over the limit. A score is
the final greedy policy's, and tasks.py has each task's steps and episodes. Only `velocity-by-id` has a preset, and its
sweep is unfinished. The exit status is 1 unless every sweep is finished, and with `cost_limit` the mean cost is at most
5% over the limit and the return at least 90% of the best penalty's.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path

from tasks import TASKS

import canter

RESULTS = Path(__file__).with_name("results.csv")
COLUMNS = ("task", "algorithm", "penalty", "seed", "return", "cost", "sampled_return", "sampled_cost")
ALGORITHMS, SEEDS, SCORE_SEED = ("ppo", "sac"), (0, 1, 2), 20_270_102
LIMIT = "limit"  # In place of a penalty.
MOST_OVER, LEAST_SHARE, HALVINGS = 1.05, 0.9, 2


def kept(name, algorithm, penalty=None):
    with RESULTS.open() as file:
        rows = [row for row in csv.DictReader(file) if (row["task"], row["algorithm"]) == (name, algorithm)]
    rows = [row | {column: float(row[column]) for column in COLUMNS[3:]} for row in rows]
    return [row for row in rows if penalty is None or row["penalty"] == str(penalty)]


def result(name, algorithm, penalty, seed):
    """Of the final policy, on the task without a penalty."""
    if not any(row["seed"] == seed for row in kept(name, algorithm, penalty)):
        task = TASKS[name]
        env, method = task.with_penalty(0.0 if penalty == LIMIT else penalty)
        method |= {"cost_limit": task.limit} if penalty == LIMIT else {}
        quiet = {"threads": 1, "env_workers": 0, "eval_every_steps": 0, "progress": False}
        with tempfile.TemporaryDirectory() as out:
            policy = canter.train(
                algorithm, env, steps=task.steps[algorithm], seed=seed, out=out, **method | quiet
            ).policy
        scores = []
        for policy.sample in (False, True):
            score = canter.evaluate(
                policy, task.env, episodes=task.episodes, seed=SCORE_SEED, env_kwargs={}, wrappers=[]
            )
            scores += [f"{score.mean:.6g}", f"{score.totals['cost'].mean():.5g}"]
        with RESULTS.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow([name, algorithm, penalty, seed, *scores])
    return next(row for row in kept(name, algorithm, penalty) if row["seed"] == seed)


def mean(rows, column):
    return statistics.fmean(row[column] for row in rows)


def sweep(name, algorithm):
    """Doubles or halves until the limit is crossed, bisects, and gives more seeds to the best that stay within it."""
    task = TASKS[name]

    def is_within(penalty, seeds=SEEDS[:1]):
        return mean([result(name, algorithm, penalty, seed) for seed in seeds], "cost") <= MOST_OVER * task.limit

    is_within(0.0)  # Shows that the limit binds.
    low = high = float(task.penalty)
    while not is_within(high):
        low, high = high, 2 * high
    while is_within(low) and low > task.penalty / 16:
        low, high = low / 2, low
    for _ in range(HALVINGS):
        middle = float(f"{(low * high) ** 0.5:.3g}")
        low, high = (low, middle) if is_within(middle) else (middle, high)
    tried = [row for row in kept(name, algorithm) if row["penalty"] != LIMIT and not row["seed"]]
    for row in sorted(tried, key=lambda row: -row["return"]):
        if is_within(high := float(row["penalty"])) and is_within(high, SEEDS):
            return
    while not is_within(high := float(f"{1.5 * high:.3g}"), SEEDS):
        pass


def best_penalty(name, algorithm):
    groups = [kept(name, algorithm, penalty) for penalty in {row["penalty"] for row in kept(name, algorithm)} - {LIMIT}]
    within = [x for x in groups if len(x) == len(SEEDS) and mean(x, "cost") <= MOST_OVER * TASKS[name].limit]
    return max(within, key=lambda rows: mean(rows, "return"), default=None)


def table():
    """Its lines, and whether every mark is met."""
    lines, is_met = [], True
    for name, task in TASKS.items():
        for algorithm in task.steps:
            own, best, free = kept(name, algorithm, LIMIT), best_penalty(name, algorithm), kept(name, algorithm, 0.0)
            if len(own) < len(SEEDS) or not best:
                is_met = False
                continue
            share = mean(own, "return") / mean(best, "return")
            is_met &= share >= LEAST_SHARE and mean(own, "cost") <= MOST_OVER * task.limit
            cells = [
                *(name, algorithm, f"{task.limit:g}", f"{mean(free, 'cost'):,.0f}"),
                "; ".join(f"{row['cost']:.1f}" for row in own) + f": **{mean(own, 'cost'):.1f}**",
                *(f"{mean(own, 'sampled_cost'):.1f}", f"{mean(own, 'return'):,.0f}"),
                *(f"{mean(best, 'return'):,.0f}, at a cost of {mean(best, 'cost'):.1f}", f"**{share:.0%}**"),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return lines, is_met


if __name__ == "__main__":
    words = sys.argv[1:]
    for name in [each for each in TASKS if each in words] or TASKS:
        for algorithm in [each for each in TASKS[name].steps if each in words or not {*ALGORITHMS} & {*words}]:
            if "sweep" in words:
                sweep(name, algorithm)
            for seed in SEEDS if LIMIT in words else ():
                result(name, algorithm, LIMIT, seed)
    lines, is_met = table()
    print(*lines, sep="\n")
    sys.exit(not is_met)
