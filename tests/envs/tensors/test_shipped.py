"""Each environment that is shipped in tensors, step by step against its original."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from in_tensors import Corridor

import canter
from canter.core.random import Random
from canter.envs.factory import EnvFactory
from canter.envs.tensors.breakout import Board, Breakout

EXAMPLES = Path(__file__).parents[3] / "examples"
CLASSIC = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]
SWUNG_BY = {"MountainCar-v0": 1, "MountainCarContinuous-v0": 1, "Acrobot-v1": 3}  # The speed to push along with.


@pytest.mark.parametrize("name", CLASSIC)
def test_a_classic_task_steps_and_starts_as_its_original(name):
    original, ours = gymnasium.make(name).unwrapped, EnvFactory(f"tensor/{name}").make().tensor_env
    space, rows = original.action_space, []
    space.seed(0)
    original.reset(seed=0)
    for step in range(1_500):
        before, action = np.array(original.state, np.float32), space.sample()
        if name in SWUNG_BY and step % 5:
            forward = before[SWUNG_BY[name]] > 0
            action = 2 * int(forward) if isinstance(space, gymnasium.spaces.Discrete) else np.float32([2 * forward - 1])
        original.state = before.astype(np.float64)
        rows.append((before, action, *original.step(action)[:3]))
        if rows[-1][-1]:
            original.reset()
    before, action, obs, reward, terminated = (torch.tensor(np.array(column)) for column in zip(*rows, strict=True))
    state, our_reward, our_terminated = ours.step(before, action, Random(0))
    torch.testing.assert_close(ours.observe(state), obs, atol=2e-4, rtol=1e-4)
    assert np.allclose(our_reward, reward, atol=1e-4)
    assert (terminated == our_terminated).all()
    assert terminated.any() or name == "Pendulum-v1"
    assert ours.max_episode_steps == gymnasium.spec(name).max_episode_steps

    starts = np.array([original.reset()[0] for _ in range(500)])
    our_starts = ours.observe(ours.reset(500, Random(0))).numpy()
    for statistic in (np.min, np.max, np.std):
        assert (abs(statistic(our_starts, 0) - statistic(starts, 0)) <= 0.1 * np.ptp(starts, 0) + 1e-6).all()


@pytest.mark.parametrize("side", [0, 9])
def test_breakout_steps_as_minatar_does(side):
    pytest.importorskip("minatar")
    original, ours = EnvFactory("MinAtar/Breakout-v1", {"sticky_action_prob": 0}).make(), Breakout(0)
    generator, game, random = np.random.default_rng(side), original._game, Random(side)
    state, returns = None, []
    for step in range(1_500):
        if state is None:
            while (obs := original.reset(seed=int(generator.integers(999)))[0])[3, side, 1] == 0:
                pass
            state = Board(*(each[:1] for each in ours.reset(1, random)))
            while state.ball % 10 != side:
                state = ours.reset(1, random)
            returns.append(0)
        assert (ours.observe(state)[0].numpy() == obs).all()
        heading = game.ball_x + (1 if game.ball_dir in (1, 2) else -1) * (step % 50 < 25)
        action = [1, 0, 2][np.sign(heading - game.pos) + 1] if step < 1_200 else int(generator.integers(3))
        obs, reward, terminated, _, _ = original.step(action)
        state, our_reward, our_terminated = ours.step(state, torch.tensor([action]), random)
        assert (our_reward.item(), our_terminated.item()) == (reward, terminated)
        returns[-1] += reward
        state = None if terminated else state
    assert max(returns) > 30  # So the wall was built anew.
    assert len(returns) > 5


def test_breakouts_actions_stick():
    env, random = Breakout(0.25), Random(0)
    state, _, _ = env.step(env.reset(4_000, random), torch.full((4_000,), 2), random)
    assert (state.paddle == 4).float().mean() == pytest.approx(0.25, abs=0.03)


def test_the_battery_steps_as_its_original(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "battery_in_tensors.py"))
    original, ours, generator = example["Battery"](), example["Batteries"](), np.random.default_rng(0)
    obs, _ = original.reset(seed=0)
    state = ours.reset(1, Random(0)) | {"time": torch.tensor([original.time])}
    for step in range(1, ours.max_episode_steps + 1):
        assert {key: each.item() for key, each in ours.observe(state).items()} == obs
        assert ours.mask(state)[0].tolist() == original.action_masks()
        action = generator.choice(np.flatnonzero(original.action_masks()))
        obs, reward, _, truncated, _ = original.step(action)
        state, our_reward, _ = ours.step(state, torch.tensor([action]), None)
        assert (our_reward.item(), step == ours.max_episode_steps) == (pytest.approx(reward), truncated)


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_one_copy_is_an_ordinary_environment():
    check_env(EnvFactory("tensor/Pendulum-v1").make(), skip_render_check=True)
    env = Corridor().as_gymnasium()
    obs, info = env.reset(seed=3)
    assert obs in env.observation_space
    assert info["action_mask"].tolist() == [1, 1, 1]
    steps = [env.step(1) for _ in range(9)]
    assert [truncated for *_, truncated, _ in steps] == [False] * 8 + [True]
    assert steps[-1][4]["cost"] == abs(steps[-1][0]["wind"][0])
    assert env.reset(seed=3)[0]["wind"].tolist() == obs["wind"].tolist() != env.reset()[0]["wind"].tolist()


def test_a_tensor_task_has_its_originals_preset_and_pictures():
    pytest.importorskip("pygame")
    run = canter.train("dqn", "tensor/CartPole-v1", steps=4, eval_every_steps=0, progress=False)
    assert 'preset = "CartPole-v1"' in (run.path / "config.toml").read_text()
    env = EnvFactory("tensor/CartPole-v1").make(render_mode="rgb_array")
    env.reset(seed=0)
    assert env.render().shape == (400, 600, 3)
