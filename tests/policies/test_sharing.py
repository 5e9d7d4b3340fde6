"""A policy file is shared, so it holds none of the user's data. Its run's folder keeps what is needed."""

import dataclasses
import functools
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import quick
from games import Crowd
from gymnasium import spaces
from subjects import without_curve

import canter
from canter.agents import PPO
from canter.policies.recorded import recorded_or_made_up
from canter.runs.policy_file import PolicyFile

SECRET = "swordfish"


class Payroll(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1e6, (3,)), spaces.Discrete(24)
    seen = []  # noqa: RUF012

    def __init__(self, password="", pin=0, table=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        obs, mask = self.np_random.uniform(2e4, 2e5, 3).astype(np.float32), self.np_random.random(24) < 0.5
        self.seen.extend([obs.tobytes(), mask.tobytes()])
        return obs, {"action_mask": mask}

    def step(self, action):
        obs, info = self.reset()
        return obs, self.np_random.random(), True, False, info


class Reading(PPO):
    class Settings(PPO.Settings):
        prices: str = "data/prices.csv"
        folder: Path | None = None
        sources: dict[str, str] = dataclasses.field(default_factory=dict)
        api_key: str = ""
        mode: str = "fast"

    def act(self, obs, random, greedy):
        return super().act(obs, random, greedy)


def tagged(env, tag):
    return env


def train(*arguments, **settings):
    with without_curve():
        return quick.train(*arguments, **{"steps": 64} | settings)


def shared_bytes(run, policy=None):
    files = list(run.path.glob("policy*"))
    exported = canter.export(policy or run.path, run.path / "exported.onnx").path
    return b"".join(path.read_bytes() for path in (*files, exported))


def test_no_policy_or_export_holds_an_observation_or_a_mask():
    Payroll.seen.clear()
    run = train("run", Payroll, eval_every_steps=32, eval_episodes=2, keep_policy_every_steps=32)
    assert len(list(run.path.glob("policy*"))) == 4
    shared = shared_bytes(run)
    assert not any(row in shared for row in Payroll.seen)
    for policy in (canter.load(run.path), canter.load(run.path, best=True)):
        assert policy.recorded["obs/obs"][0].tobytes() in Payroll.seen


def test_a_teams_file_holds_no_observations():
    run = train("run", Crowd, share_policy=False)
    assert not any(group.recorded for group in PolicyFile.read(run.path / "policy.safetensors").groups)
    assert all(seat.recorded for seat in dict(canter.load(run.path)).values())


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Payroll, {"env_kwargs": {"password": SECRET, "pin": 73514}}),
        (Payroll, {"env_kwargs": {"password": SECRET, "pin": 73514, "table": object()}}),
        (Payroll, {"eval_env_kwargs": {"password": SECRET}}),
        (Payroll, {"eval_env": functools.partial(Payroll, SECRET), "eval_env_kwargs": {"pin": 73514}}),
        (functools.partial(Payroll, password=SECRET), {"wrappers": [functools.partial(tagged, tag=SECRET)]}),
        ("Payroll-v0", {"env_kwargs": {"password": SECRET, "pin": 73514}}),
        ("FrozenLake-v1", {"env_kwargs": {"desc": ["SFFHFFFG", "FFFFFFFF"]}}),
    ],
)
def test_the_values_of_arguments_stay_in_the_folder(env, settings, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Payroll-v0", gymnasium.envs.registration.EnvSpec("Payroll-v0", Payroll))
    stored = (train("run", env, **settings).path / "policy.safetensors").read_bytes()
    assert not any(text.encode() in stored for text in (SECRET, ":73514", "=73514", "SFFHFFFG"))


def test_a_plain_word_that_names_a_file_or_a_folder_is_not_stored():
    Path(SECRET).mkdir()
    run = train("run", "CartPole-v1", Reading, mode=SECRET, sources={"input_file": "halibut"})
    stored = (run.path / "policy.safetensors").read_bytes()
    assert not any(word.encode() in stored for word in (SECRET, "halibut"))
    assert canter.load(run.path, algorithm=Reading).agent.settings.mode == SECRET


def test_no_path_is_stored(tmp_path):
    code = tmp_path / SECRET / "mine.py"
    code.parent.mkdir()
    code.write_text(
        "import canter, gymnasium, torch\n"
        "def make(): return gymnasium.make('CartPole-v1')\n"
        "def wrap(env): return env\n"
        "class Mine(canter.agents.PPO): pass\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, shapes): super().__init__(4, 4)\n"
        "    def forward(self, leaves): return super().forward(leaves['obs'])\n"
    )
    own = {"wrappers": [f"{code}:wrap"], "encoder": f"{code}:Net", "eval_env": f"{code}:make"}
    first = train(code.parent / "first", f"{code}:make", f"{code}:Mine", **own)
    run = train(code.parent / "run", [f"{code}:make"] * 2, f"{code}:Mine", init_from=first.path, **own)
    assert SECRET.encode() not in shared_bytes(run, run.policy)
    with pytest.raises(canter.CanterError, match=f"{SECRET}/mine.py:Net"):  # The folder still knows.
        canter.load(run.path)


def test_a_subclasss_paths_come_from_the_folder_or_are_asked_for():
    private = {"prices": f"/home/{SECRET}", "folder": Path(SECRET), "sources": {"a": f"{SECRET}.db"}, "api_key": SECRET}
    run = train(algorithm=Reading, mode="slow", **private)
    lone = Path(shutil.copy(run.path / "policy.safetensors", "policy.safetensors"))
    assert SECRET.encode() not in lone.read_bytes()
    with pytest.raises(canter.CanterError, match=r"prices=\.\.\., folder=\.\.\., sources=\.\.\., api_key="):
        canter.load(lone, algorithm=Reading)
    for policy in (canter.load(run.path, algorithm=Reading), canter.load(lone, algorithm=Reading, **private)):
        assert policy.agent.given_settings == run.agent.given_settings


def test_a_path_that_is_the_default_is_neither_stored_nor_asked_for():
    lone = Path(shutil.copy(train(algorithm=Reading).path / "policy.safetensors", "lone.safetensors"))
    assert b"prices.csv" not in lone.read_bytes()
    assert canter.load(lone, algorithm=Reading).agent.settings.prices == "data/prices.csv"


def test_without_its_observations_an_export_is_checked_on_likely_ones():
    run = train("run", Payroll)
    (run.path / "recorded.safetensors").write_bytes(b"damaged")
    assert canter.export(run.path, "policy.c").checked == 16
    seen = recorded_or_made_up(run.agent, {})
    assert 7e4 < seen["obs/obs"].mean() < 15e4
    assert seen["mask"].any(1).all()
    assert not seen["mask"].all(1).any()


def test_a_file_in_another_runs_folder_takes_nothing_from_it():
    mine, other = train("mine", Payroll), train("other", Payroll, seed=1)
    assert not canter.load(shutil.copy(mine.path / "policy.safetensors", other.path / "policy-5.safetensors")).recorded
