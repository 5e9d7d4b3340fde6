"""A compiled method, bound to its module's state, and the cache through which equivalent modules share one."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.accel.cpu.build import Library
from canter.accel.cpu.checking import check_build
from canter.accel.cpu.compiler import Compiler
from canter.accel.cpu.machine import Machine, Plan
from canter.accel.dispatch import addresses, flat, overlap
from canter.accel.graph import Buffer, NotCompilableError
from canter.accel.lower.emit import Kernel
from canter.accel.lower.loops import Product
from canter.accel.lower.lowering import lower
from canter.accel.nesting import Nest, assembler
from canter.accel.restrictions import DOES_NOT_REPEAT
from canter.accel.trace.tracer import TracedCall, Tracer
from canter.core.native import NativeCall

PLANS_KEPT = 64

_library = functools.cache(Library)
_checked_plans: OrderedDict[tuple[Compiler, str], Plan] = OrderedDict()


def plan_for(trace: TracedCall, tracer: Tracer, compiler: Compiler) -> Plan:
    """Lowers, builds and checks the trace, unless this process has done so for an equal graph."""
    key = compiler, trace.graph.fingerprint
    plan = checked = _checked_plans.get(key)
    if plan is None:
        lowered = lower(trace.graph)
        multiplications = sum(step.multiplications for step in lowered.steps if isinstance(step, Product))
        plan = Plan.of(lowered, _library(compiler.for_work(multiplications)))
    with plan.library.building(plan.kernels):  # The second trace runs while the C compiler does.
        if not tracer.trace().matches(trace):
            raise NotCompilableError(DOES_NOT_REPEAT, trace.watch.first_line)
    if not checked:
        check_build(plan)
        _checked_plans[key] = plan
        if len(_checked_plans) > PLANS_KEPT:
            _checked_plans.popitem(last=False)
    return plan


class Program:
    """Reads and writes the module's own tensors in place, so the module is always current."""

    def __init__(self, trace: TracedCall, plan: Plan) -> None:
        self.trace, self.plan, self.watch = trace, plan, trace.watch
        self.watch.start(set(trace.sources.state.values()), plan.library.unchanged)
        sources, graph, formulas = trace.sources, trace.graph, trace.watch.formulas
        self.machine = machine = Machine(plan)
        self._run = machine.runner(plan.forked)
        numbers = {buffer: formulas.tensors[index] for buffer, index in sources.numbers.items()}
        for buffer, tensor in (numbers | sources.constants).items():
            machine.point(buffer, tensor)
        self._buffers = {place: buffer for buffer, place in sources.state.items()}
        self._written = {place.buffer for place, _ in graph.writes} & sources.state.keys()
        self._state: dict[Buffer, range] = {}
        self._arguments: list[range] = []
        self.moves = 0  # How often state has been found at another address.
        if not self.follow(self._buffers):
            raise NotCompilableError("it changes a tensor whose memory another one shares", self.watch.first_line)
        self._noise = self._allocate_noise()
        self.outputs = outputs = list(map(machine.tensor, graph.outputs))  # Each run overwrites them.
        self._outputs: list[Callable[[], Any]] = list(map(_copier, outputs))
        for leaf, position in trace.returned_numbers.items():
            self._outputs.insert(leaf, functools.partial(formulas.results.__getitem__, position))
        self._metrics = outputs if trace.result[0] is dict and not trace.returned_numbers else None
        self._assemble = assembler(trace.result)
        self._draws: list[Callable[[], Any]] = []
        self.noise: list[tuple[np.ndarray, Callable[[np.ndarray], None]]] = []  # What is drawn before each run.

    def _allocate_noise(self) -> dict[tuple[int, str], np.ndarray]:
        """One array for each generator, in which its draws lie end to end."""
        sizes: dict[tuple[int, str], dict[Buffer, int]] = {}
        for buffer, draw in self.trace.sources.draws.items():
            sizes.setdefault((draw.leaf, draw.kind), {})[buffer] = draw.size
        noise = {source: np.empty(sum(parts.values()), np.float32) for source, parts in sizes.items()}
        for source, parts in sizes.items():
            slices = torch.split(torch.from_numpy(noise[source]), [*parts.values()])
            for buffer, part in zip(parts, slices, strict=True):
                self.machine.point(buffer, part)
        return noise

    def follow(self, places: Collection[int]) -> bool:
        """Points the program at the tensors that are now in these places of the watch. False if it cannot use them.

        Tensors made from one NumPy array share memory but not a storage, so the trace took them to be apart.
        """
        moved = {}
        for place in self._buffers.keys() & places:
            buffer, tensor = self._buffers[place], self.watch.values[place]
            if (span := addresses(tensor)) != self._state.get(buffer):
                self.machine.point(buffer, flat(tensor))
                moved[buffer] = self._state[buffer] = span
        self.moves += bool(moved)
        for buffer, span in moved.items():
            others = self._state.keys() if buffer in self._written else self._written
            spans = [self._state[other] for other in others - {buffer}] + self._arguments * (buffer in self._written)
            if any(overlap(span, other) for other in spans):
                self._state.update(dict.fromkeys(moved, range(0)))
                return False
        return True

    def bind(self, arguments: Nest) -> bool:
        """Points the program at these arguments. False if one shares memory with state that the program writes."""
        leaves, self._arguments = arguments.leaves, []
        for buffer, position in self.trace.sources.arguments.items():
            start = leaves[position].data_ptr()
            span = range(start, start + buffer.size * buffer.dtype.itemsize)
            if any(overlap(span, self._state[written]) for written in self._written):
                return False
            self._arguments.append(span)
            self.machine.point(buffer, leaves[position])
        self._draws = [leaves[leaf].filler(kind, out) for (leaf, kind), out in self._noise.items()]
        self.noise = [(out, leaves[leaf].refill(kind)) for (leaf, kind), out in self._noise.items()]
        return True

    @functools.cached_property
    def schedule(self) -> Any:
        """All its work as one call into C. None if PyTorch does some or draws noise, or Python works out an input."""
        actions = self.plan.forked
        kernels = [action for action in actions if isinstance(action, Kernel)]
        if len(kernels) < len(actions) or self.trace.sources.numbers or self.trace.returned_numbers:
            return None
        return self.machine.schedule_of(kernels)

    def run(self, reuse_metrics: bool = False) -> Any:
        """With `reuse_metrics`, the tensors of a returned dict are not copied, and the next run overwrites them."""
        for draw in self._draws:
            draw()
        self._run()
        if reuse_metrics and self._metrics is not None:
            return self._assemble(self._metrics)
        return self._assemble(self._outputs and [copy() for copy in self._outputs])

    def detach(self, may_write: Collection[int]) -> NativeCall | None:
        """None if it draws noise, or writes to state at other addresses than these."""
        is_pure = not self._noise and all(self._state[buffer].start in may_write for buffer in self._written)
        return self.machine.detach() if is_pure else None


def _copier(tensor: Tensor) -> Callable[[], Tensor]:
    """NumPy copies a small tensor in two thirds of the time, but has no bfloat16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.clone
    array = tensor.numpy()
    return lambda: torch.from_numpy(array.copy())


class TraceCache:
    """Lets modules that differ only in the values of their tensors, as the seeds of one agent do, use one trace.

    Give the same one to several accelerators. A key is a method and the signature of its call.
    """

    def __init__(self) -> None:
        self._originals: dict[Hashable, list[tuple[TracedCall, Plan]]] = {}

    def add(self, key: Hashable, program: Program) -> None:
        self._originals.setdefault(key, []).append((program.trace, program.plan))

    def program_for(self, key: Hashable, module: Any, numbers: list[Any]) -> Program | None:
        """The trace of a module that is described alike, bound to the tensors of this one."""
        for trace, plan in self._originals.get(key, ()):
            if watch := trace.watch.moved_to(module, numbers):
                return Program(dataclasses.replace(trace, watch=watch), plan)
        return None
