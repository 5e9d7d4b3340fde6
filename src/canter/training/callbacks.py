"""Hooks into a run."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from canter.core.errors import SettingError, suggestion, warn
from canter.runs.files import pack_tree

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

    from canter.agents.agent import Agent
    from canter.runs.policy import Policy
    from canter.training.collector import Episode
    from canter.training.evaluation import Evaluation

_HOOKS = ("on_step", "on_episode", "on_update", "on_metrics", "on_evaluation", "on_end")


class Training(Protocol):
    """The run in progress, as a callback sees it."""

    step: int

    @property
    def agent(self) -> "Agent":
        """In an asynchronous run, asking for this or the policy waits until the learner is idle."""

    @property
    def policy(self) -> "Policy":
        """Acts with the agent's current weights."""

    def log(self, name: str, value: float) -> None:
        """Adds a value to the metrics. The values between two rows are averaged."""

    def log_histogram(self, name: str, values: "ArrayLike | Tensor") -> None:
        """Adds a histogram of the finite values to TensorBoard, at this step."""

    def stop(self) -> None:
        """Ends the run after this step. The same command again continues it."""

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every training environment, and gives their results."""


class Callback:
    """Override the hooks that you need. Keep what should survive an interruption in `self.state`."""

    @property
    def state(self) -> Any:
        """A dict at first. It is saved with each checkpoint, so it may hold numbers, text, lists, dicts and arrays."""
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
        """When the run has used its steps, or a callback has stopped it."""


class Callbacks:
    """A run's callbacks, with a list for each hook of those that override it."""

    on_step: list[Callable[..., None]]
    on_episode: list[Callable[..., None]]
    on_update: list[Callable[..., None]]
    on_metrics: list[Callable[..., None]]
    on_evaluation: list[Callable[..., None]]
    on_end: list[Callable[..., None]]

    def __init__(self, callbacks: Iterable[Callback] | Callback) -> None:
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise SettingError(f"callbacks takes instances of canter.Callback subclasses, not {callback!r}.")
            for name in dir(callback):
                if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
                    raise SettingError(
                        f"{type(callback).__name__}.{name} would never be called.{suggestion(name, _HOOKS)} "
                        f"The hooks are {', '.join(_HOOKS)}."
                    )
        for hook in _HOOKS:
            bound = (getattr(callback, hook) for callback in self._callbacks)
            setattr(self, hook, [each for each in bound if getattr(each, "__func__", None) is not vars(Callback)[hook]])

    def _named(self) -> Iterator[tuple[str, Callback]]:
        seen: list[str] = []
        for callback in self._callbacks:
            seen.append(name := type(callback).__name__)
            yield name if seen.count(name) == 1 else f"{name} {seen.count(name)}", callback

    def check_storable(self) -> None:
        """Now, rather than at the first checkpoint."""
        pack_tree({"callbacks": self.state_dict()}, "checkpoint")

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state for name, callback in self._named()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        present = dict(self._named())
        for name, state in states.items():
            if name in present:
                present[name].state = state
            elif not isinstance(state, dict) or state:
                warn(f"The run had a callback {name} with a state, and continues without it. Pass it in `callbacks`.")
