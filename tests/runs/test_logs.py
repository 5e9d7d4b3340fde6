import csv
import math
import os
import random
import subprocess
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from canter.core.errors import CanterWarning, FormatError, RunError
from canter.runs.events import histogram_columns
from canter.runs.log_tables import read_episodes, read_metrics
from canter.runs.logs import RunLog


def play(log, steps, sign=1):
    for step in steps:
        log.episode(step, sign * step / 7, step)
        log.metrics(step, {"loss": sign * step, f"name {sign * step // 10}": 0.5})


def tables(folder):
    return [(folder / name).read_bytes() for name in ("episodes.csv", "metrics.csv")]


def losses(events):
    return [(event.step, event.value) for event in events.Reload().Scalars("loss")]


def test_exact_text(tmp_path):
    with closing(RunLog(tmp_path)) as log:
        log.episode(np.int64(5), np.float32(0.5), 5)
        log.episode(9, 0.1 + 0.2, 4)
        log.metrics(5, {"loss": np.float64(1.5)})
        log.metrics(9, {"eval/return": 3, "loss": math.nan})
        log.metrics(10, {"eval/return": -math.inf})
    assert tables(tmp_path) == [
        b"step,return,length\n5,0.5,5\n9,0.30000000000000004,4\n",
        b"step,loss,eval/return\n5,1.5,\n9,nan,3.0\n10,,-inf\n",
    ]


def test_floats_come_back_and_a_half_line_is_ignored(tmp_path):
    returns = np.random.default_rng(0).normal(size=500) * 10.0 ** np.arange(-250, 250)
    with closing(RunLog(tmp_path)) as log:
        log.flush()
        assert read_episodes(tmp_path / "episodes.csv").dtypes.tolist() == ["int64", "float64", "int64"]
        assert read_metrics(tmp_path / "metrics.csv").shape == (0, 1)
        for step, return_ in enumerate(returns):
            log.episode(step, return_, 1)
    with (tmp_path / "episodes.csv").open("a") as file:
        file.write("500,1.5,2")
    assert read_episodes(tmp_path / "episodes.csv")["return"].tolist() == returns.tolist()


def test_names_stay_text(tmp_path):
    names = ["=1+1", "+a", "-a", " @a", "'a", 'a,"b"', "é", "NA", ""]
    with closing(RunLog(tmp_path)) as log:
        log.metrics(1, dict.fromkeys([*names, "two\nlines"], 1.0))
        with pytest.raises(RunError, match="another name"):
            log.metrics(2, {"step": 1.0})
    header = next(csv.reader([tables(tmp_path)[1].decode().splitlines()[0]]))
    assert header[1:5] == ["'=1+1", "'+a", "'-a", "' @a"]
    assert list(read_metrics(tmp_path / "metrics.csv")) == ["step", *names, "two\\nlines"]


@pytest.mark.parametrize("seed", range(4))
def test_going_back_gives_the_unbroken_files(tmp_path, seed):
    generator = random.Random(seed)
    (unbroken := tmp_path / "unbroken").mkdir()
    with closing(RunLog(unbroken)) as log:
        play(log, range(40))
    state, step = None, 0
    for saved in [*sorted(generator.sample(range(40), 3)), 40]:
        with closing(RunLog(tmp_path, state)) as log:
            play(log, range(step, saved))
            state, step = log.state_dict(), saved
            play(log, range(saved, saved + 12), sign=-1)
            log.state_dict()  # A later checkpoint, which turns out to be damaged.
        for path in tmp_path.glob("*.*"):
            with path.open("ab") as file:
                file.write(b"12,")
        if generator.random() < 0.5:  # A start that is killed before it saves.
            with closing(RunLog(tmp_path, state)) as log:
                play(log, [saved], sign=-1)
    RunLog(tmp_path, state).close()
    assert tables(tmp_path) == tables(unbroken)
    assert losses(EventAccumulator(str(tmp_path))) == [(step, step) for step in range(40)]


def test_a_running_tensorboard_drops_abandoned_steps(tmp_path):
    with closing(RunLog(tmp_path)) as log:
        play(log, [1])
        state = log.state_dict()
        play(log, [2, 3], sign=-1)
    events = EventAccumulator(str(tmp_path))
    assert len(losses(events)) == 3
    with closing(RunLog(tmp_path, state)) as log:
        play(log, [2])
    assert losses(events) == [(1, 1), (2, 2)]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"?" + data[-8:]])
def test_histograms_are_read_up_to_one_that_is_cut_short_or_damaged(tmp_path, damage):
    with closing(RunLog(tmp_path)) as log:
        log.histogram(1, "first", [2.0, 2.0])
        log.histogram(2, "second", [3.0])
    (path,) = tmp_path.glob("events.*")
    path.write_bytes(damage(path.read_bytes()))
    found = {name: column.tolist() for name, column in histogram_columns(tmp_path, 2).items()}
    assert found == {"name": ["first"], "step": [1], "low": [2.0], "high": [2.0], "count": [2]}


def test_no_state_starts_afresh_and_lost_rows_are_reported(tmp_path):
    with closing(RunLog(tmp_path)) as log:
        play(log, range(5))
        state = log.state_dict()
    (tmp_path / "episodes.csv").unlink()
    with pytest.warns(CanterWarning, match="lost 5 of its 5 rows"):
        RunLog(tmp_path, state).close()
    with pytest.raises(FormatError, match="damaged"):
        RunLog(tmp_path, {**state, "metrics": -1})
    RunLog(tmp_path).close()
    assert tables(tmp_path) == [b"step,return,length\n", b"step\n"]
    assert EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"] == []


@pytest.mark.parametrize("data", [None, b"", b"a,b\n1,2\n", b"step,return,length\n1,x,2\n", b"\xff\xfe\n"])
def test_unreadable_tables(tmp_path, data):
    if data is not None:
        (tmp_path / "episodes.csv").write_bytes(data)
    with pytest.raises(FormatError, match=r"episodes\.csv"):
        read_episodes(tmp_path / "episodes.csv")


def test_episodes_are_not_kept_in_memory(tmp_path):
    with closing(RunLog(tmp_path)) as log:
        tracemalloc.start()
        for step in range(20_000):
            log.episode(step, step / 7, 1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 50_000


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_full_disk(tmp_path):
    script = """
import resource
from canter.core.errors import RunError
from canter.runs.logs import RunLog
log = RunLog(".")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for call in (lambda: log.episode(1, 2.5, 3), lambda: log.metrics(1, {"loss": 2.0}), log.state_dict, log.close):
    try:
        for _ in range(100_000):
            call()
    except RunError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.count("disk has room") == 4
    assert set(read_episodes(tmp_path / "episodes.csv")["return"]) == {2.5}
