"""Does one run that two ranks share solve CartPole? The exit status is 1 unless each of three seeds reaches 475.

torchrun --nproc-per-node 2 benchmarks/learning/ranks.py
"""

import os
import sys

import canter
from canter.accel import Accelerator

runs = [canter.train("ppo", "CartPole-v1", seed=seed, eval_every_steps=0) for seed in range(3)]
if os.environ["RANK"] == "0":
    with Accelerator():
        scores = [canter.evaluate(run.policy, "CartPole-v1", episodes=100).mean for run in runs]
    print("Final policies:", *scores)
    sys.exit(min(scores) < 475)
