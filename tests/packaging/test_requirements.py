"""What pyproject.toml asks for is used, pinned, and reachable through `all`."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_all_has_every_extra_that_can_share_an_environment():
    assert Requirement(EXTRAS["all"][0]).extras == EXTRAS.keys() - {"all", "dev", "flatland"}


def test_every_core_dependency_is_imported():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    owners = metadata.packages_distributions()
    modules = set(re.findall(r"^ *(?:from|import) (\w+)", source, re.MULTILINE))
    imported = {canonicalize_name(owner) for module in modules for owner in owners.get(module, ())}
    assert {canonicalize_name(Requirement(each).name) for each in PROJECT["dependencies"]} <= imported


def test_every_requirement_has_a_tested_version_within_its_range():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines)}
    of_extras = [each for extra, wanted in EXTRAS.items() if extra != "flatland" for each in wanted]
    for wanted in map(Requirement, PROJECT["dependencies"] + of_extras):
        assert wanted.name == "canter" or pins[canonicalize_name(wanted.name)] in wanted.specifier, wanted
