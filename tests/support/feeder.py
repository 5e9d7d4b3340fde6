"""A storage filled with counters, beside a naive store that keeps every step whole."""

from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from canter.experience.batches import BatchSpec
from canter.experience.priorities import Priorities
from canter.experience.replay import Replay
from canter.experience.storage import Storage
from canter.experience.transform import Pipeline
from canter.transforms.shaping import UsersShaping

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
GAMMA = 0.5
OFFSET = 2**40  # Far beyond what float32 can count.


@dataclass
class Step:
    stream: int
    stack: list
    next_stack: list
    reward: float
    terminated: bool
    truncated: bool
    row: int
    elapsed: int
    successor: "Step | None" = None


class Feeder:
    """Feeds a storage with counters. An observation is its row's number, and an action that of its arrival."""

    def __init__(self, streams, capacity, frames=1, seed=0, waits=False):
        """With `waits`, a step stands for one to three of the environment's."""
        flags = {name: np.zeros(streams, bool) for name in ("first", "terminated", "truncated")}
        counters = {name: np.zeros(streams, np.int64) for name in ("obs/x", "action", "carry/c")}
        self.sources = flags | counters | {"reward": np.zeros(streams)}
        self.sources |= {f"obs/{goal}_goal": np.zeros(streams, np.int64) for goal in ("achieved", "desired")}
        self.sources |= {"elapsed": np.zeros(streams, np.int32)} if waits else {}
        self.storage, self.generator = Storage(self.sources, capacity), np.random.default_rng(seed)
        self.frames, self.stacks, self.last, self.steps = frames, {}, {}, {}
        for stream in range(streams):
            self.begin(stream)

    def put(self, stream, row, **values):
        values |= dict.fromkeys(("obs/x", "action", "carry/c"), OFFSET + row) | {"obs/achieved_goal": row}
        for name, source in self.sources.items():
            source[stream] = values.get(name, 0)

    def begin(self, stream):
        self.stacks[stream], self.last[stream] = [self.storage.stop] * self.frames, None
        self.put(stream, self.storage.stop, first=True)
        self.storage.append([stream])

    def step(self, endings, reward=None):
        """`endings` maps each stream that steps to None, "terminated" or "truncated"."""
        for row, (stream, ending) in enumerate(endings.items(), self.storage.stop):
            stack, earned = self.stacks[stream], float(self.generator.integers(-3, 9)) if reward is None else reward
            self.stacks[stream] = [*stack[1:], row]
            elapsed = int(self.generator.integers(1, 4)) if "elapsed" in self.sources else 1
            ends = ending == "terminated", ending == "truncated"
            step = Step(stream, stack, self.stacks[stream], earned, *ends, row, elapsed)
            if self.last[stream]:
                self.last[stream].successor = step
            self.steps[row] = self.last[stream] = step
            self.put(stream, row, reward=earned, terminated=step.terminated, truncated=step.truncated, elapsed=elapsed)
        self.storage.append_all() if len(endings) == len(self.stacks) else self.storage.append(list(endings))
        for stream, ending in endings.items():
            if ending:
                self.begin(stream)

    def wander(self, ticks, in_step=False):
        for _ in range(ticks):
            streams = [each for each in self.stacks if in_step or self.generator.random() < 0.8]
            self.step({each: self.generator.choice([*[None] * 6, "terminated", "truncated"]) for each in streams})

    def window(self, row, n):
        """None while it is incomplete."""
        steps = [self.steps[row]]
        while len(steps) < n and not (steps[-1].terminated or steps[-1].truncated):
            if steps[-1].successor is None:
                return None
            steps.append(steps[-1].successor)
        return steps

    def check(self, batch, n=1, reward_of=lambda step: step.reward):
        """Compares each weighted sample with the naive store, and gives their rows."""
        rows = []
        for index in map(tuple, (batch.weight > 0).nonzero().tolist()):
            rows.append(row := batch.action[index].item() - OFFSET)
            steps = self.window(row, n)
            assert (batch.obs.leaves["x"][index] - OFFSET).tolist() == steps[0].stack
            assert (batch.next_obs.leaves["x"][index] - OFFSET).tolist() == steps[-1].next_stack
            assert batch.obs.carry["c"][index] - OFFSET == steps[0].stack[-1]
            times = np.cumsum([0, *(step.elapsed for step in steps)])
            assert batch.reward[index] == sum(GAMMA ** times[k] * reward_of(step) for k, step in enumerate(steps))
            assert batch.discount[index] == GAMMA ** times[-1] * (not steps[-1].terminated)
            assert (batch.terminated[index], batch.truncated[index]) == (steps[-1].terminated, steps[-1].truncated)
        return rows

    def replay(
        self, n=1, exponent=0.0, sequence_steps=None, burn_in=0, shaping=None, hindsight=None, spec=None, **more
    ):
        priorities = Priorities(self.storage.ring, exponent, offset=0.01) if exponent else None
        spec = BatchSpec(GAMMA, self.frames, sequence_steps, **spec or {})
        transforms = [each for each in (hindsight, shaping and UsersShaping(shaping)) if each]
        more |= {"priorities": priorities, "pipeline": Pipeline(self.storage, spec, transforms)}
        return Replay(self.storage, spec, np.random.default_rng(0), n_step=n, burn_in=burn_in, **more)


shapes = {"streams": st.integers(1, 3), "frames": st.integers(1, 3), "seed": st.integers(0, 999)}
