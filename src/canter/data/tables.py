"""Gives a table's own columns their roles, so that it is a log."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from canter.core.arrays import Array
from canter.core.errors import DataError, SettingError, suggestion
from canter.data.cells import Cells
from canter.data.files import CSV
from canter.data.log import Log, Origin, Text, role_of
from canter.data.steps import ROLES, with_steps
from canter.envs.codec.observations import as_label

_LONGEST_TITLE = 30  # Rows.
_FLAGS = ("terminated", "truncated", "first", "mask", "next_mask")
_NO_HEADING = r"column\d+|nan|None|<NA>"  # As DuckDB names one, and as an empty cell below a title reads.
_LONE_ROLES = ("reward", "terminated", "truncated", "first", "time")


def log_of_table(table: pd.DataFrame, roles: Mapping[str, Any], file: str | None = None) -> Log:
    """A role that `roles` leaves out goes to the column of its own name, if there is one."""
    roles = dict(roles)
    for role in roles.keys() - {*ROLES, "categories"}:
        raise SettingError(f"columns has no role {role!r}.{suggestion(role, ROLES)} They are {', '.join(ROLES)}.")
    categories = _categories(roles.pop("categories", {}))
    all_terminate = roles.pop("terminated") if isinstance(roles.get("terminated"), bool) else None
    table = _below_title(table, roles) if file else table
    is_filled = _is_filled(table)
    numbers = (table.index.to_numpy() if file else np.arange(len(table)))[is_filled]
    table, origin = table if is_filled.all() else table[is_filled], Origin(file or "the data", numbers)
    if table.empty:
        raise DataError(f"There are no rows in {origin.name}. Log at least one episode.")
    if is_csv := (file or "").lower().endswith(CSV):
        _check_no_overflow(table, origin)

    headings = {name: heading for role, given in roles.items() for name, heading in _headings(role, given, table)}
    taken = set(map(as_label, headings.values()))
    for heading in (str(each) for each in table.columns if as_label(each) not in taken):
        role, dot, key = heading.strip().partition(".")
        if as_label(role) in ROLES and as_label(role) not in roles:
            headings[as_label(role) + dot + key] = heading
    unused = [str(each) for each in table.columns if as_label(each) not in set(map(as_label, headings.values()))]
    for heading in categories.keys() - set(map(as_label, headings.values())):
        raise SettingError(
            f"columns lists the categories of {heading!r}, which has no role.{suggestion(heading, taken)}"
        )

    columns: dict[str, Any] = {}
    texts: dict[str, Text] = {}
    marks: dict[str, str] = {}
    for name, heading in headings.items():
        cells = Cells(_column(table, heading, origin), heading, origin)
        if name == "time":
            columns[name] = cells.times()
        elif role_of(name) == "episode":
            columns[name] = cells.identities()
        else:
            columns[name], text = cells.values(categories.get(as_label(heading)), role_of(name) in _FLAGS)
            texts |= {name: text} if text else {}
            marks[cells.decimal_mark] = heading
    if is_csv and {",", "."} <= marks.keys():
        raise DataError(
            f"In {file}, {marks[',']} has decimal commas, so the points in {marks['.']} may mark decimals or "
            "thousands. Save all numbers alike, and without separators of thousands."
        )
    _check_masks_fit(headings, texts)
    vectors = tuple(role for role, given in roles.items() if not isinstance(given, Mapping))
    notes = [f"dropped: {(~is_filled).sum():,} empty rows"] * (not is_filled.all())
    origin = replace(origin, headings=headings, texts=texts, vectors=vectors, unused=tuple(unused))
    log = Log(columns, origin=origin, notes=tuple(notes))
    return with_steps(log, all_terminate)


def _headings(role: str, given: Any, table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """The log's name for each of a role's columns, and the user's."""
    if isinstance(given, Mapping):
        for key, member in given.items():
            yield from _headings(f"{role}.{key}", member, table)
        return
    listed = (
        _listed(given) if not isinstance(given, str) or as_label(given) not in map(as_label, table.columns) else [given]
    )
    if not listed or len(set(map(as_label, listed))) < len(listed) or (role in _LONE_ROLES and len(listed) > 1):
        wanted = "one column's name" if role in _LONE_ROLES else "a column's name, or a list of different ones"
        raise SettingError(f"columns has {given!r:.80} for {role}, which takes {wanted}.")
    is_lone = role in _LONE_ROLES or (isinstance(given, str) and len(listed) == 1)
    for heading in listed:
        yield role if is_lone else f"{role}.{heading}", heading


