"""Writes a frozen graph's loops in standard C99: no extensions, no threads, and no header but math.h."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from canter.accel.graph import Buffer, NotCompilableError
from canter.accel.lower.emit import C_TYPES, Combine, Kernel, LoopWriter
from canter.accel.lower.layout import Layout
from canter.accel.lower.loops import Element, Formula, LoopNest, Product, Step, Sweep
from canter.accel.lower.lowering import lower
from canter.accel.standalone.freezing import FrozenGraph

_TYPES = {"int64_t": "long long", "int32_t": "long", "int16_t": "short", "int8_t": "signed char"}
_TYPES |= {"uint8_t": "unsigned char"}
# What the formulas call, as `cpu/prelude.h` has it. @ is the file's prefix.
_HELPERS = {
    "max_": "#define @max_(a, b) ((a) > (b) || isnan((float)(a)) ? (a) : (b))",
    "min_": "#define @min_(a, b) ((a) < (b) || isnan((float)(a)) ? (a) : (b))",
    "whole_abs": "static int64_t @whole_abs(int64_t x) { return x < 0 ? -x : x; }",
    "sigmoid_f": "static float @sigmoid_f(float x) { return 1 / (1 + expf(-x)); }",
    "sigmoid_": "static double @sigmoid_(double x) { return 1 / (1 + exp(-x)); }",
    "normal_cdff": "static float @normal_cdff(float x) { return erfcf(x * -0.70710678f) / 2; }",
    "normal_cdf": "static double @normal_cdf(double x) { return erfc(x * -0.7071067811865476) / 2; }",
    "quotient": "static int64_t @quotient(int64_t a, int64_t b) { return a / b; }",
    "floor_quotient": "static int64_t @floor_quotient(int64_t a, int64_t b) {\n"
    "    return a / b - (a % b != 0 && (a < 0) != (b < 0));\n}",
    "real_modulo": "static double @real_modulo(double a, double b) {\n"
    "    const double r = fmod(a, b);\n    return r != 0 && (r < 0) != (b < 0) ? r + b : r;\n}",
    "real_floor_quotient": "static double @real_floor_quotient(double a, double b) {\n"
    "    const double r = fmod(a, b);\n"
    "    return b == 0 ? a / b : rint((a - r) / b) - (r != 0 && (r < 0) != (b < 0));\n}",
    "in_range": "static int64_t @in_range(int64_t index, int64_t size, int *fault) {\n"
    "    *fault |= index < 0 || index >= size;\n    return index < 0 || index >= size ? 0 : index;\n}",
    "nonzero": "static int64_t @nonzero(int64_t divisor, int *fault) {\n"
    "    *fault |= divisor == 0;\n    return divisor == 0 ? 1 : divisor;\n}",
}
_HELPER_CALL = re.compile(rf"\b({'|'.join(_HELPERS)})\(")
_INDENT, _COLUMNS = "    ", 120


@dataclass(frozen=True)
class Standalone:
    """The parts of a C file. In a function that has the graph's arguments and `scratch`, `calls` does the work."""

    definitions: str
    scratch: list[str]  # Declarations of arrays, without a storage class.
    calls: str  # They leave `fault` other than 0 if an index or a divisor was bad.
    results: list[str]  # Where each output then lies.
    scratch_bytes: int
    constant_bytes: int


def write_standalone(frozen: FrozenGraph, prefix: str) -> Standalone:
    """Every name outside a function begins with `prefix`, so that several policies can share a translation unit."""
    lowered = lower(frozen.graph)
    if draws := sorted({node.name for node in frozen.graph.nodes if node.is_random}):
        raise NotCompilableError(f"it draws from PyTorch's generator ({', '.join(draws)}), and not from `random`")
    if missing := lowered.left_to_pytorch:
        raise NotCompilableError(f"Canter has no C for {', '.join(missing)}, as it is used here")
    kernels = [kernel for step in lowered.steps if (kernel := _kernel(step, lowered.layout.home)).source]
    used = dict.fromkeys(buffer for kernel in kernels for buffer, _ in kernel.operands)
    constants = {buffer: f"{prefix}weights{i}" for i, buffer in enumerate(b for b in used if b in frozen.constants)}
    starts, lengths = _by_type(lowered.layout)

    def pointer(buffer: Buffer, offset: int) -> str:
        if buffer in starts:
            array, offset = _array_of(buffer.dtype), starts[buffer] + offset
        else:
            array = constants.get(buffer) or frozen.arguments[buffer]
        return f"{array} + {offset}" if offset else array

    names = {source: f"{prefix}loop{i}" for i, source in enumerate(dict.fromkeys(each.source for each in kernels))}
    functions = "\n".join(
        f"static {'int' if 'fault' in body else 'void'} {name}{body}\n" for body, name in names.items()
    )
    helpers = [each.replace("@", prefix) for name, each in _HELPERS.items() if name in _HELPER_CALL.findall(functions)]
    code = _plain_types("\n".join([*helpers, "", _HELPER_CALL.sub(rf"{prefix}\1(", functions)]))

    def call(kernel: Kernel) -> str:
        operands = ", ".join(pointer(*operand) for operand in kernel.operands)
        return f"{'fault |= ' * ('fault' in kernel.source)}{names[kernel.source]}({operands});"

    return Standalone(
        "\n".join([*(_table(name, frozen.constants[buffer]) for buffer, name in constants.items()), code]),
        [_plain_types(f"{C_TYPES[dtype]} {_array_of(dtype)}[{length}]") for dtype, length in lengths.items()],
        "\n".join(map(call, kernels)),
        [pointer(lowered.layout.home(view.buffer), 0) if view.numel else "" for view in frozen.graph.outputs],
        sum(dtype.itemsize * length for dtype, length in lengths.items()),
        sum(frozen.constants[buffer].nbytes for buffer in constants),
    )


