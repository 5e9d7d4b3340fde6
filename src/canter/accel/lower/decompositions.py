"""Operations that have no rule, written in PyTorch's simpler ones."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from canter.accel.dispatch import DispatchMode
from canter.accel.graph import Buffer, Node, NotCompilableError, View, convert, is_random, results_of
from canter.accel.lower.loops import Builder, UnsupportedError
from canter.accel.lower.operations import RULES
from canter.accel.trace.recorder import GraphRecorder

# Those whose simpler form is as quick as a rule would be. For many others, PyTorch's own kernel is quicker.
DECOMPOSED = {
    *("glu", "glu_backward", "_prelu_kernel", "_prelu_kernel_backward", "hardswish", "hardswish_backward"),
    *("nll_loss_forward", "nll_loss_backward", "binary_cross_entropy_with_logits"),
    *("xlogy", "logaddexp", "logit", "logit_backward"),
}


class Decomposing(DispatchMode):  # type: ignore[no-untyped-call]
    """Replaces every operation that has no rule, if PyTorch knows how."""

    def __init__(self) -> None:
        super().__init__()
        self._under_way: list[Any] = []  # A decomposition may lead back to its own operation.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = op.decompose if op.is_view else decomposition_table.get(op, op.decompose)
        simpler = op.impl_aten if op.namespace == "prims" else known
        has_rule = op.namespace == "aten" and op.overloadpacket.__name__.removesuffix("_") in RULES
        is_kept = has_rule or is_random(op) or op in self._under_way
        result = NotImplemented
        if not is_kept:
            self._under_way.append(op)
            with self:
                result = simpler(*args, **kwargs or {})
            self._under_way.pop()
        return op(*args, **kwargs or {}) if result is NotImplemented else result


def decompose(b: Builder, node: Node) -> list[Node]:
    """Nodes that together fill this one's results. They are found by running its simpler form on zeros."""
    if node.mutated:
        raise UnsupportedError
    zeros = {view.buffer: torch.zeros(view.buffer.size, dtype=view.dtype) for view in node.operands}
    args = {name: convert(View, lambda view: view.on(zeros[view.buffer]), arg) for name, arg in node.args.items()}
    recorder = GraphRecorder(lambda _: "it is only read")
    buffers = {recorder.memory(tensor).first: buffer for buffer, tensor in zeros.items()}
    try:
        with torch.autocast("cpu", enabled=False), recorder, Decomposing():
            returned = results_of(node.op(**args), [])
        wanted: dict[View, Tensor] = {view: value for view, value in zip(node.results, returned, strict=True) if view}
        graph = recorder.finish(list(wanted.values()), copies=False)
    except NotCompilableError:
        raise UnsupportedError from None
    if any(len(constant) > 1 for constant in recorder.constants.values()):
        raise UnsupportedError
    for buffer, constant in recorder.constants.items():
        buffers[buffer] = b.copy(b.empty([1], buffer.dtype), constant.item()).buffer

    def renamed(view: View) -> View:
        return view._replace(buffer=_own(b, buffers, view.buffer))

    nodes = [
        replace(
            each,
            args={name: convert(View, renamed, arg) for name, arg in each.args.items()},
            results=tuple(convert(View, renamed, each.results)),
        )
        for each in graph.nodes
    ]
    copies = zip(map(renamed, graph.outputs), wanted, strict=True)
    return nodes + [Node(torch.ops.aten.clone.default, {"self": value}, (), (view,)) for value, view in copies]


def _own(b: Builder, buffers: dict[Buffer, Buffer], buffer: Buffer) -> Buffer:
    if buffer not in buffers:
        buffers[buffer] = b.empty([buffer.size], buffer.dtype).buffer
    return buffers[buffer]
