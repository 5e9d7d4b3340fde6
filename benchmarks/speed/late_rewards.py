"""Times a run whose late reward sleeps, scored in the run's own process and by four workers.

    python benchmarks/speed/late_rewards.py

SAC plays 200 episodes of 10 steps, and scoring one sleeps for 0.25 s. The times include starting the workers. The exit
status is 1 if the two runs differ, or the gain is under 3.
"""

import sys
import tempfile
import time

import numpy as np

import canter

SLEEP_SECONDS, EPISODES, LENGTH = 0.25, 200, 10


def sleepy(episode):
    time.sleep(SLEEP_SECONDS)
    return {"upright": episode.obs[1:, 0]}


def train(workers, episodes):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = canter.train(
            "sac",
            "Pendulum-v1",
            env_kwargs={"max_episode_steps": LENGTH},
            steps=episodes * LENGTH,
            late_reward=sleepy,
            reward_workers=workers,
            preset="none",
            hidden=(32, 32),
            batch_size=64,
            n_step=1,
            warmup_steps=100,
            compile="on",
            eval_every_steps=0,
            progress=False,
            out=folder,
        )
        return time.perf_counter() - began, run


if __name__ == "__main__":
    train(0, episodes=12)  # Imports and compiles, so that neither of the others has to.
    (slow, inline), (fast, pooled) = train(0, EPISODES), train(4, EPISODES)
    for name, seconds, run in (("inline", slow, inline), ("4 workers", fast, pooled)):
        delivered, updates = run.episodes["length"].sum(), run.metrics["updates"].max()
        print(f"{name:<10}{seconds:6.1f} s, {delivered:,} transitions delivered, {updates:,.0f} updates")
    same = all(map(np.array_equal, inline.agent.state_dict().values(), pooled.agent.state_dict().values()))
    print(f"{slow / fast:.2f} times sooner, with {'the same' if same else 'other'} weights")
    sys.exit(0 if same and slow >= 3 * fast else 1)
