"""A loop over time as one node, whose step is traced once and holds a graph of its own."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from canter.accel.graph import Buffer, Graph, Node, View
from canter.accel.recorder import Recorder
from canter.accel.state import flat


@dataclass(frozen=True, eq=False)
class Scan(Node):
    """The body takes the state, a slice of each of `sequences`, then `captured`. Its first output is the state."""

    body: Graph
    reverse: bool

    @property
    def name(self) -> str:
        return "scan"

    @property
    def is_random(self) -> bool:
        return False

    def run(self, read: Callable[[View], Tensor]) -> list[tuple[View, Tensor]]:
        state, captured = read(self.args["start"]), [read(view) for view in self.args["captured"]]
        time_steps = list(zip(*(read(view) for view in self.args["sequences"]), strict=True))
        order, outputs = slice(None, None, -1 if self.reverse else 1), []
        for slices in time_steps[order]:
            outputs.append(_evaluate(self.body, [state, *slices, *captured]))
            state = outputs[-1][0]
        stacked = map(torch.stack, zip(*outputs[order], strict=True))
        return [(view, value) for view, value in zip(self.results, stacked, strict=True) if view]

    def without_unused(self, used: set[Buffer]) -> "Scan":
        """Drops the outputs that are not in `used`, except the state, which the next step reads."""
        kept = [i for i, view in enumerate(self.results) if i == 0 or (view and view.buffer in used)]
        body = dataclasses.replace(self.body, outputs=[self.body.outputs[i] for i in kept])
        return dataclasses.replace(self, results=tuple(self.results[i] for i in kept), body=body)


def _evaluate(graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
    values = {view.buffer: tensor.contiguous() for view, tensor in zip(graph.inputs, inputs, strict=True)}

    def read(view: View) -> Tensor:
        return view.on(values[view.buffer])

    for node in graph.nodes:
        for view, value in node.run(read):
            values[view.buffer] = view.in_memory(value)
    return list(map(read, graph.outputs))


def record_scan(
    outer: Recorder, step: Callable[..., Sequence[Tensor]], start: Tensor, sequences: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """See `core.marks.Scanner`. Only the first step runs. Its values fill the results: a trace needs only shapes."""
    start, sequences = start.contiguous(), [sequence.contiguous() for sequence in sequences]
    inputs: list[Tensor] = []

    def admit(tensor: Tensor) -> str:
        inputs.append(tensor)
        return "a step of its recurrence changes a tensor in place"

    inner = Recorder(admit)
    with outer.paused(), torch.no_grad():
        given = [tensor.detach().clone() for tensor in (start, *(sequence[0] for sequence in sequences))]
        for tensor in given:
            inner.memory(tensor)
        with inner:
            returned = step(*given)
        distinct = list({id(tensor): tensor for tensor in returned}.values())
        body = inner.finish(distinct, copies=False)
        stacked = {id(each): each.new_empty((len(sequences[0]), *each.shape)).copy_(each) for each in distinct}
        captured = [flat(tensor) for tensor in inputs[len(given) :]]
    if inner.constants:
        raise outer.refuse("a step of its recurrence makes a tensor from Python numbers. Keep that in a buffer")
    outer.record_composite(
        lambda args, results: Scan("scan", args, (), results, body, reverse),
        (body.fingerprint, reverse),
        {"start": start, "sequences": sequences, "captured": captured},
        list(stacked.values()),
    )
    return [stacked[id(tensor)] for tensor in returned]
