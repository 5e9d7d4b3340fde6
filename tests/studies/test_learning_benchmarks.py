"""The study files in benchmarks/learning, and the script that holds their scores against marks."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

from canter.studies.planning.outline import outline
from canter.studies.planning.plan import plan
from canter.studies.settings import read_study_file

ROOT = Path(__file__).parents[2]
LEARNING = ROOT / "benchmarks" / "learning"


@pytest.mark.parametrize("name", [path.stem for path in sorted(LEARNING.glob("*.toml")) if path.stem != "full"])
def test_the_kept_results_are_of_the_runs_that_the_file_describes(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    script, study = runpy.run_path(str(LEARNING / "run.py")), read_study_file(LEARNING / f"{name}.toml")
    out = Path(study.pop("out"))
    runs = plan(outline(study.pop("algorithms"), study.pop("envs", None), study, {}), out, ())
    results = script["read_results"](LEARNING / "results" / f"{name}.csv")
    budgets = {script["key_of"](run.member): run.member.steps for run in runs}
    assert budgets == {key: pytest.approx(int(row["steps"]), abs=128) for key, row in results.items()}
    marks = script["read_marks"](LEARNING / "marks" / f"{name}.toml")
    assert marks.keys() <= {key[:2] for key in budgets}
    assert script["table"](budgets, results, marks)[1]


@pytest.mark.parametrize(("other", "is_met"), [([1, 4], True), ([1, 5], False), (None, False)])
def test_a_mean_must_be_above_that_of_the_method_that_its_mark_names(other, is_met):
    verdict = runpy.run_path(str(LEARNING / "run.py"))["verdict"]
    assert verdict({"mean": 2, "above": "other"}, [2, 4], {"other": other} if other else {})[1] == is_met


def small_study(mark):
    here = Path("benchmarks/learning")
    for folder in ("marks", "results"):
        (here / folder).mkdir(parents=True)
    shutil.copy(LEARNING / "run.py", here)
    (here / "small.toml").write_text('algorithms = ["random"]\nseeds = 2\nenvs.paid = "small_study:Paid"')
    (here / "marks/small.toml").write_text(f"random.paid = {{ {mark} }}")
    return here


def test_afresh_it_neither_reads_nor_keeps_scores(monkeypatch):
    here = small_study("mean = 1")
    kept = "method,env,grid,seed,steps,score\nrandom,paid,,0,0,9\nrandom,paid,,1,0,9\n"
    (here / "results/small.csv").write_text(kept)
    for flag, status in [("--stored", 0), ("--afresh", 1)]:
        monkeypatch.setattr(sys, "argv", ["run.py", "small", flag, "--jobs", "1"])
        assert runpy.run_path(str(here / "run.py"))["main"]() == status
    assert (here / "results/small.csv").read_text() == kept
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("mark", "status"),
    [
        ("mark = 0.5, needed = 2", 0),
        ("mark = 0.6, unit = 2", 1),
        ("mean = 0.5", 0),
        ("mean = 1", 1),
        ("below = 0.5", 1),
    ],
)
def test_the_exit_status_tells_whether_the_marks_are_met(mark, status, monkeypatch, capsys):
    here = small_study(mark)
    monkeypatch.setattr(sys, "argv", ["run.py", "small", "--jobs", "1"])
    assert runpy.run_path(str(here / "run.py"))["main"]() == status
    assert ("missed" in capsys.readouterr().out) == bool(status)
    assert len((here / "results/small.csv").read_text().splitlines()) == 3
