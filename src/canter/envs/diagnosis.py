"""What is wrong, slow or unusual about an environment, found by playing it at random for a few seconds."""

import math
import time
import traceback
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.core.arrays import Array
from canter.core.errors import CanterError, CanterWarning
from canter.core.spaces import Spaces, sets_of
from canter.envs.contract import SecondCopyError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.random_actions import random_parts
from canter.envs.stepping.envs import Envs, open_envs
from canter.envs.stepping.stepper import in_group
from canter.envs.stepping.time_step import TimeStep
from canter.envs.watches import SetWatch, StackWatch

_SLOW_STEPS_PER_SECOND = 2_000  # Below this a step costs several times more than a message to a worker.

_TRIED_COPIES = 11  # Hardly the size of any other axis.


@dataclass
class Scale:
    """The values seen of one leaf or of the reward, over all its elements."""

    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    std: float = 0.0
    count: int = 0

    def add(self, values: Array) -> None:
        values = values.astype(np.float64)
        share, gap = values.size / (self.count + values.size), float(values.mean()) - self.mean
        self.std = math.sqrt((1 - share) * self.std**2 + share * float(values.var()) + share * (1 - share) * gap**2)
        self.mean += share * gap
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self.count += values.size


@dataclass(frozen=True)
class GroupSpaces:
    """Agents that would share a policy, and their spaces."""

    agents: tuple[str, ...]
    spaces: Spaces


@dataclass
class Diagnosis:
    """Whatever a fault kept from being measured is None or empty."""

    name: str
    spaces: Spaces | None = None  # Of a lone agent.
    groups: dict[str, GroupSpaces] = field(default_factory=dict)  # Of several, by name.
    faults: list[str] = field(default_factory=list)  # Each would stop a run; with its remedy.
    warnings: list[str] = field(default_factory=list)  # Each would not; with its remedy.
    legal_share: float | None = None  # Of a mask's flags, on average.
    scales: dict[str, Scale] = field(default_factory=dict)  # By leaf; with several agents, by "group/leaf".
    reward: Scale | None = None
    seeding_repeats: bool | None = None  # Not tried on an instance.
    resumes_exactly: bool | None = None
    compiles: bool | None = None  # Of a tensor environment. If not, a warning says why and where.
    steps: int = 0
    steps_per_second: float | None = None
    returns: list[float] = field(default_factory=list)  # Of a random policy's finished episodes.
    totals: dict[str, list[float]] = field(default_factory=dict)  # Of each cost and each part of the reward, in those.
    lengths: list[int] = field(default_factory=list)
    terminations: int = 0  # The other finished episodes were truncated.

    @property
    def all_spaces(self) -> dict[str, Spaces]:
        """The spaces of each group, by the prefix of its keys in `scales`. A lone agent's prefix is empty."""
        return {"": self.spaces} if self.spaces else {f"{name}/": each.spaces for name, each in self.groups.items()}

    @property
    def episodes_end(self) -> bool:
        return bool(self.returns)

    @property
    def random_return(self) -> float | None:
        return sum(self.returns) / len(self.returns) if self.returns else None


def diagnose(factory: EnvFactory, options: EnvOptions, *, seconds: float = 3.0, episodes: int = 100) -> Diagnosis:
    """Play until either limit, then replay the last episode on a new copy. Faults are reported, not raised."""
    diagnosis = Diagnosis(factory.name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CanterWarning)
        try:
            _examine(factory, options, diagnosis, seconds, episodes)
        except CanterError as fault:
            diagnosis.faults.append(str(fault))
        except Exception as error:
            diagnosis.faults.append(
                "The environment raised an exception:\n" + "".join(traceback.format_exception(error))
            )
    diagnosis.warnings[:0] = dict.fromkeys(str(warning.message) for warning in caught)
    return diagnosis


