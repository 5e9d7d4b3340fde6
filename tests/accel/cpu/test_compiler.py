"""Finding a C compiler on machines where the obvious one is missing, broken or odd."""

import functools
import os
import shlex
import sys
from pathlib import Path

import pytest
import quick

from canter.accel.cpu import compiler
from canter.accel.cpu.compiler import Compiler, find_compiler, split_command, why_no_compiler
from canter.core.errors import CanterWarning

pytestmark = pytest.mark.skipif(os.name != "posix", reason="The stand-ins are shell scripts.")

STUB = "echo 'xcode-select: note: No developer tools were found'; exit 1"
REAL = f'PATH={shlex.quote(os.environ["PATH"])} exec {shlex.join(find_compiler().command)} "$@"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script on a path that has nothing else."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(compiler, "_first_that_works", functools.cache(compiler._first_that_works.__wrapped__))

    def install(name, script):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return install


def test_a_stub_is_passed_over_for_the_next(install):
    install("cc", STUB), install("clang", REAL)
    assert find_compiler().command[0] == "clang"


@pytest.mark.long
@pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")
def test_the_extra_is_tried_after_the_stubs(install, monkeypatch):
    install("cc", STUB), install("gcc", STUB), install("clang", STUB)
    monkeypatch.delitem(sys.modules, "ziglang")
    run = quick.train(compile="on")
    assert "ziglang" in find_compiler().command
    assert ", compiled, " in (run.path / "canter.log").read_text()


@pytest.mark.parametrize(
    "script",
    [STUB, REAL + " -lno-such-library", "exit 0", REAL + " -fvisibility=hidden"],
    ids=["stub", "no linker", "silent", "hiding"],
)
def test_the_banner_does_not_say_compiled_when_no_compiler_works(install, capsys, script):
    install("cc", script)
    with pytest.warns(CanterWarning, match=r"(?s)no C compiler works.*canter\[compiler\]") as caught:
        quick.train(compile="on", progress=True)
    assert len(caught) == 1
    assert "2 environments, eager, as no C compiler works, 1 thread" in capsys.readouterr().err


def test_apples_stubs_are_not_even_run(install, monkeypatch):
    install("xcode-select", "exit 2")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(compiler.shutil, "which", lambda name: f"/usr/bin/{name}.stub")
    assert why_no_compiler().startswith("no C compiler was found. Run `xcode-select --install`")


@pytest.mark.parametrize("chosen", ["no-such-compiler", "false", "'unclosed"])
def test_a_chosen_compiler_that_does_not_work_is_not_passed_over_in_silence(install, monkeypatch, chosen):
    install("cc", REAL), install("false", "exit 1")
    monkeypatch.setenv("CC", chosen)
    with pytest.warns(CanterWarning, match=rf"uses `cc .* instead of \$CC.*{chosen}"):
        assert find_compiler().command[0] == "cc"


def test_a_chosen_path_may_have_spaces(install, monkeypatch):
    monkeypatch.setenv("CC", str(path := install("Program Files/my cc", REAL)))
    assert find_compiler().command[0] == str(path)


def test_windows_keeps_its_backslashes():
    assert split_command(r'"C:\Program Files\LLVM\clang.exe" -m64', "win32") == (
        r"C:\Program Files\LLVM\clang.exe",
        "-m64",
    )
    assert split_command(r"C:\zig\zig.exe cc", "win32") == (r"C:\zig\zig.exe", "cc")


def test_a_compiler_that_does_not_know_the_processor_is_still_used(install):
    install("cc", f'case "$*" in *=native*) exit 1; esac\n{REAL}')
    assert find_compiler().command == ("cc",)


def test_a_slow_first_build_is_announced(install, monkeypatch, capsys):
    install("cc", REAL)
    monkeypatch.setattr(compiler, "_QUIET_SECONDS", 0)
    assert find_compiler().version
    assert "Waiting for the C compiler `cc" in capsys.readouterr().err


def test_windows_gets_no_flag_that_its_clang_rejects(install):
    process = Compiler((str(install("clang", 'echo "$@"')),), "win32").start("", Path("kernels.so"))
    assert {"-fPIC", "-lm", "-shared"} & {*process.communicate()[0].split()} == {"-shared"}
