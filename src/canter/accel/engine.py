"""Gives a run its threads, its compiled code and a state of its own for the global generators."""

import json
import random
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from canter.accel import Accelerator
from canter.accel.cpu.compiler import find_compiler
from canter.accel.cpu.program import TraceCache
from canter.accel.cuda.graphs import Cuda, CudaGraphs
from canter.accel.devices import check_device, generator_of, in_full_float32, own_gpu_generator, using_threads
from canter.core.marks import active_engine
from canter.core.seeds import GlobalGenerators, derive_seed
from canter.core.serialization import tag_as_text, untag


class RunGenerators:
    """A run's own states for the global generators of Python, NumPy, PyTorch and its GPU.

    They are swapped in inside `with`, and only there can they be saved or loaded.
    """

    def __init__(self, seed: int, device: str) -> None:
        seed = derive_seed(seed, "torch")
        self._on_host, self._of_device = GlobalGenerators(seed), generator_of(torch.device(device))
        with own_gpu_generator(torch.device(device), seed):
            self._other_gpu_state = None if device == "cpu" else self._of_device.get_state()

    def swap(self, *exception: object) -> None:
        self._on_host.swap()
        if (other := self._other_gpu_state) is not None:
            self._other_gpu_state = self._of_device.get_state()
            self._of_device.set_state(other)

    __enter__ = __exit__ = swap

    def state_dict(self) -> dict[str, Any]:
        others = tag_as_text((random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy()))
        return {
            "torch_generator": self._of_device.get_state().numpy(),
            "global_generators": np.frombuffer(others.encode(), np.uint8).copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any], has_moved: bool = False) -> None:
        """Each kind of device has its own kind of generator, so after a move this one's starts from the seed."""
        if "global_generators" in state:  # Format 1 lacks them.
            of_python, of_numpy, of_torch = untag(json.loads(state["global_generators"].tobytes()))
            random.setstate(of_python)
            np.random.set_state(of_numpy)
            torch.set_rng_state(torch.from_numpy(of_torch))
        if not has_moved:
            self._of_device.set_state(torch.from_numpy(state["torch_generator"]))


@dataclass(frozen=True)
class EngineChoices:
    """Each of these changes how a run rounds, so they are chosen once and stored with it."""

    device: str
    threads: int
    compiled: bool


class Engine:
    """A run computes inside `with engine`."""

    def __init__(self, choices: EngineChoices, seed: int, traces: TraceCache | None = None) -> None:
        check_device(choices.device)
        self.choices, self._traces = choices, traces
        self._accelerators: list[Accelerator | CudaGraphs] = []
        self.accelerator = self.add_accelerator()
        self._call = self.accelerator.call if self.accelerator else None
        self.is_compiling = choices.compiled and (choices.device != "cpu" or find_compiler() is not None)
        self.generators = RunGenerators(seed, choices.device)
        self._entered: ExitStack | None = None

    def add_accelerator(self) -> Accelerator | CudaGraphs | None:
        """Each thread needs its own. None for an eager run."""
        if not self.choices.compiled:
            return None
        device = self.choices.device
        self._accelerators.append(Accelerator(self._traces) if device == "cpu" else CudaGraphs(Cuda(device)))
        return self._accelerators[-1]

    def __enter__(self) -> None:
        self._entered = stack = ExitStack()
        stack.enter_context(using_threads(self.choices.threads))
        stack.enter_context(torch.enable_grad())
        if self.choices.device != "cpu":
            stack.enter_context(in_full_float32())
        stack.callback(active_engine.reset, active_engine.set(self._call))
        stack.enter_context(self.generators)

    def __exit__(self, *exception: object) -> None:
        assert self._entered is not None
        self._entered.close()

    def take_over(self) -> None:
        """Inside another engine: runs compiled code from now until that one is left, or a third takes over."""
        active_engine.set(self._call)

    def report(self) -> str:
        return "\n".join(filter(None, (accelerator.report() for accelerator in self._accelerators)))

    def compiling_seconds(self) -> float:
        programs = (program for accelerator in self._accelerators for program in accelerator.programs)
        return sum(each.trace_seconds + each.build_seconds for each in programs)

    def assume_unchanged(self) -> None:
        """Until `expect_changes`, only Canter's code touches the agent, so compiled calls skip their checks."""
        for accelerator in self._accelerators:
            accelerator.assume_unchanged()

    def expect_changes(self) -> None:
        for accelerator in self._accelerators:
            accelerator.expect_changes()

    def state_dict(self) -> list[dict[str, Any]]:
        return [accelerator.histories.state_dict() for accelerator in self._accelerators]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for accelerator, state in zip(self._accelerators, states, strict=False):
            accelerator.histories.load_state_dict(state)
