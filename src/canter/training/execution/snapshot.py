"""The copy of an agent that acts in an asynchronous run, while the agent itself learns in another thread."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.inspection import REGISTRIES
from canter.nets.optimizers import Optimizer
from canter.policies.weights import ACTING
from canter.state.code import names_set_by_libraries
from canter.state.outline import Outline, ReadSet
from canter.state.parts import FORWARD_HOOKS, attributes_of
from canter.state.restoring import carry_over
from canter.state.tracked import as_array, as_tensor, device_of, is_within_self, pack, tracked, unpack, weight_places


class Snapshot:
    """Is refreshed with all that acting needs of the agent: in place, since compiled code points to its tensors.

    What acting itself changes, such as a count of visits, goes back to the agent, unless learning changed it too.
    """

    def __init__(self, agent: Agent) -> None:
        self.agent, self._original = agent.clone(), agent
        self._has_users_code = bool(tracked(agent).code.definitions)
        reading = ReadSet(Outline({"self": agent}), ACTING)
        self._needed = reading.touched | reading.names_read(type(agent)) | names_set_by_libraries(type(agent))
        self._marks = _marks(self._outline(self.agent)) if self._has_users_code else {}  # As of the last refresh.
        self._held: list[Any] | None = None  # All attributes as of then, unless one can change in place.
        self._originals: list[torch.Tensor] = []  # Of the linked tensors, while those attributes stay.
        self._link()

    @torch.no_grad()
    def refresh(self) -> bool:
        """Gives whether more than the values of weights may have changed."""
        held, before = self._attributes(), self._held
        if has_changed := before is None or len(held) != len(before) or any(map(operator.is_not, held, before)):
            self._exchange()
            self._originals = [getattr(original, name) for _, original, name in self._links.values()]
        if self._links:
            torch._foreach_copy_([tensor for tensor, _, _ in self._links.values()], self._originals)
        return has_changed

    def _exchange(self) -> None:
        """Copies all but the values of weights: what acting changed to the agent, and the rest from it."""
        mine, theirs, device = self._outline(self.agent), self._outline(self._original), device_of(self.agent)
        my_marks, their_marks = _marks(mine), _marks(theirs)
        before = self._marks or my_marks
        learned = {place for place, mark in their_marks.items() if mark != before.get(place)}
        if acted := {place for place, mark in my_marks.items() if mark != before.get(place)} - learned:
            carry_over(mine, theirs, acted, device)
            their_marks = _marks(theirs := self._outline(self._original))
        if differing := [place for place, mark in their_marks.items() if mark != my_marks.get(place)]:
            carry_over(theirs, mine, differing, device)
        self._marks = their_marks if self._has_users_code else {}
        self._link()
        own = (theirs.values[place] for place in theirs.users if theirs.entries[place]["kind"] != "value")
        self._held = self._attributes() if all(isinstance(each, nn.Module | nn.Parameter) for each in own) else None

    def _link(self) -> None:
        """Pairs each of the copy's weights and buffers with the layer and the name that it has in the agent."""
        originals, left_out = dict(self._original.named_modules()), self._left_out(self.agent)
        layers = [
            (path, copy, originals.get(path))
            for path, copy in self.agent.named_modules()
            if not isinstance(copy, Optimizer) and path.partition(".")[0] not in left_out
        ]
        self._links = {
            f"{path}.{name}": (tensor, original, name)
            for path, copy, original in layers
            for name, tensor in itertools.chain(copy.named_parameters(recurse=False), copy.named_buffers(recurse=False))
            if path or name not in left_out
        }
        # The user's agent may hold much that acting does not need, so its own attributes are picked out each time.
        modules = [each for path, *pair in layers if path or not self._has_users_code for each in pair]
        tables = [vars(each) for each in modules if each is not None]
        tables += [table[name] for table in tables for name in (*REGISTRIES, *FORWARD_HOOKS)]
        self._layers = [table.values() for table in tables]

    def _attributes(self) -> list[Any]:
        """Of both agents and their layers. Comparing these costs a thirtieth of an exchange."""
        found = list(itertools.chain.from_iterable(self._layers))
        for agent in (self.agent, self._original):
            found += vars(agent.settings).values()
            if self._has_users_code:
                found += (value for name, value in attributes_of(agent).items() if self._is_needed(name))
        return found

    def _is_needed(self, name: str) -> bool:
        return name in self._needed or not self._has_users_code

    def _left_out(self, agent: Agent) -> set[str]:
        held = attributes_of(agent).items()
        return {name for name, value in held if isinstance(value, Optimizer) or not self._is_needed(name)}

    def _outline(self, agent: Agent) -> Outline:
        return Outline({"self": agent}, {f"self.{name}" for name in self._left_out(agent)})

    def state_dict(self) -> dict[str, Array]:
        known = tracked(self.agent)
        outline = known.outline(self.agent)
        entries = known.state(outline, list(filter(is_within_self, outline.entries)), is_within_self)
        weights = {path: as_array(tensor) for path, (tensor, _, _) in self._links.items()}
        return weights | pack(outline, entries, **({"marks": self._marks} if self._marks else {}))

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        tracked(self.agent).restore(self.agent, {path.removeprefix("."): array for path, array in state.items()})
        self._marks, self._held = unpack(state, "marks") or self._marks, None
        self._link()
        for path, (tensor, _, _) in self._links.items():
            tensor.copy_(as_tensor(state[path], tensor.dtype))


def _marks(outline: Outline) -> dict[str, str]:
    """Weights are copied in any case, so only the user's other tensors are told apart by their values."""
    copied = {
        place for place in weight_places(outline.values["self"]) if isinstance(outline.values.get(place), nn.Parameter)
    }
    return {place: outline.mark(place, place in outline.users and place not in copied) for place in outline.entries}
