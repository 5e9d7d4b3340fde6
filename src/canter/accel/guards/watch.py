"""Decides, before each call, whether all that a trace read in Python still holds, and if not, what has changed."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from canter.accel.guards import places
from canter.accel.guards.places import Place, describe, describe_input, identities, is_numeric
from canter.accel.guards.quick_check import CheckTable, QuickCheck
from canter.accel.guards.symbols import Formulas


class Difference(NamedTuple):
    """Why a program does not hold."""

    numbers: list[Place]  # That would not have mattered, had they been inputs.
    others: list[Place]


class Watch:
    """`is_current` compares identities, in a few microseconds. Where that fails, `read_again` compares descriptions.

    So a layer or a tensor that is replaced by a like one needs no new trace. Places that keep being replaced are
    called moving. They leave the quick check, and are read at every call.
    """

    def __init__(
        self, all_places: list[Place], values: list[Any], formulas: Formulas, lines: Mapping[str, str], first_line: str
    ) -> None:
        self.places, self.values, self.formulas = all_places, values, formulas
        self.lines, self.first_line = lines, first_line  # As "file:number", in the user's code.
        self.runs_users_code = bool(first_line)
        self._changed: set[int] = set()  # At the last reading.
        self._moving = {index for index, place in enumerate(all_places) if place.is_input}

    @property
    def arguments(self) -> list[Any]:
        """The numbers among the arguments. Refill it before a check."""
        return self.values[0]  # type: ignore[no-any-return]

    def start(self, used: Collection[int], check_table: CheckTable | None = None) -> None:
        """While the values are still those that were traced. `used` are the places of the program's tensors."""
        self._check_table, self._used = check_table, used
        self._prepare()

    def moved_to(self, module: Any, numbers: list[Any]) -> "Watch | None":
        """The same watch on another module, if that is described alike."""
        twin = copy.copy(self)
        twin.places, twin.values, twin.formulas = list(self.places), list(self.values), self.formulas.copy()
        twin._changed, twin._moving = set(), set(self._moving)
        for index, root in ((0, list(numbers)), (1 + len(numbers), module)):
            twin.places[index] = dataclasses.replace(self.places[index], key=root)
        return None if twin.read_again() else twin

    def is_current(self) -> bool:
        self._checks += 1
        try:
            return self._is_unchanged() and (
                not self._reads or (self._read_moving() and self.formulas.update(self.values))
            )
        except Exception:  # Tracing again shows it to the user, if it is theirs.
            return False

    def read_again(self) -> Difference | None:
        """Takes on the present values, unless they differ from those that were traced in a way that matters."""
        values, difference, lost = list(self.values), Difference([], []), set()
        first: dict[int, int] = {}
        for index, place in enumerate(self.places):
            if place.owner in lost:
                lost.add(index)
            elif not self._read(index, values, first, first):
                lost.add(index)
                is_number = is_numeric(values[index]) and is_numeric(self.values[index]) and not place.is_input
                (difference.numbers if is_number else difference.others).append(place)
        if lost:
            return difference
        changed = {index for index, value in enumerate(values) if value is not self.values[index]}
        changed |= {index for index, address in self._addresses.items() if values[index].data_ptr() != address}
        if self._checks * len(changed) < len(values):  # Reading them at each call costs less than this.
            self._moving |= changed & self._changed
        self.values[:], self._changed = values, changed
        self._prepare()
        return None if self.is_current() else difference

    def _read(self, index: int, values: list[Any], steady: Mapping[int, int], first: dict[int, int]) -> bool:
        place = self.places[index]
        values[index] = value = place.access.read(values[place.owner], place.key)
        if place.access is places.GLOBALS:
            return True
        if place.description != (describe_input(value) if place.is_input else describe(value)):
            return False
        shared = identities(value)
        return place.twins == tuple(
            steady[each] if each in steady else first.setdefault(each, index) for each in shared
        )

    def _read_moving(self) -> bool:
        values = self.values
        first: dict[int, int] = {}
        for index, read, owner, key, kind in self._reads:
            values[index] = value = read(values[owner], key)
            if type(value) is not kind and not self._read(index, values, self._steady, first):
                return False
        return True

    def _prepare(self) -> None:
        moving, count = self._moving, -1
        while len(moving) > count:  # Also what a moving place holds, and what shares its value.
            count = len(moving)
            moving |= {i for i, place in enumerate(self.places) if not moving.isdisjoint((place.owner, *place.twins))}
        tensors = [index for index, value in enumerate(self.values) if issubclass(type(value), Tensor)]
        self.moving_tensors = [index for index in tensors if index in moving]
        self._addresses = {index: self.values[index].data_ptr() for index in tensors}
        self._reads = [
            (index, place.access.read, place.owner, place.key, place.is_input and place.description)
            for index, place in enumerate(self.places)
            if index in moving
        ]
        steady = [index for index in range(len(self.places)) if index not in moving]
        self._steady = {each: i for i in reversed(steady) for each in identities(self.values[i])}
        self._is_unchanged = QuickCheck(self.places, self.values, steady, self._used, self._check_table).checker()
        self._checks = 0
