"""A trained agent as a function from raw observations to valid actions; with several agents, one for each seat."""

import copy
from collections.abc import Hashable, Iterator, KeysView, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from gymnasium import Space

from canter.accel import Accelerator
from canter.agents.agent import Agent
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.arrays import Array
from canter.core.errors import CanterError, EnvError, suggestion
from canter.core.random import Random
from canter.core.seeds import derive_seed
from canter.core.spaces import ActionPart
from canter.envs.codec.actions import action_tree
from canter.envs.codec.codec import Codec
from canter.envs.codec.spaces import describe_part
from canter.envs.contract import as_numbers
from canter.envs.teams.groups import GroupSpec
from canter.envs.teams.team import AgentId, name_some
from canter.policies.batches import split_batch
from canter.policies.call_arrays import CallArrays
from canter.policies.frozen import FrozenPolicy
from canter.policies.inspection import Features, inspect_agent
from canter.policies.sharing import PolicyOrigin
from canter.policies.steps import CompileMode, PolicySteps, inputs_of
from canter.policies.weights import resized
from canter.state.tracked import device_of, own_variables


class Policy:
    """Call `reset()` at each episode's start, and then the policy itself with each observation.

    It follows one episode, or one batch of them, at a time. `copy.copy` gives another that shares its weights,
    and its noise until `reset(seed=...)`. Keys in `critic_only` or `drop_keys` may be left out of an observation.
    """

    origin = PolicyOrigin()

    def __init__(
        self,
        agent: Agent,
        codec: Codec,
        *,
        recorded: Mapping[str, Array] | None = None,
        sample: bool = False,
        seed: int = 0,
        compile: CompileMode = "auto",
    ) -> None:
        self.agent, self.codec, self.sample = agent, codec, sample
        self.recorded = dict(recorded or {})  # A few encoded observations from training, to check exports with.
        self._device = device_of(agent)
        self._sees_all = agent.spaces.policy_leaves == agent.spaces.leaves  # Else its critics cannot be run.
        self.stateful = StatefulPolicy(agent, critics=self._sees_all).to(self._device)
        self.fixed: dict[str, int] = {}  # Leaves that never change, such as the identity of a seat.
        self.observed = [field for field in codec.fields if not field.leaf.critic_only]
        self._random = Random(seed, "policy", self._device)
        self._memory: dict[str, Array] | None = None  # None until the first call says how many streams there are.
        self.may_compile = compile != "off" and self._device.type == "cpu"
        self._steps = PolicySteps(self.stateful, codec, self._device, compile)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def masked(self) -> bool:
        """Whether it was trained with action masks, and so needs one with each observation."""
        return self.codec.masked

    @property
    def ignores_masks(self) -> bool:
        """Whether it was trained with `masks=False`, so that an evaluation gives it none."""
        return not self.origin.masks

    def __getitem__(self, agent: Hashable) -> "Policy":
        """With several agents, the policy of one of them."""
        raise CanterError(f"This policy plays one agent, so it has no seat {agent!r}. Call it with an observation.")

    @property
    def networks(self) -> list[Agent]:
        """The agent of each group, or in an environment with one agent a list of that one."""
        return [self.agent]

    def sampling_clone(self) -> "Policy":
        """An independent policy with a copy of the present weights, which draws its actions."""
        twin = policy_of([GroupSpec(self.codec)], [self.agent.clone()], origin=self.origin, sample=True)
        return twin.with_fixed(self.fixed)

    def with_capacities(self, capacities: Mapping[str, int]) -> "Policy":
        """The same policy, with room for other numbers of entities. If any differs, the weights are copied."""
        if (codec := self.codec.with_capacities(capacities)) == self.codec:
            return self
        agent = resized(self.agent, codec.spaces).to(self._device)
        twin = Policy(agent, codec, sample=self.sample, compile=self._steps.mode)
        twin.origin, twin._random = self.origin, self._random
        return twin.with_fixed(self.fixed)

    def with_fixed(self, fixed: Mapping[str, int]) -> "Policy":
        """A copy that supplies these leaves itself, as constants."""
        twin = copy.copy(self)
        twin.fixed, twin.observed = dict(fixed), [field for field in self.observed if field.leaf.name not in fixed]
        return twin

    def reset(self, rows: Sequence[int] | Array | None = None, *, seed: int | None = None) -> None:
        """Clears the memory: all of it, or that of these rows of a batch. `seed` restarts the noise for sampling."""
        if seed is not None:
            self._random = Random(seed, "policy", self._device)
        if rows is None:
            self._memory = None
        elif self._memory:
            arrays, chosen = self.memory, np.asarray(rows)
            try:
                for array in arrays.values():
                    array[chosen if chosen.size else []] = 0
            except IndexError as error:
                raise CanterError(f"Cannot reset those rows: {error}. Give their numbers, or a flag each.") from None
            self.memory = arrays

    def __call__(self, obs: Any, mask: Any = None, *, sample: bool | None = None) -> Any:
        """The action for one observation: the best known, or with `sample` one drawn as in training."""
        return self._act((obs,), (mask,), sample)[0]

    def batch(self, observations: Any, masks: Any = None, *, sample: bool | None = None) -> Any:
        """Actions for a sequence of observations, or for a dict or tuple of arrays as vector environments give.

        Each row has a memory of its own. The result is an array, or a list if actions are nested.
        """
        actions = self._act(*split_batch(observations, masks, self.codec, self.observed), sample)
        return actions if isinstance(actions[0], dict | tuple) else np.array(actions)

    def inspect(self, obs: Any, mask: Any = None, *, features: Features = False) -> dict[str, Any]:
        """What lies behind the next action, such as `probabilities`, `q` and `value`. The memory stays as it is.

        Values are in the environment's units of reward, and an illegal action's is minus infinity. `features=True`
        adds `features`, the output of the acting network's body. Layers' names, as `["q.head"]`, add their outputs.
        `mean` and `std` are of the Gaussian behind continuous actions, before any tanh. Bounds count as -1 and 1.
        There is no `value` if the critic needs `critic_only` keys.
        """
        try:
            found = self._inspect([obs], [mask], features)
        except EnvError as error:
            error.add_note("For several observations at once, call inspect_batch.")
            raise
        return {name: float(x[0]) if name == "value" and x.ndim == 1 else x[0, ...] for name, x in found.items()}

    def inspect_batch(self, observations: Any, masks: Any = None, *, features: Features = False) -> dict[str, Array]:
        """As `inspect`, for the observations that `batch` takes. Each array has a row for each of them.

        With memory, the rows are the streams that `batch` has been following, or after `reset()` as many new episodes.
        """
        return self._inspect(*split_batch(observations, masks, self.codec, self.observed), features)

    def _inspect(self, rows: Sequence[Any], masks: Sequence[Any], features: Features) -> dict[str, Array]:
        arrays = self._steps.new_arrays(len(rows), self._takes_masks(masks))
        self._write(arrays, rows, masks)
        obs = self.stateful.observe(*inputs_of(arrays, self._device))
        return inspect_agent(self.agent, obs, features, with_critics=self._sees_all)

    @property
    def memory(self) -> dict[str, Array]:
        """A copy of all that the policy remembers, as arrays [rows, ...]. Assign it back to carry on from there."""
        return {name: value.copy() for name, value in (self._memory or self._steps.initial_memory(1)).items()}

    @memory.setter
    def memory(self, arrays: Mapping[str, Any]) -> None:
        given = {name: as_numbers(value, f"the memory {name!r}") for name, value in arrays.items()}
        blank = self._steps.initial_memory(max((len(array) for array in given.values() if array.ndim), default=1))
        expected, found = ({name: tuple(each[name].shape) for name in each} for each in (blank, given))
        if expected != found:
            raise CanterError(f"This policy's memory has the shapes {expected}, not {found}. Use its own `memory`.")
        self._memory = {name: given[name].astype(like.dtype) for name, like in blank.items()}

    def check_fit(self, space: Space[Any]) -> None:
        """Refuses an action space that is not the one that the policy was trained with."""
        if not self.can_act_in([field.part for field in action_tree(space).fields()]):
            was = "; ".join(map(describe_part, self.codec.spaces.parts))
            raise EnvError(
                f"The policy's actions ({was}) are not those of this environment ({space}). "
                "Give the environment, arguments and wrappers that it was trained with."
            )
        if reason := why_unnumbered(self.codec):
            raise EnvError(f"The policy cannot play this environment: {reason}.")

    def can_act_in(self, parts: Sequence[ActionPart]) -> bool:
        """Whether these are its action parts. One trained on data alone may know only some of their values."""
        own = self.codec.spaces.parts
        if self.codec.points_to and len(parts) == 1 and parts[0].sizes:  # Its values are as many as its entities.
            return own == (replace(parts[0], sizes=own[0].sizes),)
        if self.origin.is_data and len(own) == len(parts):
            return all(map(_lies_within, own, parts))
        return own == tuple(parts)

    def _act(self, rows: Sequence[Any], masks: Sequence[Any], sample: bool | None) -> list[Any]:
        has_mask, greedy = self._takes_masks(masks), not (self.sample if sample is None else sample)
        arrays, run, lock = self._steps.choose((len(rows), has_mask, greedy))
        with lock:
            self._write(arrays, rows, masks)
            with own_variables(self.agent):
                run(self._random)
            self._memory = {name: each.copy() for name, each in arrays.next_memory.items()}
            return list(map(arrays.decode, range(len(rows))))

    def _takes_masks(self, masks: Sequence[Any]) -> bool:
        return self.codec.masked or any(each is not None for each in masks)

    def _write(self, arrays: CallArrays, rows: Sequence[Any], masks: Sequence[Any]) -> None:
        arrays.write(self.observed, rows, masks)
        for name, value in self.fixed.items():
            arrays.leaves[name].fill(value)
        if arrays.memory:
            memory = self._memory or self._steps.initial_memory(len(rows))
            if (streams := len(next(iter(memory.values())))) != len(rows):
                raise CanterError(
                    f"The policy remembers {streams} streams, and was given {len(rows)}. Call reset() first."
                )
            arrays.remember(memory)


