"""Each registered algorithm, as the conformance suite trains it."""

from dataclasses import dataclass

import canter
from canter.agents.registry import ALGORITHMS
from canter.core.settings import settings_of
from canter.envs.probes import Recall
from canter.runs.settings import RunSettings

# An algorithm gets those of these settings that it has.
TINY = {
    "progress": False,
    "eval_every_steps": 0,
    "compile": "off",
    "threads": 1,
    "num_envs": 4,
    "hidden": (32,),
    "batch_size": 32,
    "lr": "1e-2:0",
    "rollout_steps": 8,
    "epochs": 2,
    "replay_capacity": 4_000,
    "warmup_steps": 48,
    "update_every_steps": 4,
    "target_every_steps": 32,
    "tau": 0.1,
    "epsilon": "1:0.2@50%",
}
TINY_MEMORY = {"memory_size": 16, "sequence_steps": 4, "burn_in_steps": 1}

# What one algorithm needs in every test. With `"memory": None`, the tests of memory are skipped.
OVERRIDES = {}


@dataclass(frozen=True)
class Subject:
    name: str
    continuous: bool  # The kind of action that the probes offer it.

    def __str__(self):
        return f"{self.name}-continuous" if self.continuous and self.takes == "any" else self.name

    @property
    def takes(self):
        return ALGORITHMS[self.name].takes

    def has(self, setting):
        """Whether a test is free to choose this setting."""
        known = settings_of(RunSettings) | settings_of(ALGORITHMS[self.name].load().Settings)
        return setting in known and setting not in OVERRIDES.get(self.name, {})

    def settings(self, **wishes):
        remembers = wishes.get("memory") and self.has("memory")
        wishes = TINY | (TINY_MEMORY if remembers else {}) | wishes
        return {name: value for name, value in wishes.items() if self.has(name)} | OVERRIDES.get(self.name, {})

    def train(self, env, *, callbacks=(), **wishes):
        return canter.train(self.name, env, callbacks=callbacks, **self.settings(**wishes))

    def train_with_everything(self, **wishes):
        """A few updates with nested observations, masks, both kinds of memory and evaluation."""
        features = {"memory": "gru", "frame_stack": 2, "eval_every_steps": 64, "eval_episodes": 6}
        short = {"steps": 160, "update_every_steps": 16, "log_every_steps": 48, "replay_capacity": 100}
        return self.train(Recall, env_kwargs=self.recall_kwargs, **features | short | wishes)

    @property
    def recall_kwargs(self):
        return {"delay": 2, "continuous": self.continuous}


def subjects(names, both_kinds):
    """An algorithm that takes any action meets discrete ones, and with `both_kinds` continuous ones too."""
    kinds = {"discrete": [False], "continuous": [True], "any": [False, True] if both_kinds else [False]}
    return [Subject(name, continuous) for name in names for continuous in kinds[ALGORITHMS[name].takes]]
