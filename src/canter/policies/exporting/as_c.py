"""A policy as one C function, `NAME_act`, and its header."""

import functools
import math
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from canter.accel.cpu.compiler import CompilerError, find_compiler
from canter.accel.graph import NotCompilableError
from canter.accel.standalone.c99 import Standalone, write_standalone
from canter.accel.standalone.freezing import freeze
from canter.core.arrays import Array
from canter.core.errors import CanterError
from canter.core.spaces import Leaf
from canter.policies.exporting.c_header import MARK, Status, arrays_of, identifier, write_header
from canter.policies.exporting.graph import Feed, PolicyGraph, Port, check_agreement, is_rounded, traceable
from canter.policies.policy import Policy

_EXACT = 2**24  # A float holds every whole number up to this.
_STACK_BYTES = 8192  # With more, the working memory is static.

_SOURCE = """\
{mark} {stem}.h says how to call it. */
#include <math.h>

#include "{stem}.h"

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "This policy relies on NaN and infinity. Build it without -ffast-math, or add -fno-finite-math-only."
#endif
{storage}
{definitions}
int {name}_act(const float *obs, const unsigned char *mask, float *memory, float *action) {{
{body}
}}
"""
_STATIC_STORAGE = """
/* The working memory is too large for a stack. Each thread gets its own, where the system has threads. */
#ifndef {NAME}_STORAGE
#if defined(_MSC_VER)
#define {NAME}_STORAGE static __declspec(thread)
#elif defined(__GNUC__) && (defined(__unix__) || defined(__APPLE__) || defined(_WIN32))
#define {NAME}_STORAGE static __thread
#else
#define {NAME}_STORAGE static
#endif
#endif
"""
_ENTRY = """
#ifdef _WIN32
__declspec(dllexport)
#endif
int entry(float *obs, unsigned char *mask, float *memory, float *action) {{
    return {name}_act(obs, mask, memory, action);
}}
"""


def paths_for(path: Path) -> list[Path]:
    """The source and its header. Neither may take the place of C that somebody wrote."""
    if not re.fullmatch(r"\w[\w .+-]*", path.stem) or path.stem.lower() == "math":
        raise CanterError(
            f"C cannot include a header named {path.stem + '.h'!r}. Choose a plain name, such as policy.c."
        )
    paths = [path, path.with_suffix(".h")]
    for each in paths:
        if each.exists() and not (each.is_file() and MARK.encode() in each.read_bytes()[:1024]):
            raise CanterError(f"{each} exists and is not an export, so it is not replaced. Choose another name.")
    return paths


def dtype_of(port: Port) -> str:
    return "uint8" if port.role == "mask" else "float32"


def write(graph: PolicyGraph, policy: Policy, examples: Feed, stem: str) -> tuple[list[bytes], int]:
    """The contents of the source and the header, and on how many observations they were checked."""
    _require_floats_to_suffice(graph)
    name, arguments = identifier(stem), _flat_arguments(graph, examples)
    try:
        with traceable():
            frozen = freeze(functools.partial(_act, graph), {key: torch.tensor(x) for key, x in arguments.items()})
        code = write_standalone(frozen, f"{name}_")
    except NotCompilableError as error:
        raise CanterError(
            f"The policy cannot be written as C, because {error}. Change that in your encoder or algorithm, or export "
            "an .onnx file."
        ) from error
    is_static = code.scratch_bytes > _STACK_BYTES
    header = write_header(graph, policy, name, code, is_static)
    storage = _STATIC_STORAGE.format(NAME=name.upper()) if is_static else ""
    body = textwrap.indent(_body(code, name.upper(), arguments, is_static), "    ")
    source = _SOURCE.format(mark=MARK, stem=stem, name=name, storage=storage, definitions=code.definitions, body=body)
    checked = _check(source.replace(f'#include "{stem}.h"', header) + _ENTRY.format(name=name), graph, examples)
    return [source.encode(), header.encode()], checked


def _require_floats_to_suffice(graph: PolicyGraph) -> None:
    wholes = {leaf.name: (leaf.starts, leaf.sizes) for leaf in graph.stateful.leaves}
    wholes |= {name: (field.part.starts, field.part.sizes) for name, field in graph.fields.items()}
    large = [name for name, each in wholes.items() if any(max(-a, a + n) > _EXACT for a, n in zip(*each, strict=True))]
    if large := large + [leaf.name for leaf in graph.stateful.leaves if leaf.dtype == "float64"]:
        raise CanterError(
            f"The policy cannot be written as C, which takes floats: {large[0]!r} has values too large for a float to "
            "tell apart, as timestamps are. Subtract an offset from those and train again, or export an .onnx file."
        )


def _flat_arguments(graph: PolicyGraph, feed: Feed) -> dict[str, Array]:
    """The function's inputs, from the first row of each of the graph's."""
    return {
        array: np.concatenate([np.empty(0), *(feed[name][0].ravel() for name in ports)]).astype(
            np.uint8 if array == "mask" else np.float32
        )
        for array, ports in arrays_of(graph).items()
        if array != "action"
    }


