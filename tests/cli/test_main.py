import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from canter.agents.registry import ALGORITHMS
from canter.cli import COMMANDS


@pytest.mark.parametrize("word", ["--help", "list"])
def test_light_commands_import_nothing_heavy(word):
    program = (
        "import atexit, sys; from canter.cli import main;"
        "atexit.register(lambda: print({'torch', 'numpy', 'gymnasium'} & sys.modules.keys())); main()"
    )
    done = subprocess.run([sys.executable, "-c", program, word], capture_output=True, text=True, check=True)
    assert "ppo" in done.stdout
    assert done.stdout.endswith("set()\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_quiet(unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(
        [sys.executable, "-m", "canter", "list"], stdout=writing, stderr=subprocess.PIPE, env=environment
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(canter, command):
    assert command in canter("--help").out
    done = canter(f"{command} --help")
    assert done.status == 0
    assert done.out.startswith(f"usage: canter {command}")


def test_version(canter):
    assert canter("--version").out == f"canter {metadata.version('canter')}\n"


def test_an_unknown_command_gets_the_nearest(canter):
    done = canter("trian ppo CartPole-v1")
    assert done.status == 1
    assert "Did you mean 'train'?" in done.err


def test_list_as_json(canter):
    listed = json.loads(canter("list --json").out)
    assert listed["algorithms"] == list(ALGORITHMS)
    assert listed["actions"]["dqn"] == "discrete"
    assert "CartPole-v1" in listed["presets"]["ppo"]


def test_the_users_exception_is_not_hidden(canter, own_code):
    with pytest.raises(BrokenPipeError, match="the simulator left"):
        canter("train ppo mine.py:Paid TINY --env-kwargs fails=pipe")


def test_an_interrupt_is_quiet(canter, own_code):
    done = canter("train ppo mine.py:Paid TINY --env-kwargs fails=interrupt --no-progress")
    assert (done.status, done.err) == (130, "")


def test_a_warning_is_one_plain_line(canter, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import canter, warnings\n"
        "warnings.warn('Mind the gap.', canter.CanterWarning)\n"
        "warnings.warn('Mind the gap.', canter.CanterWarning)\n"
        "Same = canter.agents.PPO\n"
    )
    assert canter("train noisy.py:Same --help").err == "warning: Mind the gap.\n"
