"""Logged data, and what it says of a policy.

`estimate` first asks the policy for its action at every logged successor and start (`querying`), and checks that the
data cover those (`coverage`). An estimator then sees only state-action pairs, and knows no algorithm.
"""

from canter.offline.collecting import collect
from canter.offline.estimation import Estimates, estimate
from canter.offline.estimators import FQE, DiffGQ1, DiffGQ2, DiffSGQ, DualDICE, GenDICE, GradientDICE
from canter.offline.reverse import ReverseValues, reverse_values

__all__ = [
    "FQE",
    "DiffGQ1",
    "DiffGQ2",
    "DiffSGQ",
    "DualDICE",
    "Estimates",
    "GenDICE",
    "GradientDICE",
    "ReverseValues",
    "collect",
    "estimate",
    "reverse_values",
]
