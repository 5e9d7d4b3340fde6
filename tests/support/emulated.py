"""Has compiled code built for aarch64 and run under QEMU, while the tests and PyTorch stay on this processor."""

import ctypes
import functools
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import torch

from canter.accel.cpu import accelerator, machine, program
from canter.accel.cpu.build import Library
from canter.accel.cpu.compiler import Compiler

ZIG = (sys.executable, "-m", "ziglang", "cc", "-target")
CROSS_COMPILERS = {"gcc": Compiler(("aarch64-linux-gnu-gcc",)), "clang": Compiler((*ZIG, "aarch64-linux-gnu"))}


def words(*values):
    return struct.pack(f"{len(values)}q", *values)


def block(data):
    return words(len(data)) + data


class Emulator:
    def __init__(self, folder):
        subprocess.run(
            ["aarch64-linux-gnu-gcc", Path(__file__).with_name("emulator.c"), "-o", folder / "emulator"], check=True
        )
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "emulator"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock, self.calls = threading.Lock(), 0

    def ask(self, message, sizes=()):
        with self.lock:
            self.process.stdin.write(message)
            self.process.stdin.flush()
            return *struct.unpack("q", self.process.stdout.read(8)), list(map(self.process.stdout.read, sizes))

    def find(self, path, name):
        address, _ = self.ask(words(1) + block(bytes(path)) + block(name.encode()))
        assert address, f"{path} does not load, or lacks {name}"
        return address

    def run(self, address, schedule, memory):
        """`memory` has the start and the contents of each base. What the kernels change is written back."""
        flushes = int(np.float32(1e-30) * np.float32(1e-10) == 0)
        message = words(0, address, flushes) + block(bytes(schedule)) + words(len(memory))
        fault, results = self.ask(message + b"".join(block(old) for _, old in memory), [len(old) for _, old in memory])
        for (start, old), new in zip(memory, results, strict=True):
            if new != old:
                ctypes.memmove(start, new, len(new))
        self.calls += 1
        return fault


def install(monkeypatch, compiler, folder):
    emulator = Emulator(folder)

    class EmulatedLibrary(Library):
        def _load(self, path, names):
            self.run = emulator.find(path, "run")
            self.addresses |= {source: emulator.find(path, name) for source, name in names.items()}

    def call_in_emulator(self, kernels):
        def call():
            self._threads.value = torch.get_num_threads()
            if fault := emulator.run(self._plan.library.run, self.schedule_of(kernels), self._memory()):
                raise machine.error_of(fault)

        return call

    monkeypatch.setattr(accelerator, "find_compiler", lambda: CROSS_COMPILERS[compiler])
    monkeypatch.setattr(Compiler, "for_work", lambda self, _: self)
    monkeypatch.setattr(program, "_library", functools.cache(EmulatedLibrary))
    monkeypatch.setattr(program, "check_build", lambda plan: None)  # It would send all the memory for each loop.
    monkeypatch.setattr(machine.Machine, "_call_c", call_in_emulator)
    return emulator
