"""Panels of estimates with their intervals, from a table."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from canter.analysis.style import AS_TEXT, Pen, add_caption, label_axes, panel_grid, shorten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABEL_WIDTH = 28  # Characters.


def dots_figure(table: pd.DataFrame, *, x_label: str, caption: str, pens: Mapping[str, Pen]) -> "Figure":
    """A panel for each `panel` of the table, with a row for each `label`: a bar from `low` to `high`, marked at `x`.

    An optional column `dots` holds the values behind each estimate.
    """
    from matplotlib.ticker import MaxNLocator

    places = {label: place for place, label in enumerate(label for label in pens if (table["label"] == label).any())}
    by_panel = table.groupby("panel", sort=False)
    labels = [textwrap.fill(shorten(label, 3 * _LABEL_WIDTH), _LABEL_WIDTH) for label in places]
    row_height = 0.27 + 0.12 * max(label.count("\n") for label in labels)
    titles = [str(title) for title, _ in by_panel]
    figure, panels = panel_grid(titles, height=0.85 + row_height * len(places), sharey=True)
    for axes, (_, rows) in zip(panels, by_panel, strict=True):
        for row in rows.to_dict("records"):
            place, colour = places[row["label"]], pens[row["label"]].colour
            axes.barh(place, row["high"] - row["low"], 0.62, row["low"], color=colour, alpha=0.28, linewidth=0)
            axes.plot([row["x"]] * 2, [place - 0.31, place + 0.31], color=colour, linewidth=1.8, solid_capstyle="butt")
            if count := len(dots := row.get("dots", ())):
                offsets = (np.arange(count) - (count - 1) / 2) * 0.44 / max(count - 1, 4)  # Equal scores all show.
                axes.plot(dots, place + offsets, "o", color=colour, markersize=3.6, markeredgewidth=0, alpha=0.85)
        axes.use_sticky_edges = False
        axes.grid(False, axis="y")
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.xaxis.set_major_locator(MaxNLocator(6 if len(panels) == 1 else 4, steps=[1, 2, 2.5, 5, 10]))
        axes.set_yticks(list(places.values()), labels, **AS_TEXT)
        axes.set_ylim(len(places) - 0.5, -0.5)
    label_axes(panels, x_label, "")
    add_caption(figure, caption)
    return figure