def _examine(factory: EnvFactory, options: EnvOptions, diagnosis: Diagnosis, seconds: float, episodes: int) -> None:
    with open_envs(factory, options, count=1, seed=0) as envs, _compiling(envs, factory, options, diagnosis):
        diagnosis.groups = {group.name: GroupSpaces(group.agents, group.codec.spaces) for group in envs.env_info.team}
        diagnosis.spaces = None if diagnosis.groups else envs.codec.spaces
        diagnosis.seeding_repeats = None if factory.is_instance else envs.fingerprint is not None
        _play_at_random(envs, diagnosis, seconds, episodes)
        state = envs.state_dict()
        diagnosis.warnings += _advice(diagnosis)
        has_second = factory.is_instance or _allows_second_copy(factory, diagnosis)
    diagnosis.resumes_exactly = False
    if diagnosis.seeding_repeats:
        try:
            copy = open_envs(factory, options, count=1, seed=0)
        except Exception:
            if has_second:
                raise
            diagnosis.resumes_exactly = None  # It allows one copy for as long as the process lives.
            return
        with copy:
            diagnosis.resumes_exactly = copy.load_state_dict(state) and not copy.doubt
        if copy.inexact_reason:
            diagnosis.warnings.append(
                f"A resumed run would not be exact: {copy.inexact_reason}. "
                "Let reset() set all state anew, and draw all randomness from self.np_random."
            )


def _compiling(
    envs: Envs, factory: EnvFactory, options: EnvOptions, diagnosis: Diagnosis
) -> AbstractContextManager[Any]:
    """Tries a tensor environment with several copies, since one hides mistakes of shape. Gives what compiles it."""
    if envs.stepper.get_state() is None:
        return nullcontext()
    from canter.accel import Accelerator

    with open_envs(factory, options, count=_TRIED_COPIES, seed=0) as several, Accelerator() as accelerator:
        _play_at_random(several, Diagnosis("", envs.codec.spaces), seconds=1, episodes=_TRIED_COPIES)
        _play_at_random(envs, Diagnosis("", envs.codec.spaces), seconds=0, episodes=0)  # Or compiling would be timed.
    diagnosis.compiles = not accelerator.fallbacks
    if left := [name for first in accelerator.programs[:1] for name in (*first.global_draws, *first.left_to_pytorch)]:
        diagnosis.warnings.append(
            f"It leaves {', '.join(left)} to PyTorch, so its steps cannot be joined into one call. For speed, draw "
            "from `random`, and write other operations in terms of simpler ones."
        )
    return accelerator


def _allows_second_copy(factory: EnvFactory, diagnosis: Diagnosis) -> bool:
    try:
        factory.make(1).close()
    except SecondCopyError as error:
        diagnosis.warnings.append(str(error))
        return False
    return True


