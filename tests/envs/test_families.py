import subprocess
import sys

import numpy as np
import pytest

from canter.core.errors import CanterError, SettingError
from canter.envs.options import EnvOptions
from canter.envs.source import EnvSource
from canter.envs.stepping import open_envs

MINATAR = ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"]


def assert_resumes(source, advance, rounds, workers=0):
    with open_envs(source, EnvOptions(), count=2, seed=1) as envs:
        envs.reset()
        advance(envs, rounds)
        state, expected = envs.state_dict(), advance(envs, rounds // 2)
    with open_envs(source, EnvOptions(), count=2, seed=1, workers=workers) as envs:
        assert envs.load_state_dict(state), envs.inexact_reason
        assert advance(envs, rounds // 2) == expected


@pytest.mark.parametrize("game", MINATAR)
def test_minatar_resumes_although_actions_stick(game, advance):
    source = EnvSource(f"MinAtar/{game}-v1", {"sticky_action_prob": 0.8, "max_episode_steps": 40})
    assert (source.family, source.protocol_settings) == ("minatar", {})
    assert_resumes(source, advance, 100)


@pytest.mark.parametrize("env_id", ["MinAtar/Breakout-v1", "MinAtar/Seaquest-v0"])
def test_minatar_plays_as_its_own_wrapper_does(env_id):
    from minatar.gym import BaseEnv

    source = EnvSource(env_id)
    ours, theirs = source.make(), BaseEnv(**source.maker.kwargs)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_array_equal(ours.reset(seed=4)[0], theirs.reset(seed=4)[0])
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=200):
        np.testing.assert_equal(ours.step(action), theirs.step(action))


def test_minatar_needs_no_plotting_library():
    script = (
        "import sys, canter.envs.source as s; s.EnvSource('MinAtar/Asterix-v1').make().reset(); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "gymnasium" in loaded
    assert not {"seaborn", "matplotlib"} & set(loaded)


def test_taxi_brings_its_mask(advance):
    source = EnvSource("Taxi-v4")
    with open_envs(source, EnvOptions(), count=1, seed=0) as envs:
        envs.reset()
        steps = advance(envs, 300)
    assert source.family == "toy-text"
    assert -10 not in [step["reward"][0] for step in steps]  # The price of an illegal pick-up or drop-off.
    assert_resumes(source, advance, 50)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("MinAtar/Breakout-v1", "minatar", "minatar"),
        ("dm_control/cartpole-swingup-v0", "shimmy", "dm-control"),
    ],
)
def test_a_missing_package_names_its_extra(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CanterError, match=rf"canter\[{extra}\]"):
        EnvSource(env_id)


def test_a_near_miss_is_offered_the_id():
    with pytest.raises(SettingError, match="Did you mean 'MinAtar/SpaceInvaders-v1'"):
        EnvSource("MinAtar/SpaceInvaders")
