"""Rewrites the tables of settings.md from the settings dataclasses and the presets."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from canter.agents.presets import presets_of
from canter.agents.registry import ALGORITHMS
from canter.agents.settings import AgentSettings, ReplaySettings, RolloutSettings
from canter.cli.parser import placeholder, run_groups, shape_of, show_value
from canter.core.settings import Setting, Settings, meanings_of, settings_of
from canter.runs.settings import CHANGEABLE, RunSettings

REFERENCE = Path(__file__).with_name("reference")
MARK = "<!-- `make docs` writes everything below this line. -->"
STORES = {"rollouts": RolloutSettings, "a replay": ReplaySettings}
SHARED = {"Settings of every agent": AgentSettings} | {f"Of agents with {name}": kind for name, kind in STORES.items()}


def table(*rows: Iterable[str]) -> str:
    header, *body = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def settings_table(settings: type[Settings], names: Iterable[str]) -> str:
    known, meanings = settings_of(settings), meanings_of(settings)
    rows = [["Setting", "Takes", "Default", "Meaning"]]
    for name in names:
        setting = known[name]
        takes = "true or false" if shape_of(setting) == "switch" else f"`{placeholder(setting.kind)}`"
        limits = dict.fromkeys(map(str, setting.limits))
        rows.append([f"`{name}`", ", ".join([takes, *limits]), f"`{show_value(setting.default)}`", meanings[name]])
    return table(*rows)


def listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"`{name}={show_value(value)}`" for name, value in values.items())


def sections() -> Iterator[str]:
    yield "## Settings of every run"
    yield f"These may change when a run is continued: {', '.join(f'`{name}`' for name in sorted(CHANGEABLE))}."
    for title, names in run_groups().items():
        yield f"### {title}"
        yield settings_table(RunSettings, names)
    shared: dict[str, Setting] = {}
    for title, owner in SHARED.items():
        own = {name: setting for name, setting in settings_of(owner).items() if name not in shared}
        yield f"## {title}"
        yield settings_table(owner, own)
        shared |= own
    for algorithm, entry in ALGORITHMS.items():
        settings = entry.load().Settings
        known, stores = settings_of(settings), [name for name, kind in STORES.items() if issubclass(settings, kind)]
        changed = {name: each.default for name, each in known.items() if each.default != shared.get(name, each).default}
        yield f"## `{algorithm}`"
        yield f"{entry.summary}. It takes {entry.takes} actions, and learns from {' and '.join(stores)}."
        if changed:
            yield f"Its own defaults: {listed(changed)}."
        if own_names := [name for name in known if name not in shared]:
            yield settings_table(settings, own_names)
        rows = [[f"`{preset}`", listed(values)] for preset, values in presets_of(algorithm).items()]
        if rows:
            yield table(["Preset", "Values"], *rows)


def refreshed(page: str, generated: Iterable[str]) -> str:
    return "\n\n".join([page.partition(MARK)[0] + MARK, *generated]) + "\n"


if __name__ == "__main__":
    path = REFERENCE / "settings.md"
    path.write_text(refreshed(path.read_text("utf-8"), sections()), "utf-8")
