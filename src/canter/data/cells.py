"""What the cells of a table's column mean: numbers, flags, categories or times."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from canter.core.arrays import Array
from canter.core.errors import DataError
from canter.data.log import Origin, Text
from canter.envs.codec.observations import FLOAT32_MAX, as_label, beyond_float32

MOST_CATEGORIES = 256
_TRUTH = {"true": 1.0, "false": 0.0}
_FLAGS = _TRUTH | {"yes": 1.0, "no": 0.0}
_GAPS = ("", "nan", "n/a", "#n/a", "null")
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


class Cells:
    """One column. Each different text in it is looked at once."""

    def __init__(self, column: "pd.Series[Any]", heading: str, origin: Origin) -> None:
        self._column, self._heading, self._origin = column, heading, origin
        self.decimal_mark = "." * (column.dtype.kind == "f")  # That of its numbers, once they are read.
        self.is_text = column.dtype.kind == "O" and not any(map(_is_nested, column.dropna().head(1)))
        if self.is_text:
            self._codes, found = pd.factorize(column)
            self._spellings = pd.Series(np.asarray(found, object), dtype=object).astype(str).str.strip()
            self._texts = self._spellings.str.replace("\N{MINUS SIGN}", "-").str.casefold()

    def values(self, categories: Sequence[Any] | None = None, is_flag: bool = False) -> tuple[Any, Text | None]:
        """Numbers, with NaN for a gap; and for text, its labels. Nested cells are left as they are."""
        if not self.is_text:
            is_plain = isinstance(self._column.dtype, np.dtype)
            values = self._column.to_numpy() if is_plain else self._column.to_numpy(np.float64, na_value=np.nan)
            if values.dtype.kind in "mM":
                self._refuse(0, "Only the roles episode and time take dates. Make a number of it, such as the hour.")
            return _compact(values), None
        truth = _FLAGS if is_flag else _TRUTH
        if categories is None and self._texts.isin([*truth, *_GAPS]).all():
            return _compact(self._by_row(self._texts.map(truth))), None
        if categories is None and (numbers := self._numbers()) is not None:
            return _compact(numbers), None
        spelled = {as_label(each): each for each in self._spellings[~self._texts.isin(_GAPS)].sort_values()}
        labels = tuple(map(str, categories or (spelled[each] for each in sorted(spelled))))
        if categories is None and len(labels) > MOST_CATEGORIES:
            self._refuse(
                0,
                f"That is no number, and the column's {len(labels):,} different texts are past the limit of "
                f"{MOST_CATEGORIES} categories. Write plain numbers, one to a cell, or leave the column out.",
            )
        places = self._spellings.map(as_label).map({as_label(each): place for place, each in enumerate(labels)})
        self._require(places.notna() | self._texts.isin(_GAPS), f"Add it to its categories, {list(labels)}.")
        return _compact(self._by_row(places)), Text(labels, is_numbered=categories is not None)

    def identities(self) -> Array:
        """A number for each episode's name. Text is numbered as it first appears, so that its spelling is no matter."""
        if self.is_text and (numbers := self._numbers(leniently=True)) is not None:
            return numbers
        if self.is_text:
            return self._by_row(pd.Series(pd.factorize(self._texts.where(self._texts != ""))[0]).replace(-1, np.nan))
        codes = pd.factorize(self._column, sort=True)[0]
        return np.where(codes < 0, np.nan, codes)

    def times(self) -> list[Array]:
        """Each possible reading, with dates in seconds. There are several if the day or the month could come first."""
        if self._column.dtype.kind in "mM":
            return [_seconds(self._column)]
        if not self.is_text:
            return [self._column.to_numpy(np.float64, na_value=np.nan)]
        if (numbers := self._numbers(leniently=True)) is not None:
            return [numbers]
        spellings, is_gap = self._spellings.where(~self._texts.isin(_GAPS)), self._texts.isin(_GAPS)
        with warnings.catch_warnings(action="ignore"):  # Of how it reads them, which is checked here.
            ways = _ways_to_read(spellings.dropna())
            read = [_seconds(pd.to_datetime(spellings, errors="coerce", utc=True, **way)) for way in ways]
        whole = [each for each in read if (is_gap | ~np.isnan(each)).all()]
        if not whole:
            best = min(read, key=lambda each: np.isnan(each).sum())
            self._require(is_gap | ~np.isnan(best), "Write all times alike, best as 2024-03-01 14:30.")
        return [self._by_row(pd.Series(each)) for each in whole]

    def _numbers(self, leniently: bool = False) -> Array | None:
        """None for text that is no numbers. Unless `leniently`, text among numbers is taken for a fault."""
        texts, is_gap = self._texts, self._texts.isin(_GAPS)
        numbers = _parsed(texts.str.replace(",", ".", regex=False))
        is_fine = is_gap | numbers.notna()
        if not is_fine.all() and (leniently or self._by_row(numbers.notna()).mean() < 0.5):
            if not leniently:
                is_number = texts.str.fullmatch(r"[-+(]?\W?[\d.,'\s]+[%)]?")
                self._require(is_fine | ~is_number, "Write plain numbers, without separators of thousands or units.")
            return None
        self._require(is_fine, "The rest of that column are numbers. Mend the cell, or list the column's `categories`.")
        has_comma, has_point = (texts.str.contains(mark, regex=False) for mark in ",.")
        self.decimal_mark = "," if has_comma.any() else "." * bool(has_point.any())
        if has_comma.any() and (has_point.any() or texts[has_comma].str.fullmatch(_THOUSANDS).all()):
            self._require(
                ~has_comma, "Its comma may mark decimals or thousands. Save the numbers with a decimal point."
            )
        return self._by_row(numbers)

    def _by_row(self, by_text: "pd.Series[Any]") -> Array:
        """From a value for each different text to one for each row. A gap's code is -1, which picks a final NaN."""
        return np.asarray(np.append(by_text.to_numpy(np.float64, na_value=np.nan), np.nan)[self._codes])

    def _require(self, by_text: "pd.Series[Any]", remedy: str) -> None:
        if not by_text.all():
            self._refuse(int(np.argmax(self._by_row(by_text) == 0)), remedy)

    def _refuse(self, place: int, remedy: str) -> NoReturn:
        raise DataError(
            f"{self._origin.row(place)} has {str(self._column.iloc[place])!r:.60} in {self._heading}. {remedy}"
        )


