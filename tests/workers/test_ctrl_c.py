"""Stopping a study and a run's workers, with nothing that Windows lacks: no fork, shell or signal from outside."""

import subprocess
import sys
from pathlib import Path

import pytest
from outcomes import checkpoint_steps

from canter.core.console import command_line

INTERRUPTED = """
import signal, threading, time
from pathlib import Path
import canter

class Mark(canter.Callback):
    def on_step(self, training):
        if training.step == 64:
            Path(f"begun-{training.parts.config.run.seed}").touch()

def press_ctrl_c(runs):
    while len(list(Path().glob("begun-*"))) < runs:
        time.sleep(0.05)
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
settings = dict(steps=10**8, hidden=(8,), num_envs=2, compile="off", eval_every_steps=0, checkpoint_every_steps=0)
try:
    {}
except KeyboardInterrupt:
    print("interrupted")
"""
CALLS = {
    "study": (2, 'canter.compare("ppo", "CartPole-v1", seeds=2, jobs=2, out="out", callbacks=[Mark()], **settings)'),
    "environment workers": (
        1,
        'canter.train("ppo", "CartPole-v1", env_workers=2, out="out", callbacks=[Mark()], **settings)',
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_saves_every_run(name):
    runs, call = CALLS[name]
    script = INTERRUPTED.replace(
        "{}", f"threading.Thread(target=press_ctrl_c, args=[{runs}], daemon=True).start(); {call}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=400)
    assert done.stdout.strip() == "interrupted", done.stderr
    saved = [checkpoint_steps(path.parent) for path in Path("out").rglob("config.toml")]
    assert [len(steps) == 1 and steps[0] >= 64 for steps in saved] == [True] * runs


def test_a_command_is_quoted_as_each_systems_shell_reads_it():
    words = ["canter", "resume", r"runs\my run", "--env", r"C:\envs\a.py:Plant", "a&b"]
    assert command_line(words, "win32") == r'canter resume "runs\my run" --env C:\envs\a.py:Plant "a&b"'
    assert command_line(words, "linux") == r"canter resume 'runs\my run' --env 'C:\envs\a.py:Plant' 'a&b'"
