"""Turns results into verdicts and rows of Markdown."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from race import Result, Whole, on_threads
from sides import SIDES
from workloads import SHARE_MARK, WHOLE_PROCESS_MARK, WORKLOADS

Results = dict[str, Result | None]  # By side. None: it failed.

RATE_COLUMNS = ["Canter / fastest peer", "Mark", "Limit", "Canter / limit", "Verdict"]
LIMIT_COLUMNS = ["Environment, µs a step", "MFLOP a step", "Best GFLOP/s", "Arithmetic, µs a step", "Limit"]
WHOLE_COLUMNS = ["Library", "Seconds", "Peak memory, MB", "Share of Stable-Baselines3's time", "Mark", "Verdict"]
EVERYDAY_COLUMNS = ["Workload", "Canter", "Stable-Baselines3", "Ratio"]


@dataclass(frozen=True)
class Limit:
    env_seconds: float  # For one step.
    flops: float  # For one step.
    matrix_rate: float

    @property
    def rate(self) -> float:
        """Steps a second, if stepping and arithmetic take turns and nothing else takes any time."""
        return 1 / (self.env_seconds + self.flops / self.matrix_rate)


class Page:
    """Prints each line at once, and adds it to a file if there is one."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        if path:
            path.write_text("")

    def write(self, line: str) -> None:
        print(line, flush=True)
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                print(line, file=file)

    def row(self, cells: list[str]) -> None:
        self.write(f"| {' | '.join(cells)} |")

    def table(self, caption: str, header: list[str], rows: Iterable[list[str]]) -> None:
        """`rows` may measure as it goes."""
        self.write(f"{caption}\n")
        self.row(header)
        self.row(["---"] * len(header))
        for row in rows:
            self.row(row)
        self.write("")


def rate_row(name: str, sides: list[str], results: Results, limit: Limit | None) -> list[str]:
    workload, canter = WORKLOADS[name], results.get("canter")
    peers = [result.rate for side in workload.peers if (result := results.get(side))]
    ratio = canter.rate / max(peers) if canter and peers else None
    share = canter.rate / limit.rate if canter and limit else None

    def cell(side: str) -> str:
        if not (result := results.get(side)):
            return "failed" if side in results else ""
        return f"{result.rate:,.0f}{on_threads(result.threads) if workload.seeds == 1 else ''}"

    return [
        f"`{name}`",
        *map(cell, sides),
        "" if ratio is None else f"{ratio:.2f}",
        "" if workload.mark is None else f"{workload.mark:g}" + f" or {SHARE_MARK:.0%}" * workload.share_suffices,
        f"{limit.rate:,.0f}" if limit else "",
        "" if share is None else f"{share:.1%}",
        workload.verdict(ratio, share, all_peers=len(peers) == len(workload.peers)),
    ]


def limit_row(name: str, limit: Limit) -> list[str]:
    return [
        f"`{name}`",
        f"{limit.env_seconds * 1e6:,.2f}",
        f"{limit.flops / 1e6:,.2f}",
        f"{limit.matrix_rate / 1e9:,.0f}",
        f"{limit.flops / limit.matrix_rate * 1e6:,.2f}",
        f"{limit.rate:,.0f}",
    ]


def start_up_row(name: str, sides: list[str], results: Results) -> list[str]:
    return [f"`{name}`", *(f"{result.start_up:.1f}" if (result := results.get(side)) else "" for side in sides)]


def everyday_row(name: str, results: dict[str, Whole | None]) -> list[str]:
    ours, theirs = (result and result.work.seconds for result in map(results.get, ("canter", "sb3")))
    cells = (ours, theirs, ours and theirs and theirs / ours)
    return [f"`{name}`", *("" if cell is None else f"{cell:.1f}" for cell in cells)]


def whole_row(side: str, results: dict[str, Whole | None]) -> list[str]:
    if not (result := results[side]):
        return [SIDES[side].title, "failed", "", "", "", ""]
    cells = [
        SIDES[side].title + on_threads(result.threads),
        f"{result.work.seconds:.1f}",
        f"{result.peak_bytes / 1e6:,.0f}",
    ]
    if side != "canter" or not (peer := results.get("sb3")):
        return [*cells, "", "", ""]
    share = result.work.seconds / peer.work.seconds
    return [
        *cells,
        f"{share:.2f}",
        f"under {WHOLE_PROCESS_MARK}",
        "met" if share < WHOLE_PROCESS_MARK else "**missed**",
    ]
