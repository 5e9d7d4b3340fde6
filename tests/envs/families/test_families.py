import os
import subprocess
import sys

import numpy as np
import pytest

from canter.core.errors import CanterError, SettingError
from canter.envs.factory import EnvFactory
from canter.envs.families.graphics import headless_backend
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import open_envs
from canter.workers.pickling import pack_registry

SWING_UP = "dm_control/cartpole-swingup-v0"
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
    source = EnvFactory(f"MinAtar/{game}-v1", {"sticky_action_prob": 0.8, "max_episode_steps": 40})
    assert (source.family, source.protocol_settings) == ("minatar", {})
    assert_resumes(source, advance, 100)


@pytest.mark.parametrize("env_id", ["MinAtar/Breakout-v1", "MinAtar/Seaquest-v0"])
def test_minatar_plays_as_its_own_wrapper_does(env_id, monkeypatch):
    monkeypatch.setitem(sys.modules, "seaborn", None)  # It only draws with it, and the import takes seconds.
    from minatar.gym import BaseEnv

    source = EnvFactory(env_id)
    ours, theirs = source.make(), BaseEnv(**source.maker.kwargs)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_array_equal(ours.reset(seed=4)[0], theirs.reset(seed=4)[0])
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=200):
        np.testing.assert_equal(ours.step(action), theirs.step(action))


def test_minatar_needs_no_plotting_library():
    script = (
        "import sys, canter.envs.factory as s; s.EnvFactory('MinAtar/Asterix-v1').make().reset(); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "gymnasium" in loaded
    assert not {"seaborn", "matplotlib"} & set(loaded)


@pytest.mark.parametrize("env_id", ["MinAtar/Breakout-v1", SWING_UP])
def test_a_seed_also_fixes_what_wrappers_draw(env_id):
    env = EnvFactory(env_id).make()
    first, other, again = ((env.reset(seed=seed), env.np_random.random())[1] for seed in (1, 2, 1))
    assert first == again != other


def test_taxi_brings_its_mask(advance):
    source = EnvFactory("Taxi-v4")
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
        EnvFactory(env_id)


def test_a_near_miss_is_offered_the_id():
    with pytest.raises(SettingError, match="Did you mean 'MinAtar/SpaceInvaders-v1'"):
        EnvFactory("MinAtar/SpaceInvaders")


def test_control_from_states_resumes_in_a_worker(advance):
    source = EnvFactory(SWING_UP, {"task_kwargs": {"time_limit": 0.3}})
    assert (source.family, source.protocol_settings) == ("dm-control", {})
    assert set(source.make().observation_space) == {"position", "velocity"}
    assert_resumes(source, advance, 44, workers=1)


def test_a_repeated_action_sums_its_rewards_and_stops_at_the_time_limit():
    kwargs = {"task_kwargs": {"time_limit": 0.05}}
    single, triple = (EnvFactory(SWING_UP, kwargs | {"action_repeat": repeat}).make() for repeat in (1, 3))
    single.reset(seed=2)
    triple.reset(seed=2)
    ticks, steps = ([env.step(np.ones(1)) for _ in range(count)] for env, count in ((single, 5), (triple, 2)))
    rewards = [tick[1] for tick in ticks]
    assert [step[1:4] for step in steps] == [(sum(rewards[:3]), False, False), (sum(rewards[3:]), False, True)]


@pytest.mark.skipif(not headless_backend(), reason="There is neither EGL nor OSMesa to draw with.")
@pytest.mark.long
def test_control_from_pixels_resumes(advance):
    source = EnvFactory(SWING_UP, {"pixels": True})
    assert (source.family, source.protocol_settings) == ("dm-control-pixels", {"frame_stack": 3})
    with source.make() as env:
        first, _ = env.reset(seed=0)
        assert (first.shape, first.dtype, env.metadata["render_fps"]) == ((84, 84, 3), np.uint8, 50)
        assert any((env.step(np.ones(1))[0] != first).any() for _ in range(5))
    assert_resumes(source, advance, 2)


def test_control_leaves_the_process_as_it_was_and_says_when_it_cannot_draw():
    pytest.importorskip("dm_control")
    script = f"""
import logging, os, warnings
from canter.envs.factory import EnvFactory
before = dict(os.environ), list(warnings.filters), []
env = EnvFactory({SWING_UP!r}, dict(pixels=True)).make()
EnvFactory("dm_control/cheetah-run-v0").make()  # MuJoCo has a note on its model.
assert (dict(os.environ), warnings.filters, logging.root.handlers) == before
env.reset()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"MUJOCO_GL": "off"}
    )
    assert "EnvError: dm_control/cartpole-swingup-v0 cannot draw" in result.stderr
    assert "deprecated" not in result.stderr


def test_a_worker_imports_control_only_to_build_one_of_its_ids():
    EnvFactory(SWING_UP)
    script = f"""
import sys, gymnasium
from canter.workers.pickling import adopt_registry
adopt_registry(sys.stdin.buffer.read())
assert "dm_control" not in sys.modules
assert gymnasium.make({SWING_UP!r}).action_space.shape == (1,)
"""
    environment = os.environ | {"MUJOCO_GL": "off"}
    subprocess.run([sys.executable, "-c", script], input=pack_registry(), env=environment, check=True)


@pytest.mark.parametrize("kwargs", [{"action_repeat": 0}, {"pixels": "yes"}, {"camera_id": 9}, {"pixel": True}])
def test_control_refuses_bad_arguments(kwargs):
    with pytest.raises(SettingError, match=f"env_kwargs has '?{next(iter(kwargs))}"):
        EnvFactory(SWING_UP, kwargs).make()
