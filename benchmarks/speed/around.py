"""The time around the training loop: one call of a loaded policy, and evaluation's share of a default run.

python benchmarks/speed/around.py [policy] [CartPole-v1] [LunarLander-v3] [Hopper-v5] [--pairs]

The exit status is 1 if a mark is missed.

A call of a 64-64 policy, from the raw observation to the action, is set beside the bare network on a ready tensor: the
medians of 15 alternating laps of 2,000 calls on one thread. A run is PPO's in a new process, with ten evaluations of
ten episodes, timed with compiling and without imports. Evaluating may take a tenth of it.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
from torch import nn

import canter
from canter.training.evaluator import Evaluations, Evaluator
from canter.training.recorder import Recorder

RUNS = {"CartPole-v1": 100_000, "LunarLander-v3": 200_000, "Hopper-v5": 200_000}
MOST_SHARE = 0.1
LAPS, LAP_CALLS = 15, 2_000
# All that the training process does for the sake of evaluations.
EVALUATING = {
    Recorder: ["evaluate"],
    Evaluations: ["_open", "in_turn", "catch_up"],
    Evaluator: ["score", "score_random"],
}


def lap(call):
    """Microseconds for each call."""
    began = time.perf_counter()
    for _ in range(LAP_CALLS):
        call()
    return 1e6 * (time.perf_counter() - began) / LAP_CALLS


def policy_calls():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        canter.train("ppo", "CartPole-v1", out=folder, steps=1024, hidden=(64, 64), eval_every_steps=0, progress=False)
        policy, eager, at_once = (canter.load(folder, compile=mode) for mode in ("auto", "off", "on"))
    obs = np.zeros(4, np.float32)
    began = time.perf_counter()
    at_once(obs)
    pause = time.perf_counter() - began
    bare = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    calls = functools.partial(policy, obs), functools.partial(bare, torch.from_numpy(obs)[None])
    with torch.no_grad():
        _, *laps = ([lap(call) for call in calls] for _ in range(1 + LAPS))  # The policy compiles in the first.
    ours, theirs = map(statistics.median, zip(*laps, strict=True))
    print('| Policy, µs | Bare network, µs | With compile="off", µs | Compiling, s |\n|---|---|---|---|')
    print(f"| {ours:.1f} | {theirs:.1f} | {lap(functools.partial(eager, obs)):.0f} | {pause:.2f} |\n", flush=True)
    return ours <= theirs


def timed_run(env, **settings):
    """The seconds of `canter.train`, and of those the ones inside `EVALUATING`."""
    inside = {"seconds": 0.0, "depth": 0}

    def timed(method):
        def call(*args, **kwargs):
            began, inside["depth"] = time.perf_counter(), inside["depth"] + 1
            try:
                return method(*args, **kwargs)
            finally:
                inside["depth"] -= 1
                inside["seconds"] += 0 if inside["depth"] else time.perf_counter() - began

        return call

    for owner, names in EVALUATING.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    train = canter.train  # Imported now, and not on the clock.
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        train("ppo", env, out=folder, steps=RUNS[env], progress=False, **settings)
        return time.perf_counter() - began, inside["seconds"]


def in_new_process(env, *flags):
    """So that each run pays for its own compiling."""
    command = [sys.executable, __file__, env, "--here", *flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def shares(envs, pairs):
    print("| Environment | Run, s | Evaluating, s | Share |" + " Without evaluation, s | Difference |" * pairs)
    print("|---" * (4 + 2 * pairs) + "|")
    found = []
    for env in envs:
        total, inside = in_new_process(env)
        found.append(inside / total)
        row = f"| {env} | {total:.1f} | {inside:.2f} | {inside / total:.1%} |"
        if pairs:
            without, _ = in_new_process(env, "--unevaluated")
            found.append(1 - without / total)  # Also counts what the worker takes from training's cores.
            row += f" {without:.1f} | {found[-1]:.1%} |"
        print(row, flush=True)
    return max(found) < MOST_SHARE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["policy", *RUNS])
    parser.add_argument("--pairs", action="store_true", help="also time each run with eval_every_steps=0")
    for flag in ("--here", "--unevaluated"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(timed_run(options.rows[0], **{"eval_every_steps": 0} if options.unevaluated else {})))
        return 0
    envs = [row for row in options.rows if row != "policy"]
    met = ["policy" not in options.rows or policy_calls(), not envs or shares(envs, options.pairs)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
