"""A policy as one ONNX file."""

import dataclasses
import io
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.core.errors import CanterError, SettingError, missing_extra
from canter.policies.exporting.graph import Feed, PolicyGraph, check_agreement, traceable
from canter.policies.policy import Policy, TeamPolicy
from canter.runs.files import format_stamp

if TYPE_CHECKING:
    from onnx import ModelProto

BATCH = "batch"
OPSET, _OPSETS = 20, range(15, 23)
_EXPORTERS_OLDEST, _HAS_LAYER_NORM = 18, 17  # Opsets.
_ROWS = 2  # The tracer would take a batch of one for a constant.
_EQUALITIES = (Tensor.eq, Tensor.ne, Tensor.__eq__, Tensor.__ne__)
_SORTS = (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort)
_INNER = "canter/"  # Keeps the graph's own names apart from the user's keys.
_TELEMETRY_SWITCH = "ORT_DISABLE_TELEMETRY"


def write(graph: PolicyGraph, policy: Policy, examples: Feed, opset: int) -> tuple[list[bytes], int]:
    """The contents of the one file, and on how many observations it was checked."""
    if not isinstance(opset, int) or opset not in _OPSETS:
        raise SettingError(f"opset={opset!r} is not valid: give one from {_OPSETS[0]} to {_OPSETS[-1]}.")
    with _onnx_extra():
        model = _with_ports(_trace(graph, examples, opset), graph)
        model.metadata_props.add(key="canter", value=json.dumps(_describe(graph, policy)))
        data: bytes = model.SerializeToString()
        return [data], _check(data, graph, examples)


@contextmanager
def _onnx_extra() -> Iterator[None]:
    """Imports the extra with its telemetry off, silences the exporter, and puts both back afterwards."""
    variables, quiet_below = dict(os.environ), logging.root.manager.disable
    os.environ[_TELEMETRY_SWITCH] = "1"
    logging.disable()
    try:
        try:
            import onnx  # noqa: F401
            import onnxruntime  # noqa: F401
            import onnxscript  # noqa: F401
        except ImportError as error:
            raise missing_extra("onnx", "Exporting a policy as ONNX") from error
        with redirect_stderr(io.StringIO()):  # A trace that fails prints its graph.
            yield
    finally:
        logging.disable(quiet_below)
        for name in os.environ.keys() - variables.keys():  # PyTorch adds one too.
            del os.environ[name]
        os.environ.update(variables)


