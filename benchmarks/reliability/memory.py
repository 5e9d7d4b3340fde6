"""Measures the resident memory of PPO on CartPole at each tenth of a long run.

    python benchmarks/reliability/memory.py [--steps 5000000] [--env CartPole-v1]

The manual's figure is of `--steps 100000000 --env tensor/CartPole-v1 --epochs 1`. The exit status is 1 if a reading is
over 2% above the first.
"""

import argparse
import sys
import tempfile

import psutil

import canter

READINGS = 10
MOST_GROWTH = 0.02  # As a share of the first reading.


class Gauge(canter.Callback):
    """Reads after each evaluation, so that all that is built on first use is in the first reading."""

    def __init__(self) -> None:
        self.megabytes: list[float] = []

    def on_evaluation(self, training, evaluation) -> None:
        self.megabytes.append(psutil.Process().memory_info().rss / 1e6)
        print(f"{training.step:>10,} steps  {self.megabytes[-1]:.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5_000_000)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--epochs", type=int, default=10)
    arguments, gauge = parser.parse_args(), Gauge()
    steps = arguments.steps
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": steps, "eval_every_steps": steps // READINGS, "progress": False}
        canter.train("ppo", arguments.env, epochs=arguments.epochs, out=out, callbacks=[gauge], **settings)
    first, growth = gauge.megabytes[0], max(gauge.megabytes) - gauge.megabytes[0]
    print(f"Grew by at most {growth:.1f} MB ({growth / first:.1%}) after the first reading.")
    sys.exit(0 if growth <= MOST_GROWTH * first else 1)


if __name__ == "__main__":
    main()
