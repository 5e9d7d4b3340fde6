"""Uses a policy that was exported as C the way its user would: by its header, and with their own compilers."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from canter.accel.cpu.compiler import find_compiler

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Werror"]
SANITISED = ["-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard", "-Os", "--specs=nosys.specs"]

# It reads steps, and writes what each gave. Arrays are allocated at their exact sizes, for the sanitisers.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "{header}"
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif
static void *array(size_t bytes) {{ return bytes ? calloc(1, bytes) : NULL; }}
static int take(void *to, size_t bytes) {{ return !bytes || fread(to, bytes, 1, stdin); }}
int main(void) {{
    float *obs = array(4 * {NAME}_OBS_SIZE), *memory = array(4 * {NAME}_MEMORY_SIZE), is_first;
    float *result = array(4), *action = array(4 * {NAME}_ACTION_SIZE);
    unsigned char *mask = array({NAME}_MASK_SIZE);
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    while (take(&is_first, 4) && take(obs, 4 * {NAME}_OBS_SIZE) && take(mask, {NAME}_MASK_SIZE)) {{
        for (long i = 0; is_first && i < {NAME}_MEMORY_SIZE; i++) memory[i] = 0;
        *result = (float){name}_act(obs, mask, memory, action);
        fwrite(result, 4, 1, stdout), fwrite(action, 4, {NAME}_ACTION_SIZE, stdout);
    }}
    free(obs), free(memory), free(result), free(action), free(mask);
    return 0;
}}
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout


class InC:
    def __init__(self, exported):
        self.exported, header = exported, exported.header.read_text("ascii")
        self.name = re.search(r"^int (\w+)_act", header, re.MULTILINE)[1]
        self.macros = {name: int(value) for name, value in re.findall(r"^#define (\w+) (\d+)", header, re.MULTILINE)}
        self.driver = exported.path.with_name("driver.c")
        self.driver.write_text(
            DRIVER.format(header=exported.header.name, name=self.name, NAME=self.name.upper()), "utf-8"
        )

    def build(self, *command):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        run(*command, *STRICT, self.driver, self.exported.path, "-o", program := self.driver.with_suffix(".exe"), "-lm")
        return program.resolve()

    def play(self, steps, *compiler):
        """Each step is whether it begins an episode, the values by name, and a mask. Gives statuses and actions."""
        data = b""
        for is_first, values, mask in steps:
            data += np.float32(
                [is_first, *np.concatenate([np.ravel(values[name]) for name in self.observed])]
            ).tobytes()
            data += b"" if mask is None else np.uint8(mask).tobytes()
        output = run(self.build(*compiler or find_compiler().command), input=data)
        results = np.frombuffer(output, np.float32).reshape(len(steps), -1)
        return results[:, 0].tolist(), results[:, 1:]

    @property
    def observed(self):
        return [name for name in self.exported.inputs if name != "mask" and not name.startswith("memory.")]

    def assert_acts(self, steps, expected, *compiler):
        statuses, actions = self.play(steps, *compiler)
        assert statuses == [0] * len(steps)
        np.testing.assert_allclose(actions, np.reshape(expected, actions.shape), atol=1e-4)

    def assert_portable(self, steps, expected):
        for compiler in ("gcc", "clang"):
            self.assert_acts(steps, expected, compiler, "-O2")
            self.assert_acts(steps, expected, compiler, *SANITISED)
        self.build("arm-none-eabi-gcc", *CORTEX_M4)
