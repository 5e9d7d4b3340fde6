"""The class of every figure that Canter draws. Importing it imports matplotlib."""

from matplotlib.figure import Figure

from canter.analysis.style import render

_PIXELS_PER_INCH = 100  # On the screen. The image has twice as many.


class ShownFigure(Figure):
    """A notebook shows matplotlib's own figures only once pyplot has drawn one."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return render(self, "png"), {"width": round(self.get_figwidth() * _PIXELS_PER_INCH)}
