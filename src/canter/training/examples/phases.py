"""The course of a run that starts from examples."""

from typing import Any

from canter.runs.config import Config

_LONGEST = 1_000_000  # Steps. A share of the run is of at most this, since a budget may be only a limit.


class Phases:
    """First the teacher acts, and is cloned. Then only the critic learns. Then the actor is let go, a little at a time.

    They keep their lengths when a run is extended, so that a teacher who has left does not come back. With `bc`
    there is only the first, and the teacher labels to the end.
    """

    def __init__(self, config: Config, streams: int) -> None:
        needs, self._settings = config.needs(), vars(config.run)
        self.span, self._has_teacher = min(config.run.steps, _LONGEST), config.run.teacher is not None
        self._always_labels = needs.cloning is not None
        # Until its first round the agent knows nothing, so the teacher's share starts to fall only then.
        self._first_round = needs.rollout.steps * streams if needs.rollout else 0
        self._first_round = max(self._first_round, needs.replay.warmup_steps if needs.replay else 0)

    def teacher_share(self, step: int) -> float:
        if not self._has_teacher:
            return 0.0
        return float(self._settings["teacher_share"].at(max(0, step - self._first_round), self.span))

    @property
    def cloning_ends(self) -> int:
        if not self._has_teacher:
            return 0
        share = self._settings["teacher_share"]
        return self._first_round + (0 if share.constant else round(share.arrival(self.span)))

    def cloned_share(self, step: int) -> float:
        """Of the updates that are spent on cloning. A third come at once, since the agent is about to act."""
        if step >= self.cloning_ends:
            return 1.0
        return min(1.0, 1 / 3 + 2 / 3 * (step - self._first_round) / max(1, self.cloning_ends - self._first_round))

    def freedom(self, step: int) -> float:
        """The share of each of the actor's own steps that it keeps: none while the critic warms up, and soon all."""
        warmup = self._settings["critic_warmup_share"] * self.span
        return float(min(max((step - self.cloning_ends) / warmup - 1, 0), 1)) if warmup else 1.0

    def imitation_weight(self, step: int) -> float:
        return float(self._settings["imitation_weight"].at(step, self.span))

    def needs_teacher(self, step: int) -> bool:
        return bool(
            self._always_labels or step < self.cloning_ends or self.imitation_weight(step) or self.teacher_share(step)
        )

    def state_dict(self) -> dict[str, Any]:
        return {"span": self.span}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # They shrink with the run, as auto's winner does, or the pull would outlast the learning rate and win.
        self.span = min(state["span"], self.span)
