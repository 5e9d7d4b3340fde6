"""Gymnasium's classic control tasks, in tensors and in float32. Each state is its original's."""

import functools
import math
from typing import Any

import gymnasium
import torch
from torch import Tensor

from canter.core.random import Random
from canter.envs.tensors.env import TensorEnv

Step = tuple[Tensor, Tensor | float, Tensor | bool]


class Classic(TensorEnv):
    """It takes its spaces, its time limit and its pictures from the original."""

    original: str

    def __init__(self, max_episode_steps: int | None = None) -> None:
        env = gymnasium.make(self.original)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = max_episode_steps or gymnasium.spec(self.original).max_episode_steps
        self.render_fps = env.metadata["render_fps"]

    def render(self, state: Tensor) -> Any:
        env: Any = _drawing(self.original)
        env.state = state[0].double().numpy(force=True)
        return env.render()


@functools.cache
def _drawing(env_id: str) -> Any:
    env = gymnasium.make(env_id, render_mode="rgb_array").unwrapped
    env.reset(seed=0)
    return env


class CartPole(Classic):
    """Barto, Sutton and Anderson 1983."""

    original = "CartPole-v1"

    def reset(self, count: int, random: Random) -> Tensor:
        return 0.1 * random.uniform((count, 4)) - 0.05

    def step(self, state: Tensor, action: Tensor, random: Random) -> Step:
        _, speed, angle, spin = state.unbind(-1)
        mass, pole_mass, half_length = 1.1, 0.1, 0.5
        sin, cos, force = angle.sin(), angle.cos(), 20.0 * action - 10
        push = (force + pole_mass * half_length * spin**2 * sin) / mass
        turning = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        speeding = push - pole_mass * half_length * turning * cos / mass
        state = state + 0.02 * torch.stack([speed, speeding, spin, turning], -1)
        return state, 1.0, (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))


class Pendulum(Classic):
    original = "Pendulum-v1"

    def reset(self, count: int, random: Random) -> Tensor:
        angle, spin = (2 * random.uniform((count, 2)) - 1).unbind(-1)
        return torch.stack([math.pi * angle, spin], -1)

    def step(self, state: Tensor, action: Tensor, random: Random) -> Step:
        (angle, spin), torque = state.unbind(-1), action[:, 0]
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        return torch.stack([_wrapped(angle + 0.05 * spin), spin], -1), -cost, False

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1)


class MountainCar(Classic):
    """Moore 1990."""

    original, goal = "MountainCar-v0", 0.5

    def reset(self, count: int, random: Random) -> Tensor:
        position = 0.2 * random.uniform((count,)) - 0.6
        return torch.stack([position, torch.zeros_like(position)], -1)

    def step(self, state: Tensor, action: Tensor, random: Random) -> Step:
        state, has_arrived = self.drive(state, 0.001 * (action - 1))
        return state, -1.0, has_arrived

    def drive(self, state: Tensor, force: Tensor) -> tuple[Tensor, Tensor]:
        position, speed = state.unbind(-1)
        speed = (speed + force - 0.0025 * (3 * position).cos()).clamp(-0.07, 0.07)
        position = (position + speed).clamp(-1.2, 0.6)
        speed = torch.where((position <= -1.2) & (speed < 0), 0, speed)
        return torch.stack([position, speed], -1), (position >= self.goal) & (speed >= 0)


class MountainCarContinuous(MountainCar):
    original, goal = "MountainCarContinuous-v0", 0.45

    def step(self, state: Tensor, action: Tensor, random: Random) -> Step:
        state, has_arrived = self.drive(state, 0.0015 * action[:, 0])
        return state, 100.0 * has_arrived - 0.1 * action[:, 0] ** 2, has_arrived


class Acrobot(Classic):
    """Sutton 1996, with the equations of Sutton and Barto's book. Both links have unit mass, length and inertia."""

    original = "Acrobot-v1"

    def reset(self, count: int, random: Random) -> Tensor:
        return 0.2 * random.uniform((count, 4)) - 0.1

    def step(self, state: Tensor, action: Tensor, random: Random) -> Step:
        torque, seconds = action - 1.0, 0.2
        slopes = [self.slope(state, torque)]
        for share in (0.5, 0.5, 1):  # Runge and Kutta's four.
            slopes.append(self.slope(state + share * seconds * slopes[-1], torque))
        state = state + seconds / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        upper, lower = _wrapped(state[:, :2]).unbind(-1)
        spins = state[:, 2].clamp(-4 * math.pi, 4 * math.pi), state[:, 3].clamp(-9 * math.pi, 9 * math.pi)
        is_up = -upper.cos() - (upper + lower).cos() > 1
        return torch.stack([upper, lower, *spins], -1), is_up.float() - 1, is_up

    def slope(self, state: Tensor, torque: Tensor) -> Tensor:
        upper, lower, upper_spin, lower_spin = state.unbind(-1)
        sin, cos = lower.sin(), lower.cos()
        inertia, coupling, lower_weight = 3.5 + cos, 1.25 + 0.5 * cos, 4.9 * (upper + lower).sin()
        load = 14.7 * upper.sin() + lower_weight - sin * lower_spin * (0.5 * lower_spin + upper_spin)
        drive = torque + coupling / inertia * load - 0.5 * upper_spin**2 * sin - lower_weight
        lower_turning = drive / (1.25 - coupling**2 / inertia)
        return torch.stack([upper_spin, lower_spin, -(coupling * lower_turning + load) / inertia, lower_turning], -1)

    def observe(self, state: Tensor) -> Tensor:
        upper, lower, *spins = state.unbind(-1)
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), *spins], -1)


def _wrapped(angle: Tensor) -> Tensor:
    """Into [-pi, pi)."""
    return angle - math.tau * ((angle + math.pi) / math.tau).floor()