def freeze(policy: Policy, accelerator: Accelerator) -> FrozenPolicy | None:
    """The greedy policy with its present weights, as machine code that a worker without PyTorch can run.

    None if it cannot be compiled whole, draws random numbers or changes the agent.
    """
    bound = policy._steps.bound((1, policy.masked, True))
    addresses = [array.ctypes.data for array in bound.in_engine.arrays.in_order()]
    with bound.in_engine.lock, own_variables(policy.agent):
        call = accelerator.detach(bound.step, bound.relay, may_write=addresses)
    return None if call is None else FrozenPolicy(policy.codec, call, addresses, policy._steps.initial_memory(1))


def _lies_within(inner: ActionPart, outer: ActionPart) -> bool:
    if (inner.name, inner.kind, inner.shape) != (outer.name, outer.kind, outer.shape):
        return False
    (low, high), (least, most) = (
        (each.low, each.high) if each.kind == "number" else (each.starts, np.add(each.starts, each.sizes))
        for each in (inner, outer)
    )
    return bool(np.greater_equal(low, least).all() and np.less_equal(high, most).all())


def why_unnumbered(codec: Codec) -> str | None:
    """Why actions that were logged as text cannot be turned into an environment's numbers, or None if they can."""
    for field in codec.action.fields():
        if field.labels:
            return (
                f"its {field.part.name} is one of the texts {list(field.labels)}, and nothing says how the environment "
                'numbers those. List them in that order when it is trained, as columns={"categories": {column: [...]}}'
            )
    return None


