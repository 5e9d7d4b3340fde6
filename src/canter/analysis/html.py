"""HTML for reports and notebooks. It has no script, loads nothing, and escapes all text."""

import base64
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jinja2

from canter.analysis.formatting import Sheet
from canter.analysis.style import render

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    _Path = Path
else:
    _Path = type(Path())  # Before Python 3.12, Path itself cannot be derived from.


@dataclass(frozen=True)
class Picture:
    address: str  # A data URL. As an image, an SVG can run nothing, and its ids cannot meet another's.
    inches: float

    @classmethod
    def of(cls, figure: "Figure", format: str = "svg") -> Self:
        kind = "image/svg+xml" if format == "svg" else f"image/{format}"
        return cls(data_url(kind, render(figure, format)), figure.get_figwidth())


class ShownPath(_Path):
    """The path of a page, which a notebook shows as that page. A path that is derived from it is an ordinary one."""

    _content: str | None = None

    @classmethod
    def of(cls, path: Path, content: str) -> Self:
        shown = cls(path)
        shown._content = content
        return shown

    def _repr_html_(self) -> str | None:
        return self._content

    def __repr__(self) -> str:
        return repr(Path(self))


def card(heading: str, sheet: Sheet, pictures: Sequence[Picture], notes: Sequence[str] = (), log: str = "") -> str:
    """A result in a notebook: a table, with sentences and lines of plain text below it, and its figures."""
    return fill("analysis/card.html.jinja", heading=heading, sheet=sheet, pictures=pictures, notes=notes, log=log)


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def fill(template: str, **values: Any) -> str:
    """`template` is a path within the package."""
    text = _jinja().get_template(template).render(values)
    return text.encode(errors="backslashreplace").decode()  # A file's name may hold what UTF-8 cannot.


@functools.cache
def _jinja() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
