"""Times each workload on a GPU, with CUDA graphs and eagerly. SAC's aim is five times as fast.

python benchmarks/speed/gpu.py [sac-cheetah ...] [--seconds 20] [--repeats 3]
"""

import argparse
import statistics
import tempfile
import time
import warnings
from typing import Any

import torch
from sides.canter import settings_for
from workloads import WORKLOADS, Workload

import canter

NAMES = [name for name, workload in WORKLOADS.items() if workload.seeds == 1]


class Timer(canter.Callback):
    """Times whole rounds from the workload's first step on, and stops the run when they have lasted long enough."""

    def __init__(self, workload: Workload, device: str, seconds: float) -> None:
        self.workload, self.device, self.seconds = workload, device, seconds
        self.began: tuple[int, float] | None = None
        self.rate = float("nan")

    def on_step(self, training: Any) -> None:
        since = training.step - self.workload.first_step
        if since < 0 or (self.began and (training.step - self.began[0]) % self.workload.round_steps):
            return
        if self.began is None:
            self.began = training.step, self.now()
        elif time.perf_counter() - self.began[1] >= self.seconds:
            self.rate = (training.step - self.began[0]) / (self.now() - self.began[1])
            training.stop()

    def now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def rate(workload: Workload, device: str, mode: str, seconds: float) -> float:
    timer = Timer(workload, device, seconds)
    settings = settings_for(workload) | {"device": device, "compile": mode, "progress": False, "steps": 10**9}
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs eagerly")  # Or eager would be timed against itself.
        canter.train(workload.algorithm, workload.env, out=out, callbacks=[timer], **settings)
    return timer.rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--device", default="cuda", help="cpu tries this script out, on generated C")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(NAMES):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}.")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    machine = "The CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{machine}, PyTorch {torch.__version__}. Steps per second, the median of {options.repeats} runs.\n")
    print("| Workload | Eager | Compiled | Ratio |\n|---|---|---|---|")
    for name in options.workloads or NAMES:
        pairs = [
            [rate(WORKLOADS[name], options.device, mode, options.seconds) for mode in ("off", "on")]
            for _ in range(options.repeats)
        ]
        eager, compiled = map(statistics.median, zip(*pairs, strict=True))
        print(f"| `{name}` | {eager:,.0f} | {compiled:,.0f} | {compiled / eager:.1f} |", flush=True)


if __name__ == "__main__":
    main()
