"""Learns to build small tile levels, which a slow search scores only once they are finished.

python examples/levels.py [STEPS]
"""

import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import canter

HEIGHT, WIDTH, SEEN, PLAYERS = 5, 12, 3, 200


class Builder(gym.Env):
    """Each step adds a column of walls and floor. The first is drawn at random, and has one opening."""

    observation_space = gym.spaces.MultiBinary((SEEN, HEIGHT))
    action_space = gym.spaces.MultiBinary(HEIGHT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.columns = [np.arange(HEIGHT) != self.np_random.integers(HEIGHT)] * SEEN
        return self.observe(), {}

    def step(self, action):
        self.columns = [*self.columns, action]
        return self.observe(), 0.0, False, len(self.columns) == SEEN + WIDTH, {}

    def observe(self):
        return np.array(self.columns[-SEEN:], np.int8)


def search(walls, generator):
    """The tiles that a player who explores depth first steps on, until reaching the last column or giving up."""
    visited, frontier = set(), [(0, int(walls[0].argmin()))]
    while frontier:
        x, y = frontier.pop()
        if 0 <= x < len(walls) and 0 <= y < HEIGHT and not walls[x, y] and (x, y) not in visited:
            visited.add((x, y))
            if x == len(walls) - 1:
                break
            frontier += generator.sample([(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)], 4)
    return visited


def score(episode):
    """For each column: whether players get there, and whether they must then climb or descend to get on."""
    walls, generator = episode.obs[:, -1], random.Random(0)  # Seeded, so that the run repeats.
    tiles = np.zeros((PLAYERS, len(walls)))
    for player in range(PLAYERS):
        for x, _ in search(walls, generator):
            tiles[player, x] += 1
    reached = tiles[:, 1:].min(0) > 0
    detour = (tiles[:, :-1].min(0) - 1) * reached
    return {"playable": reached, "winding": detour / 2}


class Samples(canter.Callback):
    """Writes three of the current policy's levels with each row of metrics."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_metrics(self, training, metrics):
        self.folder.mkdir(parents=True, exist_ok=True)
        levels = (draw(training.policy, seed) for seed in range(3))
        (self.folder / f"step-{training.step:07d}.txt").write_text("\n\n".join(levels) + "\n")


def draw(policy, seed):
    env, ended = Builder(), False
    obs, _ = env.reset(seed=seed)
    policy.reset()
    while not ended:
        obs, _, _, ended, _ = env.step(policy(obs))
    return "\n".join("".join(".#"[int(tile)] for tile in row) for row in np.transpose(env.columns[SEEN - 1 :]))


if __name__ == "__main__":
    steps = sys.argv[1] if sys.argv[1:] else "20k"
    run = canter.train(
        "dqn",
        Builder,
        steps=steps,
        out="runs/levels",
        late_reward=score,
        gamma=0.8,
        eval_episodes=5,
        callbacks=[Samples("runs/levels/samples")],
    )
    print(draw(run.policy, seed=0))
