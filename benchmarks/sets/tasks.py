"""Tasks whose observations are a set or a graph, and whose action is one of its entities."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Graph, GraphInstance, Sequence


class Largest(gymnasium.Env):
    """Point at the largest of some numbers. It is paid 1 for that one, and nothing for any other."""

    observation_space = Sequence(Box(0, 1, (1,)), stack=True)

    def __init__(self, least=2, most=10):
        self.least, self.most, self.action_space = least, most, Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = self.np_random.random((self.np_random.integers(self.least, self.most + 1), 1), np.float32)
        return self.numbers, {}

    def step(self, action):
        return self.numbers, float(action == self.numbers.argmax()), True, False, {}


class JobShop(gymnasium.Env):
    """Each job visits every machine once, in an order of its own, for 1 to 99 minutes. Every episode is a new instance.

    The nodes are the operations that are left. Each links to its neighbours in its job, and to the others of its
    machine. The return is minus the makespan, paid as a lower bound on that rises.

    A node has its minutes, its earliest start, the work left in its job and on its machine, and whether it is next.
    """

    observation_space = Graph(Box(0, np.inf, (5,)), Discrete(3))

    def __init__(self, jobs=6, machines=6):
        self.shape, self.action_space = (jobs, machines), Discrete(jobs * machines)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        jobs, machines = self.shape
        self.minutes = self.np_random.integers(1, 100, self.shape)
        self.machine = self.np_random.permuted(np.tile(np.arange(machines), (jobs, 1)), axis=1)
        self.done, self.job_free, self.machine_free = np.zeros(jobs, int), np.zeros(jobs), np.zeros(machines)
        self.bound = 0.0
        return self.observe()[0], {}

    def observe(self):
        """The graph, and the bound on the makespan."""
        self.job, place = np.nonzero(np.arange(self.shape[1]) >= self.done[:, None])
        minutes, machine = self.minutes[self.job, place], self.machine[self.job, place]
        self.is_next = place == self.done[self.job]
        after = self.minutes[:, ::-1].cumsum(1)[:, ::-1]
        before = after[self.job, self.done[self.job]] - after[self.job, place]
        start = np.maximum(self.job_free[self.job] + before, self.machine_free[machine])
        load = np.bincount(machine, minutes, self.shape[1])
        ends = [*self.job_free, *(start + after[self.job, place]), *(self.machine_free + load)]
        start -= start[self.is_next].min() if len(start) else 0
        nodes = np.stack([minutes, start, after[self.job, place], load[machine], self.is_next], 1)
        gap = np.where(self.job[:, None] == self.job, place[:, None] - place, 0)
        kinds = np.select(
            [gap == 1, gap == -1, (machine[:, None] == machine) & (self.job[:, None] != self.job)], [0, 1, 2], -1
        )
        links = np.argwhere(kinds >= 0)
        return GraphInstance(nodes.astype(np.float32), kinds[kinds >= 0], links), max(ends)

    def action_masks(self):
        return np.pad(self.is_next, (0, self.action_space.n - len(self.is_next)))

    def step(self, action):
        job = self.job[action]
        machine, minutes = self.machine[job, self.done[job]], self.minutes[job, self.done[job]]
        self.job_free[job] = self.machine_free[machine] = max(self.job_free[job], self.machine_free[machine]) + minutes
        self.done[job] += 1
        graph, bound = self.observe()
        reward, self.bound = self.bound - bound, bound
        return graph, reward, not len(self.job), False, {}


def shortest_processing_time(graph):
    """Of the operations that can start first, as the rule is usually run."""
    minutes, start, *_, is_next = graph.nodes.T
    return int(np.lexsort((minutes, start, 1 - is_next))[0])


def most_work_left(graph):
    _, start, work, _, is_next = graph.nodes.T
    return int(np.lexsort((-work, start, 1 - is_next))[0])
