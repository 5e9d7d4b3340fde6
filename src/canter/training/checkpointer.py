"""All that a checkpoint holds of a run, and the writing of checkpoints and policies.

A checkpoint's state is one tree. Its keys never change, although some are the former names of their parts:

    step, done_at        The clock, and the step at which each periodic task was last done.
    latest_score         The step and the return of the latest evaluation, for `stop_at_return`.
    config               A copy of config.toml, against which a resume is checked.
    best_return          The best evaluation so far. `best_policy` has the bytes of its policy file.
    limits, best_excess  With `cost_limit`: the prices and their controllers, and how far the best policy is over it.
    agent                The whole `state_dict`, with optimisers and targets.
    attributes           What a user's agent holds beside that. `functions` has the same for their reward functions.
    collector            Each stream's memory and unfinished episode, and the episodes that await a late reward.
    updater              The counts of updates, the replay's and the transforms' states, and any `warm_start`.
    teacher, phases      The memory of each copy of a teacher, and the length of a warm start's phases.
    other_groups         With several policies: the keys from `agent` to here, for each group but the first.
    world                The source: what brings each environment back to mid-episode.
    tally                `MetricMeans`: the metrics that are not yet logged, and the recent returns.
    logs                 Where a resume cuts the logs.
    callbacks            Each one's `state` and other attributes, and which of them called the environments.
    torch_generator      PyTorch's on the run's device. `global_generators` has Python's, NumPy's and the CPU's.
    compiling            For each thread and method: the numbers that became inputs, or why it runs eagerly.
    lap                  With `asynchronous`: the acting snapshot, and the sync period that awaits the learner.
    followers            Under torchrun: each further rank's own state and rows.
    stopped_short_of     In a seed batch, if a callback stopped this run: its last step at the time.

Format 1 lacks `latest_score`, `attributes`, `global_generators` and `compiling`. The rows of experience are saved
beside the tree, by runs/checkpoints.py.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from canter.accel.engine import Engine
from canter.agents.agent import Agent
from canter.core.errors import DivergedError, FormatError
from canter.core.limits import column_of
from canter.envs.late_reward import ScoringError
from canter.experience.storage import Storage
from canter.policies.policy import Policy
from canter.policies.recorded import recent_observations, save_recorded
from canter.policies.sharing import describe_for_sharing, layers_of
from canter.policies.verification import stand_in
from canter.policies.weights import learned_weights
from canter.runs.checkpoints import Checkpoints
from canter.runs.config import Config
from canter.runs.folder import Ledger, RunFolder
from canter.runs.logs import RunLog
from canter.runs.policy_file import PolicyFile, StoredGroup
from canter.runs.settings import CHANGEABLE
from canter.training.agent_group import AgentGroup, only_agent
from canter.training.callbacks import Callbacks
from canter.training.clock import Clock
from canter.training.evaluator import Evaluations
from canter.training.execution.inline import Execution
from canter.training.limits import CostLimits
from canter.training.progress import MetricMeans
from canter.training.sources.source import SOURCE_KEY, Source


@dataclass(frozen=True)
class RunParts:
    """The parts of a run that have a state."""

    config: Config
    callbacks: Callbacks
    clock: Clock
    engine: Engine
    execution: Execution
    evaluations: Evaluations
    means: MetricMeans
    policy: Policy  # Acts with the agents' current weights.
    limits: CostLimits | None

    @property
    def source(self) -> Source:
        return self.execution.source

    @property
    def groups(self) -> list[AgentGroup]:
        return self.execution.groups

    @property
    def agents(self) -> dict[str, Agent]:
        return {group.spec.name: group.agent for group in self.groups}

    @property
    def agent(self) -> Agent:
        return only_agent(self.agents)

    @property
    def storages(self) -> list[Storage]:
        """Of the run's own steps. An offline run's is empty."""
        return [group.collector.storage for group in self.groups]

    @property
    def updates(self) -> int:
        return sum(group.updater.updates for group in self.groups)

    @property
    def seats(self) -> list[str]:
        """The agents of a team. A Gymnasium environment has none."""
        return [agent for group in self.source.groups for agent in group.agents]

    @property
    def episode_columns(self) -> list[str]:
        """Those that follow an episode's step, return and length in the log."""
        return [*(f"return/{agent}" for agent in self.seats), *map(column_of, self.source.time_step.channels)]

    def state_dict(self) -> dict[str, Any]:
        return self.execution.state_dict() | {
            "tally": self.means.state_dict(),
            "callbacks": self.callbacks.state_dict(),
            "best_return": self.evaluations.best_return,
            **(
                {"limits": self.limits.state_dict(), "best_excess": self.evaluations.best_excess} if self.limits else {}
            ),
            **self.clock.state_dict(),
            **self.engine.generators.state_dict(),
            "compiling": self.engine.state_dict(),
            SOURCE_KEY: self.source.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Not the source or the global generators, which a finished run does without."""
        self.clock.load_state_dict(state)
        self.execution.load_state_dict(state)
        self.means.load_state_dict(state["tally"])
        self.evaluations.best_return = state["best_return"]
        if self.limits:
            self.limits.load_state_dict(state["limits"])
            self.evaluations.best_excess = state["best_excess"]
        self.callbacks.load_state_dict(state["callbacks"])
        if not self.config.run.allow_code_change:  # Edited code gets a new chance to compile.
            self.engine.load_state_dict(state.get("compiling", []))


def describe_policy(config: Config, agents: Sequence[Agent]) -> PolicyFile:
    """All that the run's policy files will say, but for their weights. Takes the agents as they were built."""
    stand_ins = {stand_in(agent, config.agent) for agent in agents}
    return describe_for_sharing(config, (stand_ins.pop() or "") if len(stand_ins) == 1 else "")


class Checkpointer:
    def __init__(
        self,
        parts: RunParts,
        folder: RunFolder,
        checkpoints: Checkpoints,
        logs: RunLog,
        described: PolicyFile,
        describe_run: Callable[[], dict[str, Any]],
    ) -> None:
        """`describe_run` gives the copy of config.toml that goes into each checkpoint."""
        self._parts, self._folder, self._checkpoints, self._logs = parts, folder, checkpoints, logs
        self._described, self._describe_run = described, describe_run
        whole = {name: value for name, value in parts.config.split().stored.items() if name not in described.withheld}
        self.policies = SavedPolicies(folder, whole)
        self.saved_at = time.monotonic()

    def save(self) -> None:
        """Saves the run and, unless it is about to be wrapped up, its policy: a final policy marks a finished run."""
        parts, clock = self._parts, self._parts.clock
        parts.evaluations.catch_up()  # Their weights are in no checkpoint.
        clock.done_at["checkpoint"] = clock.step
        state = parts.state_dict() | {"logs": self._logs.state_dict()}
        self.refuse_broken_weights()
        state |= {"config": self._describe_run(), "best_policy": self.policies.best}
        self._checkpoints.save(clock.step, state, *parts.storages)
        if not clock.is_complete:
            self.save_policy()
        self.saved_at = time.monotonic()

    @contextmanager
    def saving_if_scoring_fails(self) -> Iterator[None]:
        """If `late_reward` raises, the run is saved with that episode pending, for a mended function to score."""
        try:
            yield
        except ScoringError:
            self.save()
            raise

    def save_policy(self, *, kept: bool = False) -> None:
        policy, folder = self.current_policy(), self._folder
        if not kept:
            save_recorded(folder, [recent_observations(group.agent, group.storage) for group in self._parts.groups])
        self.policies.write(policy, folder.kept_policy_path(policy.step) if kept else folder.policy_path)

    def save_best(self, policy: PolicyFile) -> None:
        self.policies.write(policy, self._folder.best_policy_path)

    def current_policy(self) -> PolicyFile:
        """With a copy of the weights."""
        parts = self._parts
        self.refuse_broken_weights()
        groups = [
            StoredGroup(
                spaces=group.spec.codec.to_json(),
                weights={name: array.copy() for name, array in learned_weights(group.agent).items()},
                name=group.spec.name,
                agents=group.spec.agents,
                identity=group.spec.identity,
            )
            for group in parts.groups
        ]
        return replace(self._described, layers=layers_of(parts.config)).holding(groups, parts.clock.step)

    def refuse_broken_weights(self) -> None:
        """A gradient can be NaN while its loss is still finite, and must not replace a good checkpoint."""
        step = self._parts.clock.step
        for name, weight in (each for group in self._parts.groups for each in group.agent.named_parameters()):
            if not weight.isfinite().all():
                raise DivergedError(
                    f"The run stopped because {name} was no longer finite at step {step:,}. The last checkpoint is "
                    "as it was. Lower lr, or look for a square root or a log of zero in your own equations.",
                    step,
                )


class SavedPolicies:
    """Writes a run's policy files, and never replaces or deletes one that the user put there."""

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings, self._ledger = folder, settings, Ledger(folder.ledger_path)
        self.best: np.ndarray | None = None  # The bytes of the best policy's file, for checkpoints.

    def write(self, policy: PolicyFile, path: Path) -> None:
        with self._ledger.replacing(path) as temporary:
            policy.write(temporary)
            if path == self._folder.best_policy_path:
                self.best = np.fromfile(temporary, np.uint8)

    def rewind(self, state: Mapping[str, Any] | None) -> None:
        """Leaves the best and the kept policies as they were at a checkpoint, or at the start."""
        step, self.best = (0, None) if state is None else (state["step"], state["best_policy"])
        if self._ledger.is_empty:
            for path in list(self._recognize(step)):
                self._ledger.adopt(path)
        for kept_at, path in self._folder.kept_policies().items():
            if kept_at > step:
                self._ledger.remove(path)
        if self.best is None:
            self._ledger.remove(self._folder.best_policy_path)
        else:
            with self._ledger.replacing(self._folder.best_policy_path) as temporary:
                self.best.tofile(temporary)

    def _recognize(self, step: int) -> Iterator[Path]:
        """The files that this run would have written. Format 1 has no ledger, and a copy may lack its hidden files."""
        final, best = self._folder.policy_path, self._folder.best_policy_path
        if (policy := self._read_own(final)) and policy.step in Checkpoints(self._folder.checkpoints_path).steps():
            yield final
        if (policy := self._read_own(best)) and policy.step > step:
            yield best
        for kept_at, path in self._folder.kept_policies().items():
            policy = self._read_own(path) if kept_at > step else None
            if policy and policy.step == kept_at and policy.settings.get("keep_policy_every_steps"):
                yield path

    def _read_own(self, path: Path) -> PolicyFile | None:
        """None unless it is a policy with this run's settings."""
        with suppress(FormatError):
            policy = PolicyFile.read(path)
            fixed = {name for name in self._settings.keys() & policy.settings.keys() if name not in CHANGEABLE}
            if all(self._settings[name] == policy.settings[name] for name in fixed - {"env_kwargs"}):
                return policy
        return None
