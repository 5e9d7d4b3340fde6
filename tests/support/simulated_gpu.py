"""Builds the device of simulated_gpu.cpp, and has Canter take it for a GPU, with a tape for its graphs.

It says nothing of streams, pinned memory or real capture.
"""

import hashlib
import subprocess
from pathlib import Path

import filelock
import torch
from tape import TapeCuda

from canter.accel import devices, engine

NAME = "simulated"
SOURCE, TORCH = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent


class Generator:
    """Its state is longer than the CPU's, so that neither loads the other's, as with CUDA."""

    def __init__(self):
        self.state = torch.Generator().get_state()
        torch.ops.simulated.use_generator_state(self.state)

    def get_state(self):
        return torch.cat([self.state, torch.zeros(8, dtype=torch.uint8)])

    def set_state(self, state):
        self.state.copy_(state[:-8])

    def manual_seed(self, seed):
        self.state.copy_(torch.Generator().manual_seed(seed + 1).get_state())


class Module:
    """What `torch.cuda` is to CUDA."""

    def __init__(self):
        self.default_generators = [generator := Generator()]
        self.manual_seed_all = generator.manual_seed
        self.get_rng_state = lambda device=None: generator.get_state()
        self.set_rng_state = lambda state, device=None: generator.set_state(state)
        self.is_available = True.__bool__
        self.device_count = (1).__int__
        self.current_device = int
        self.get_device_name = lambda device: "A simulated GPU"
        self.get_device_capability = lambda device: (8, 0)
        self.mem_get_info = lambda device: (10**9, 10**9)
        self.get_amp_supported_dtype = list
        self.init = self._is_in_bad_fork = lambda: None


def install(folder):
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {torch.__version__}".encode()).hexdigest()[:16]
    with filelock.FileLock(folder / "lock"):
        if not (library := folder / f"{key}.so").exists():
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
            subprocess.run(["c++", *flags, SOURCE, "-o", library, "-lc10", "-ltorch_cpu"], check=True)
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(library)
    torch._register_device_module(NAME, Module())
    torch.__future__.set_swap_module_params_on_conversion(True)  # Parameters keep their identity, as on CUDA.
    devices.GPU, engine.Cuda = NAME, lambda device: TapeCuda(f"{NAME}:0")
    return NAME
