"""The marks for sets, graphs and text, with default settings. It exits with 1 if one is missed.

    python benchmarks/sets/run.py [largest] [job-shop] [babyai] [scaling]

A score is the final greedy policy's on fresh episodes: 2,000 for each size of `largest`, 200 for the job shop, which
has one seed, and 500 for BabyAI. `scaling` checks that a step with ten times the entities takes at most ten times as
long.
"""

import statistics
import sys
import tempfile
import time

from tasks import JobShop, Largest, most_work_left, shortest_processing_time

import canter

SEEDS, SCORE_SEED = (0, 1, 2), 20_270_102
QUIET = {"threads": 1, "env_workers": 0, "eval_every_steps": 0, "progress": False}


def trained(algorithm, env, **settings):
    with tempfile.TemporaryDirectory() as out:
        return canter.train(algorithm, env, out=out, **QUIET | settings).policy


def score(policy, env, episodes, **env_kwargs):
    return canter.evaluate(policy, env, episodes=episodes, seed=SCORE_SEED, env_kwargs=env_kwargs).mean


def report(name, scores):
    print(f"{name}: {'; '.join(f'{each:.4g}' for each in scores)}, mean {statistics.fmean(scores):.4g}", flush=True)
    return statistics.fmean(scores)


def largest():
    is_met = True
    for algorithm, steps in {"ppo": 100_000, "dqn": 50_000}.items():
        policies = [trained(algorithm, Largest, points_to="obs", steps=steps, seed=seed) for seed in SEEDS]
        for least, most, mark in ((2, 10, 0.95), (20, 20, 0.85), (50, 50, 0)):
            shares = [score(policy, Largest, 2_000, least=least, most=most) for policy in policies]
            is_met &= report(f"{algorithm}, {least} to {most} numbers", shares) >= mark
    return is_met


def job_shop():
    policy = trained("ppo", JobShop, points_to="obs", steps=100_000)
    players = {"ppo": policy, "spt": shortest_processing_time, "mwkr": most_work_left}
    means = {name: report(f"{name}, makespan", [-score(each, JobShop, 200)]) for name, each in players.items()}
    return means["ppo"] < means["spt"]


def babyai():
    means = []
    for mission in (True, False):
        policies = (trained("ppo", "BabyAI-GoToLocal-v0", mission=mission, steps=500_000, seed=seed) for seed in SEEDS)
        means.append(report(f"mission={mission}", [score(each, "BabyAI-GoToLocal-v0", 500) for each in policies]))
    return means[0] > means[1]


class Stopwatch(canter.Callback):
    """From the second row of metrics, when all is compiled, to the last."""

    def __init__(self):
        self.marks = []

    def on_metrics(self, training, metrics):
        self.marks.append((time.perf_counter(), training.step))


def scaling():
    """Every set is full, which is the most work for the codec too."""
    is_met = True
    for algorithm in ("ppo", "dqn"):
        times = []
        for capacity in (32, 320):
            watch, full = Stopwatch(), {"least": capacity, "most": capacity}
            trained(
                algorithm,
                Largest,
                env_kwargs=full,
                points_to="obs",
                steps=4_096,
                log_every_steps=1_024,
                compile="on",
                callbacks=[watch],
            )
            (began, first), (ended, last) = watch.marks[1], watch.marks[3]
            times.append(1e6 * (ended - began) / (last - first))
        print(
            f"{algorithm}: {times[0]:,.0f} µs a step with 32, {times[1]:,.0f} with 320: {times[1] / times[0]:.1f} times"
        )
        is_met &= times[1] <= 10 * times[0]
    return is_met


if __name__ == "__main__":
    parts = {"largest": largest, "job-shop": job_shop, "babyai": babyai, "scaling": scaling}
    missed = [name for name in sys.argv[1:] or parts if not parts[name]()]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
