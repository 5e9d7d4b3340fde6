"""Advice on observations that would be better declared in another way: a stack of frames, or a set of entities."""

from collections.abc import Iterable, Mapping

import numpy as np

from canter.core.arrays import Array
from canter.core.spaces import Leaf
from canter.envs.options import SET

_ADVICE = (
    "Return single frames and set frame_stack={count} (--frame-stack {count}): the agent sees the same, "
    "and experience takes 1/{count} of the memory."
)
_MOST_CHANNELS = 16
_SHIFTS_TO_BE_SURE = 3
_MOST_SAMPLES, _LEAST_SAMPLES, _MOST_VALUES = 500, 20, 20_000


class SetWatch:
    """Looks at the steps of one stream for a table of numbers whose rows come and go, or could be swapped."""

    def __init__(self, leaves: Iterable[Leaf], obs: Mapping[str, Array]) -> None:
        leaves = [leaf for leaf in leaves if not (leaf.of_set or leaf.present) and leaf.size <= _MOST_VALUES]
        tables = [x for x in leaves if x.kind == "number" and len(x.shape) == 2 and x.shape[0] > 2 and x.shape[1] > 1]
        self._flags = {x.name: [each.name for each in leaves if each.shape == x.shape[:1]] for x in tables}
        self._obs = obs
        self._seen: dict[str, list[Array]] = {name: [] for key, flags in self._flags.items() for name in (key, *flags)}

    def after_step(self) -> None:
        for name, samples in self._seen.items():
            if len(samples) < _MOST_SAMPLES:
                samples.append(self._obs[name][0].copy())

    def notices(self) -> list[str]:
        found = []
        for name, candidates in self._flags.items():
            if len(self._seen[name]) < _LEAST_SAMPLES:
                continue
            table = np.array(self._seen[name], np.float64)
            flags = next((each for each in candidates if _are_flags(np.array(self._seen[each]))), None)
            if flags or _has_rows_of_entities(table):
                layout = f"{SET}:{flags}" if flags else SET
                found.append(
                    f"Observation {name!r} looks like a set: a row for each of several things of one kind. If their "
                    f"order means nothing, declare it with layouts={{{name!r}: {layout!r}}}, so that all rows share "
                    "their weights and statistics."
                )
        return found


def _are_flags(samples: Array) -> bool:
    return bool(np.isin(samples, (0, 1)).all() and np.ptp(samples.sum(1)))


def _has_rows_of_entities(table: Array) -> bool:
    """[T, N, F]. A board has few values, and a history moves along by a row at each step."""
    is_history = max((table[1:, 1:] == table[:-1, :-1]).mean(), (table[1:, :-1] == table[:-1, 1:]).mean()) > 0.9
    present = (table != 0).any(2)
    if len(np.unique(table)) < 10 or (is_history and (table[1:] == table[:-1]).mean() < 0.5):
        return False
    if np.ptp(present.sum(1)) and (table[present] != 0).mean() > 0.5:
        return True
    # Each column is one quantity if its rows, but perhaps for a first that is the agent's own, are spread alike.
    means, spreads = table[:, 1:].mean(0), table[:, 1:].std(0)
    varies = spreads.min(0) > 0
    are_alike = (means.std(0) < 2 * spreads.mean(0)) & (spreads.max(0) < 4 * spreads.min(0))
    differ = np.ptp(means.mean(0)) > spreads.mean() or spreads.mean(0).max() > 2 * spreads.mean(0).min()
    return bool(varies.sum() > 1 and are_alike[varies].all() and differ)


class StackWatch:
    """Looks at the steps of one stream for a picture whose channels move along by one frame whenever it changes."""

    def __init__(self, obs: Mapping[str, Array]) -> None:
        self._pictures = {name: leaf[0] for name, leaf in obs.items() if leaf.ndim > 3}
        self._before: dict[str, Array] = {}
        self._counts: dict[str, list[int]] = {name: [] for name in self._pictures}

    def before_step(self) -> None:
        self._before = {name: picture.copy() for name, picture in self._pictures.items()}

    def after_step(self) -> None:
        for name, now in self._pictures.items():
            if not np.array_equal(self._before[name], now):
                self._counts[name].append(_frames_in(self._before[name], now))

    def notices(self) -> list[str]:
        return [
            f"Observation {name!r} is a stack of the latest {count} frames. {_ADVICE.format(count=count)}"
            for name, counts in self._counts.items()
            if len(counts) >= _SHIFTS_TO_BE_SURE and (count := min(counts)) > 1
        ]


def _frames_in(before: Array, now: Array) -> int:
    """How many frames, grey or in colour, `now` holds if it is `before` with a new one pushed in. Otherwise 1."""
    for old, new in ((before, now), (before.T, now.T)):
        for size in (1, 3) if len(new) <= _MOST_CHANNELS and len(new) < max(new.shape) else ():
            kept = [(old[size:], new[:-size]), (old[:-size], new[size:])]
            if len(new) > size and not len(new) % size and any(np.array_equal(a, b) for a, b in kept):
                return len(new) // size
    return 1


def stacking_advice(shapes: Iterable[tuple[int, ...]]) -> str:
    """A sentence, with a leading space, if an observation has the shape of a stack of pictures; else empty."""
    for shape in shapes:
        count = shape[0] if len(shape) == 4 else min(shape[0], shape[-1]) if len(shape) == 3 else 1
        if count not in (1, 3) or (count == 3 and len(shape) == 4):
            return f" If the environment stacks {count} frames, each is stored as often. {_ADVICE.format(count=count)}"
    return ""
