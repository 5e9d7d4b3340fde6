"""The generated C, built for processors and systems that the tests do not run on."""

import re
from pathlib import Path

import pytest
from emulated import CROSS_COMPILERS, ZIG
from gymnasium import spaces
from subjects import Subject

from canter.accel.cpu.build import _header
from canter.accel.cpu.compiler import Compiler
from canter.envs.probes import CueMatching

pytestmark = pytest.mark.cross

TARGETS = {
    "aarch64-linux-gnu": ("linux", b"\x7fELF", b"pthread_create"),
    "aarch64-macos": ("darwin", b"\xcf\xfa\xed\xfe", b"pthread_create"),
    "x86_64-windows-gnu": ("win32", b"MZ", b"CreateThread"),
}


@pytest.fixture(scope="module")
def units(tmp_path_factory):
    """All that is built for PPO on images with memory, and for SAC in bfloat16."""
    texts, start = [], Compiler.start
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(tmp_path_factory.mktemp("runs"))
        patches.setattr(Compiler, "start", lambda self, text, path: texts.append(text) or start(self, text, path))
        screen = spaces.Box(0, 255, (40, 40, 3), "uint8")
        Subject("ppo", False).train(
            lambda: CueMatching(screen, spaces.Discrete(2)), steps=64, memory="gru", compile="on"
        )
        wide = {"hidden": (256, 256), "batch_size": 64, "precision": "bfloat16"}
        Subject("sac", True).train("Pendulum-v1", steps=68, compile="on", **wide)
    return texts


@pytest.mark.filterwarnings("ignore:.*bfloat16.* is emulated")
@pytest.mark.parametrize("target", TARGETS)
def test_whole_algorithms_build_and_link_with_threads(units, target):
    system, magic, starts_threads = TARGETS[target]
    compiler, built = Compiler((*ZIG, target), system), []
    for number, text in enumerate(units):
        compiler.finish(compiler.start(text, library := Path(f"kernels{number}.so")))
        built.append(library.read_bytes())
    assert all(each.startswith(magic) for each in built)
    assert [name for name in (starts_threads, b"multiply_pairs", b"kernel0") if name not in b"".join(built)] == []


@pytest.mark.parametrize("name", CROSS_COMPILERS)
def test_on_arm_a_whole_tile_stays_in_neons_registers(name):
    compiler = CROSS_COMPILERS[name].with_flags("-S", "-g0")
    compiler.finish(compiler.start("".join(map(_header, ["prelude.h", "threads.h", "products.h"])), Path("tile.s")))
    loops = re.findall(r"^(\.L\w+):((?:(?!^\.L).)*?)^\s+b\.?\w+\s+\1$", Path("tile.s").read_text(), re.M | re.S)
    tiles = [body for _, body in loops if len(re.findall(r"fmla\s+v\d+\.4s", body)) == 24]
    assert tiles
    assert not re.search(r"\b(st[rp]|sp)\b", "".join(tiles))