def _listed(given: Any) -> list[str]:
    """A flag gives several names with commas between."""
    if isinstance(given, str):
        return [each.strip() for each in given.split(",")]
    return list(map(str, given)) if np.iterable(given) else [str(given)]


def _categories(given: Any) -> dict[str, list[str]]:
    if not isinstance(given, Mapping):
        raise SettingError(f"categories lists each column's texts, as {{'mode': ['off', 'on']}}, not {given!r:.60}.")
    return {as_label(heading): _listed(texts) for heading, texts in given.items()}


def _below_title(table: pd.DataFrame, roles: Mapping[str, Any]) -> pd.DataFrame:
    """The header is the first row that names the most columns. A spreadsheet pads a title to look like one."""
    wanted = {*ROLES, *(as_label(each) for role, given in roles.items() for _, each in _headings(role, given, table))}

    def named(cells: Any) -> int:
        return sum(bool(wanted & {as_label(cell), role_of(as_label(cell))}) for cell in cells)

    counts = [named(table.columns), *map(named, table.head(_LONGEST_TITLE).itertuples(index=False))]
    if place := counts.index(max(counts)):
        return table.iloc[place:].set_axis(list(map(str, table.iloc[place - 1])), axis=1).infer_objects()
    return table


def _is_filled(table: pd.DataFrame) -> Array:
    """A line of spaces is read as a first cell, with no others."""
    is_filled = table.notna().iloc[:, 1:].any(axis=1).to_numpy(bool, copy=True)
    first = table.iloc[:, :1][~is_filled].astype("string").fillna("")
    is_filled[~is_filled] = first.map(str.strip).astype(bool).any(axis=1).to_numpy(bool)
    return is_filled


def _check_no_overflow(table: pd.DataFrame, origin: Origin) -> None:
    """A stray separator moves the rest of its row along, and the last number under no heading."""
    if re.fullmatch(_NO_HEADING, str(table.columns[-1])) and (is_over := table.iloc[:, -1].notna()).any():
        cell = table.iloc[place := int(is_over.argmax()), -1]
        if not is_over.all() and re.fullmatch(r"[-+\d.,eE ]+", str(cell)):
            raise DataError(
                f"{origin.row(place)} has more cells than the header, and ends in {cell!s}. Look for a stray separator "
                "in it, such as a decimal comma; or give that last column a heading."
            )


def _check_masks_fit(headings: Mapping[str, str], texts: Mapping[str, Text]) -> None:
    for name, text in texts.items() if "mask" in map(role_of, headings) else ():
        if role_of(name) == "action" and not text.is_numbered:
            raise DataError(
                f"Nothing says which of the mask's columns is for which text in {headings[name]}. List its texts in "
                f"the mask's order, as columns={{'categories': {{{headings[name]!r}: {list(text.labels)}}}}}."
            )


def _column(table: pd.DataFrame, heading: str, origin: Origin) -> "pd.Series[Any]":
    names = list(map(str, table.columns))
    places = [place for place, name in enumerate(names) if name == heading]
    places = places or [place for place, name in enumerate(names) if as_label(name) == as_label(heading)]
    if not places:
        raise DataError(
            f"There is no column {heading!r} in {origin.name}.{suggestion(heading, names)} "
            f"It has {', '.join(names):.300}."
        )
    if places[1:]:
        raise DataError(f"{len(places)} columns of {origin.name} are called {heading!r}. Give them different names.")
    return table.iloc[:, places[0]]
