"""Runs the C compiler, in a private temporary folder, on the kernels that this process has not built yet."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from canter.accel.cpu.compiler import Compiler, CompilerError
from canter.accel.graph import NotCompilableError
from canter.accel.lower.emit import RUN_BRANCHES, RUN_PIECES, Kernel
from canter.accel.lower.loops import MULTIPLY, MULTIPLY_PAIRS

THREADED_KERNELS = (MULTIPLY, RUN_PIECES, RUN_BRANCHES)
HEADER_KERNELS = (*THREADED_KERNELS, MULTIPLY_PAIRS)  # Their `source` is only a name in the headers.
KERNELS_PER_JOB = 12  # Fewer do not repay starting another compiler.
MAX_JOBS = 4


class _Unit(NamedTuple):
    """A translation unit: what one process of the compiler builds."""

    text: str
    names: dict[str, str]  # Of its functions, by their kernels' sources.

    @classmethod
    def of(cls, kernels: list[Kernel]) -> "_Unit":
        names = {kernel.source: f"kernel{number}" for number, kernel in enumerate(kernels)}
        return cls("".join(map(_definition, names.values(), kernels)), names)

    @classmethod
    def of_headers(cls, sources: Collection[str]) -> list["_Unit"]:
        """The units that define any of these. The kernels that use threads are in one, and so share its pool."""
        units = [
            cls(_header("threads.h") + _header("products.h"), {name: name for name in THREADED_KERNELS}),
            cls("#define PAIRS\n" + _header("products.h"), {MULTIPLY_PAIRS: MULTIPLY_PAIRS}),
        ]
        return [unit for unit in units if not unit.names.keys().isdisjoint(sources)]


class Library:
    """The kernels that one compiler has built. They stay loaded for the life of the process."""

    run: Callable[..., int]  # See `prelude.h`.
    run_sequence: Callable[..., int]
    unchanged: Callable[..., int] | None = None  # Likewise. It keeps the GIL.

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.addresses: dict[str, int] = {}  # By source.
        self.binaries: dict[int, tuple[bytes, str]] = {}  # By address: the library's file, and the function's name.

    @contextlib.contextmanager
    def building(self, kernels: Iterable[Kernel]) -> Iterator[None]:
        """Builds in the background while the block runs, and waits at its end."""
        every = (each for kernel in kernels for each in (kernel, *kernel.pieces))
        missing = {k.source: k for k in every if k.source and k.source not in self.addresses}
        if not missing:
            yield
            return
        loops = [kernel for source, kernel in missing.items() if source not in HEADER_KERNELS]
        count = min(1 + len(loops) // KERNELS_PER_JOB, os.cpu_count() or 1, MAX_JOBS) if loops else 0
        units = [*_Unit.of_headers(missing), *(_Unit.of(loops[number::count]) for number in range(count))]
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="canter-", ignore_cleanup_errors=True))
            jobs = []
            for number, unit in enumerate(units):
                path = Path(folder, f"kernels{len(self.addresses) + number}.so")
                jobs.append((unit, path, stack.enter_context(self._start(unit, path))))
            yield
            for unit, path, process in jobs:
                self._finish(unit, path, process)
                self._load(path, unit.names)

    def _start(self, unit: _Unit, path: Path) -> "subprocess.Popen[str]":
        return self._compiler.start(_header("prelude.h") + unit.text, path)

    def _finish(self, unit: _Unit, path: Path, process: "subprocess.Popen[str]") -> None:
        try:
            self._compiler.finish(process)
        except CompilerError as error:
            if process.returncode != -signal.SIGINT:
                raise NotCompilableError(str(error)) from None
            self._finish(unit, path, self._start(unit, path))  # Ctrl-C came just before it had a session of its own.

    def _load(self, path: Path, names: dict[str, str]) -> None:
        library, binary = ctypes.CDLL(str(path)), path.read_bytes()
        self.run, self.run_sequence = library.run, library.run_sequence
        self.unchanged = ctypes.PyDLL(str(path)).unchanged
        for source, name in names.items():
            self.addresses[source] = ctypes.cast(library[name], ctypes.c_void_p).value or 0
            self.binaries[self.addresses[source]] = binary, name


def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _definition(name: str, kernel: Kernel) -> str:
    operands = ", ".join(f"operands[{position}]" for position in range(len(kernel.operands)))
    operands += ", numbers" if kernel.numbers else ""
    return (
        f"\nINLINE int {name}_body{kernel.source}\n"
        f"EXPORT int {name}(void **operands, const void *numbers) {{ return {name}_body({operands}); }}\n"
    )
