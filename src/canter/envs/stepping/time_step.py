"""What environments hand to the learner: arrays with a row for each stream."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from canter.core.arrays import Array
from canter.core.spaces import Spaces
from canter.envs.codec.codec import Codec

Shape: TypeAlias = tuple[int, ...]
Allocate: TypeAlias = Callable[[Shape, str], Array]  # From a shape and a dtype to an array of zeros.


@dataclass(frozen=True, kw_only=True)
class TimeStep:
    """The newest observation of each of N streams, and the step that led to it.

    The arrays are allocated once and refilled in place, so that compiled code and other processes can
    read them where they lie. Where `first` is set no step led here: the reward is zero and both endings
    are false. Where an episode ended, `obs` is its final observation.

    `terminated` alone does not end an episode. After a soft termination, such as a game's lost life, learning does not
    bootstrap, but the episode goes on: its stream's next time step is not `first`.

    With several agents, the outer one has a row for each environment: the team's reward, the episode's ending,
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
    channels: dict[str, Array] = dataclasses.field(default_factory=dict)  # [N] float64: costs and a reward's parts.
    asked: Array | None = None  # [N] bool, in a group: the next step needs this agent's action.
    groups: tuple["TimeStep", ...] = ()

    def arrays(self) -> Iterator[Array]:
        """All of them, those of the groups included."""
        yield from (*self.obs.values(), *self.info.values(), self.first, self.reward, self.terminated, self.truncated)
        yield from (flags for flags in (self.mask, self.asked) if flags is not None)
        yield from self.channels.values()
        for group in self.groups:
            yield from group.arrays()

    @property
    def by_group(self) -> tuple["TimeStep", ...]:
        """Those that hold the observations: a team's groups, or else this one."""
        return self.groups or (self,)

    def mark_first(self, rows: int | list[int]) -> None:
        """Marks these rows as the start of an episode, to which no step led."""
        for array in (self.reward, self.terminated, self.truncated, *self.info.values(), *self.channels.values()):
            array[rows] = 0
        self.first[rows] = True

    def legal(self, codec: Codec, row: int) -> Array | None:
        """Which actions a stream may take. None if it may take any."""
        leaves = {name: leaf[row] for name, leaf in self.obs.items()}
        return codec.legal(leaves, None if self.mask is None else self.mask[row])

    def fill_from(self, other: "TimeStep") -> None:
        if other is not self:
            for ours, theirs in zip(self.arrays(), other.arrays(), strict=True):
                ours[...] = theirs


def new_time_step(
    spaces: Spaces,
    count: int,
    shapes_of_info: Mapping[str, Shape],
    channels: Iterable[str] = (),
    zeros: Allocate = np.zeros,
) -> TimeStep:
    return TimeStep(
        obs={leaf.name: zeros((count, *leaf.shape), leaf.dtype) for leaf in spaces.leaves},
        mask=zeros((count, sum(spaces.choices)), "bool") if spaces.masked else None,
        first=zeros((count,), "bool"),
        reward=zeros((count,), "float64"),
        terminated=zeros((count,), "bool"),
        truncated=zeros((count,), "bool"),
        info={key: zeros((count, *shape), "float32") for key, shape in shapes_of_info.items()},
        channels={name: zeros((count,), "float64") for name in channels},
    )
