"""What the scripts of the linear papers share: each states claims, draws a figure, and fails if a claim does.

A learner's number is the median of 10 runs, from seed 0 unless `--seed` is given.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from canter.analysis.style import save_figure

_failed: list[str] = []


def claim(name: str, value: float, *, above: float = -math.inf, below: float | None = None) -> None:
    holds = value > above and (below is None or value < below)
    mark = f"above {above:.3g}" if below is None else f"below {below:.3g}"
    print(f"{'ok    ' if holds else 'FAILED'}  {name}: {value:.3g}, and must be {mark}", flush=True)
    if not holds:
        _failed.append(name)


def main(reproduce: Callable[[int], Figure]) -> None:
    """`reproduce` is given the seed."""
    parser = argparse.ArgumentParser(description=sys.modules[reproduce.__module__].__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/papers", Path(sys.argv[0]).stem + ".png"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    save_figure(reproduce(options.seed), options.out)
    print(f"Drew {options.out}. It all took {time.process_time():.0f} s of CPU time.")
    sys.exit(1 if _failed else 0)
