"""Which device and how many threads a run takes, and whether it captures graphs."""

import gymnasium
import pytest
import torch

from canter.agents.building import build_agent
from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions
from canter.runs.config import resolve_config
from canter.training.choices import choose


@pytest.fixture
def choices(monkeypatch):
    def choices(algorithm, env, has_gpu=True, **settings):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
        config = resolve_config(algorithm, env, {"preset": "none", "device": "auto", "steps": 100_000} | settings)
        made = gymnasium.make(env)
        spaces = Codec.from_spaces(made.observation_space, made.action_space, EnvOptions(), masked=False).spaces
        agent = build_agent(config.agent_class, spaces, config.agent, 0)
        return choose(config, agent, streams=1)

    return choices


SMALL, LARGE = {"hidden": (64, 64), "batch_size": 64}, {"hidden": (256, 256), "batch_size": 256}


@pytest.mark.parametrize(
    ("algorithm", "settings", "device"),
    [
        ("sac", LARGE, "cuda"),
        ("sac", LARGE | {"has_gpu": False}, "cpu"),
        ("sac", LARGE | {"update_every_steps": 1_000}, "cpu"),  # Acting is then most of the work.
        ("sac", SMALL, "cpu"),
        ("ppo", SMALL, "cpu"),
    ],
)
def test_auto_takes_a_gpu_only_where_the_updates_repay_it(choices, algorithm, settings, device):
    assert choices(algorithm, "Pendulum-v1", **settings).device == device


@pytest.mark.parametrize("eval_every_steps", [0, None, 100])
def test_compiling_is_weighed_against_the_usual_evaluations_whatever_the_runs_own(choices, eval_every_steps):
    settings = {"device": "cpu", "epochs": 1, "eval_every_steps": eval_every_steps}
    assert [choices("ppo", "CartPole-v1", steps=steps, **settings).compiled for steps in (3_000, 5_000)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("settings", "captures"), [({"steps": 10}, True), ({"compile": "off"}, False), ({"asynchronous": True}, False)]
)
def test_a_run_on_a_gpu_captures_graphs_however_short_it_is(choices, settings, captures):
    assert choices("sac", "Pendulum-v1", device="cuda", **settings).compiled == captures


@pytest.mark.parametrize(
    ("settings", "threads"),
    [
        ({"hidden": (16, 16), "compile": "on"}, 1),
        ({"hidden": (64, 64), "compile": "on"}, 2),
        ({"hidden": (256, 256), "compile": "on"}, 2),
        ({"hidden": (256, 256), "compile": "off"}, 1),
        ({"hidden": (512, 512), "compile": "off"}, 6),
        ({"hidden": (256, 256), "compile": "on", "threads": 3}, 3),
    ],
)
def test_threads_follow_the_size_of_an_update(choices, settings, threads, monkeypatch):
    monkeypatch.setattr("canter.training.choices.usable_threads", lambda: 6)
    assert choices("sac", "Pendulum-v1", device="cpu", batch_size=256, **settings).threads == threads