def _kernel(step: Step, home: Callable[[Buffer], Buffer]) -> Kernel:
    step = _as_loop(step) if isinstance(step, Product) else step
    assert isinstance(step, LoopNest | Sweep)  # A frozen graph has no scans.
    return _PlainLoopWriter(step.loops if isinstance(step, Sweep) else [step], step.writes, home).kernel()


def _as_loop(product: Product) -> LoopNest:
    """Its axes are the batch, the rows, the terms and the columns."""
    if product.adds or product.paired:
        raise NotCompilableError("Canter has no standalone C for a convolution's gradient or for bfloat16")
    out, left, right = product.out, product.left.unsqueeze(-1), product.right
    for _ in range(product.right.ndim - 2):
        out = out.unsqueeze(-2)
    for _ in range(product.out.ndim - 2):
        right = right.unsqueeze(1)
    shape = (*left.shape[:-1], out.shape[-1])
    term = Formula("{0} * {1}", (Element(left.expand(shape)), Element(right.expand(shape))), out.dtype)
    return LoopNest(Element(out.expand(shape)), term, "sum").simplified()


class _PlainLoopWriter(LoopWriter):
    """Leaves unrolling and vectors to the user's compiler."""

    def _function(self, body: str) -> str:
        pointers = self._pointers.items()
        parameters = (
            f"{'const ' * (b not in self._written)}{C_TYPES[b.dtype]} *restrict {name}" for (b, _), name in pointers
        )
        body = re.sub(r"UNROLL_\w+ | \* 1(?=[ \];])| \+ 0(?=[\];])", "", body)
        body = f"int fault = 0;\n{body}return fault;\n" if "fault" in body else body
        return f"({', '.join(parameters)}) {{\n{textwrap.indent(body, _INDENT)}}}"

    def _nest(self, axes: list[int], body: str) -> str:
        for a in reversed(axes):
            body = f"for (long i{a} = 0; i{a} < {self._loop.shape[a]}; i{a}++) {{\n{textwrap.indent(body, _INDENT)}}}\n"
        return body

    def _total(
        self, combine: Combine, identity: str, reduced: list[int], inner: int, compute: str, place: str, value: str
    ) -> str:
        terms = self._nest([*reduced, inner], f"{compute}total = {combine('total', value)};\n")
        return f"{C_TYPES[self._target.dtype]} total = {identity};\n{terms}{place} = total;\n"

    def _formula(self, formula: Formula) -> str:
        """C99 has no generic functions, and compilers warn of unused values and of an integer compared with itself."""
        dtype = formula.args[0].dtype if formula.args else formula.dtype
        values = [self._value(arg) if f"{{{i}}}" in formula.template else "" for i, arg in enumerate(formula.args)]
        text = formula.template.format(*values, T=C_TYPES[formula.dtype])
        if not dtype.is_floating_point:
            text = re.sub(r"\b(v\d+) (?:(==|<=|>=)|!=|<|>) \1\b", lambda found: "1" if found[2] else "0", text)
            return re.sub(r"rounded\(\w+, ", "(", text).replace("abs_(", "whole_abs(")
        suffix = "f" if dtype == torch.float32 else ""
        text = re.sub(r"(?:libm|rounded)\((\w+), ", rf"\1{suffix}(", text).replace("abs_(", f"fabs{suffix}(")
        text = re.sub(r"\b(exp|expm1|log|log1p|tanh)_\(", rf"\1{suffix}(", text)
        return re.sub(r"\b(sigmoid_|normal_cdf)\(", rf"\1{suffix}(", text)


def _by_type(layout: Layout) -> tuple[dict[Buffer, int], dict[torch.dtype, int]]:
    """C forbids reusing memory as another type, so each gets an array: the arena, less what that type never uses.

    Gives where each buffer starts in its array, and the arrays' lengths.
    """
    starts: dict[Buffer, int] = {}
    lengths: dict[torch.dtype, int] = {}
    gaps: dict[torch.dtype, int] = {}
    for buffer, offset in sorted(layout.offsets.items(), key=lambda item: item[1]):
        dtype, length = buffer.dtype, lengths.get(buffer.dtype, 0)
        gaps[dtype] = max(gaps.get(dtype, 0), offset // dtype.itemsize - length)
        starts[buffer] = offset // dtype.itemsize - gaps[dtype]
        lengths[dtype] = max(length, starts[buffer] + buffer.size)
    return starts, lengths


def _array_of(dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}_scratch"


def _table(name: str, values: Tensor) -> str:
    """NumPy prints the fewest digits that give the same bits."""
    array = (values.to(torch.uint8) if values.dtype == torch.bool else values).numpy()
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", str(-(2**63)): f"-{2**63 - 1} - 1"}
    suffix = "f" if values.dtype == torch.float32 else ""
    numbers = [special.get(number) or number + suffix for number in array.astype(str).tolist()]
    per_line = _COLUMNS // (1 + max(map(len, numbers)))
    lines = (",".join(numbers[start : start + per_line]) for start in range(0, len(numbers), per_line))
    head = _plain_types(f"static const {C_TYPES[values.dtype]} {name}[{len(numbers)}]")
    return f"{head} = {{\n" + ",\n".join(lines) + "\n};"


def _plain_types(code: str) -> str:
    return re.sub(r"\bu?int\d+_t\b", lambda found: _TYPES[found[0]], code)
