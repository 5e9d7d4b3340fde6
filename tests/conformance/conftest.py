"""What every algorithm must do. One joins by being registered.

A test that takes `anyone` is a quick invariant, and always runs on all algorithms. One that takes `subject` runs on
a representative of each family, and with `--everything` on all. Only then do those run that take a `variant`,
which has options switched on, or a viewer, which meets real pictures.
"""

import pytest
from subjects import subjects, variants

from canter.agents.registry import ALGORITHMS

REPRESENTATIVES = ("ppo", "dqn", "sac")


def covered(config):
    return ALGORITHMS if config.getoption("everything") else REPRESENTATIVES


def everyone(config):
    return [each for name in ALGORITHMS for each in subjects([name], both_kinds=name in covered(config))]


def pytest_itemcollected(item):
    item.add_marker("conformance")


def pytest_generate_tests(metafunc):
    config, everything = metafunc.config, metafunc.config.getoption("everything")
    thorough = subjects(covered(config), both_kinds=True)
    viewers = [each for each in thorough if everything and not each.tabular]
    casts = {
        "anyone": everyone(config),
        "subject": thorough,
        "variant": variants() if everything else [],
        "discrete_viewer": [each for each in viewers if not each.continuous],
        "continuous_viewer": [each for each in viewers if each.continuous],
    }
    for name in casts.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, casts[name], ids=str)


@pytest.fixture(scope="session")
def selected(request):
    """The values of `anyone` in the tests of resuming that are to run."""
    items = (item for item in request.session.items if "resumed" in getattr(item, "fixturenames", ()))
    return list(dict.fromkeys(item.callspec.params["anyone"] for item in items))
