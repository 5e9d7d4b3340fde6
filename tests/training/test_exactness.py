"""A resume that cannot be exact says so, and what the user's code changes as it trains never stops one."""

import dataclasses
import shutil
import warnings
from pathlib import Path

import pytest
import quick
import torch
from outcomes import StopAt, no_stray_warnings
from small_study import launch
from subjects import without_curve

import canter
from canter.accel.cpu.compiler import find_compiler
from canter.runs import fingerprint
from canter.runs.checkpoints import Checkpoints
from canter.runs.config_file import RunRecord
from canter.training.resuming import doubts
from canter.workers import pickling
from canter.workers.pool import PackedCall

pytestmark = no_stray_warnings


@pytest.fixture(autouse=True)
def _quickly():
    with without_curve():
        yield


def cell(source):
    exec(f"import canter, torch\n{source}", names := {"__name__": "m"})
    return names["Mine"]


@pytest.mark.parametrize("version", [None, "another"])
def test_another_compiler_is_reported(monkeypatch, version):
    working = find_compiler()
    monkeypatch.setattr("canter.accel.engine.Engine.add_accelerator", lambda _: None)  # Building takes seconds.
    quick.train(compile="on", callbacks=[StopAt(10)])
    for step, found in ((20, version and dataclasses.replace(working, version=version)), (30, working)):
        monkeypatch.setattr("canter.training.resuming.find_compiler", lambda found=found: found)
        with pytest.warns(canter.CanterWarning, match="may not be exact, since the C compiler was"):
            quick.train(compile="on", callbacks=[StopAt(step)])


def test_a_compiled_run_of_the_first_format_misses_its_compiler_too():
    checkpoint = Checkpoints(Path(__file__).parents[1] / "fixtures/format-1/ppo/checkpoints").peek()
    table = checkpoint["config"]["canter"]

    def with_compiler(name):
        return RunRecord.from_table(table | {"versions": table["versions"] | {"the C compiler": name}}, "")

    before = RunRecord.from_table(table, "")
    assert not list(doubts(before, with_compiler("12.2")))
    assert list(doubts(before, with_compiler("none that works")))


def test_another_processor_is_reported_for_each_run_although_python_shows_a_text_once(monkeypatch):
    quick.train("first", callbacks=[StopAt(10)])
    shutil.copytree("first", "second")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "ABACUS")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for out in ("first", "second"):
            quick.train(out, callbacks=[StopAt(20)])
    assert sum("exact, since the processor was" in str(each.message) for each in caught) == 2


def test_an_asynchronous_run_with_several_threads_makes_no_promise():
    quick.train(asynchronous=True, threads=2, callbacks=[StopAt(10)])
    with pytest.warns(canter.CanterWarning, match="may not be exact, since an asynchronous run"):
        quick.train(callbacks=[StopAt(20)])


LEARNS = """
class Mine(canter.agents.PPO):
    rate = 1.0
    def learn(self, experience):
        {}
        yield from super().learn(experience)
"""


@pytest.mark.parametrize(
    "source",
    [
        "RATE = 1.0\n" + LEARNS.format("global RATE; RATE *= 0.9"),
        LEARNS.format("setattr(Mine, 'rate', Mine.rate / 2)"),
        "RATE = torch.ones(1)\n" + LEARNS.format("RATE.mul_(0.9)"),
        "LOG, N = [], 0\n" + LEARNS.format("global N; N += 1; LOG.append(1)"),
    ],
)
def test_what_an_agent_changes_outside_itself_is_no_edit_in_a_new_process(source):
    quick.train(algorithm=cell(source), callbacks=[StopAt(110)])
    assert quick.train(algorithm=cell(source), callbacks=[StopAt(120)]).steps == 120


LATE_FLAG = "FLAGS = [0]\n" + LEARNS.format("flags = FLAGS; flags[0] = int(experience.step > 80)")


def test_what_changed_after_the_last_checkpoint_is_no_edit():
    algorithm = cell(LATE_FLAG)
    with pytest.raises(ZeroDivisionError):
        quick.train(algorithm=algorithm, callbacks=[quick.At(130, lambda _: 1 / 0)])
    with pytest.warns(canter.CanterWarning, match="may not be exact, since your code changes FLAGS"):
        assert quick.train(algorithm=algorithm).steps == 240


def test_what_one_run_of_a_study_leaves_to_the_next_is_no_edit():
    launch(algorithm := cell(LATE_FLAG))
    assert set(launch(algorithm).states.values()) == {"finished"}
    fingerprint.seen_to_vary.clear()  # As in a new process.
    assert set(launch(cell(LATE_FLAG)).states.values()) == {"finished"}


def test_a_worker_that_is_stopped_still_gives_its_warnings(capsys):
    def stopped():
        warnings.warn("not exact", canter.CanterWarning, stacklevel=1)
        raise KeyboardInterrupt

    with warnings.catch_warnings(action="always"), pytest.raises(KeyboardInterrupt):
        PackedCall.of(stopped, pickling.pack_registry()).run()
    assert "not exact" in capsys.readouterr().err
