"""A run's logged data, in storages with the columns of its own.

So every kind of batch and every transform works on them. Logs have no recurrent states, and a burn-in from each
episode's start stands in for those, which leaves nothing that a resume would have to restore.
"""

import functools
import statistics

import numpy as np
import torch

from canter.agents.agent import Agent
from canter.agents.building import build_agent
from canter.agents.imitation import TEACHER_ACTION
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import DataError, SettingError
from canter.core.random import Random
from canter.core.seeds import derive_generator
from canter.data.log import Log
from canter.data.rows import checked_steps, fingerprint_of, stored_columns
from canter.envs.codec.codec import Codec
from canter.evaluation.evaluate import show_return
from canter.experience.batches import CHANNELS, BatchSpec, ObsBuffer
from canter.experience.experience import CloningNeeds
from canter.experience.replay import Replay
from canter.experience.storage import Storage
from canter.nets.actions import ActionMap
from canter.nets.layers import evaluating
from canter.runs.config import Config

_LEAST_EPISODES = 10  # With fewer, the end of the log is held out, and not whole episodes.
_MEASURED_BATCHES = 64
_LONGEST_BURN_IN, _AT_ONCE_BYTES = 256, 2**22


class LoggedData:
    """No checkpoint holds them. A resume reads them again, and compares their `fingerprint`."""

    def __init__(self, log: Log, codec: Codec, agent: Agent, like: Storage, config: Config) -> None:
        """`like` is the storage of the run's own steps."""
        needs, self._seed = config.needs(), config.run.seed
        if not needs.cloning and not needs.rollout:
            log.require_roles("reward")
        self.log, self.starts = log, starts = checked_steps(log, codec, needs.frames > 1 or bool(needs.sequence_steps))
        self.episode = starts.cumsum() - 1
        self.returns = np.bincount(self.episode, log.reward) if log.has("reward") else None
        learned, self.is_held_out = self._split(needs.cloning, config.is_offline)
        info = {name[5:]: column.shape[1:] for name, column in like.columns.items() if name.startswith("info/")}
        info |= dict.fromkeys(config.run.limits, ())
        actions = ActionMap(codec.spaces, agent.takes)

        def columns_of(chosen: Array) -> dict[str, Array]:
            begins = starts | ~np.roll(chosen, 1)
            return stored_columns(log if chosen.all() else log.only(chosen), begins[chosen], codec, actions, info)

        parts = [columns_of(chosen) for chosen in (learned, self.is_held_out) if chosen.any()]
        self.fingerprint = fingerprint_of(parts)
        self.storage, *held_out = (self._completed(columns, like, agent) for columns in parts)
        self.held_out = held_out[0] if held_out else None
        self.burn_in = min(int(np.bincount(self.episode).max()) - 1, _LONGEST_BURN_IN)

    @functools.cached_property
    def notes(self) -> list[str]:
        count, held = len(self.log), int(self.is_held_out.sum())
        earned = "" if self.returns is None else f", with a mean return of {show_return(self.returns.mean())}"
        ended = f"{int(self.log.terminated.sum()):,} of them terminated" if self.returns is not None else "no rewards"
        facts = f"data: {count:,} transitions in {self.episode[-1] + 1:,} episodes ({ended}){earned}"
        return [facts + f"; {held:,} are held out" * bool(held), *self.log.notes]

    def held_out_measures(self, agent: Agent) -> dict[str, float]:
        """The mean log-probability of held-out actions, by an agent on the CPU."""
        if self.held_out is None:
            return {}
        needs, random = agent.given_settings.needs(), Random(self._seed)
        spec = BatchSpec(needs.gamma, needs.frames, needs.sequence_steps, pointed_set=agent.spaces.pointed_set)
        replay = Replay(self.held_out, spec, derive_generator(self._seed, "held out"), burn_in=self.burn_in)
        batches = (replay.sample(needs.batch_size) for _ in range(_MEASURED_BATCHES))
        with evaluating(agent):
            losses = [float(each.mean(agent.imitation_loss(each.obs, each.action, 0.0, random))) for each in batches]
        return {"final_held_out_log_prob": -statistics.fmean(losses)}

    def _split(self, cloning: CloningNeeds | None, is_offline: bool) -> tuple[Array, Array]:
        """The transitions to learn from, and those to hold out. Neighbouring rows are alike, so it goes by episode."""
        episodes, is_held = np.arange(self.episode[-1] + 1), np.zeros(len(self.episode), bool)
        if cloning and cloning.best_share < 1:
            if self.returns is None:
                raise DataError(
                    "best_share goes by returns, and the data have no rewards. Name their column, or leave it out."
                )
            episodes = np.sort(
                np.argsort(-self.returns, kind="stable")[: max(1, round(cloning.best_share * len(episodes)))]
            )
        is_used = np.isin(self.episode, episodes)
        if cloning and is_offline and len(episodes) >= _LEAST_EPISODES:
            order = derive_generator(self._seed, "held out").permutation(episodes)
            is_held = np.isin(self.episode, order[: int(np.ceil(cloning.held_out_share * len(order)))])
        elif cloning and is_offline:
            is_held = is_used & (is_used[::-1].cumsum()[::-1] <= cloning.held_out_share * is_used.sum())
        return is_used & ~is_held, is_held

    def _completed(self, columns: dict[str, Array], like: Storage, agent: Agent) -> Storage:
        count = len(columns["first"])
        columns |= {
            name: columns[f"info/{name[len(CHANNELS) :]}"] for name in like.columns if name.startswith(CHANNELS)
        }
        columns[f"extras/{TEACHER_ACTION}"] = columns["action"]
        absent = [name for name in like.columns if name not in (*columns, "stream", "back")]
        columns |= {name: np.zeros((count, *like.columns[name].shape[1:]), like.columns[name].dtype) for name in absent}
        storage = Storage.of({name: columns[name] for name in like.columns if name in columns})
        if agent.given_settings.needs().replay and any(name.startswith("extras/") for name in absent):
            self._fill_extras(storage, agent)
        return storage

    def _fill_extras(self, storage: Storage, like: Agent) -> None:
        """With what a new agent would have stored, such as which of an ensemble's members learn from each step."""
        agent = build_agent(type(like), like.spaces, like.given_settings, self._seed, advise=False)
        frames, random = StatefulPolicy(agent, critics=True).frames, Random(self._seed, "logged")
        size = int(np.clip(_AT_ONCE_BYTES // (frames * storage.row_bytes), 2, 4096))
        buffer = ObsBuffer(storage, (size,), BatchSpec(1.0, frames, pointed_set=agent.spaces.pointed_set))
        for start in range(0, storage.stop, size):
            rows = np.arange(start, start + size).clip(max=storage.stop - 1)
            buffer.gather(torch.from_numpy(storage.previous(rows)))
            with evaluating(agent), torch.random.fork_rng(devices=[]):
                for name, value in getattr(agent.act(buffer.record(), random, False), "extras", {}).items():
                    storage.columns[f"extras/{name}"][rows] = value.numpy()


def refuse_for_teams(config: Config) -> None:
    for name in ("data", "teacher"):
        if getattr(config.run, name) is not None:
            raise SettingError(
                f"{name} cannot apply to several agents, since it says nothing of who acts. Leave it out, or wrap one "
                "agent's part as a Gymnasium environment."
            )
