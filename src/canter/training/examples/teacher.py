"""Asks a teacher what it would do in each stream, and lets it take some of the steps.

The agent is cloned from its answers in every state, also those that the agent led to (DAgger, Ross et al. 2011).
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.errors import CanterError, EnvError, RunError, SettingError
from canter.core.seeds import derive_generator
from canter.envs.codec.codec import Codec
from canter.envs.codec.spaces import describe_part
from canter.envs.factory import parameters
from canter.envs.stepping.time_step import TimeStep
from canter.evaluation.seating import Predictor, as_policy
from canter.policies.loading import load
from canter.policies.policy import Policy, why_unnumbered
from canter.runs.settings import RunSettings
from canter.training.companions import Companion
from canter.training.examples.phases import Phases


def open_teacher(run: RunSettings) -> Callable[..., Any]:
    """A copy that has a memory of its own. A policy gives its best action."""
    given = load(run.teacher) if isinstance(run.teacher, str) else run.teacher
    if isinstance(given, Policy):
        if reason := why_unnumbered(given.codec):
            raise SettingError(f"The teacher cannot act in this environment: {reason}.")
        (twin := copy.copy(given)).sample = False
        return twin
    try:
        return as_policy(given()) if isinstance(given, type) else _copy_of(as_policy(given))
    except CanterError:
        raise
    except Exception as error:
        raise SettingError(
            f"Each environment needs a teacher of its own, and making one failed with {error!r:.200}. Give an "
            "instance that can be copied, a class that takes no arguments, or a plain function."
        ) from error


def _copy_of(policy: Callable[..., Any]) -> Callable[..., Any]:
    return policy if isinstance(policy, Predictor) else copy.deepcopy(policy)


class Teacher:
    def __init__(self, run: RunSettings, phases: Phases, codec: Codec, time_step: TimeStep, agent: Agent) -> None:
        self._phases, self._codec, self._time_step, first = phases, codec, time_step, open_teacher(run)
        if isinstance(first, Policy) and not first.can_act_in(codec.spaces.parts):
            taught, others = ("; ".join(map(describe_part, each.spaces.parts)) for each in (first.codec, codec))
            raise SettingError(
                f"The teacher's actions ({taught}) are not those of this environment ({others}). Give it the wrappers "
                "that the teacher was trained with, or give a function that converts the teacher's actions."
            )
        if isinstance(first, Policy):
            room = first.codec.capacities
            first = first.with_capacities({x: max(n, room[x]) for x, n in codec.capacities.items() if x in room})
        self._copies: list[Any] = [
            copy.copy(first) if isinstance(first, Policy) else open_teacher(run) for _ in time_step.first
        ]
        self._takes_masks = "mask" in parameters(first) and not getattr(first, "ignores_masks", False)
        self._generator = derive_generator(run.seed, "teacher")
        self._has_memory = isinstance(first, Policy | Predictor)
        own = () if self._has_memory else self._copies
        self._companions = [Companion("the teacher", each, ["__call__", "reset"], [agent]) for each in own]

    def reset(self, streams: Sequence[int]) -> None:
        for stream in streams:
            if hasattr(teacher := self._copies[stream], "reset"):
                teacher.reset()

    def advise(self, step: int) -> tuple[dict[str, Array], Array] | None:
        """The parts of its actions, and the streams in which they are taken. None once it is no longer needed.

        It is asked in every stream, whoever acts, since it may have a memory.
        """
        if not self._phases.needs_teacher(step):
            return None
        actions = [self._action(stream, step) for stream in range(len(self._copies))]
        parts = {name: np.array([each[name] for each in actions]) for name in actions[0]}
        return parts, self._generator.random(len(actions)) < self._phases.teacher_share(step)

    def _action(self, stream: int, step: int) -> dict[str, Array]:
        mask = self._time_step.legal(self._codec, stream)
        obs, teacher = self._codec.observation(self._time_step.obs, stream, mask), self._copies[stream]
        try:
            action = teacher(obs, mask=mask.copy()) if self._takes_masks and mask is not None else teacher(obs)
        except Exception as error:
            raise RunError(
                f"The teacher raised {error!r:.300} at step {step:,}, in environment {stream}. It is called with one "
                "raw observation, less any drop_keys, and with `mask` if it has such a parameter."
            ) from error
        try:
            return self._codec.encode_action(action, mask)
        except EnvError as fault:
            raise RunError(f"The teacher acted illegally at step {step:,}, in environment {stream}: {fault}") from None

    def state_dict(self) -> dict[str, Any]:
        memories = [each.memory for each in self._copies] if self._has_memory else []
        own = [each.state_dict() for each in self._companions]
        return {"generator": self._generator.bit_generator.state, "memories": memories, "attributes": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]
        for teacher, memory in zip(self._copies, state["memories"], strict=False):
            teacher.memory = memory
        for companion, saved in zip(self._companions, state["attributes"], strict=False):
            companion.load_state_dict(saved)