class SeatError(CanterError, KeyError, AttributeError):
    """It is also a KeyError and an AttributeError, as `dict(policy)` and `hasattr` expect."""

    __str__ = Exception.__str__  # A KeyError would put the message in quotes.


class TeamPolicy(Policy):
    """`policy[agent]` is one seat's, with a memory of its own, and `dict(policy)` has them all.

    If all seats share one network that does not see their identity, it can also be used as any other policy is.
    """

    def __init__(self, shared: Sequence[tuple[GroupSpec, Policy]], seed: int = 0) -> None:
        if len(shared) == 1:
            vars(self).update(vars(shared[0][1]))
        self.origin, self._shared = shared[0][1].origin, shared
        self.groups = {group.name: group.agents for group, _ in shared}  # Who shares each network.
        self.interchangeable = len(shared) == 1 and not shared[0][0].identity
        self._seats = {
            agent: policy.with_fixed({group.identity: place} if group.identity else {})
            for group, policy in shared
            for place, agent in enumerate(group.agents)
        }
        self.reset(seed=seed)

    def __getitem__(self, agent: AgentId) -> Policy:
        if str(agent) not in self._seats:
            raise SeatError(
                f"The policy has no seat for the agent {agent!r}: it was trained for {name_some(self._seats)}."
                f"{suggestion(str(agent), self._seats)}"
            )
        return self._seats[str(agent)]

    @property
    def networks(self) -> list[Agent]:
        return [policy.agent for _, policy in self._shared]

    def sampling_clone(self) -> Policy:
        agents = [agent.clone() for agent in self.networks]
        return policy_of([group for group, _ in self._shared], agents, origin=self.origin, sample=True)

    def keys(self) -> KeysView[str]:
        return self._seats.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._seats)

    def __contains__(self, agent: AgentId) -> bool:
        return str(agent) in self._seats

    @property
    def sample(self) -> bool:
        return all(seat.sample for seat in self._seats.values())

    @sample.setter
    def sample(self, sample: bool) -> None:
        for seat in self._seats.values():
            seat.sample = sample

    def reset(self, rows: Sequence[int] | Array | None = None, *, seed: int | None = None) -> None:
        """Resets every seat. Each gets noise of its own from `seed`."""
        for place, seat in enumerate(self._seats.values()):
            seat.reset(rows, seed=None if seed is None else derive_seed(seed, "seat", place))
        if self.interchangeable:
            super().reset(rows, seed=seed)

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._seats = {agent: copy.copy(seat) for agent, seat in self._seats.items()}
        return twin

    def __getattr__(self, name: str) -> Any:
        """With several groups there is no one `agent`, `codec` or memory."""
        if name.startswith("__") or len(vars(self).get("groups", ())) < 2:
            raise AttributeError(f"The policy has no attribute {name!r}.")
        raise self._choose_a_seat()

    def _write(self, arrays: CallArrays, rows: Sequence[Any], masks: Sequence[Any]) -> None:
        if not self.interchangeable:
            raise self._choose_a_seat()
        super()._write(arrays, rows, masks)

    def _choose_a_seat(self) -> SeatError:
        return SeatError(
            f"This policy acts differently for each of {name_some(self._seats)}. Take one seat's, as "
            f"policy[{next(iter(self._seats))!r}] in Python or with --agent on the command line."
        )


def policy_of(
    groups: Sequence[GroupSpec],
    agents: Sequence[Agent],
    recorded: Sequence[Mapping[str, Array]] | None = None,
    *,
    origin: PolicyOrigin = Policy.origin,
    sample: bool = False,
    seed: int = 0,
    compile: CompileMode = "auto",
) -> Policy:
    """A policy from an agent, and perhaps some recorded observations, for each group. A team's is a `TeamPolicy`."""
    shared = [
        (group, Policy(agent, group.codec, recorded=seen, sample=sample, seed=seed, compile=compile))
        for group, agent, seen in zip(groups, agents, recorded or [{}] * len(groups), strict=True)
    ]
    for _, policy in shared:
        policy.origin = origin
    return TeamPolicy(shared, seed) if groups[0].agents else shared[0][1]
