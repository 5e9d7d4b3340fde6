"""Hooks into a run."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from canter.core.errors import SettingError, suggestion, warn
from canter.core.serialization import STORABLE, tag, untag
from canter.training.companions import CallbackCompanion

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from canter.agents.agent import Agent
    from canter.core.records import Episode
    from canter.evaluation.evaluate import Evaluation
    from canter.policies.policy import Policy
    from canter.training.recorder import Recorder

_HOOKS = ("on_step", "on_episode", "on_update", "on_metrics", "on_evaluation", "on_end")
_REMEDY = f"Keep it in a plain attribute, since `state` takes only {STORABLE}."


class Training:
    """The run in progress, as a callback sees it."""

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder, self.parts, self.engine = recorder, recorder.parts, recorder.parts.engine

    @property
    def step(self) -> int:
        return self.parts.clock.step

    @property
    def agent(self) -> "Agent":
        """In an asynchronous run, asking for this or the policy waits until the learner is idle."""
        self.parts.execution.lend()
        return self.parts.agent

    @property
    def agents(self) -> dict[str, "Agent"]:
        """By group, for an environment whose agents do not all share one."""
        self.parts.execution.lend()
        return self.parts.agents

    @property
    def policy(self) -> "Policy":
        """Acts with the agent's current weights."""
        self.parts.execution.lend()
        return self.parts.policy

    def log(self, name: str, value: float) -> None:
        """Adds a value to the metrics. The values between two rows are averaged."""
        if name in self.recorder.own_columns:
            raise SettingError(f"The run logs {name!r} itself. Give your value another name, such as 'my_{name}'.")
        self.parts.means.add({name: float(value)})

    def log_histogram(self, name: str, values: "ArrayLike | Tensor") -> None:
        """Adds a histogram of the finite values to TensorBoard, at this step."""
        numbers = values.double().numpy(force=True) if isinstance(values, Tensor) else values
        self.recorder.logs.histogram(self.step, name, numbers)

    def stop(self) -> None:
        """Ends the run after this step. The same command again continues it."""
        self.parts.clock.stopped = True

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every training environment, and gives their results. A resume repeats the call."""
        self.parts.callbacks.note_call_to_envs()
        return self.parts.source.call(method, *args, **kwargs)


class Callback:
    """Override the hooks that you need. `self.state` survives an interruption, as do the attributes that hooks read."""

    @property
    def state(self) -> Any:
        """A dict at first. Each checkpoint saves it, so it may hold numbers, text, lists, tuples, dicts, arrays."""
        return vars(self).setdefault("state", {})

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    def on_step(self, training: Training) -> None:
        """After each step of the parallel environments."""

    def on_episode(self, training: Training, episode: "Episode") -> None:
        """After an episode ends, before its environment is reset."""

    def on_update(self, training: Training, metrics: dict[str, float]) -> None:
        """After each update."""

    def on_metrics(self, training: Training, row: dict[str, float]) -> None:
        """After each row of metrics.csv, those of evaluations included. It has `step` and the cells that are filled."""

    def on_evaluation(self, training: Training, evaluation: "Evaluation") -> None:
        """After each evaluation."""

    def on_end(self, training: Training) -> None:
        """When the run is finished, or a callback or `stop_after_seconds` has stopped it."""


class Callbacks:
    """A run's callbacks, with a list for each hook of those that override it."""

    on_step: list[Callable[..., None]]
    on_episode: list[Callable[..., None]]
    on_update: list[Callable[..., None]]
    on_metrics: list[Callable[..., None]]
    on_evaluation: list[Callable[..., None]]
    on_end: list[Callable[..., None]]

    def __init__(self, callbacks: Iterable[Callback] | Callback | None) -> None:
        self.named: dict[str, Callback] = {}
        self._agents: list[Agent] = []
        kinds: list[str] = []
        for callback in callbacks if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]:
            _check(callback)
            if "state" not in vars(callback) and not isinstance(inspect.getattr_static(callback, "state"), property):
                callback.state = copy.deepcopy(callback.state)  # Written in the class, and so shared by its instances.
            kinds.append(kind := type(callback).__name__)
            self.named[kind if kinds.count(kind) == 1 else f"{kind} {kinds.count(kind)}"] = callback
        for hook in _HOOKS:
            bound = {name: getattr(callback, hook) for name, callback in self.named.items()}
            own = [name for name in bound if getattr(bound[name], "__func__", None) is not vars(Callback)[hook]]
            setattr(self, hook, [functools.partial(self._call, name, bound[name]) for name in own])
        self._companions = {
            name: CallbackCompanion(name, callback, _HOOKS, self._agents, without=["self.state"])
            for name, callback in self.named.items()
        }
        self._called_last, self._stopper = "", ""
        self._env_callers: set[str] = set()
        self._unstorable: set[str] = set()
        self.reason_to_withhold_calls: str | None = None  # Why a resume must not repeat calls to the environments.

    def _call(self, name: str, hook: Callable[..., None], training: Training, *arguments: Any) -> None:
        self._called_last = name
        hook(training, *arguments)
        if training.parts.clock.stopped:
            self._stopper = self._stopper or name

    def attach(self, agents: Iterable["Agent"]) -> None:
        """A callback may hold parts of these, as a scheduler does its optimiser, or give them hooks of its own."""
        self._agents[:] = agents
        for each in self._companions.values():
            each.join_agents()

    def note_call_to_envs(self) -> None:
        self._env_callers.add(self._called_last)

    def check_storable(self) -> None:
        """Before the run starts, when a refusal costs nothing."""
        for name, callback in self.named.items():
            try:
                tag(callback.state)
            except TypeError as error:
                raise SettingError(f"Cannot store the {error} in {name}'s state. {_REMEDY}") from None

    def state_dict(self) -> dict[str, Any]:
        """A state that cannot be stored is left out with a warning, since it is not worth the run."""
        states = {}
        for name, callback in self.named.items():
            try:
                states[name] = tag(callback.state)
            except TypeError as error:
                states[name] = None
                if name not in self._unstorable:
                    self._unstorable.add(name)
                    warn(f"Cannot store the {error} in {name}'s state, which a resume will lack. {_REMEDY}")
        # One that only stops a run starts afresh when it has, or the same command would never get any further.
        going_on = {name: each for name, each in self._companions.items() if name != self._stopper or each.steers}
        attributes = {name: state for name, each in going_on.items() if (state := each.state_dict())}
        saved = {"states": states, "env_callers": sorted(self._env_callers)}
        return saved | ({"attributes": attributes} if attributes else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, state in saved["states"].items():
            if name in self.named and state is not None:
                self.named[name].state = untag(state)
            elif name in self.named:
                warn(f"The state of the callback {name} could not be stored, so the resume is not exact.")
            elif not isinstance(state, dict) or state:
                warn(f"The run had a callback {name} with a state, and continues without it. Pass it in `callbacks`.")
        for name in self.named.keys() & saved.get("attributes", {}).keys():
            self._companions[name].load_state_dict(saved["attributes"][name])
        callers = set(saved["env_callers"])
        if callers and callers <= self.named.keys():
            self._env_callers = callers
        else:
            absent = " and ".join(sorted(callers - self.named.keys()))
            self.reason_to_withhold_calls = (
                f"the callback {absent} is not passed again, so the calls made to the environments are not repeated"
            )


def _check(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise SettingError(f"callbacks takes instances of canter.Callback subclasses, not {callback!r}.")
    kind = type(callback).__name__
    for name in dir(callback):
        if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
            raise SettingError(
                f"{kind}.{name} would never be called.{suggestion(name, _HOOKS)} The hooks are {', '.join(_HOOKS)}."
            )
    for hook in _HOOKS:
        parameters = list(inspect.signature(vars(Callback)[hook]).parameters)
        try:
            inspect.signature(getattr(callback, hook)).bind(*parameters[1:])
        except TypeError:
            raise SettingError(
                f"{kind}.{hook} has the wrong parameters. Write `def {hook}({', '.join(parameters)})`."
            ) from None
