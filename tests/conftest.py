"""What every test runs under. Helpers that several files share are in `support/`, which is on the import path."""

import gc
import os
import signal
from unittest import mock

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
gc.set_threshold(20_000, 10, 50)  # By default, a twentieth of the time goes on searching the libraries for garbage.


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run the long tests, and all of conformance on everyone")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "long: a quick test covers the same code, so it runs only with --everything")
    config.addinivalue_line("markers", "conformance: is in tests/conformance")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("long") and not item.config.getoption("everything"):
        pytest.skip("is left to `make conformance`")


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut could show the difference. The tests' subprocesses still call the real one."""
    with mock.patch("os.fsync", os.fstat):
        yield


@pytest.fixture(autouse=True, scope="session")
def _blank_curves():
    from curves import blank_curves

    with blank_curves():
        yield


@pytest.fixture
def real_curves(monkeypatch):
    from canter.analysis.curves import draw_curve

    monkeypatch.setattr("canter.training.wrap_up.draw_curve", draw_curve)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
