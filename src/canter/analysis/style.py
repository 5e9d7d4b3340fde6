"""What all figures share: colours, a grid of panels with a legend and a caption, and saving."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from canter.core.errors import RunError, SettingError, warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Dashes: TypeAlias = Literal["-", "--", "-.", ":"]

FORMATS = ("png", "svg", "pdf")
GREY = "#666666"
# The palette of Okabe and Ito, which colour-blind readers can tell apart, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # A name with $ in it is not a formula.

_DASHES: tuple[Dashes, ...] = ("-", "--", "-.", ":")
_PAGE_WIDTH = 7.0  # Inches: both columns of a paper.
_CHARACTERS_PER_INCH = 15  # In small type.
_MAX_LEGEND_ENTRIES = len(COLOURS) * len(_DASHES)


@dataclass(frozen=True)
class Pen:
    """How one method's lines are drawn."""

    colour: str
    dashes: Dashes = "-"


def pens_for(labels: Iterable[str]) -> dict[str, Pen]:
    """A pen for each distinct label, by its position. When the colours run out they return with other dashes."""
    return {
        label: Pen(COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)])
        for index, label in enumerate(dict.fromkeys(labels))
    }


def panel_grid(
    titles: Sequence[str], *, columns: int = 3, height: float | None = None, **sharing: Any
) -> tuple["Figure", list["Axes"]]:
    """A figure that fits a paper's page, with a panel of `height` inches for each title."""
    from canter.analysis.figure import ShownFigure

    rows = math.ceil(len(titles) / columns)
    columns = math.ceil(len(titles) / rows)
    width = 5.0 if columns == 1 else _PAGE_WIDTH * max(1, columns / 3)
    figure = ShownFigure(figsize=(width, rows * (height or {1: 3.0, 2: 2.6}.get(columns, 2.1))), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for spare in panels[len(titles) :]:
        spare.remove()
    for axes, title in zip(panels, titles, strict=False):
        lines = textwrap.fill(shorten(title, 90), int(width / columns * 11))
        axes.set_title(lines, loc="left", fontsize="medium", **AS_TEXT)
        axes.set_axisbelow(True)
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(which="both", labelsize="small")
    return figure, panels[: len(titles)]


def label_axes(panels: Sequence["Axes"], x_label: str, y_label: str) -> None:
    """Labels the left and the lower edge of the grid."""
    columns = sum(axes.get_subplotspec().is_first_row() for axes in panels)  # type: ignore[union-attr]
    for axes in panels[-columns:]:
        axes.set_xlabel(x_label, fontsize="small", **AS_TEXT)
    for axes in panels[::columns]:
        axes.set_ylabel(y_label, fontsize="small", **AS_TEXT)


def add_legend(figure: "Figure", pens: Mapping[str, Pen]) -> None:
    """Above the panels, in as many columns as fit. The figure grows to make room."""
    from matplotlib.lines import Line2D

    labels = [shorten(label, 70) for label in pens][:_MAX_LEGEND_ENTRIES]
    handles = [Line2D([], [], color=pen.colour, linestyle=pen.dashes) for pen in pens.values()][: len(labels)]
    if len(pens) > len(labels):
        handles.append(Line2D([], [], linestyle="none"))
        labels.append(f"and {len(pens) - len(labels):,} more")
    room = figure.get_figwidth() * _CHARACTERS_PER_INCH
    rows = math.ceil(len(labels) / max(1, room // (max(map(len, labels)) + 10)))
    layout: dict[str, Any] = {"loc": "outside upper center", "ncols": math.ceil(len(labels) / rows)}
    # The labels are filled in afterwards, because a legend drops those that begin with an underscore.
    legend = figure.legend(handles, ["label"] * len(labels), frameon=False, fontsize="small", **layout)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TEXT)
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.18 * rows)


def add_caption(figure: "Figure", caption: str) -> None:
    """Below the panels. The figure grows to make room."""
    if lines := textwrap.wrap(shorten(caption, 1000), int(figure.get_figwidth() * (_CHARACTERS_PER_INCH + 1))):
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", color=GREY, fontsize=7.5, **AS_TEXT)
        figure.set_figheight(figure.get_figheight() + 0.1 + 0.13 * len(lines))


def shorten(text: str, length: int) -> str:
    """On one line, and without its middle if it is too long, since like names differ at either end."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def format_of(path: str | Path) -> str:
    if (suffix := Path(path).suffix[1:].lower()) not in FORMATS:
        raise SettingError(f"{path} does not name a kind of figure. End it in .png, .svg or .pdf.")
    return suffix


def save_figure(figure: "Figure", path: str | Path) -> None:
    """In the format that the suffix names, and in a folder that is made if need be."""
    data, path = render(figure, format_of(path)), Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Choose a folder that is writable.") from error


def render(figure: "Figure", format: str) -> bytes:
    """The same figure gives the same bytes."""
    from matplotlib import rc_context

    file = io.BytesIO()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(format)
    # Publishers refuse the Type 3 fonts that are the default. An SVG keeps text, which its viewer has fonts for.
    fonts = rc_context({"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "canter"})
    with fonts, warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(file, format=format, dpi=200, metadata=undated)
    lacking = ""
    for each in caught:
        if glyph := re.match(r"Glyph (\d+) .* missing from", str(each.message)):
            lacking += chr(int(glyph[1]))
        else:
            warnings.warn(each.message, stacklevel=2)
    if lacking and format != "svg":
        warn(
            f"The figure's font lacks {''.join(dict.fromkeys(lacking)):.20}, so it shows boxes. Save it as SVG, or "
            'name a font that has them in matplotlib.rcParams["font.family"].'
        )
    return file.getvalue()
