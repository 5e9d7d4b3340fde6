import numpy as np
import pytest

from canter.linear import FiniteMDP, Task


@pytest.fixture(scope="session")
def uneven():
    """A task with no symmetry to hide behind: endings, unequal starts and interest, and too few features."""
    random = np.random.default_rng(0)
    terminated = np.zeros((3, 2, 3), bool)
    terminated[2, 0, 1] = terminated[1, 1, 2] = True
    transitions, rewards = random.dirichlet([2, 2, 2], (3, 2)), random.uniform(0, 2, (3, 2, 3))
    return Task(
        FiniteMDP(transitions, rewards, 0.6, start=[0.7, 0.1, 0.2], terminated=terminated),
        target=[[0.8, 0.2], [0.3, 0.7], [0.6, 0.4]],
        behaviour=[[0.5, 0.5], [0.6, 0.4], [0.4, 0.6]],
        features=[[1, 0], [0.5, 0.7], [-0.3, 1]],
        interest=[1, 0.5, 2],
    )
