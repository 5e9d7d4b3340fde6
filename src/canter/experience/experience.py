"""What an agent's `learn` is handed."""

from torch import Tensor

from canter.core.errors import SettingError
from canter.core.random import Random
from canter.experience.replay import Replay
from canter.experience.rollout import Rollout


class Experience:
    """The agent's stores, the noise for its updates, and the clock."""

    def __init__(self, rollout: Rollout | None, replay: Replay | None, random: Random) -> None:
        self._rollout, self._replay = rollout, replay
        self.random = random
        self.step = 0
        self.previous_step = 0  # At the last call of `learn`.
        self.updates = 0  # Yielded so far in the run.
        self.kept: dict[str, Tensor] = {}  # What `learn` keeps from round to round. It is saved with the run.
        self.return_range = (0.0, 0.0)  # The extremes of the running discounted sum, in a batch's units of reward.

    @property
    def rollout(self) -> Rollout:
        if self._rollout is None:
            raise SettingError("This agent has no rollout. Derive its Settings from canter.RolloutSettings.")
        return self._rollout

    @property
    def replay(self) -> Replay:
        if self._replay is None:
            raise SettingError("This agent has no replay. Derive its Settings from canter.ReplaySettings.")
        return self._replay

    def crossed(self, period: int) -> bool:
        """Whether the clock passed a multiple of `period` steps since the last call of `learn`."""
        return self.step // period > self.previous_step // period
