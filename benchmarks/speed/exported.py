"""Times one call of a 64-64 policy as C and in onnxruntime, and gives its size on a Cortex-M4.

python benchmarks/speed/exported.py [--repeats 7]

Both are called from Python, on one thread and on arrays that are bound beforehand. A figure is the median of
alternating laps of 20,000 calls. The C is built with `cc -O2`, and onnxruntime gets the quicker of its two ways to be
called. The size is that of a whole program, which is linked and not run.
"""

import argparse
import ctypes
import functools
import os
import shutil
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import canter

TASKS = ("CartPole-v1", "HalfCheetah-v5")
CORTEX_M4 = ("-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard", "-Os", "--specs=nosys.specs")
MAIN = '#include "policy.h"\nfloat obs[POLICY_OBS_SIZE], action[POLICY_ACTION_SIZE];\n'
MAIN += "int main(void) { return policy_act(obs, 0, 0, action); }\n"
CALLS = 20_000


def in_c(folder: Path, obs: np.ndarray, action: np.ndarray) -> Callable[[], object]:
    subprocess.run(
        ["cc", "-std=c99", "-O2", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"], cwd=folder, check=True
    )
    obs_at, action_at = (ctypes.c_void_p(each.ctypes.data) for each in (obs, action))
    return functools.partial(ctypes.CDLL(str(folder / "policy.so")).policy_act, obs_at, None, None, action_at)


def in_onnxruntime(path: Path, obs: np.ndarray) -> list[Callable[[], object]]:
    """Its two ways to be called."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    binding = session.io_binding()
    binding.bind_cpu_input("obs", obs)
    binding.bind_ortvalue_output("action", onnxruntime.OrtValue.ortvalue_from_numpy(session.run(None, {"obs": obs})[0]))
    return [
        functools.partial(session.run, ["action"], {"obs": obs}),
        functools.partial(session.run_with_iobinding, binding),
    ]


def flash(folder: Path) -> str:
    """Of a whole program, with the maths library and the start-up code."""
    if not shutil.which("arm-none-eabi-gcc"):
        return "no arm-none-eabi-gcc"
    (folder / "main.c").write_text(MAIN)
    subprocess.run(["arm-none-eabi-gcc", *CORTEX_M4, "main.c", "policy.c", "-lm"], cwd=folder, check=True)
    code, data = map(int, subprocess.check_output(["arm-none-eabi-size", "a.out"], cwd=folder).split()[6:8])
    return f"{(code + data) / 1000:.1f} kB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    print("| Policy | C, µs | onnxruntime, µs | Ratio | On a Cortex-M4 |\n|---|---|---|---|---|")
    for task in TASKS:
        with tempfile.TemporaryDirectory() as name:
            folder, settings = Path(name), {"hidden": (64, 64), "activation": "tanh", "eval_every_steps": 0}
            policy = canter.train("ppo", task, steps=8_192, out=folder / "run", progress=False, **settings).policy
            shapes = canter.export(policy, folder / "policy.c").outputs
            obs, action = policy.recorded["obs/obs"][:1].copy(), np.zeros(shapes["action"], np.float32)
            calls = [in_c(folder, obs, action), *in_onnxruntime(canter.export(policy, folder / "p.onnx").path, obs)]
            assert calls[0]() == 0
            np.testing.assert_allclose(action, calls[1]()[0][0], atol=1e-5)
            rounds = [[timeit.timeit(call, number=CALLS) * 1e6 / CALLS for call in calls] for _ in range(repeats)]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"| {task} | {ours:.1f} | {min(theirs):.1f} | {min(theirs) / ours:.1f} | {flash(folder)} |", flush=True
            )


if __name__ == "__main__":
    main()
