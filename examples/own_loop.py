"""Learning inside a loop of your own, as with a simulator that calls you.

python examples/own_loop.py [STEPS]
"""

import sys

import gymnasium as gym

import canter

steps = sys.argv[1] if sys.argv[1:] else "15k"
env = gym.make("Pendulum-v1")
obs, _ = env.reset(seed=0)

with canter.Learner("sac", env.observation_space, env.action_space, steps=steps) as learner:
    while not learner.finished:
        obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
        learner.observe(reward, obs, terminated, truncated)
        if terminated or truncated:
            obs, _ = env.reset()

print("Evaluated:", canter.evaluate(learner.policy, "Pendulum-v1", episodes=10))
