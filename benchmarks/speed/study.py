"""Times a study on two cores against two independent processes that do the same training and scoring.

    python benchmarks/speed/study.py [--steps 100k] [--seeds 12]

Both times are of whole commands, from the start of Python, and the study's includes its table. The exit status is 1
if the study takes over 15% longer. A very short study misses that, since it spends several seconds on importing PyTorch
and checking the runs before its workers start.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MARK = 1.15
ALGORITHM, ENV = "dqn", "CartPole-v1"

BY_HAND = f"""
import sys
import canter
from canter.accel import Accelerator

steps, *seeds = sys.argv[1:]
for seed in seeds:
    run = canter.train({ALGORITHM!r}, {ENV!r}, steps=steps, seed=seed, out=f"alone/{{seed}}", threads=1, progress=False)
    with Accelerator():  # As a study scores a compiled run.
        canter.evaluate(run.policy, {ENV!r})
"""


def seconds_for(commands, folder):
    """The wall time of Python commands that run side by side."""
    began = time.perf_counter()
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, *command], cwd=folder, env=one_thread, stdout=subprocess.DEVNULL)
        for command in commands
    ]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("A command failed.")
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", default="100k")
    parser.add_argument("--seeds", type=int, default=12, help="an even number")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    seeds = [str(seed) for seed in range(arguments.seeds)]
    train = ["-m", "canter", "train", ALGORITHM, ENV, "--no-progress"]
    with tempfile.TemporaryDirectory() as folder:
        seconds_for([[*train, "--steps", "2k", "--compile", "on"]], folder)  # Warms the caches for both.
        alone = seconds_for([["-c", BY_HAND, arguments.steps, *seeds[half::2]] for half in (0, 1)], folder)
        study = seconds_for([[*train, "--steps", arguments.steps, "--seeds", str(len(seeds)), "--out", "all"]], folder)
        for seed in seeds:
            (member,) = Path(folder, "all").rglob(f"seed-{seed}/episodes.csv")
            if member.read_bytes() != Path(folder, "alone", seed, "episodes.csv").read_bytes():
                sys.exit(f"Seed {seed} did different work in the study.")
    print(f"{len(seeds)} runs of {ALGORITHM} on {ENV}, {arguments.steps} steps each")
    print(f"two independent processes  {alone:6.1f} s\none study                  {study:6.1f} s")
    print(f"ratio {study / alone:.3f}; the mark is {MARK}")
    return 0 if study <= MARK * alone else 1


if __name__ == "__main__":
    sys.exit(main())
