"""A run's transforms, in the order in which they apply."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from canter.core.errors import SettingError
from canter.experience.experience import Experience
from canter.experience.storage import mirror_if_it_fits
from canter.experience.transform import Pipeline, Transform
from canter.transforms.context import Context, MakeTransform
from canter.transforms.curiosity import Curiosity
from canter.transforms.hindsight import hindsight_if_asked
from canter.transforms.normalizers import Normalizers
from canter.transforms.shaping import MeanVariance, UsersShaping

BUILT_IN: tuple[MakeTransform, ...] = (
    hindsight_if_asked,
    MeanVariance.if_asked,
    UsersShaping.if_asked,
    Curiosity.if_asked,
)
_STORED_AS = {"risk_aversion": "risk", "curiosity": "curiosity"}


class Transforms:
    """Those that the settings ask for, then those that the run was handed, and last the normalisers."""

    def __init__(self, context: Context) -> None:
        self._all: list[Transform] = []
        self.after_update: list[Callable[[], Mapping[str, Any]]] = []
        with ExitStack() as resources:
            for make in (*BUILT_IN, *context.config.own_transforms):
                if (transform := make(context)) is not None:
                    resources.callback(transform.close)
                    self._all.append(transform)
                    self.after_update.append(
                        transform.after_update if make in BUILT_IN else partial(_metrics, transform)
                    )
            if not any(each.changes_goals for each in self._all):
                context.spec.mirror = mirror_if_it_fits(context.storage, context.spec.device)
            self.pipeline = Pipeline(context.storage, context.spec, self._all)
            if self.pipeline.relabellers and not context.agent.given_settings.needs().replay:
                name = self.pipeline.relabellers[0].name
                raise SettingError(f"{name} relabels what a replay draws, and this agent has none. Use dqn or sac.")
            self.normalizers = Normalizers(context, self.pipeline, self._all)
            self.close = resources.pop_all().close
        self.after_learning = self.normalizers.after_learning

    def before_learning(self, experience: Experience) -> None:
        for transform in self._all:
            transform.before_learning()
        self.normalizers.before_learning(experience)

    def measure(self, returns: Sequence[float]) -> dict[str, float]:
        return {name: value for each in self._all for name, value in each.measure(returns).items()}

    def state_dict(self) -> dict[str, Any]:
        states = {key: each.state_dict() for key, each in self._by_key().items()}
        return states | self.normalizers.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.normalizers.load_state_dict(state)
        for key, transform in self._by_key().items():
            if state.get(key):
                transform.load_state_dict(state[key])

    def _by_key(self) -> dict[str, Transform]:
        return {_STORED_AS.get(each.name, f"{each.name} {place}"): each for place, each in enumerate(self._all)}


def _metrics(transform: Transform) -> dict[str, Any]:
    """Under its name, so that none can be taken for the run's or the agent's."""
    if not isinstance(metrics := transform.after_update(), Mapping):
        raise SettingError(f"{transform.name}.after_update must give a dict of metrics, not {metrics!r:.60}.")
    return {f"{transform.name}/{name}": value for name, value in metrics.items()}
