"""Rewrites the support table of algorithms.md by trying each feature, and api.md from the source."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from generate_settings import REFERENCE, refreshed, table

import canter
from canter.agents.building import build_agent
from canter.agents.registry import ALGORITHMS, why_unfit
from canter.cli import COMMANDS
from canter.core.errors import SettingError
from canter.core.settings import Settings, settings_of
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.runs.config import resolve_config

CATEGORY = Leaf(name="seen", kind="category", shape=(), dtype="int64", sizes=(2,), starts=(0,))
IMAGE = Leaf(name="camera", kind="image", shape=(8, 8), dtype="uint8", bounds=(0, 255))
CHOICE = ActionPart(name="choice", kind="choice", shape=(), sizes=(2,), starts=(0,))
NUMBER = ActionPart(name="number", kind="number", shape=(1,), low=(-1,), high=(1,))
ACTIONS = {"Discrete": (CHOICE,), "Continuous": (NUMBER,), "Mixed": (CHOICE, NUMBER)}
OPTIONS = {"memory": "gru", "n_step": 3, "priority_exponent": 0.5, "hindsight": "future", "curiosity": "icm"}
OPTIONS |= {"noise": "pink"}
FOR_ALGORITHMS = ("Agent", "Batch", "Decision", "Experience", "Obs", "Random", "Target")  # In building-blocks.md.

# Members that only Canter's other packages use, and that are therefore neither listed nor promised.
INTERNAL = {
    "of",
    "at_each",
    "rows_by_agent",
    "measures",
    "with_fixed",
    "call",
    "check_fit",
    "gaussian_heads",
    "values_actions",
    "squashes_actions",
    "idle_settings",
    "position",
    "history",
    "depends_on_budget",
    "online",
    "storage",
    "channels",
    "needs",
    "generator",
    "rest",
    "reseed",
    "on_host",
    "filler",
    "refill",
    "previous_step",
    "return_range",
}


def support_of(algorithm: str) -> dict[str, bool]:
    entry = ALGORITHMS[algorithm]
    spaces = {kind: Spaces(leaves=(CATEGORY,), parts=parts) for kind, parts in ACTIONS.items()}
    found = {kind: why_unfit(entry, each) is None for kind, each in spaces.items()}
    usual = next(each for kind, each in spaces.items() if found[kind])

    def accepts(leaves: tuple[Leaf, ...] = (), **settings: Any) -> bool:
        if not settings.keys() <= settings_of(entry.load().Settings).keys():
            return False
        try:
            config = resolve_config(algorithm, None, settings, has_own_source=True)
            if leaves:
                build_agent(entry.load(), replace(usual, leaves=leaves), config.agent, seed=0)
        except SettingError:
            return False
        return True

    found["Images"] = why_unfit(entry, replace(usual, leaves=(IMAGE,))) is None
    found["`critic_only`"] = accepts((CATEGORY, replace(CATEGORY, name="hidden", critic_only=True)))
    return found | {f"`{name}`": accepts(**{name: value}) for name, value in OPTIONS.items()}


def support_table() -> Iterator[str]:
    """Algorithms that support the same share a row."""
    rows: dict[tuple[bool, ...], list[str]] = {}
    for algorithm in ALGORITHMS:
        support = support_of(algorithm)
        rows.setdefault(tuple(support.values()), []).append(f"`{algorithm}`")
    cells = ([", ".join(names), *("Yes" if each else "" for each in row)] for row, names in rows.items())
    yield table(["Algorithms", *support], *cells)


@functools.cache
def source(thing: Any) -> str:
    return textwrap.dedent(inspect.getsource(thing))


@functools.cache
def definition(thing: Any) -> Any:
    """Its source as a tree, which has the annotations as they were written."""
    return ast.parse(source(thing)).body[0]


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = function.args
    for argument in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg):
        if argument:
            argument.annotation = None
    return f"{name}({re.sub(r'^(self|cls)(, /)?(, |$)', '', ast.unparse(arguments))})"


def is_public(member: str) -> bool:
    return member == "__call__" or not (member.startswith("_") or member in INTERNAL)


def members(owner: type) -> Iterator[tuple[str, str, str]]:
    """The name, the spelling and the meaning of each public field and method that the class itself declares."""
    lines = source(owner).splitlines()
    for statement in definition(owner).body:
        node = statement.body[0] if isinstance(statement, ast.If) else statement  # Declared only for type checkers.
        if node is not statement and isinstance(node, ast.Assign):
            yield (name := ast.unparse(node.targets[0])), name, lines[node.lineno - 1].partition("  # ")[2]
        elif isinstance(node, ast.AnnAssign) and is_public(name := ast.unparse(node.target)):
            yield name, name, lines[node.end_lineno - 1].partition("  # ")[2]
        elif isinstance(node, ast.FunctionDef) and is_public(node.name):
            marks = " ".join(map(ast.unparse, node.decorator_list))
            if "setter" not in marks and "overload" not in marks:
                spelling = node.name if "property" in marks else signature(node.name, node)
                yield node.name, spelling, " ".join((ast.get_docstring(node) or "").split())


def exported(module: ModuleType) -> dict[str, Any]:
    return {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}


def describe(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    node = definition(thing)
    makers = [node, *node.body] if inspect.isclass(thing) else [node]
    for maker in makers:
        if isinstance(maker, ast.FunctionDef) and (maker is node or maker.name == "__init__"):
            yield f"`{signature(name, maker)}`"
    if text := ast.get_docstring(node):
        yield text
    if not inspect.isclass(thing):
        return
    if issubclass(thing, Settings):
        yield "[Settings](settings.md) lists its fields."
    elif (short := thing.__name__) in FOR_ALGORITHMS:
        yield f"The [reference for writing algorithms](building-blocks.md#{short.lower()}) lists its members."
    elif rows := [[f"`{spelling}`", meaning] for _, spelling, meaning in members(thing)]:
        yield table(["Member", "Meaning"], *rows)


def summary(thing: Any) -> str:
    text = thing.__doc__ or ""
    is_written = not text.startswith(f"{thing.__name__}(")  # A dataclass without a docstring gets its signature.
    return " ".join(text.partition("\n\n")[0].split()) if is_written else ""


def api() -> Iterator[str]:
    yield "## Commands"
    yield table(["Command", "What it does"], *([f"`canter {name}`", text] for name, text in COMMANDS.items()))
    for title, belongs in (("Functions", inspect.isfunction), ("Classes", inspect.isclass)):
        yield f"## {title}"
        for name, thing in exported(canter).items():
            if belongs(thing):
                yield from describe(name, thing)
    yield "## `canter.agents`"
    classes = ([f"`{entry.class_name}`", f"`{name}`", entry.summary] for name, entry in ALGORITHMS.items())
    yield table(["Class", "Algorithm", "What it is"], *classes)
    for module in (canter.offline, canter.linear):
        yield f"## `{module.__name__}`"
        yield table(["Name", "What it is"], *([f"`{name}`", summary(getattr(module, name))] for name in module.__all__))


PAGES = {"algorithms.md": support_table, "api.md": api}

if __name__ == "__main__":
    for page, sections in PAGES.items():
        path = REFERENCE / page
        path.write_text(refreshed(path.read_text("utf-8"), sections()), "utf-8")
