"""What every test runs under. Helpers that several files share are in `support/`, which is on the import path."""

import os
import signal

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run the whole conformance suite on every algorithm")


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
