"""An evaluation in a notebook: its table, the spread of its returns, and its film."""

from pathlib import Path

from canter.analysis.curves import returns_figure
from canter.analysis.formatting import Sheet, counted
from canter.analysis.html import Picture, card, data_url
from canter.evaluation.evaluate import Evaluation, show_return
from canter.evaluation.recording import frame_name

_KINDS = {".gif": "image/gif", ".mp4": "video/mp4", ".png": "image/png"}
_MOST_BYTES = 20_000_000  # The notebook's own file holds the film.
_FILM_INCHES = 4.0


def as_html(result: Evaluation) -> str:
    count = len(result.returns)
    rows = [("mean return", show_return(result.mean))]
    if count > 1:
        rows.append(("95% interval", " to ".join(map(show_return, result.interval))))
        rows.append(("worst and best", f"{show_return(result.returns.min())} and {show_return(result.returns.max())}"))
    rows += [*result.rows_by_agent(), ("mean length", show_return(result.lengths.mean()))]
    rows += [] if result.success_rate is None else [("successes", f"{result.success_rate:.0%}")]
    rows += [("capped", counted(result.capped, "episode"))] * bool(result.capped) + result.rows_by_total()
    pictures, notes = _film(result.recording) if result.recording else ([], [])
    if count > 1 or not pictures:
        pictures.append(Picture.of(returns_figure(result.returns, result.interval)))
    return card(f"Evaluation of {counted(count, 'episode')}", Sheet("", [], list(map(list, rows))), pictures, notes)


def _film(path: Path) -> tuple[list[Picture], list[str]]:
    """And what there is to say of it."""
    kind = _KINDS[path.suffix.lower()]
    file = path.with_name(frame_name(path.name, 0)) if kind == "image/png" else path
    try:
        if (size := file.stat().st_size) > _MOST_BYTES:
            return [], [f"{path} is too large to show, at {size / 1e6:.0f} MB. Record fewer steps, or an .mp4."]
        picture = Picture(data_url(kind, file.read_bytes()), _FILM_INCHES)
    except OSError as error:
        return [], [f"The recording {file} cannot be read: {error.strerror}."]
    return [picture], [f"This is the first frame in {path.parent}. A .gif or an .mp4 plays here."] * (file != path)
