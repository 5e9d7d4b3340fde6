"""The rules of the source's layout, which docs/reference/architecture.md gives."""

import ast
import collections
import functools
import re
from pathlib import Path

import canter
from canter.training.loop import Loop

SOURCE = Path(canter.__file__).parent
MODULES = list(SOURCE.rglob("*.py"))


@functools.cache
def classes():
    """Each class statement, and whether it is at the top of its module."""
    trees = (ast.parse(path.read_text("utf-8")) for path in MODULES)
    return [(node, node in tree.body) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_no_folder_has_more_than_twenty_modules():
    sizes = collections.Counter(path.parent for path in MODULES if path.stem != "__init__")
    assert max(sizes.values()) <= 20, sizes.most_common(1)


def test_only_the_exports_of_linear_repeat_the_name_of_a_class():
    """They are the linear forms of the same methods, and their base."""
    names = [node.name for node, is_at_top in classes() if is_at_top]
    assert {name for name, count in collections.Counter(names).items() if count > 1} <= set(canter.linear.__all__)


def test_training_knows_an_agents_settings_only_by_what_they_declare():
    text = "".join(path.read_text("utf-8") for path in SOURCE.glob("training/**/*.py"))
    read = set(re.findall(r"(?:config\.agent|given_settings|agent\.settings)\.(\w+)", text))
    assert read == {"needs", "num_envs", "schedules"}
    assert not re.search(r"(Replay|Rollout)Settings|[Aa]tari", text)


def test_there_is_one_loop():
    bases = (base for node, _ in classes() for base in node.bases)
    assert Loop.__name__ not in map(ast.unparse, bases)


def test_the_architecture_names_only_files_that_exist():
    page = (SOURCE.parents[1] / "docs/reference/architecture.md").read_text("utf-8")
    paths = re.findall(r"`([a-z_]+/[a-z_/]*(?:\.py)?)`", page)
    assert len(paths) > 30
    assert [path for path in paths if not (SOURCE / path).exists()] == ["src/canter", "tests/"]
