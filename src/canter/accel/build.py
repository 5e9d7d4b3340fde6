"""Has the machine's C compiler build the kernels that this process has not built yet."""

import contextlib
import ctypes
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from pathlib import Path

from canter.accel.emit import Kernel
from canter.accel.graph import NotCompilableError
from canter.accel.products import PRODUCT_SOURCE

# No -ffast-math, and no fused multiply-add unless written: NaN survives, and a formula gives the same bits
# in whichever loop it is fused into.
FLAGS = [
    *("-O2", "-ftree-vectorize", "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w", "-shared", "-fPIC", "-pipe"),
    *["-mprefer-vector-width=512"] * (platform.machine() in ("x86_64", "AMD64")),  # Used only where there are such.
]
# Kernels that need more than the prelude. They are built once, by a compiler of their own.
COMMON_SOURCES, COMMON_HEADERS = (PRODUCT_SOURCE,), ("threads.h", "products.h")
KERNELS_PER_JOB = 12  # Fewer do not repay starting another compiler.
MAX_JOBS = 4


def find_compiler() -> list[str] | None:
    """The command that compiles C: `$CC`, else one on the path, else that of the `compiler` extra."""
    for command in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if command and shutil.which(command[0]):
            return command
    return [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None


class Library:
    """The kernels that one compiler has built. They stay loaded for the life of the process."""

    run: Callable[..., int]  # See `prelude.h`.

    def __init__(self, compiler: tuple[str, ...]) -> None:
        self._compiler = compiler
        self.addresses: dict[str, int] = {}  # By source.

    @contextlib.contextmanager
    def building(self, kernels: Iterable[Kernel]) -> Iterator[None]:
        """Builds in the background while the block runs, and waits at its end."""
        missing = list({k.source: k for k in kernels if k.source and k.source not in self.addresses}.values())
        if not missing:
            yield
            return
        common = [kernel for kernel in missing if kernel.source in COMMON_SOURCES]
        loops = [kernel for kernel in missing if kernel.source not in COMMON_SOURCES]
        count = min(1 + len(loops) // KERNELS_PER_JOB, os.cpu_count() or 1, MAX_JOBS)
        shares = filter(None, [common, *(loops[number::count] for number in range(count))])
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="canter-", ignore_cleanup_errors=True))
            jobs = []
            for number, share in enumerate(shares):
                path = Path(folder, f"kernels{len(self.addresses) + number}.so")
                jobs.append((share, path, stack.enter_context(self._start(share, path))))
            yield
            for share, path, process in jobs:
                self._load(share, path, process)

    def _start(self, kernels: list[Kernel], path: Path) -> "subprocess.Popen[str]":
        source = path.with_suffix(".c")
        headers = "prelude.h", *(COMMON_HEADERS if kernels[0].source in COMMON_SOURCES else ())
        prelude = "".join(resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in headers)
        source.write_text(prelude + "".join(map(_definition, range(len(kernels)), kernels)), encoding="utf-8")
        command = [*self._compiler, *FLAGS, str(source), "-o", str(path), "-lm"]
        # In a session of its own, so that a Ctrl-C that the run survives does not pass for a broken compiler.
        return subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def _load(self, kernels: list[Kernel], path: Path, process: "subprocess.Popen[str]") -> None:
        output, _ = process.communicate()
        if process.returncode == -signal.SIGINT:  # It came in the moment before the compiler had its own session.
            process = self._start(kernels, path)
            output, _ = process.communicate()
        if process.returncode:
            raise NotCompilableError(f"the C compiler `{shlex.join(self._compiler)}` failed: {output.strip()[:500]}")
        library = ctypes.CDLL(str(path))
        self.run = library.run
        for number, kernel in enumerate(kernels):
            self.addresses[kernel.source] = ctypes.cast(library[f"kernel{number}"], ctypes.c_void_p).value or 0


def _definition(number: int, kernel: Kernel) -> str:
    operands = ", ".join(f"operands[{position}]" for position in range(len(kernel.operands)))
    operands += ", numbers" if kernel.numbers else ""
    return (
        f"\nINLINE int body{number}{kernel.source}\n"
        f"EXPORT int kernel{number}(void **operands, const void *numbers) {{ return body{number}({operands}); }}\n"
    )