def _ways_to_read(dates: "pd.Series[Any]") -> list[dict[str, Any]]:
    """Keywords for `pd.to_datetime`, for each order that fits all dates. Alone, it would choose anew for each date."""
    if dates.str.match(r"\d{4}\D").all():
        return [{"format": "ISO8601"}, {}]
    may_be_month = ~(dates.str.extract(r"^(\d\d?)[-./](\d\d?)[-./]").astype(float) > 12).any()
    ways: list[dict[str, Any]] = [{"dayfirst": bool(place)} for place in (0, 1) if may_be_month[place]]
    may_start_with_year = may_be_month[1] and dates.str.match(r"\d\d-\d\d-\d\d\b").all()
    return ways + [{"yearfirst": True}] * bool(may_start_with_year) or [{"format": "ISO8601"}]


def _is_nested(cell: Any) -> bool:
    return np.iterable(cell) and not isinstance(cell, str)


def _parsed(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    """pandas says which are numbers, and Python converts them, since it alone rounds as a CSV reader does."""
    return texts.where(pd.to_numeric(texts, errors="coerce").notna()).astype(np.float64)


def _compact(values: Array) -> Array:
    """In float32, where that loses nothing which a policy would see."""
    if values.dtype.kind not in "iuf" or beyond_float32(values).any() or (np.abs(values) > FLOAT32_MAX).any():
        return values
    return values.astype(np.float32)


def _seconds(times: "pd.Series[Any]") -> Array:
    elapsed = times if times.dtype.kind == "m" else times - times.min()
    return np.asarray(elapsed.dt.total_seconds().to_numpy(np.float64))
