"""Collects, beside each real step, further ones from the same state in copies of the environment."""

import dataclasses
from typing import Any

import torch

from canter.agents.agent import Agent
from canter.core.arrival import Array
from canter.core.errors import SettingError
from canter.core.seeds import derive_generator
from canter.envs.cloning import check_clonable, clone_env
from canter.envs.options import EnvOptions
from canter.envs.reader import Reader
from canter.envs.stepping import Envs
from canter.experience import trials
from canter.experience.journal import Journal
from canter.runs.config import Config
from canter.training.collecting.collector import Collector
from canter.training.world import World


class TrialCollector(Collector):
    """The trials are stored as extras, and do not count as steps."""

    def __init__(self, agent: Agent, world: World, config: Config, device: str) -> None:
        if not (isinstance(world, Envs) and world.own_copies):
            raise SettingError(
                "extra_transitions needs copies of the simulator. Give one Gymnasium environment's id or maker, "
                "not an instance, a vector or a list of them, and leave env_workers at 0."
            )
        settings = config.agent
        if settings.clip_reward or settings.curiosity or settings.risk_aversion or config.run.reward_shaping:
            raise SettingError("extra_transitions have raw rewards, so they cannot combine with clipping or shaping.")
        check_clonable(config.tasks[0])
        self._envs, self._codec = world.own_copies, dataclasses.replace(world.codec, masked=False)
        self._generator = derive_generator(config.run.seed, "trials")
        super().__init__(agent, world.arrival, config, device)

    def _make_journal(self, columns: dict[str, Array], config: Config) -> Journal:
        self._actions = torch.from_numpy(columns[f"extras/{trials.ACTION}"])
        shape = self._actions.shape[:2]
        self._reader = Reader(self._codec, shape.numel(), EnvOptions(masks=False))
        arrival = self._reader.arrival
        outcomes = {trials.REWARD: arrival.reward, trials.TERMINATED: arrival.terminated}
        outcomes |= {trials.OBS + name: leaf for name, leaf in arrival.obs.items()}
        self._outcomes = {f"extras/{name}": each.reshape(*shape, *each.shape[1:]) for name, each in outcomes.items()}
        return super()._make_journal(columns | self._outcomes, config)

    def act(self, step: int) -> dict[str, Array]:
        real = super().act(step)
        tried = self.actor.pilot.actions(self._actions.flatten(0, 1).to(self.actor.device))
        parts = {name: part.numpy(force=True) for name, part in tried.items()}
        for row in range(self._actions.shape[:2].numel()):
            clone = clone_env(self._envs[row // self._actions.shape[1]])
            clone.np_random = self._generator  # Or it would meet the same chance as the real step.
            self._reader.steps = step
            self._reader.write_step(row, *clone.step(self._codec.decode(parts, row)))
        return real

    def _arrays(self) -> dict[str, Array]:
        return super()._arrays() | self._outcomes

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trials": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._generator.bit_generator.state = state["trials"]
