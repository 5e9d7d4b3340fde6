"""What pyproject.toml asks for is used, pinned, and reachable through `all`."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from canter.core.errors import missing_extra, why_left_out

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_all_has_every_extra_that_can_share_an_environment():
    assert set().union(*(Requirement(each).extras for each in EXTRAS["all"])) == EXTRAS.keys() - {
        "all",
        "dev",
        "flatland",
    }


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


@pytest.mark.parametrize("minor", [11, 12, 13, 14])
@pytest.mark.parametrize(
    ("system", "machine"), [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")]
)
def test_an_extra_has_a_reason_exactly_where_a_marker_leaves_it_out(minor, system, machine):
    place = {"python_version": f"3.{minor}", "sys_platform": system, "platform_machine": machine}
    for extra, wanted in EXTRAS.items():
        is_left_out = any(each.marker and not each.marker.evaluate(place) for each in map(Requirement, wanted))
        assert bool(why_left_out(extra, (3, minor), system, machine)) == is_left_out, extra


def test_asking_for_what_is_left_out_says_why_and_does_not_send_the_user_to_pip(monkeypatch):
    monkeypatch.setattr("sys.version_info", (3, 13, 0))
    message = str(missing_extra("dm-control", "dm_control/cheetah-run-v0"))
    assert "no wheel for Python 3.13" in message
    assert "pip install" not in message
