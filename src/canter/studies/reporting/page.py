"""A study as HTML: the whole report, and its first half for a notebook."""

from dataclasses import replace
from importlib import metadata

from canter.analysis.formatting import Sheet, show_number
from canter.analysis.html import Picture, fill
from canter.analysis.style import COLOURS
from canter.studies.reporting import figures, text
from canter.studies.reporting.findings import Findings
from canter.studies.reporting.results import printable

_MOST_DRAWN = 2 * len(COLOURS)


def document(findings: Findings, content: str) -> str:
    version = metadata.version("canter")
    return fill("studies/reporting/document.html.jinja", version=version, title=_title(findings), content=content)


def content(findings: Findings, *, whole: bool) -> str:
    """Unless it is `whole`, it has only the figures behind the verdict, and no settings and runs."""
    drawn, leading = _leaders(findings), figures.behind_verdict(findings)
    drawable = figures.drawable(drawn)
    return fill(
        "studies/reporting/report.html.jinja",
        whole=whole,
        title=_title(findings),
        overview=text.overview(findings),
        verdict=text.verdict(findings),
        is_decided=any(pair.is_conclusive for pair in findings.pairs),
        cautions=text.cautions(findings),
        explanation=text.explanation(findings),
        pairs=text.pairs_sheet(findings),
        verdicts=text.verdicts_sheet(findings),
        pairs_by_env=text.pairs_by_env_sheet(findings),
        scores=text.score_sheets(findings),
        leading=leading,
        pictures={name: Picture.of(draw()) for name, draw in drawable.items() if whole or name in leading},
        most_drawn=None if drawn is findings else _MOST_DRAWN,
        settings=_settings_sheet(findings),
        failed=text.failed_sheet(findings),
        skipped=text.skipped_sheet(findings),
        runs=_runs_sheet(findings),
    )


def _title(findings: Findings) -> str:
    return printable(findings.folder.resolve().name)


def _leaders(findings: Findings) -> Findings:
    """No more methods than a figure can show. A reference is among them, however it did."""
    references = [name for name in findings.ranking if name in (findings.against or ())][: _MOST_DRAWN // 2]
    methods = list(dict.fromkeys([*references, *findings.ranking, *(run.method for run in findings.results)]))
    if len(methods) <= _MOST_DRAWN:
        return findings
    return replace(findings, results=[run for run in findings.results if run.method in methods[:_MOST_DRAWN]])


def _settings_sheet(findings: Findings) -> Sheet:
    table = findings.settings
    rows = table.to_numpy().tolist() if len(table.columns) > 2 else []
    return Sheet("Settings that differ", ["method", "environment", *table.columns[2:]], rows)


def _runs_sheet(findings: Findings) -> Sheet:
    rows = [
        [
            *(run.method, run.env, str(run.seed), run.status, "" if run.baseline else f"{run.step:,}"),
            *(show_number(run.score), show_number(run.latest), findings.relative(run.path)),
        ]
        for run in findings.results
    ]
    return Sheet("Runs", ["method", "environment", "seed", "status", "step", "score", "latest return", "folder"], rows)
