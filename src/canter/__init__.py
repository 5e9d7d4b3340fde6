"""Canter: deep reinforcement learning in which the readable algorithm is the fast one."""

import importlib
from typing import TYPE_CHECKING

from canter.core.code import importing
from canter.core.errors import CanterError, CanterWarning
from canter.core.marks import tensor_only
from canter.core.schedule import Schedule

__all__ = [
    "Agent",
    "Batch",
    "Callback",
    "CanterError",
    "CanterWarning",
    "Dataset",
    "Decision",
    "Evaluation",
    "Experience",
    "Learner",
    "Obs",
    "Policy",
    "Random",
    "ReplaySettings",
    "RolloutSettings",
    "Run",
    "Schedule",
    "Study",
    "Target",
    "TensorEnv",
    "agents",
    "compare",
    "evaluate",
    "export",
    "linear",
    "load",
    "offline",
    "record",
    "report",
    "scan",
    "tensor_only",
    "train",
    "tune",
]

# PyTorch takes seconds to import, so each of these waits until it is named.
_MODULES = {
    "Agent": "agents.agent",
    "Batch": "core.records",
    "Callback": "training.callbacks",
    "Dataset": "experience.dataset",
    "Decision": "core.records",
    "Evaluation": "evaluation.evaluate",
    "Experience": "experience.experience",
    "Learner": "training.learner",
    "Obs": "core.records",
    "Policy": "policies.policy",
    "Random": "core.random",
    "ReplaySettings": "agents.settings",
    "RolloutSettings": "agents.settings",
    "Run": "training.wrap_up",
    "Study": "studies.reporting.study",
    "Target": "nets.target",
    "TensorEnv": "envs.tensors.env",
    "scan": "core.scan",
    "compare": "studies.compare",
    "evaluate": "evaluation.evaluate",
    "export": "policies.exporting.export",
    "load": "policies.loading",
    "record": "evaluation.recording",
    "report": "studies.reporting.study",
    "train": "studies.train",
    "tune": "studies.tuning.tune",
}

if TYPE_CHECKING:
    from canter import agents, linear, offline
    from canter.agents.agent import Agent
    from canter.agents.settings import ReplaySettings, RolloutSettings
    from canter.core.random import Random
    from canter.core.records import Batch, Decision, Obs
    from canter.core.scan import scan
    from canter.envs.tensors.env import TensorEnv
    from canter.evaluation.evaluate import Evaluation, evaluate
    from canter.evaluation.recording import record
    from canter.experience.dataset import Dataset
    from canter.experience.experience import Experience
    from canter.keywords import Learner, compare, train
    from canter.nets.target import Target
    from canter.policies.exporting.export import export
    from canter.policies.loading import load
    from canter.policies.policy import Policy
    from canter.studies.reporting.study import Study, report
    from canter.studies.tuning.tune import tune
    from canter.training.callbacks import Callback
    from canter.training.wrap_up import Run
else:

    def __getattr__(name: str) -> object:
        if name in ("agents", "linear", "offline"):
            with importing():
                return importlib.import_module(f"canter.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("canter")
        if name not in _MODULES:
            raise AttributeError(f"module 'canter' has no attribute {name!r}")
        with importing():
            return getattr(importlib.import_module(f"canter.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
