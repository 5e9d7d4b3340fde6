"""What environments hand to the learner."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """The newest observation of each of N streams, and the step that led to it.

    The arrays are allocated once and refilled in place, so that compiled code and other processes can
    read them where they lie. Where `first` is set no step led here: the reward is zero and both endings
    are false. Where an episode ended, `obs` is its final observation.

    `terminated` alone does not end an episode. A lost life in an Atari game sets it, so that learning does not
    bootstrap there, and the game goes on: its stream's next arrival is not `first`.

    With several agents, the outer arrival has a row for each environment: the team's reward, the episode's ending,
    and no observation. Each of its `groups` has a row for each agent of each environment. There `first` marks an
    agent's first decision, `reward` may come at any step, and `obs` is new only where it is asked or has ended.
    """

    obs: dict[str, Array]  # [N, *leaf.shape]
    mask: Array | None  # [N, sum(choices)] bool; all true after a termination.
    first: Array  # [N] bool
    reward: Array  # [N] float64, raw
    terminated: Array  # [N] bool
    truncated: Array  # [N] bool; false where `terminated` is set.
    info: dict[str, Array]  # [N, ...] float32, for each of `info_keys`; zero where `first` is set.
    asked: Array | None = None  # [N] bool, in a group: the next step needs this agent's action.
    groups: tuple["Arrival", ...] = ()

    def arrays(self) -> Iterator[Array]:
        """All of them, those of the groups included."""
        yield from (*self.obs.values(), *self.info.values(), self.first, self.reward, self.terminated, self.truncated)
        yield from (flags for flags in (self.mask, self.asked) if flags is not None)
        for group in self.groups:
            yield from group.arrays()
