"""Chooses a run's device, its threads, its workers and whether it is compiled."""

import sys

from canter.accel.bfloat16 import is_native
from canter.accel.devices import usual_gpu
from canter.accel.engine import EngineChoices
from canter.agents.agent import Agent
from canter.agents.footprint import has_room_to_compile
from canter.core.errors import warn
from canter.core.ranks import launched_ranks, own_device
from canter.envs.stepping.envs import SpareCores
from canter.runs.config import Config
from canter.runs.settings import RunSettings
from canter.workers.process import usable_cores

# Work is weights times batch size. PyTorch's threads wait for each other, which costs far more on a busy machine than
# they gain on small work. Those of compiled code do not.
_THREADED_WORK, _COMPILED_THREAD_WORK = 2e8, 2.5e7
_BRANCHED_WORK = 2e6  # From here on, two networks are worth a thread each.
_THREADED_IMAGE = 4096  # Values in one observation.
_MOST_THREADS = 8
# Rough costs in seconds, which only have to place a run on the right side of a few seconds.
_EAGER_ACT, _EAGER_UPDATE, _COMPILING = 4e-4, 3e-3, 3.0
# Steps of default evaluation for each of training. A run's own settings for it must not change how training rounds.
_EVALUATED_SHARE = 1.0
# Likewise for the device: a CPU's time follows the work, and a GPU's the kernels that it launches.
_CPU_WORK, _GPU_ACT, _GPU_UPDATE = 2e-10, 2e-4, 1e-3


def gpu_pays(config: Config, agent: Agent, streams: int) -> bool:
    """Whether the run should be faster on a GPU than on the CPU."""
    acts, updates = _calls(config, streams)
    return _has_images(agent) or updates * _work(config, agent) * _CPU_WORK > acts * _GPU_ACT + updates * _GPU_UPDATE


def _has_images(agent: Agent) -> bool:
    return any(leaf.kind == "image" and leaf.size >= _THREADED_IMAGE for leaf in agent.spaces.leaves)


def _work(config: Config, agent: Agent) -> int:
    return config.needs().batch_size * sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)


def _calls(config: Config, streams: int) -> tuple[float, float]:
    """How often the run acts, and how often it updates."""
    return config.run.steps / streams, config.needs().updates_in(config.run.steps, streams)


def choose(config: Config, agent: Agent, streams: int, in_tensors: bool = False) -> EngineChoices:
    run, work, (acts, updates) = config.run, _work(config, agent), _calls(config, streams)
    threads = run.threads or (usable_threads() if _has_images(agent) or work >= _THREADED_WORK else 1)
    device = run.device
    if device == "auto":
        device = (gpu_pays(config, agent, streams) and usual_gpu()) or "cpu"
    if device == "cpu":
        eager_acts = (acts + run.steps * _EVALUATED_SHARE) * (3 if in_tensors else 1)
        compiling_pays = eager_acts * _EAGER_ACT + updates * _EAGER_UPDATE > _COMPILING
        compiled = run.compile == "on" or (run.compile == "auto" and compiling_pays)
        compiled = compiled and has_room_to_compile(agent, streams, insists=run.compile == "on")
        if compiled and not run.threads:
            wanted = max(int(work / _COMPILED_THREAD_WORK), 2 if work >= _BRANCHED_WORK else 1)
            threads = max(threads, min(wanted, usable_threads()))
        return EngineChoices(device, threads, compiled)
    # A graph cannot wait for other ranks, and a second thread's work on the device can spoil a capture.
    return EngineChoices(
        own_device(device), threads, run.compile != "off" and launched_ranks() == 1 and not run.asynchronous
    )


def usable_threads() -> int:
    return max(1, min(_own_cores(), _MOST_THREADS))


def env_workers(run: RunSettings) -> int | SpareCores:
    """With "auto", a run keeps to as many cores as it was given `threads`, as each run of a study is."""
    if run.env_workers != "auto":
        return run.env_workers
    if sys.platform != "linux" or hasattr(sys, "frozen"):  # A frozen program has no interpreter to start.
        return 0
    spare = min(run.threads or _own_cores(), _own_cores() - run.asynchronous) - 1
    return SpareCores(spare, run.steps) if spare > 0 else 0


def _own_cores() -> int:
    return usable_cores() // launched_ranks(on_this_machine=True)


def check_precision(precision: str, choices: EngineChoices) -> None:
    """A machine that gains nothing still rounds in the same way, so that any machine can continue or study the run."""
    if precision == "float32":
        return
    if not is_native(choices.device):
        reason = "this processor has no AVX-512 BF16" if choices.device == "cpu" else "this GPU is older than Ampere"
    elif choices.device == "cpu" and not choices.compiled:
        reason = "the run is not compiled"
    else:
        return
    warn(f'precision="bfloat16" is emulated, because {reason}. It rounds the same, but is slower than "float32".')
