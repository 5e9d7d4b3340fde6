"""A study as HTML: the whole report, and its first half for a notebook."""

from dataclasses import replace
from importlib import metadata

from canter.analysis.formatting import Sheet, show_number
from canter.analysis.html import Picture, fill
from canter.analysis.style import COLOURS
from canter.studies.reporting import figures, text
from canter.studies.reporting.results import printable
from canter.studies.reporting.statistics import Statistics

_MOST_DRAWN = 2 * len(COLOURS)


def document(stats: Statistics, content: str) -> str:
    version = metadata.version("canter")
    return fill("studies/reporting/document.html.jinja", version=version, title=_title(stats), content=content)


def content(stats: Statistics, *, whole: bool) -> str:
    """Unless it is `whole`, it has only the figures behind the verdict, and no settings and runs."""
    drawn, leading = _leaders(stats), figures.behind_verdict(stats)
    drawable = figures.drawable(drawn)
    return fill(
        "studies/reporting/report.html.jinja",
        whole=whole,
        title=_title(stats),
        overview=text.overview(stats),
        verdict=text.verdict(stats),
        is_decided=any(pair.is_conclusive for pair in stats.pairs),
        cautions=text.cautions(stats),
        explanation=text.explanation(stats),
        pairs=text.pairs_sheet(stats),
        verdicts=text.verdicts_sheet(stats),
        pairs_by_env=text.pairs_by_env_sheet(stats),
        scores=text.score_sheets(stats),
        leading=leading,
        pictures={name: Picture.of(draw()) for name, draw in drawable.items() if whole or name in leading},
        most_drawn=None if drawn is stats else _MOST_DRAWN,
        settings=_settings_sheet(stats),
        failed=text.failed_sheet(stats),
        skipped=text.skipped_sheet(stats),
        runs=_runs_sheet(stats),
    )


def _title(stats: Statistics) -> str:
    return printable(stats.folder.resolve().name)


def _leaders(stats: Statistics) -> Statistics:
    """No more methods than a figure can show. A reference is among them, however it did."""
    references = [name for name in stats.ranking if name in (stats.against or ())][: _MOST_DRAWN // 2]
    methods = list(dict.fromkeys([*references, *stats.ranking, *(run.method for run in stats.results)]))
    if len(methods) <= _MOST_DRAWN:
        return stats
    return replace(stats, results=[run for run in stats.results if run.method in methods[:_MOST_DRAWN]])


def _settings_sheet(stats: Statistics) -> Sheet:
    table = stats.settings
    rows = table.to_numpy().tolist() if len(table.columns) > 2 else []
    return Sheet("Settings that differ", ["method", "environment", *table.columns[2:]], rows)


def _runs_sheet(stats: Statistics) -> Sheet:
    rows = [
        [
            *(run.method, run.env, str(run.seed), run.status, "" if run.baseline else f"{run.step:,}"),
            *(show_number(run.score), show_number(run.latest), stats.relative(run.path)),
        ]
        for run in stats.results
    ]
    return Sheet("Runs", ["method", "environment", "seed", "status", "step", "score", "latest return", "folder"], rows)
