"""Writes a policy in the format that a path names, and only if the file acts as the policy does."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from canter.accel.cpu.compiler import find_compiler, why_no_compiler
from canter.core.errors import CanterError, SettingError
from canter.policies.exporting import as_c, as_onnx
from canter.policies.exporting.graph import PolicyGraph, Port, example_feed
from canter.policies.loading import load
from canter.policies.policy import Policy
from canter.policies.verification import undisturbed
from canter.runs.files import replacing
from canter.state.tracked import own_variables

Shape: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class Export:
    path: Path
    inputs: dict[str, Shape]  # In ONNX each shape starts with "batch".
    outputs: dict[str, Shape]
    dtypes: dict[str, str]  # Of each input and output, such as "float32".
    checked: int  # On how many observations the file and the policy agreed.
    header: Path | None = None  # Of C.


def export(
    policy: Policy | str | Path, path: str | Path, *, sample: bool | None = None, opset: int | None = None
) -> Export:
    """Writes a policy, or that of a run's folder or a policy file: raw observations in, real actions out.

    A `path` that ends in .onnx gets ONNX, of opset 20 unless you give another. A .c file gets C, and a header.
    With `sample`, or if the policy itself samples, the file takes its noise as an input. With several agents, give
    one seat's policy; or the team's if they all share one, and the file then takes any `identity` as an input.
    """
    path = Path(path).expanduser()
    is_c = _is_c(path, opset)
    paths = as_c.paths_for(path) if is_c else [path]
    with ExitStack() as stack:
        temporaries = [stack.enter_context(replacing(each)) for each in paths[::-1]][::-1]  # An error names `path`.
        temporaries[0].touch()  # A path that cannot be written fails before the work.
        policy = load(policy) if isinstance(policy, str | os.PathLike) else policy
        if not isinstance(policy, Policy):
            raise CanterError(f"Cannot export a {type(policy).__name__}. Give a policy, such as run.policy, or a path.")
        if is_c and find_compiler() is None:
            raise CanterError(f"An export is checked by running it, and {why_no_compiler()}")
        with undisturbed():
            samples = policy.sample if sample is None else sample
            graph = PolicyGraph(policy.agent.clone().cpu(), policy.codec, samples, policy.fixed).eval()
            with own_variables(graph.stateful.agent):
                examples = example_feed(graph, policy.recorded)
                if is_c:
                    contents, checked = as_c.write(graph, policy, examples, path.stem)
                else:
                    opset = as_onnx.OPSET if opset is None else opset
                    contents, checked = as_onnx.write(graph, policy, examples, opset)
        for temporary, data in zip(temporaries, contents, strict=True):
            temporary.write_bytes(data)
    dtypes = {
        name: as_c.dtype_of(port) if is_c else port.dtype for name, port in (graph.inputs | graph.outputs).items()
    }
    inputs, outputs = (_shapes(ports, () if is_c else (as_onnx.BATCH,)) for ports in (graph.inputs, graph.outputs))
    return Export(path, inputs, outputs, dtypes, checked, paths[1] if is_c else None)


def _is_c(path: Path, opset: int | None) -> bool:
    remedy = "Name an .onnx file or a .c file to write."
    if path.is_dir() or path.suffix == ".safetensors":
        raise CanterError(f"{path} is {'a folder' if path.is_dir() else 'a policy file'}. {remedy}")
    if path.suffix == ".c":
        if opset is not None:
            raise SettingError(f"opset={opset!r} is for ONNX, and {path} is C. Leave it out, or name an .onnx file.")
        return True
    if path.suffix.lower() != ".onnx" and (path.suffix or path.exists()):
        fate = "exists and is not an .onnx file, so it is not replaced" if path.exists() else ""
        raise CanterError(f"{path} {fate or 'does not end in .onnx or .c'}. {remedy}")
    return False


def _shapes(ports: Mapping[str, Port], batch: Shape) -> dict[str, Shape]:
    return {name: (*batch, *port.shape) for name, port in ports.items()}