def _trace(graph: PolicyGraph, examples: Feed, opset: int) -> "ModelProto":
    from onnxscript import optimizer
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    names, batch = _inner_names(graph), torch.export.Dim(BATCH)
    arguments = tuple(torch.tensor(np.resize(each, (_ROWS, *each.shape[1:]))) for each in examples.values())
    try:
        with traceable(), _Respelling(opset):
            traced = torch.export.export(graph, arguments, dynamic_shapes=(tuple({0: batch} for _ in arguments),))
        program = torch.onnx.export(
            _with_safe_attention(traced),
            input_names=[names[name] for name in graph.inputs],
            output_names=[names[name] for name in graph.outputs],
            opset_version=max(opset, _EXPORTERS_OLDEST),
            verbose=False,
        )
    except Exception as error:
        raise _unsupported(error) from error
    assert program is not None
    # The exporter leaves large weights whole, so one member of an ensemble would bring all the others along.
    optimizer.fold_constants(program.model, should_fold=lambda node: node.op_type in ("Slice", "Gather") or None)
    optimizer.remove_unused_nodes(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # Each node would name the user's files.
    return _in_opset(program.model_proto, opset)


def _with_safe_attention(traced: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Where every score is masked, PyTorch's attention gives zeros, and the exporter's would give NaN."""
    aten = torch.ops.aten
    for module in traced.graph_module.modules():  # A block under `no_grad` is a graph of its own.
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
                if node.args[3:] and node.args[3] is not None:  # Its mask.
                    with module.graph.inserting_after(node):
                        node.replace_all_uses_with(safe := module.graph.call_function(aten.nan_to_num.default))
                    safe.args, safe.meta = (node,), dict(node.meta)
            module.recompile()
    return traced


class _Respelling(TorchFunctionMode):
    """Writes out what the exporter, or an older opset, has no rule for."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) >= 3 and args[0].dim() == 3:  # It needs heads.
            return function(*(each[None] for each in args[:3]), *args[3:], **kwargs)[0]
        if function in _EQUALITIES and args[0].dtype == torch.uint8:  # Older runtimes compare no bytes.
            return function(*(each.int() if isinstance(each, Tensor) else each for each in args), **kwargs)
        if function is F.adaptive_max_pool2d and (window := _even_window(*args)):  # PyTorch 2.11 has no rule for it.
            return F.max_pool2d(args[0], window)
        if function in _SORTS:  # ONNX's is always stable, but the exporter has no rule for that keyword.
            return function(*args, **{name: value for name, value in kwargs.items() if name != "stable"})
        if function is F.layer_norm and self._opset < _HAS_LAYER_NORM:
            return _layer_norm(*args, **kwargs)
        return function(*args, **kwargs)


def _even_window(x: Tensor, counts: int | Sequence[int | None]) -> list[int] | None:
    """The window of an adaptive pool, if it divides the image."""
    pairs = list(zip(x.shape[-2:], (counts, counts) if isinstance(counts, int) else counts, strict=True))
    return None if any(size % (n or size) for size, n in pairs) else [size // (n or size) for size, n in pairs]


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    axes = tuple(range(-len(shape), 0))
    x = x - x.mean(axes, keepdim=True)
    x = x / ((x * x).mean(axes, keepdim=True) + eps).sqrt()
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _in_opset(model: "ModelProto", opset: int) -> "ModelProto":
    """ONNX's own converter passes over what it cannot take back to an older opset, or writes an invalid file."""
    import onnx

    constants = {each.name: each for each in model.graph.initializer}
    for node in model.graph.node if opset < _EXPORTERS_OLDEST else ():
        is_reduction = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if node.op_type == "Split" or is_reduction:
            kept = [each for each in node.attribute if each.name not in ("num_outputs", "noop_with_empty_axes")]
            if is_reduction and node.input[1:] and node.input[1] in constants:
                axes = onnx.numpy_helper.to_array(constants[node.input.pop()])
                kept.append(onnx.helper.make_attribute("axes", axes.tolist()))
            del node.attribute[:]
            node.attribute.extend(kept)
    next(each for each in model.opset_import if not each.domain).version = opset
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)  # An old runtime checks this too.
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        finding = " ".join(str(error).split())
        raise CanterError(f"The policy does not fit opset {opset}: {finding:.300}. Choose a later one.") from None
    return model


def _inner_names(graph: PolicyGraph) -> dict[str, str]:
    """The tracer refuses some names that a space may have, such as a Tuple's "0"."""
    return {name: f"port_{index}" for index, name in enumerate([*graph.inputs, *graph.outputs])}


def _with_ports(model: "ModelProto", graph: PolicyGraph) -> "ModelProto":
    """Gives the model its true inputs and outputs, including any input that the tracer found no use for."""
    from onnx import compose, helper

    model = compose.add_prefix(model, _INNER, inplace=True)
    inner = {name: _INNER + each for name, each in _inner_names(graph).items()}
    for index, name in enumerate(graph.inputs):
        model.graph.node.insert(index, helper.make_node("Identity", [name], [inner[name]]))
    model.graph.node.extend(helper.make_node("Identity", [inner[name]], [name]) for name in graph.outputs)
    for declared, ports in ((model.graph.input, graph.inputs), (model.graph.output, graph.outputs)):
        del declared[:]
        for name, port in ports.items():
            dtype = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            declared.append(helper.make_tensor_value_info(name, dtype, (BATCH, *port.shape)))
    return model


def _describe(graph: PolicyGraph, policy: Policy) -> dict[str, Any]:
    inputs, outputs = (
        {name: dataclasses.asdict(port) for name, port in ports.items()} for ports in (graph.inputs, graph.outputs)
    )
    team = {"agents": list(policy)} if isinstance(policy, TeamPolicy) else {}
    ports = {"inputs": inputs, "outputs": outputs, "spaces": policy.codec.to_json()}
    return format_stamp() | {"sample": graph.sample} | ports | team


def _check(data: bytes, graph: PolicyGraph, examples: Feed) -> int:
    """Runs the file in onnxruntime against the policy."""
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as failures

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # Its errors are raised, and need no printing.
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        return check_agreement(graph, lambda feed: session.run(None, feed), examples)
    except (
        failures.Fail,
        failures.InvalidArgument,
        failures.InvalidGraph,
        failures.NotImplemented,
        failures.RuntimeException,
    ) as error:
        raise _unsupported(error) from error


def _unsupported(error: BaseException) -> CanterError:
    while error.__cause__:  # The exporter wraps it in pages of advice.
        error = error.__cause__
    finding = str(error).strip().partition("\n")[0].rstrip(".")
    return CanterError(
        f"The policy cannot be written as ONNX: {finding:.400}. If the encoder or the algorithm is your own, use "
        "operations that ONNX has, branch on no value, and take the batch's size from .shape[0], not len()."
    )
