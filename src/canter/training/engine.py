"""Where and how a run computes. Each choice changes bits, so it is made once, from the settings and the machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from canter.accel import Accelerator, find_compiler
from canter.accel.bfloat16 import is_native
from canter.accel.cuda import Cuda, CudaGraphs
from canter.accel.kin import Kin
from canter.agents.agent import Agent
from canter.agents.settings import ReplaySettings, WholeRolloutSettings
from canter.core.errors import SettingError, warn
from canter.core.marks import active_engine
from canter.core.seeds import derive_seed
from canter.runs.config import Config
from canter.training.distributed.torchrun import launched_ranks, own_device

# Work is weights times batch size. PyTorch's threads wait for each other, which costs far more on a busy machine than
# they gain on small work. Those of compiled code do not.
_THREADED_WORK, _COMPILED_THREAD_WORK = 2e8, 2.5e7
_THREADED_IMAGE = 4096  # Values in one observation.
_MOST_THREADS = 8
# Rough costs in seconds, which only have to place a run on the right side of a few seconds.
_EAGER_ACT, _EAGER_UPDATE, _COMPILING = 4e-4, 3e-3, 3.0
# Likewise for the device: a CPU's time follows the work, and a GPU's the kernels that it launches.
_CPU_WORK, _GPU_ACT, _GPU_UPDATE = 2e-10, 2e-4, 1e-3


@dataclass(frozen=True)
class Choices:
    device: str
    threads: int
    compiled: bool


def choose(config: Config, agent: Agent, streams: int) -> Choices:
    run = config.run
    has_images = any(leaf.kind == "image" and leaf.size >= _THREADED_IMAGE for leaf in agent.spaces.leaves)
    work = config.agent.batch_size * sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)
    threads = run.threads or (usable_threads() if has_images or work >= _THREADED_WORK else 1)
    acts, updates = run.steps / streams, _updates(config, streams)
    device = run.device
    if device == "auto":
        gpu_pays = has_images or updates * work * _CPU_WORK > acts * _GPU_ACT + updates * _GPU_UPDATE
        device = "cuda" if gpu_pays and torch.cuda.is_available() else "cpu"
    if device == "cpu":
        compiling_pays = acts * _EAGER_ACT + updates * _EAGER_UPDATE > _COMPILING
        compiled = run.compile == "on" or (run.compile == "auto" and compiling_pays)
        if compiled and not run.threads:
            threads = max(threads, min(int(work / _COMPILED_THREAD_WORK), usable_threads()))
        return Choices(device, threads, compiled)
    # A graph cannot wait for other ranks, and a second thread's work on the device can spoil a capture.
    return Choices(own_device(device), threads, run.compile != "off" and launched_ranks() == 1 and not run.asynchronous)


def usable_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // launched_ranks(on_this_machine=True), _MOST_THREADS))


def _updates(config: Config, streams: int) -> float:
    steps, settings = config.run.steps, config.agent
    if isinstance(settings, ReplaySettings):
        return max(0, steps - settings.warmup_steps) * settings.updates_per_round / settings.update_every_steps
    if isinstance(settings, WholeRolloutSettings):
        return steps / (streams * settings.rollout_steps)
    return steps * getattr(settings, "epochs", 1) / settings.batch_size


def check_precision(precision: str, choices: Choices) -> None:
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


def check_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index.isdigit() or name == "cuda")):
        raise SettingError(f"device={name!r} is not valid: it must be cpu, cuda, cuda:N or auto.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise SettingError(f'device={name!r} is not there: PyTorch sees {torch.cuda.device_count()} GPUs. Use "cpu".')


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Engine:
    """Entered, it gives the run its threads, its compiled code, and a state of its own for PyTorch's generator.

    Canter draws nothing from that generator, but a user's dropout does.
    """

    def __init__(self, choices: Choices, seed: int, kin: Kin | None = None) -> None:
        check_device(choices.device)
        self.choices, self._kin = choices, kin
        self._accelerators: list[Accelerator | CudaGraphs] = []
        self.accelerator = self.add_accelerator()
        with self.accelerator or nullcontext():
            self._call = active_engine.get() if self.accelerator else None
        on_gpu = choices.device != "cpu"
        self.is_compiling = choices.compiled and (on_gpu or find_compiler() is not None)
        if on_gpu:
            torch.cuda.init()  # type: ignore[no-untyped-call]
        index = torch.device(choices.device).index or 0
        self._generator = torch.cuda.default_generators[index] if on_gpu else torch.default_generator
        self._waiting = torch.Generator(choices.device).manual_seed(derive_seed(seed, "torch")).get_state()
        self._entered: ExitStack | None = None

    def add_accelerator(self) -> Accelerator | CudaGraphs | None:
        """Each thread needs its own. None for an eager run."""
        if not self.choices.compiled:
            return None
        device = self.choices.device
        self._accelerators.append(Accelerator(self._kin) if device == "cpu" else CudaGraphs(Cuda(device)))
        return self._accelerators[-1]

    def __enter__(self) -> None:
        self._entered = stack = ExitStack()
        stack.enter_context(using_threads(self.choices.threads))
        stack.enter_context(torch.enable_grad())
        stack.callback(active_engine.reset, active_engine.set(self._call))
        stack.enter_context(self.own_generator())

    def __exit__(self, *exception: object) -> None:
        assert self._entered is not None
        self._entered.close()

    def take_over(self) -> None:
        """Inside another engine: runs compiled code from now until that one is left, or a third takes over."""
        active_engine.set(self._call)

    @contextmanager
    def own_generator(self) -> Iterator[None]:
        self._swap_generator()
        try:
            yield
        finally:
            self._swap_generator()

    @property
    def generator_state(self) -> torch.Tensor:
        """The run's own, while the engine is entered."""
        return self._generator.get_state()

    @generator_state.setter
    def generator_state(self, state: torch.Tensor) -> None:
        self._generator.set_state(state)

    def _swap_generator(self) -> None:
        self.generator_state, self._waiting = self._waiting, self.generator_state

    def compiling_seconds(self) -> float:
        return sum(each.trace_seconds + each.build_seconds for engine in self._accelerators for each in engine.programs)

    def vouch(self) -> None:
        """Until `doubt`, only Canter's own code touches the agent, so compiled calls need not look for changes."""
        for accelerator in self._accelerators:
            accelerator.vouch()

    def doubt(self) -> None:
        for accelerator in self._accelerators:
            accelerator.doubt()

    def recheck(self, retrace: bool = False) -> None:
        """Notices Python attributes that changed since they were compiled in; with `retrace`, globals too."""
        for accelerator in self._accelerators:
            accelerator.recheck(retrace=retrace)
