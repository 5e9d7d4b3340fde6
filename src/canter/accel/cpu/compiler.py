"""Finds a C compiler that works, and says how to call it on each system and processor."""

import ctypes
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from canter.core.console import DEAF_TO_CTRL_C, command_line, say
from canter.core.errors import missing_extra, warn

# No -ffast-math, and no fused multiply-add unless written: NaN survives, and a formula gives the same bits
# in whichever loop it is fused into.
_FLAGS = (
    *("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"),
    "-fno-tree-slp-vectorize",  # It gains nothing here, and in GCC 12 gets some operations on flags wrong.
    *("-w", "-shared", "-pipe"),
)
_PROBE = """
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
EXPORT float sine(float x) { return __builtin_sinf(x); }
EXPORT const char *version(void) { return __VERSION__; }
"""
_QUIET_SECONDS = 5.0
LIGHT_WORK = 2**17  # Multiplications.


class CompilerError(Exception):
    """The message completes "...because"."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # With the flags that choose the processor.
    system: str = sys.platform  # That of what it builds.
    version: str = ""

    def __str__(self) -> str:
        return f"`{command_line(self.command)}`"

    def with_flags(self, *flags: str) -> "Compiler":
        return replace(self, command=(*self.command, *flags))

    def for_work(self, multiplications: int) -> "Compiler":
        """Turns AVX-512 off for light work, on processors that lower their clock after using it: those without BF16.

        Acting would otherwise keep them slow for the environment too, which costs a tenth of a run.
        """
        slows_down = torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()
        return self.with_flags("-mno-avx512f") if slows_down and multiplications < LIGHT_WORK else self

    def start(self, text: str, library: Path) -> "subprocess.Popen[str]":
        """Begins to build C into a shared library. A Ctrl-C that the run survives must not pass for a failure."""
        (source := library.with_suffix(".c")).write_text(text, encoding="utf-8")
        of_system = () if self.system == "win32" else ("-fPIC", "-lm")
        return subprocess.Popen(
            [*self.command, *_FLAGS, str(source), "-o", str(library), *of_system],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            **DEAF_TO_CTRL_C,
        )

    def finish(self, process: "subprocess.Popen[str]") -> None:
        output, _ = process.communicate()
        if process.returncode:
            raise CompilerError(f"the C compiler {self} failed: {output.strip()[:500]}")

    def load(self, text: str) -> ctypes.CDLL:
        """Builds C in a private temporary folder, and loads it."""
        with tempfile.TemporaryDirectory(prefix="canter-", ignore_cleanup_errors=True) as folder:
            with self.start(text, library := Path(folder, "library.so")) as process:
                try:
                    if not self.version:  # It has built nothing yet, and Zig first builds the system's libraries.
                        process.wait(_QUIET_SECONDS)
                except subprocess.TimeoutExpired:
                    say(f"Waiting for the C compiler {self}. Its first build can take a few minutes.")
                self.finish(process)
            return ctypes.CDLL(str(library))


_found: dict[tuple[str | None, str | None], Compiler | None] = {}


def find_compiler() -> Compiler | None:
    """The first that builds a library which loads: `$CC`, one on the path, or that of the `compiler` extra."""
    where = os.environ.get("CC"), os.environ.get("PATH")
    _found[where] = _found.get(where) or _first_that_works(*_candidates())[0]  # One may be installed meanwhile.
    return _found[where]


def why_no_compiler() -> str:
    failures = _first_that_works(*_candidates())[1]
    found = f"no C compiler works ({failures[0]})" if failures else "no C compiler was found"
    usual = "Run `xcode-select --install`" if sys.platform == "darwin" else "Install gcc or clang"
    return f"{found}. {usual}. {missing_extra('compiler', 'Without that, compiling')}"


def _candidates() -> tuple[str, tuple[tuple[str, ...], ...]]:
    usual = [(name,) for name in ("cc", "gcc", "clang") if (path := shutil.which(name)) and not _is_stub(path)]
    extra = [(sys.executable, "-m", "ziglang", "cc")] if importlib.util.find_spec("ziglang") else []
    return os.environ.get("CC", "").strip(), (*usual, *extra)


@functools.cache
def _is_stub(path: str) -> bool:
    """What macOS has without its developer tools. Running one opens a window that offers them."""
    is_apples = sys.platform == "darwin" and path.startswith("/usr/bin/")
    return is_apples and subprocess.run(["xcode-select", "--print-path"], capture_output=True).returncode != 0


@functools.cache
def _first_that_works(chosen: str, others: tuple[tuple[str, ...], ...]) -> tuple[Compiler | None, list[str]]:
    """With why those before it did not."""
    failures: list[str] = []
    commands: list[str | tuple[str, ...]] = [chosen, *others]
    for command in filter(None, commands):
        try:
            compiler = _tuned(Compiler(split_command(command) if isinstance(command, str) else command))
        except (CompilerError, OSError, ValueError) as error:
            failures.append(str(error) if isinstance(error, CompilerError) else f"{command} cannot be used: {error}")
            continue
        if chosen and failures:
            warn(f"Canter uses {compiler} instead of $CC, because {failures[0]}")
        return compiler, failures
    return None, failures


def split_command(text: str, system: str = sys.platform) -> tuple[str, ...]:
    """A program and its flags. On Windows a backslash is part of a path, which may also have bare spaces."""
    if shutil.which(text):
        return (text,)
    return tuple(shlex.split(text.replace("\\", "\\\\") if system == "win32" else text))


def _tuned(compiler: Compiler) -> Compiler:
    """For this very processor, unless the compiler is too old to know it."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    try:
        return _probed(
            compiler.with_flags(*(("-march=native", "-mprefer-vector-width=512") if is_x86 else ("-mcpu=native",)))
        )
    except CompilerError:
        return _probed(compiler)


def _probed(compiler: Compiler) -> Compiler:
    if (version := getattr(compiler.load(_PROBE), "version", None)) is None:
        raise CompilerError(f"the C compiler {compiler} hides or renames its functions, as one for C++ does")
    version.restype = ctypes.c_char_p
    return replace(compiler, version=version().decode(errors="replace").strip()[:100])
