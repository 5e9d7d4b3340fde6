"""Kills one run with SIGKILL at random moments, and checks that it ends as the unbroken run does.

    python benchmarks/reliability/soak.py [--kills 50] [--algorithm dqn] [--compile on]

Weights, optimisers, episodes.csv and metrics.csv must have the same bytes. Every third kill waits for a save.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import canter
from canter.runs.checkpoints import Checkpoints
from canter.runs.files import TEMPORARY_PREFIX

STEPS_PER_KILL = 1_000
CHECKPOINT_EVERY_STEPS = 48  # So often that a kill is never far from a save.
LONGEST_WAIT_SECONDS = 0.08


def train(out: Path, options: argparse.Namespace, checkpoint_every_steps: int) -> None:
    canter.train(
        options.algorithm,
        "CartPole-v1",
        out=out,
        steps=(options.kills + 2) * STEPS_PER_KILL,
        hidden=(32, 32),
        compile=options.compile,
        threads=1,
        progress=False,
        log_every_steps=500,
        eval_episodes=3,
        checkpoint_every_steps=checkpoint_every_steps,
    )


def saved_step(out: Path) -> int:
    return max(Checkpoints(out / "checkpoints").steps(), default=0)


def is_saving(out: Path) -> bool:
    return any(out.rglob(f"{TEMPORARY_PREFIX}*"))


def result(out: Path) -> dict[str, object]:
    state = Checkpoints(out / "checkpoints").peek()["agent"]
    weights = {"weights and optimisers": {name: array.tobytes() for name, array in state.items()}}
    return weights | {name: (out / name).read_bytes() for name in ("episodes.csv", "metrics.csv")}


def soak(folder: Path, options: argparse.Namespace) -> bool:
    context = multiprocessing.get_context("forkserver")  # Each process is new, but need not import PyTorch again.
    context.set_forkserver_preload(["canter.training.train", "tensorboard.compat.proto.event_pb2"])
    chance, out, inside_a_save = random.Random(options.seed), folder / "killed", 0
    for kill in range(1, options.kills + 1):
        goal = saved_step(out) + chance.randrange(1, STEPS_PER_KILL // 2)
        process = context.Process(target=train, args=(out, options, CHECKPOINT_EVERY_STEPS))
        process.start()
        while process.is_alive() and saved_step(out) < goal:
            time.sleep(0.005)
        time.sleep(chance.uniform(0, LONGEST_WAIT_SECONDS))
        while kill % 3 == 0 and process.is_alive() and not is_saving(out):  # Few would hit a save by chance.
            pass
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            sys.exit(f"The run ended by itself, with status {process.exitcode}, before kill {kill}.")
        is_inside = is_saving(out)
        inside_a_save += is_inside
        print(f"kill {kill}: saved up to step {saved_step(out):,}{', a file half written' * is_inside}", flush=True)

    for each in (out, folder / "unbroken"):
        train(each, options, checkpoint_every_steps=0)
    killed, unbroken = result(out), result(folder / "unbroken")
    print(f"{options.kills} kills in {saved_step(out):,} steps; {inside_a_save} left a file half written")
    for name in unbroken:
        print(f"  {name}: {'the same' if killed[name] == unbroken[name] else 'DIFFERENT'}")
    return killed == unbroken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--compile", choices=("on", "off"), default="off")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if soak(Path(folder), parser.parse_args()) else 1)


if __name__ == "__main__":
    main()
