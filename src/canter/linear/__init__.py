"""Finite MDPs with exact answers, and linear off-policy learners to check against them. It never imports PyTorch.

`exact` solves an MDP, and `fixed_points` gives the weights that a learner should reach. The learners are tested against
those closed forms, and not against the papers' text or curves. "DeepRL" in their docstrings is their authors' code. A
learner's default settings suit its paper's task. Every learner needs a finite MDP: there is no tile coding.
"""

from canter.envs.finite import FiniteEnv, FiniteMDP, from_env
from canter.linear import exact, fixed_points, tasks
from canter.linear.experiment import Result, plot, run, transitions
from canter.linear.learners.actor_critic import COFPAC, ExpectedSAC, OffPACKL
from canter.linear.learners.base import Control, Learner, dot
from canter.linear.learners.dice import DualDICE, GenDICE, GradientDICE
from canter.linear.learners.differential import DiffDICE, DiffGQ1, DiffGQ2, DiffSGQ
from canter.linear.learners.emphatic import GEM, GEMETD, EmphaticSarsa, EmphaticTD, FollowOn
from canter.linear.learners.reverse import QuantileReverseTD, ReverseTD
from canter.linear.learners.td import TD, DiffTargetQ, DiffTargetTD, TargetQ, TargetTD
from canter.linear.task import Task, Transition

__all__ = [
    "COFPAC",
    "GEM",
    "GEMETD",
    "TD",
    "Control",
    "DiffDICE",
    "DiffGQ1",
    "DiffGQ2",
    "DiffSGQ",
    "DiffTargetQ",
    "DiffTargetTD",
    "DualDICE",
    "EmphaticSarsa",
    "EmphaticTD",
    "ExpectedSAC",
    "FiniteEnv",
    "FiniteMDP",
    "FollowOn",
    "GenDICE",
    "GradientDICE",
    "Learner",
    "OffPACKL",
    "QuantileReverseTD",
    "Result",
    "ReverseTD",
    "TargetQ",
    "TargetTD",
    "Task",
    "Transition",
    "dot",
    "exact",
    "fixed_points",
    "from_env",
    "plot",
    "run",
    "tasks",
    "transitions",
]
