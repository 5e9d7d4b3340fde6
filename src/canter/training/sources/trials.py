"""Tries further actions beside each real one, in copies of the environment."""

import copy
import dataclasses
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.seeds import GlobalGenerators, derive_generator
from canter.envs.codec.legal import LegalActions
from canter.envs.codec.masks import find_mask, mask_method
from canter.envs.contract import Env, five_values
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.random_actions import RandomPolicy
from canter.envs.stepping.writer import StepWriter
from canter.envs.wrappers import layers
from canter.experience.experience import TRIAL_ACTION, TRIAL_OBS, TRIAL_REWARD, TRIAL_TERMINATED
from canter.runs.config import Config
from canter.training.sources.collector import Collector
from canter.training.sources.source import Source


class TrialCollector(Collector):
    """The trials are stored as extras, and do not count as steps."""

    def __init__(self, agent: Agent, source: Source, config: Config, device: str) -> None:
        setting = config.agent.needs().trials
        if not source.own_copies:
            raise SettingError(
                f"{setting} needs copies of the simulator. Give one Gymnasium environment's id or maker, "
                "not an instance, a vector or a list of them, and give env_workers no number but 0."
            )
        if config.run.reward_shaping or config.run.limits:
            raise SettingError(
                f"{setting} have raw rewards, so they cannot combine with reward_shaping or cost_limit. Leave one out."
            )
        check_clonable(config.tasks[0], config.run.env_options.mask_name)
        self._envs, self._codec = source.own_copies, dataclasses.replace(source.groups[0].codec, masked=False)
        self._options = EnvOptions(masks=False, reward_weights=config.run.reward_weights)
        self._generator = derive_generator(config.run.seed, "trials")
        super().__init__(agent, source.time_step, config, device)

    def _more_columns(self, columns: dict[str, Array]) -> dict[str, Array]:
        self._actions = torch.from_numpy(columns[f"extras/{TRIAL_ACTION}"])
        shape = self._actions.shape[:2]
        self._writer = StepWriter(self._codec, shape.numel(), self._options)
        time_step = self._writer.time_step
        outcomes = {TRIAL_REWARD: time_step.reward, TRIAL_TERMINATED: time_step.terminated}
        outcomes |= {TRIAL_OBS + name: leaf for name, leaf in time_step.obs.items()}
        self._outcomes = {f"extras/{name}": each.reshape(*shape, *each.shape[1:]) for name, each in outcomes.items()}
        return self._outcomes

    def act(self, step: int) -> dict[str, Array]:
        real = super().act(step)
        tried = self.actor.stateful.actions(self._actions.flatten(0, 1).to(self.actor.device))
        parts = {name: part.numpy(force=True) for name, part in tried.items()}
        for row in range(self._actions.shape[:2].numel()):
            clone = clone_env(self._envs[row // self._actions.shape[1]])
            clone.np_random = self._generator  # Or it would meet the same chance as the real step.
            self._writer.steps = step
            self._writer.write_step(row, *five_values(clone.step(self._codec.decode(parts, row))))
        return real

    def _arrays(self) -> dict[str, Array]:
        return super()._arrays() | self._outcomes

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trials": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._generator.bit_generator.state = state["trials"]


_CHECKED_STEPS = 8
_SHARED = ("spec", "_cached_spec", "metadata", "model", "mujoco_renderer")  # No step changes these, and some are large.


def clone_env(env: Env) -> Env:
    """Attributes are copied directly, since Gymnasium's simulators answer `deepcopy` with a new and unused one."""
    clones = [(layer, object.__new__(type(layer))) for layer in layers(env)]
    memo: dict[int, Any] = {id(layer): clone for layer, clone in clones}
    for layer, clone in clones:
        for name, value in vars(layer).items():
            is_shared = name in _SHARED or isinstance(value, gymnasium.Space)
            vars(clone)[name] = value if is_shared else copy.deepcopy(value, memo)
    outermost: Env = memo[id(env)]
    return outermost


def check_clonable(factory: EnvFactory, mask_name: str | None = None) -> None:
    """Refuses an environment whose clone steps differently, or shares state with the original."""
    refusal = f"extra_transitions needs copies of {factory.name} in the middle of an episode, but "
    with GlobalGenerators(0), closing(factory.make(0)) as copied, closing(factory.make(0)) as untouched:
        assert isinstance(copied, gymnasium.Env)
        assert isinstance(untouched, gymnasium.Env)
        (obs, info), _ = copied.reset(seed=0), untouched.reset(seed=0)
        policy, method = RandomPolicy(copied.action_space, 0), mask_method(copied, info, mask_name)
        legal = LegalActions(copied.action_space, mask_name, pointer=None)
        for _ in range(_CHECKED_STEPS):
            action = policy(obs, mask=legal(obs, find_mask(obs, info, method, mask_name)))
            try:
                clone = clone_env(copied)
            except Exception as error:
                raise SettingError(f"{refusal}it cannot be copied ({error}). Leave extra_transitions out.") from error
            steps: list[Any] = [copy.deepcopy(five_values(each.step(action))) for each in (clone, copied, untouched)]
            if not all(
                data_equivalence(step[0], steps[0][0]) and np.allclose(np.hstack(step[1:4]), np.hstack(steps[0][1:4]))
                for step in steps
            ):
                raise SettingError(
                    f"{refusal}a copy does not step as the original does. Keep all its state in its own attributes, "
                    "and draw from self.np_random; or leave extra_transitions out."
                )
            obs, _, terminated, truncated, info = steps[1]
            if terminated or truncated:
                return