def _act(graph: PolicyGraph, obs: Tensor, mask: Tensor, memory: Tensor) -> list[Tensor]:
    """What the C function computes: its status, the action and the next memory."""
    arrays, leaves = arrays_of(graph), {leaf.name: leaf for leaf in graph.stateful.leaves}
    given = _split(obs, arrays["obs"]) | _split(mask, arrays["mask"]) | _split(memory, arrays["memory"])
    raw = {port.key: given[name] for name, port in graph.inputs.items() if port.role == "observation"}
    findings: list[tuple[Status, Tensor]] = []
    for name, port in graph.inputs.items():
        values, leaf = given[name], leaves[port.key] if port.role == "observation" else None
        if port.role == "mask":
            findings += [
                (Status.EMPTY_MASK, ~each.bool().any())
                for each in values[0].split_with_sizes(graph.stateful.agent.spaces.choices)
            ]
            continue
        findings.append((Status.NOT_FINITE, _anywhere_present(~values.isfinite(), leaf, raw)))
        if leaf and not leaf.is_float:
            low, high = _limits(leaf)
            is_valid = (values >= low) & (values <= high) & (values == values.floor())
            findings.append((Status.OUT_OF_RANGE, _anywhere_present(~is_valid, leaf, raw)))
            given[name] = torch.where(is_valid, values, low)  # C leaves other conversions undefined.
    typed = [given[name].to(getattr(torch, port.dtype)) for name, port in graph.inputs.items()]
    outputs: dict[str, list[Tensor]] = {"action": [], "memory": [torch.empty(0)]}
    for port, output in zip(graph.outputs.values(), graph.step(typed), strict=True):
        is_whole = port.role == "action" and is_rounded(graph.fields[port.key])
        outputs[port.role].append((output.round() if is_whole else output).float().flatten())
    action, status = torch.cat(outputs["action"]), torch.zeros((), dtype=torch.int32)
    for code, is_found in reversed([*findings, (Status.NOT_FINITE, ~action.isfinite().all())]):
        status = torch.where(is_found, int(code), status)
    return [status, action, torch.cat(outputs["memory"])]


def _split(array: Tensor, ports: Mapping[str, Port]) -> dict[str, Tensor]:
    parts = array.split_with_sizes([math.prod(port.shape) for port in ports.values()]) if ports else ()
    return {name: part.view(1, *port.shape) for (name, port), part in zip(ports.items(), parts, strict=True)}


def _limits(leaf: Leaf) -> tuple[Tensor, Tensor]:
    if leaf.kind != "category":
        return torch.tensor(0.0), torch.tensor(1.0 if leaf.kind == "binary" else 255.0)
    low, count = (torch.tensor(each, dtype=torch.float32).view(leaf.shape) for each in (leaf.starts, leaf.sizes))
    return low, low + count - 1


def _anywhere_present(flags: Tensor, leaf: Leaf | None, raw: Mapping[str, Tensor]) -> Tensor:
    """Padding may hold anything."""
    if leaf is None or leaf.present not in raw or leaf.present == leaf.name:
        return flags.any()
    present = raw[leaf.present] != 0
    return (flags & present.view(*present.shape, *[1] * (flags.dim() - present.dim()))).any()


def _body(code: Standalone, macro: str, arguments: Mapping[str, Array], is_static: bool) -> str:
    status, action, memory = code.results
    # Memory that the policy lacks is harmless, but a mask that it would pass over is not.
    misuses = ["!obs", "!mask" if arguments["mask"].size else "mask", *["!memory"] * bool(memory), "!action"]
    lines = [f"{macro}_STORAGE {each};" if is_static else f"{each} = {{0}};" for each in code.scratch]
    lines += ["int fault = 0;", "", f"if ({' || '.join(misuses)}) return {macro}_{Status.BAD_ARGUMENT.name};"]
    lines += [code.calls, f"if (*({status})) return (int)*({status});"]
    lines += [f"if (fault) return {macro}_{Status.OUT_OF_RANGE.name};"]
    lines += [f"for (long i = 0; i < {macro}_ACTION_SIZE; i++) action[i] = ({action})[i];"]
    lines += [
        f"for (long i = 0; i < {macro}_MEMORY_SIZE; i++) memory[i] = ({memory})[i];" if memory else "(void)memory;"
    ]
    return "\n".join([*lines, f"return {macro}_{Status.OK.name};"])


def _check(text: str, graph: PolicyGraph, examples: Feed) -> int:
    """Builds the file, and runs it against the policy."""
    compiler = find_compiler()
    assert compiler is not None
    try:
        entry = compiler.load(text).entry
    except CompilerError as error:
        raise CanterError(f"The export was not written, because {error}") from None
    arrays = arrays_of(graph)

    def run_file(feed: Feed) -> list[Array]:
        given = _flat_arguments(graph, feed)
        action = np.zeros(sum(math.prod(port.shape) for port in arrays["action"].values()), np.float32)
        if status := entry(*(each.ctypes if each.size else None for each in (*given.values(), action))):
            raise CanterError(f"The export was not written: it gave {Status(status).name} for a recorded observation.")
        found = _split(torch.from_numpy(np.concatenate([action, given["memory"]])), graph.outputs)
        return [found[name].numpy().astype(port.dtype) for name, port in graph.outputs.items()]

    return check_agreement(graph, run_file, examples, batches=False)
