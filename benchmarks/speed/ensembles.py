"""The processor time of one compiled update of SUNRISE, in updates of SAC. The exit status is 1 above the mark.

    python benchmarks/speed/ensembles.py

SUNRISE has five members, and both have HalfCheetah's sizes and one thread. A figure is the median of 15 alternating
laps.
"""

import statistics
import sys
import time

import torch

from canter.accel import Accelerator
from canter.agents import SAC, Sunrise
from canter.agents.building import build_agent
from canter.core.random import Random
from canter.core.records import Batch, Obs
from canter.core.spaces import ActionPart, Leaf, Spaces

MEMBERS, MARK = 5, 6
OBS, ACTIONS = 17, 6  # As HalfCheetah has.
WIDTHS = (64, 128, 256)  # Of both hidden layers, and of the batch.
LAPS, LAP_SECONDS = 15, 0.1

SPACES = Spaces(
    leaves=(Leaf(name="obs", kind="number", shape=(OBS,), dtype="float32"),),
    parts=(ActionPart(name="action", kind="number", shape=(ACTIONS,), low=(-1,) * ACTIONS, high=(1,) * ACTIONS),),
)


def random_batch(size):
    obs, next_obs = (Obs(leaves={"obs": torch.randn(size, 1, OBS)}) for _ in range(2))
    flags = dict.fromkeys(("terminated", "truncated", "continues"), torch.zeros(size, dtype=torch.bool))
    steps = {
        "action": torch.randn(size, ACTIONS).tanh(),
        "reward": torch.randn(size),
        "discount": torch.full((size,), 0.99),
    }
    extras = {"mask": torch.rand(size, MEMBERS) < 0.5}
    return Batch(obs=obs, next_obs=next_obs, weight=torch.ones(size), extras=extras, info={}, **steps, **flags)


def lap(agent, batch, random):
    """Seconds for each update."""
    began, updates = time.process_time(), 0
    while time.process_time() - began < LAP_SECONDS:
        agent.update(batch, random)
        updates += 1
    return (time.process_time() - began) / updates


def costs(width):
    """SAC's and SUNRISE's, as the medians of laps that take turns."""
    agents = [
        build_agent(cls, SPACES, cls.Settings(hidden=(width, width), lr=3e-4, **settings), seed=0)
        for cls, settings in {SAC: {}, Sunrise: {"members": MEMBERS}}.items()
    ]
    batch, random = random_batch(width), Random(0)
    with Accelerator() as accelerator:
        _, *laps = ([lap(agent, batch, random) for agent in agents] for _ in range(1 + LAPS))  # The first compiles.
    if accelerator.fallbacks:
        sys.exit(accelerator.report())
    return map(statistics.median, zip(*laps, strict=True))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ratios = []
    print(f"| Hidden layers | Batch | SAC, ms | {MEMBERS} members, ms | Ratio |\n|---|---|---|---|---|")
    for width in WIDTHS:
        sac, sunrise = costs(width)
        ratios.append(sunrise / sac)
        print(f"| {width}-{width} | {width} | {1e3 * sac:.2f} | {1e3 * sunrise:.2f} | {ratios[-1]:.2f} |", flush=True)
    return 0 if max(ratios) <= MARK else 1


if __name__ == "__main__":
    sys.exit(main())
