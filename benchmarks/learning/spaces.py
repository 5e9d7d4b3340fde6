"""With default settings, how many steps does each kind of space take to solve? The limit is 20,000.

    python benchmarks/learning/spaces.py

The task is to match one of two cues, and is solved at 0.9 of the best return. The recall tasks, which no agent
without memory can take past 0.5, may use 50,000 steps. The exit status is 1 if one is not solved.

Each figure is of one seed, evaluated on 40 episodes every 250 steps.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import canter
from canter.agents.registry import algorithms_that_fit
from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions
from canter.envs.probes import CueMatching, Recall

MDQN = f"{Path(__file__).resolve().parents[2]}/examples/munchausen.py:MDQN"
OBSERVATIONS = {
    "Box ()": Box(-1, 1, ()),
    "Box, float64, in thousands": Box(4000, 5000, (2, 3), np.float64),
    "Box, unbounded": Box(-np.inf, np.inf, (3,)),
    "Box, integers": Box(-5, 300, (3,), np.int32),
    "Discrete with start": Discrete(4, start=-2),
    "MultiDiscrete, two axes": MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-3, 5]]),
    "MultiBinary": MultiBinary((2, 2)),
    "Nested Dict and Tuple": Dict(b=Tuple((Discrete(3), Dict(c=Box(0, 9, (2,))))), a=MultiBinary(2)),
    "Image, channels last": Box(0, 255, (12, 16, 3), np.uint8),
    "Image, channels first": Box(0, 255, (3, 40, 40), np.uint8),
    "Image, grey": Box(0, 255, (16, 16), np.uint8),
}
ACTIONS = {
    "Box ()": Box(-3, 7, ()),
    "Box, bounds per dimension": Box(np.array([0, -1000.0]), np.array([0.01, 500]), dtype=np.float64),
    "Box, two axes": Box(-1, 1, (2, 2)),
    "Discrete with start": Discrete(5, start=3),
    "MultiDiscrete with start": MultiDiscrete([3, 2], start=[-1, 4]),
    "MultiBinary": MultiBinary(3),
    "Dict of Boxes": Dict(a=Box(0, 5, (1,)), b=Box(-2, 0, (2,))),
    "Tuple, mixed": Tuple((Discrete(3), Dict(amount=Box(0, 100, (2,)), flags=MultiBinary(2)))),
}


class StopWhenSolved(canter.Callback):
    solved_at = None

    def on_evaluation(self, training, evaluation):
        if evaluation.mean >= 0.9 and self.solved_at is None:
            self.solved_at = training.step
            training.stop()


def steps_to_solve(algorithm, env, steps=20_000, **settings):
    watcher = StopWhenSolved()
    quiet = {"eval_every_steps": 250, "eval_episodes": 40, "threads": 1, "progress": False}
    with tempfile.TemporaryDirectory() as out:
        canter.train(algorithm, env, steps=steps, out=out, callbacks=[watcher], **quiet, **settings)
    return "not solved" if watcher.solved_at is None else f"{watcher.solved_at:,}"


def cue_cell(algorithm, observation_space, action_space):
    spaces = Codec.from_spaces(observation_space, action_space, EnvOptions(), masked=False).spaces
    if algorithm not in algorithms_that_fit(spaces):
        return "refused"
    return steps_to_solve(algorithm, functools.partial(CueMatching, observation_space, action_space))


def rows():
    plain_actions = {"ppo": Discrete(3), "dqn": Discrete(3), "sac": Box(-1, 1, (1,))}
    for name, space in OBSERVATIONS.items():
        yield f"Observation: {name}", *(cue_cell(each, space, actions) for each, actions in plain_actions.items())
    for name, space in ACTIONS.items():
        yield f"Action: {name}", *(cue_cell(each, Box(0, 1, (3,)), space) for each in plain_actions)
    for memory in ("gru", "lstm"):
        recall = functools.partial(steps_to_solve, steps=50_000, memory=memory)
        continuous = functools.partial(Recall, continuous=True)
        yield f"Recall, {memory}", recall("ppo", Recall), recall("dqn", Recall), recall("sac", continuous)
        yield f"Recall, {memory}, `MDQN`", "", recall(MDQN, Recall), ""


def main():
    print("| Task | PPO | DQN | SAC |\n|---|---|---|---|")
    missed = False
    for row in rows():
        print(f"| {' | '.join(row)} |", flush=True)
        missed |= "not solved" in row
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
