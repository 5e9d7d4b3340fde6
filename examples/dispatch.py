"""Chooses the next job from a queue that grows and shrinks, and is compared with two dispatching rules.

python examples/dispatch.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np

import canter


class Workshop(gym.Env):
    """One machine. Jobs arrive faster than it works, and each costs its own penalty for every hour that it is late."""

    # Each waiting job's hours of work, hours until it is due, and penalty.
    observation_space = gym.spaces.Sequence(gym.spaces.Box(-np.inf, np.inf, (3,)), stack=True)

    def __init__(self, jobs=16):
        self.jobs, self.action_space = jobs, gym.spaces.Discrete(jobs)  # A place in the queue.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        uniform = self.np_random.uniform
        self.arrival = self.np_random.exponential(1.5, self.jobs).cumsum()
        self.hours, self.penalty = uniform(1, 5, self.jobs), uniform(1, 5, self.jobs)
        self.due = self.arrival + self.hours + uniform(0, 20, self.jobs)
        self.time, self.is_open = self.arrival[0], np.ones(self.jobs, bool)
        return self.observe(), {}

    def step(self, action):
        job = self.queue[action]
        start, self.time = self.time, self.time + self.hours[job]
        late_hours = (self.time - np.maximum(start, self.due)).clip(min=0)
        reward = -(self.penalty * late_hours)[self.is_open].sum()
        self.is_open[job] = False
        if self.is_open.any():
            self.time = max(self.time, self.arrival[self.is_open].min())  # The machine waits for the next.
        return self.observe(), reward, not self.is_open.any(), False, {}

    def observe(self):
        self.queue = np.flatnonzero(self.is_open & (self.arrival <= self.time))
        return np.float32([self.hours, self.due - self.time, self.penalty]).T[self.queue]


def earliest_due_date(queue):
    return int(queue[:, 1].argmin())


def most_penalty_per_hour(queue):
    return int((queue[:, 2] / queue[:, 0]).argmax())


if __name__ == "__main__":
    run = canter.train("ppo", Workshop, points_to="obs", steps=sys.argv[1] if sys.argv[1:] else "100k")
    players = {"agent": run.policy, "earliest due date": earliest_due_date, "penalty per hour": most_penalty_per_hour}
    scores = {
        (jobs, name): canter.evaluate(player, Workshop, env_kwargs={"jobs": jobs})
        for jobs in (16, 32)  # It has never seen the second.
        for name, player in players.items()
    }
    for (jobs, name), score in scores.items():
        print(f"{jobs} jobs, {name}: {score}")
