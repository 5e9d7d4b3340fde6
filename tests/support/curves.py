"""Rendering a learning curve takes longer than most of the tests' runs."""

from unittest import mock

from canter.analysis.curves import curve_figure


def blank_curves():
    """Each run still builds its figure, and leaves an empty file. The fixture `real_curves` undoes this."""

    def draw(path, *data, **parts):
        curve_figure(*data, **parts)
        path.touch()

    return mock.patch("canter.training.wrap_up.draw_curve", draw)
