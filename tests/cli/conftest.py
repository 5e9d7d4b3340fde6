import shlex
from dataclasses import dataclass

import pytest

from canter.cli import main

TINY = "--steps 64 --num-envs 2 --rollout-steps 16 --epochs 1 --hidden 8 --eval-every-steps 0 --compile off --threads 1"


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def blank_curves(monkeypatch):
    """Drawing a curve takes longer than a tiny run."""
    monkeypatch.setattr("canter.training.wrap_up.draw_curve", lambda path, *_, **__: path.touch())


@pytest.fixture
def canter(capsys):
    """Runs a command line in this process, in an empty folder. TINY stands for the settings of a very short run."""

    def run(line):
        try:
            status = main(shlex.split(line.replace("TINY", TINY)))
        except SystemExit as leaving:
            status = leaving.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def own_code(tmp_path):
    """mine.py, which leaves a file named `ran` whenever it is executed."""
    (tmp_path / "mine.py").write_text(
        """
import pathlib

import gymnasium
import numpy as np
import torch

import canter

pathlib.Path("ran").touch()


class Paid(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0, fails=None):
        self.pay, self.fails = pay, fails

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        if self.fails:
            raise {"pipe": BrokenPipeError, "interrupt": KeyboardInterrupt}[self.fails]("the simulator left")
        return np.zeros(2, np.float32), float(self.pay), True, False, {}


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


class Net(torch.nn.Linear):
    def __init__(self, shapes):
        super().__init__(shapes["obs"][0], 4)

    def forward(self, obs):
        return super().forward(obs["obs"])


class Mine(canter.agents.PPO):
    class Settings(canter.agents.PPO.Settings):
        bonus: float = 0.25  # Adds 100% more.
        careful: bool = False
"""
    )
