"""Small environments with costs, and with sets, graphs and text."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, OneOf, Sequence, Text


class Branches(gymnasium.Env):
    """Two steps, from state 0. Its constrained optimum is a linear programme's."""

    observation_space, action_space = Discrete(3), Discrete(2)
    MOVES = (((0, 0, 1), (1, 1, 2)), ((1, 0, 0), (2, 2, 0)), ((2, 0, 0), (4, 4, 0)))  # Reward, cost, next state.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, cost, self.state = self.MOVES[self.state][action]
        return self.state, float(reward), not self.state, False, {"cost": cost}


class Tempted(gymnasium.Env):
    """One step. A bold action, which is 1 or anything above 0, pays more and is the only one that costs."""

    observation_space = Discrete(2)

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(2)), {}

    def step(self, action):
        boldness = float(np.ravel(action)[0])
        return 0, boldness, True, False, {"cost": max(boldness, 0.0)}


class Flagged(gymnasium.Env):
    """One step. Up to four entities, of which half the time one has its flag up. Say whether, or point to it."""

    observation_space = Sequence(Box(0, 1, (2,)), stack=True)

    def __init__(self, continuous=False, pointing=False, most=4):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(most if pointing else 2)
        self.continuous, self.pointing, self.most = continuous, pointing, most

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rows = np.zeros((self.np_random.integers(2 * self.pointing, self.most + 1), 2), np.float32)
        self.rows[:, 1] = self.np_random.random(len(self.rows))
        if len(self.rows) and (self.pointing or self.np_random.random() < 0.6):
            self.rows[self.np_random.integers(len(self.rows)), 0] = 1
        return self.rows, {}

    def answer(self, rows):
        if self.continuous:
            return np.float32([rows[:, 0].sum() - 0.5])
        return int(rows[:, 0].argmax() if self.pointing else rows[:, 0].sum())

    def step(self, action):
        assert not self.pointing or action < len(self.rows)
        reward = 1 - abs(action - self.answer(self.rows))[0] if self.continuous else action == self.answer(self.rows)
        return self.rows, float(reward), True, False, {}


class Yard(gymnasium.Env):
    """Every kind of space whose values vary in size, drawn at random for three steps; and a cost."""

    observation_space = Dict(
        jobs=Sequence(Dict(size=Box(0, 50, (2,)), kind=Discrete(3))),
        roads=Graph(Box(-1, 1, (2,)), Discrete(2)),
        order=Text(6, min_length=0, charset="abc "),
        tool=OneOf([Discrete(2), Box(0, 1, (2,))]),
        hour=Box(0, 3, (1,)),
    )
    CAPACITY = {"jobs": 4, "roads": 4, "roads.edges": 6}  # noqa: RUF012

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        effort = float(np.ravel(action)[0])
        return self.observe(), effort, self.time == 3, False, {"cost": abs(effort)}

    def observe(self):
        random = self.np_random
        jobs, nodes, edges = random.integers(5), random.integers(1, 5), random.integers(7)
        roads = [random.integers(2, size=edges), random.integers(nodes, size=(edges, 2))] if edges else [None, None]
        return {
            "jobs": tuple({"size": 50 * random.random(2, np.float32), "kind": random.integers(3)} for _ in range(jobs)),
            "roads": GraphInstance(random.random((nodes, 2), np.float32), *roads),
            "order": "".join(random.choice(list("abc "), random.integers(7))),
            "tool": (0, random.integers(2)) if random.random() < 0.5 else (1, random.random(2, np.float32)),
            "hour": np.float32([self.time]),
        }


def shuffled(obs, generator):
    """The same yard with its jobs, nodes and edges in another order; and the place that each job had."""
    jobs, (nodes, edges, links) = generator.permutation(len(obs["jobs"])), obs["roads"]
    places = generator.permutation(len(nodes))
    if links is not None:
        order = generator.permutation(len(links))
        edges, links = edges[order], np.argsort(places)[links[order]]
    changed = {"jobs": tuple(obs["jobs"][job] for job in jobs), "roads": GraphInstance(nodes[places], edges, links)}
    return obs | changed, jobs
