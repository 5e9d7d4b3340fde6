from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from canter import CanterError, CanterWarning
from canter.analysis.panels import panels_figure
from canter.analysis.style import FORMATS, pens_for, render, save_figure


def figure_of(*rows, **options):
    table = pd.DataFrame(rows, columns=["panel", "label", "x", "y"])
    return panels_figure(table, x_label="x", y_label="y", **options)


def test_a_label_has_one_colour_in_every_panel():
    figure = figure_of(("p", "a", 1, 1), ("p", "b", 1, 2), ("q", "b", 1, 3), ("q", "_level", np.nan, 4))
    (a, b), (b_again, level) = (axes.lines for axes in figure.axes)
    assert len({line.get_color() for line in (a, b, level)}) == 3
    assert b_again.get_color() == b.get_color()
    assert level.get_ydata() == [4, 4]
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["a", "b", "_level"]
    assert [line.get_linestyle() for line in legend.get_lines()] == ["-", "-", level.get_linestyle()]


def test_the_band_of_a_single_point_shows():
    table = pd.DataFrame([{"panel": "p", "label": "a", "x": 5, "y": 2, "low": 1, "high": 3}])
    (bar,) = panels_figure(table, x_label="x", y_label="y").axes[0].collections
    assert [segment.tolist() for segment in bar.get_segments()] == [[[5, 1], [5, 3]]]


def test_many_labels_look_different():
    assert len(set(pens_for(map(str, range(28))).values())) == 28


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")  # Matplotlib 3.8 gets some from pyparsing.
@pytest.mark.parametrize("format", FORMATS)
def test_any_name_is_drawn_and_the_bytes_repeat(format):
    name = r"$\nonsense{$ <b>&" + "long" * 50
    rows = (name, name, 1, 1), (name, name, 2, 3)
    data, again = (render(figure_of(*rows, caption=name, log_x=True), format) for _ in range(2))
    assert data == again
    assert data.startswith({"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}[format])
    assert b"/Type3" not in data


@pytest.mark.filterwarnings("error")
def test_letters_that_the_font_lacks_stay_text_in_an_svg_and_else_get_one_warning():
    figure = figure_of(("迷路", "方法", 1, 1))
    assert ">方法</text>" in render(figure, "svg").decode()
    with pytest.warns(CanterWarning, match="lacks [迷路方法]{4}, .* SVG") as caught:
        render(figure, "png")
    assert len(caught) == 1


def test_a_missing_folder_is_made_and_an_impossible_one_is_named():
    figure = figure_of(("p", "a", 1, 1))
    save_figure(figure, "new/figure.SVG")
    assert Path("new/figure.SVG").read_bytes().startswith(b"<?xml")
    with pytest.raises(CanterError, match=r"Cannot write new/figure\.SVG/inner\.svg"):
        save_figure(figure, "new/figure.SVG/inner.svg")
