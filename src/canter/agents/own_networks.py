"""Names the user's `make_...` method whose network does not give what the algorithm's equations expect."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from canter.agents.overrides import described, has_returned, overrides_of, place_of
from canter.core.errors import CanterError, SettingError
from canter.core.random import Random
from canter.core.records import Batch, Metrics
from canter.state.copying import independent_copy

_MADE_BY = {"q": "make_network", "actor": "make_actor", "critic": "make_critic", "critics": "make_critics"}
_WATCHED_ROUNDS = 8


def _makers(agent_class: type) -> dict[str, Any]:
    return {name: each for name, each, _ in overrides_of(agent_class) if name in (*_MADE_BY.values(), "make_head")}


@contextlib.contextmanager
def checking_makers(agent_class: type) -> Iterator[None]:
    """Around the building of an agent. A head of the wrong width might otherwise train without any error."""
    makers = {inspect.unwrap(each).__code__: (name, each) for name, each in _makers(agent_class).items()}
    if not makers or sys.getprofile() is not None:
        yield
        return
    reads_head = any(name in ("act", "make_network", "make_actor") for name, *_ in overrides_of(agent_class))
    arguments: list[Any] = []
    faults: list[str] = []

    def note(frame: FrameType, event: str, result: Any) -> None:
        if (code := frame.f_code) not in makers:
            return
        name, maker = makers[code]
        if event == "call":
            arguments[:] = [frame.f_locals[each] for each in code.co_varnames[1 : code.co_argcount]]
        elif has_returned(frame, event):
            fault = None if callable(result) or isinstance(result, dict) else f"{described(result)}, not a network."
            if isinstance(result, nn.Module) and name == "make_head" and not reads_head and len(arguments) == 2:
                fault = _fault_of_head(result, *arguments)
            if fault:
                faults.append(f"{place_of(maker, frame.f_lineno)} returned {fault}")

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
        if faults:  # In the place of whatever the wrong result has led to.
            raise SettingError(faults[0]) from None


def _fault_of_head(head: nn.Module, features: int, outputs: int) -> str | None:
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        given = independent_copy(head).eval()(torch.zeros(2, features))  # An ensemble's head takes other axes.
        if given.shape[-1] != outputs:
            return f"a head with {given.shape[-1]} outputs, but was asked for {outputs}. Use its second argument."
    return None


class NetworkCheck:
    """Watches the first rounds of a class that makes a network of its own, to explain an update that fails."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent
        self._rounds_left = _WATCHED_ROUNDS * any(name in _MADE_BY.values() for name in _makers(type(agent)))

    @property
    def is_due(self) -> bool:
        return self._rounds_left > 0

    def watching(self, updates: Iterator[Metrics]) -> Iterator[Metrics]:
        self._rounds_left -= 1
        try:
            yield from updates
        except (RuntimeError, ValueError, IndexError) as error:
            if not isinstance(error, CanterError):
                _blame_a_network(self._agent, error)
            raise


def _blame_a_network(agent: nn.Module, error: Exception) -> None:
    """Raises a better error, if a network of the user's misfits the batch that an update failed on.

    Networks are tried only then, since a class that reads them itself may give them any shape.
    """
    held = (each for frame, _ in traceback.walk_tb(error.__traceback__) for each in frame.f_locals.values())
    batch, makers = next((each for each in held if isinstance(each, Batch)), None), _makers(type(agent))
    for attribute, maker in _MADE_BY.items():
        fault = None
        if batch is not None and maker in makers:
            with contextlib.suppress(Exception), torch.no_grad():
                fault = _fault_of_network(agent, attribute, batch)
        if fault:
            raise SettingError(f"{place_of(makers[maker])} made a network {fault} An update failed: {error}") from error


def _fault_of_network(agent: Any, attribute: str, batch: Batch) -> str | None:
    samples = tuple(batch.weight.shape)
    given = agent.critics(batch.obs, batch.action) if attribute == "critics" else getattr(agent, attribute)(batch.obs)
    if attribute == "actor":
        if isinstance(given, Tensor):  # Acting has checked it.
            return None
        drawn = given.sample(Random(0, device=batch.weight.device))
        action, log_prob = drawn if isinstance(drawn, tuple) else (drawn, given.log_prob(drawn))
        parts = {"log-probability": log_prob} | ({"entropy": given.entropy()} if hasattr(given, "entropy") else {})
        wanted = tuple(action.shape[:-1]) if action.dim() > len(samples) else samples
        for name, part in parts.items():
            if part.shape != wanted:
                return f"whose {name} is {described(part)}, but must be summed over the action, to shape {wanted}."
        return None
    shape, axes = tuple(given.shape), ", ".join(map(str, samples))
    fits, expected = {
        "q": (shape == (*samples, agent.spaces.combinations), f"({axes}, {agent.spaces.combinations})"),
        "critic": (shape == samples, str(samples)),
        "critics": (shape[1:] == samples, f"(K, {axes}), for K critics"),
    }[attribute]
    return None if fits else f"that gives {described(given)}, but must give shape {expected}."
