"""Trains Stable-Baselines3's SAC on cartpole-swingup with the classic settings, to tell a poor preset from a bug.

make .venv-peers/.installed
.venv-peers/bin/pip install dm_control==1.0.54 shimmy==2.1.0
.venv-peers/bin/python benchmarks/learning/sb3_swingup.py [--seed N]
"""

import argparse
import os

os.environ["MUJOCO_GL"] = "off"  # dm_control looks for a display as it is imported.

import gymnasium
import numpy as np
import shimmy
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

STEPS = 100_000


def make_env():
    return Monitor(gymnasium.wrappers.FlattenObservation(gymnasium.make("dm_control/cartpole-swingup-v0")))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    gymnasium.register_envs(shimmy)
    torch.set_num_threads(1)

    env = make_env()
    # The rest are its defaults: two layers of 256, batches of 256, a rate of 3e-4, tau 0.005 and one-step returns.
    model = SAC("MlpPolicy", env, learning_starts=5_000, ent_coef="auto_0.1", seed=seed, device="cpu").learn(STEPS)
    print("Training returns, by tenths:", *(f"{part.mean():.0f}" for part in np.array_split(env.episode_returns, 10)))

    env.reset(seed=seed)
    print(f"Final policy: {evaluate_policy(model, env, n_eval_episodes=100)[0]:.1f}")


if __name__ == "__main__":
    main()
