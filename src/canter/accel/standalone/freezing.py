"""Traces a function once, with all that it reads besides its arguments as constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from canter.accel.dispatch import flat
from canter.accel.graph import Buffer, Graph, Node, View, convert, find
from canter.accel.lower.decompositions import Decomposing
from canter.accel.trace.recorder import GraphRecorder
from canter.accel.trace.rewrites import Rewrites


@dataclass(frozen=True)
class FrozenGraph:
    graph: Graph
    arguments: dict[Buffer, str]  # Those that it reads, with their names.
    constants: dict[Buffer, Tensor]  # Flat, and with only the elements that are read.


def freeze(function: Callable[..., Sequence[Tensor]], examples: dict[str, Tensor]) -> FrozenGraph:
    """What depends on no argument, such as a normaliser's scale, is worked out now.

    No PyTorch will be there, so every operation that has no rule is decomposed.
    """
    met: list[tuple[Tensor, Tensor]] = []

    def admit(tensor: Tensor) -> str:
        met.append((tensor, flat(tensor).clone()))
        return ""

    recorder, names = GraphRecorder(admit), {each.untyped_storage(): name for name, each in examples.items()}
    with torch.no_grad(), recorder, Decomposing(), Rewrites(recorder):
        results = function(*examples.values())
    graph, arguments, known = recorder.finish(list(results)), {}, dict(recorder.constants)
    for tensor, contents in met:
        if name := names.get(tensor.untyped_storage()):
            arguments[recorder.memory(tensor).first] = name
        else:
            known[recorder.memory(tensor).first] = contents
    nodes, constants = _compacted(_folded(graph, known), known)
    inputs = [View.contiguous(buffer, [buffer.size]) for buffer in (*arguments, *constants)]
    return FrozenGraph(replace(graph, inputs=inputs, nodes=nodes, writes=[]), arguments, constants)


def _folded(graph: Graph, known: dict[Buffer, Tensor]) -> list[Node]:
    """The nodes that are left to run. The results of the others join `known`, unless they would take more room."""
    left, outputs = [], {view.buffer for view in graph.outputs}
    for node in graph.nodes:
        results = find(View, node.results)
        is_constant = not node.is_random and all(view.buffer in known for view in node.operands)
        is_small = sum(view.numel for view in results) <= sum(view.distinct.numel for view in node.operands)
        if is_constant and is_small and outputs.isdisjoint(view.buffer for view in results):
            for view, value in node.run(lambda view: view.on(known[view.buffer])):
                known[view.buffer] = view.in_memory(value)
        else:
            left.append(node)
    return left


def _compacted(nodes: list[Node], known: dict[Buffer, Tensor]) -> tuple[list[Node], dict[Buffer, Tensor]]:
    """Gives each constant operand a buffer of its own, so a slice of an ensemble leaves the other members behind.

    A layer's outputs then lie side by side, and compilers vectorise over them without reordering any sum.
    """
    constants: dict[Buffer, Tensor] = {}
    made: dict[tuple[View, bool], View] = {}
    first_free = 1 + max(view.buffer.number for node in nodes for view in (*node.operands, *find(View, node.results)))

    def compact(view: View, is_filter: bool) -> View:
        if view.buffer in known and (view, is_filter) not in made:
            order = [*range(1, view.ndim), 0] if is_filter else list(range(view.ndim))
            values = view.distinct.axes(order).on(known[view.buffer]).contiguous()
            constants[buffer := Buffer(first_free + len(constants), values.numel(), view.dtype)] = values.flatten()
            stored = View.contiguous(buffer, values.shape).axes([order.index(axis) for axis in range(view.ndim)])
            made[view, is_filter] = stored.expand(view.shape)
        return made.get((view, is_filter), view)

    def with_compact_operands(node: Node) -> Node:
        filters = node.args["weight"] if node.name == "convolution" else None
        args = {
            name: convert(View, lambda view: compact(view, view is filters), arg) for name, arg in node.args.items()
        }
        return replace(node, args=args)

    return list(map(with_compact_operands, nodes)), constants
