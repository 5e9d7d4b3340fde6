"""What every test runs under. Helpers that several files share are in `support/`, which is on the import path."""

import gc
import os
import signal
from unittest import mock

import pytest

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ["WANDB_MODE"] = "offline"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
gc.set_threshold(20_000, 10, 50)  # By default, a twentieth of the time goes on searching the libraries for garbage.


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run the long tests, and all of conformance on everyone")
    parser.addoption("--simulate-gpu", action="store_true", help="build a second device for the tests marked `gpu`")
    parser.addoption("--emulate-arm", choices=["gcc", "clang"], help="build kernels for aarch64, and run them in QEMU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the device that the fixture `gpu` names, if there is one")
    config.addinivalue_line("markers", "cuda: needs CUDA itself, and is skipped without it")
    config.addinivalue_line("markers", "cross: needs cross-compilers, so it runs only with `-m cross`")
    config.addinivalue_line("markers", "long(but_first): needs --everything; a quick test or its first case covers it")
    config.addinivalue_line("markers", "conformance: is in tests/conformance")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    needs_gpu = item.get_closest_marker("gpu") and not item.config.getoption("simulate_gpu")
    if needs_gpu and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("is left to `make test-gpu` and `make test-simulated-gpu`")
    if item.get_closest_marker("cross") and item.config.getoption("markexpr") != "cross":
        pytest.skip("is left to `make test-cross`")
    if any(is_left_out(item, **mark.kwargs) for mark in item.iter_markers("long")):
        pytest.skip("is left to `make conformance`")


def is_left_out(item, but_first=False):
    return not item.config.getoption("everything") and (not but_first or any(item.callspec.indices.values()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """An extra that has no wheel on this platform is not installed, and Canter says so."""
    try:
        return (yield)
    except Exception as error:
        if "extra, which is left out here" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True, scope="session")
def gpu(request):
    """The name of the second device. A simulated one stays for the life of the process."""
    if not request.config.getoption("simulate_gpu"):
        return "cuda"
    from simulated_gpu import install

    return install(request.config.cache.mkdir("simulated-gpu"))


@pytest.fixture(autouse=True, scope="session")
def _emulated_arm(request, tmp_path_factory):
    if not (compiler := request.config.getoption("emulate_arm")):
        yield
        return
    from emulated import install

    with pytest.MonkeyPatch.context() as patches:
        emulator = install(patches, compiler, tmp_path_factory.mktemp("emulator"))
        with emulator.process:
            yield
    assert emulator.calls, "Nothing ran in the emulator."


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
