"""What every algorithm must do. One joins by being registered.

A test that takes `anyone` is a quick invariant, and always runs on all algorithms. One that takes `subject` runs on
a representative of each family, and with `--everything` on all.
"""

import pytest
from subjects import subjects

from canter.agents.registry import ALGORITHMS

REPRESENTATIVES = ("ppo", "dqn", "sac")


def covered(config):
    return ALGORITHMS if config.getoption("everything") else REPRESENTATIVES


def everyone(config):
    return [each for name in ALGORITHMS for each in subjects([name], both_kinds=name in covered(config))]


def pytest_generate_tests(metafunc):
    if "anyone" in metafunc.fixturenames:
        metafunc.parametrize("anyone", everyone(metafunc.config), ids=str)
    if "subject" in metafunc.fixturenames:
        metafunc.parametrize("subject", subjects(covered(metafunc.config), both_kinds=True), ids=str)


@pytest.fixture(scope="session")
def selected(request):
    """The values of `anyone` in the tests that are to run."""
    items = (item for item in request.session.items if "anyone" in getattr(item, "fixturenames", ()))
    return list(dict.fromkeys(item.callspec.params["anyone"] for item in items))