def _play_at_random(envs: Envs, diagnosis: Diagnosis, seconds: float, episodes: int) -> None:
    time_step, generator = envs.time_step, np.random.default_rng(0)
    groups = list(zip(diagnosis.all_spaces.items(), time_step.by_group, strict=True))
    returns, lengths = np.zeros(envs.count), np.zeros(envs.count, int)
    legal, stepping_seconds = Scale(), 0.0
    deadline = time.perf_counter() + seconds
    envs.reset()
    stacks, sets = StackWatch(groups[0][1].obs), SetWatch(envs.codec.spaces.leaves, groups[0][1].obs)
    totals = {name: np.zeros(envs.count) for name in time_step.channels}
    midway = False  # Stopping in the middle of an episode leaves something to replay.
    while not diagnosis.steps or (
        time.perf_counter() < deadline and not (len(diagnosis.returns) >= episodes and midway)
    ):
        parts: dict[str, Array] = {}
        for number, ((prefix, spaces), own) in enumerate(groups):
            _add_scales(own, spaces, prefix, diagnosis, legal)
            masks = [own.legal(envs.groups[number].codec, row) for row in range(len(own.first))]
            drawn = [random_parts(spaces, generator, mask) for mask in masks]
            stacked = {part.name: np.concatenate([one[part.name] for one in drawn]) for part in spaces.parts}
            parts |= in_group(stacked, number) if diagnosis.groups else stacked

        stacks.before_step()
        began = time.perf_counter()
        envs.step(parts)
        stepping_seconds += time.perf_counter() - began
        if not time_step.first[0]:
            stacks.after_step()
            sets.after_step()
        for _, own in groups:  # Each agent's reward, since a team's sum is 0 in a zero-sum game.
            if not own.first.all():
                diagnosis.reward = diagnosis.reward or Scale()
                diagnosis.reward.add(own.reward[~own.first])
        returns += time_step.reward
        lengths += ~time_step.first
        for name, total in totals.items():
            total += time_step.channels[name]
            diagnosis.totals.setdefault(name, []).extend(total[envs.ended].tolist())
            total[envs.ended] = 0
        for index in envs.ended:
            diagnosis.returns.append(float(returns[index]))
            diagnosis.lengths.append(int(lengths[index]))
            diagnosis.terminations += bool(time_step.terminated[index])
            returns[index] = lengths[index] = 0
        began = time.perf_counter()
        envs.restart()
        stepping_seconds += time.perf_counter() - began
        midway = 2 * lengths.max() + 1 >= min(diagnosis.lengths, default=0)
        diagnosis.steps += envs.taken
        diagnosis.steps_per_second = diagnosis.steps / stepping_seconds
    diagnosis.warnings += stacks.notices() + sets.notices()


def _add_scales(time_step: TimeStep, spaces: Spaces, prefix: str, diagnosis: Diagnosis, legal: Scale) -> None:
    rows = np.arange(len(time_step.first)) if time_step.asked is None else np.flatnonzero(time_step.asked)
    if not len(rows):
        return
    seen, sets = {name: values[rows] for name, values in time_step.obs.items()}, sets_of(spaces.leaves)
    for leaf in spaces.leaves:
        values = seen[leaf.name]
        if leaf.present or (leaf.of_set and leaf.role == "value"):
            values = values[seen[leaf.present] != 0 if leaf.present else sets[leaf.of_set].presence(seen)]
        if values.size and not leaf.links and leaf.role != "text":
            diagnosis.scales.setdefault(prefix + leaf.name, Scale()).add(values)
    if time_step.mask is not None:
        legal.add(time_step.mask[rows])
        diagnosis.legal_share = legal.mean


def _advice(diagnosis: Diagnosis) -> list[str]:
    advice = []
    if diagnosis.seeding_repeats is False:
        advice.append(
            "The same seed gave two different first observations, so runs will neither repeat nor resume exactly. "
            "Call super().reset(seed=seed), and draw all randomness from self.np_random."
        )
    if not diagnosis.episodes_end:
        advice.append(
            f"No episode ended in {diagnosis.steps:,} random steps. If episodes can go on for ever, there are no "
            "returns to report and evaluation is capped: add a time limit, as with gymnasium.wrappers.TimeLimit."
        )
    if not all(spaces.bounded for spaces in diagnosis.all_spaces.values()):
        advice.append(
            "Some actions have no bounds, so agents that squash their actions, such as SAC, refuse the environment. "
            "Give the action space finite bounds."
        )
    if diagnosis.reward and diagnosis.reward.low == diagnosis.reward.high == 0:
        advice.append(
            f"All {diagnosis.steps:,} random steps had reward 0, so learning may be slow to start. "
            "Consider a reward for progress, or easier first episodes."
        )
    if (
        diagnosis.compiles is None
        and diagnosis.steps_per_second
        and diagnosis.steps_per_second < _SLOW_STEPS_PER_SECOND
    ):
        advice.append(
            f"At {diagnosis.steps_per_second:,.0f} steps a second the environment may take most of a run's time. "
            "Step several copies at once with num_envs and env_workers."
        )
    return advice
