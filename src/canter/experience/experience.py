"""What an agent needs of a run, a storage of the right size for that, and what its `learn` is then handed."""

from dataclasses import dataclass

from torch import Tensor

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.core.memory import available_memory, format_bytes
from canter.core.random import Random
from canter.envs.watches import stacking_advice
from canter.experience.replay import Replay
from canter.experience.rollout import Rollout
from canter.experience.storage import Storage

_DEFAULT_ROWS = 1_000_000
_DEFAULT_BYTES = 2 * 10**9
_LEAST_ROWS, _LEAST_ROWS_BYTES = 2048, 2**24
_LONGEST_WAIT, _WAITING_BYTES = 2048, 2**28

TRIAL_ACTION, TRIAL_OBS = "trial_action", "trial_obs/"
TRIAL_REWARD, TRIAL_TERMINATED = "trial_reward", "trial_terminated"
"""The extras of trial steps. An agent's `act` gives the actions, [N, K, ...], and the run adds the others."""


@dataclass(frozen=True, kw_only=True)
class RolloutNeeds:
    steps: int  # Of each stream, between two rounds.
    epochs: int | None  # Passes in minibatches. None for one update on the whole.


@dataclass(frozen=True, kw_only=True)
class ReplayNeeds:
    capacity: int | None  # None: as many rows as the defaults allow.
    warmup_steps: int
    every_steps: int  # Between two rounds.
    every_episodes: int | None  # The same in episodes, which then takes its place.
    updates: int  # In each round.
    window: int  # The most steps of an n-step return.
    burn_in: int
    priority_exponent: float
    priority_offset: float
    newest: int  # How many of the newest transitions each batch has.
    episodes: int | None  # Only this many of the latest are drawn from.


@dataclass(frozen=True, kw_only=True)
class CloningNeeds:
    held_out_share: float  # Of logged episodes, when there is no environment.
    best_share: float  # Only this share of them is used: the best by return.


@dataclass(frozen=True, kw_only=True)
class Needs:
    """An agent's settings declare this, so that the loop and its parts need not know them."""

    gamma: float
    batch_size: int
    frames: int
    sequence_steps: int | None  # None for an agent without memory.
    clip_reward: bool
    random_steps: float = 0  # Until then, its actions are replaced by random ones.
    rollout: RolloutNeeds | None = None
    replay: ReplayNeeds | None = None
    channels: tuple[str, ...] = ()  # Entries of `info` that are rewards of their own, given as `batch.channels`.
    trials: str | None = None  # The setting that asks for steps in copies of the environment, if one does.
    joint: str | None = None  # The setting that asks for the steps of whole teams, if one does.
    any_actions: bool = False  # It can learn from actions that it did not draw itself.
    cloning: CloningNeeds | None = None  # It learns from examples and not from rewards, so nothing has to teach it.
    examples: int = 0  # The storage is to hold this many of the latest rows, with a teacher's actions.

    def updates_in(self, steps: int, streams: int) -> float:
        """About how many a run of this length makes."""
        if self.replay:
            return max(0, steps - self.replay.warmup_steps) * self.replay.updates / self.replay.every_steps
        assert self.rollout
        if self.rollout.epochs is None:
            return steps / (streams * self.rollout.steps)
        return steps * self.rollout.epochs / self.batch_size


def make_storage(columns: dict[str, Array], needs: Needs, uneven: bool = False) -> Storage:
    """With `uneven`, a stream may stand still while the others go on."""
    streams, row_bytes = len(columns["first"]), Storage.bytes_per_row(columns)
    # Each step may end an episode, and then takes two rows. The newest transitions need their history too.
    history = needs.frames + 1
    rows, setting, rows_per_unit = 0, "", 1
    if needs.rollout:
        rows, setting, rows_per_unit = 2 * streams * needs.rollout.steps, "rollout_steps", 2 * streams
    if needs.replay:
        history += needs.replay.window - 1
        history += needs.replay.burn_in + needs.sequence_steps if needs.sequence_steps else 0
        replay_rows = needs.replay.capacity or min(_DEFAULT_ROWS, _DEFAULT_BYTES // row_bytes)
        if replay_rows > rows:
            rows, setting, rows_per_unit = replay_rows, "replay_capacity", 1
    reserve = 2 * streams * history
    reserve = max(reserve, min(needs.examples, _WAITING_BYTES // row_bytes) - rows)
    if setting == "rollout_steps":  # Statistics are measured in bulk, from rows that must still be there.
        reserve = max(reserve, min(_LEAST_ROWS, _LEAST_ROWS_BYTES // row_bytes) - rows)
        if uneven:  # A stream's last row must outlast its wait.
            reserve = max(reserve, min(streams * _LONGEST_WAIT, _WAITING_BYTES // row_bytes))
    needed, available = (rows + reserve) * row_bytes, available_memory()
    if needed > available:
        fitting = max(1, (int(0.8 * available) // row_bytes - reserve) // rows_per_unit)
        shapes = [column.shape[1:] for name, column in columns.items() if name.startswith("obs/")]
        raise SettingError(
            f"With {setting}={rows // rows_per_unit:_}, experience needs {format_bytes(needed)} of memory, and "
            f"{format_bytes(available)} is available. {setting}={round(fitting, 2 - len(str(fitting))):_} would fit."
            + (stacking_advice(shapes) if needs.frames == 1 else "")
        )
    return Storage(columns, rows + reserve)


class Experience:
    """What `learn` is given: the agent's stores, the noise for its updates, and the clock."""

    random: Random  # The source of noise to hand to an update.
    step: int  # Steps of the environments so far.
    previous_step: int  # The same at the last call of `learn`.
    updates: int  # Yielded so far in the run.
    is_last: bool  # The budget is used up, so no further round will come.
    held_out: Replay | None  # Logged episodes that it is not to learn from.
    kept: dict[str, Tensor]  # What `learn` keeps from round to round. It is saved with the run.
    return_range: tuple[float, float]  # The extremes of the running discounted sum, in a batch's units of reward.

    def __init__(self, rollout: Rollout | None, replay: Replay | None, random: Random) -> None:
        self._rollout, self._replay = rollout, replay
        self.random, self.held_out, self.kept = random, None, {}
        self.step = self.previous_step = self.updates = 0
        self.is_last, self.return_range = False, (0.0, 0.0)

    @property
    def rollout(self) -> Rollout:
        """The steps since the last round, for an agent with `RolloutSettings`."""
        if self._rollout is None:
            raise SettingError("This agent has no rollout. Derive its Settings from canter.RolloutSettings.")
        return self._rollout

    @property
    def replay(self) -> Replay:
        """The past steps, for an agent with `ReplaySettings`."""
        if self._replay is None:
            raise SettingError("This agent has no replay. Derive its Settings from canter.ReplaySettings.")
        return self._replay

    @property
    def _has_made_up(self) -> bool:
        """A round that was captured before the first of them would not mix them in."""
        return self._replay is not None and self._replay.made_up > 0

    def crossed(self, period: int) -> bool:
        """Whether the clock passed a multiple of `period` steps since the last call of `learn`."""
        return self.step // period > self.previous_step // period
