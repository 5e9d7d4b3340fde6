"""One run shared by two processes. The real torchrun starts ranks_script.py once, and the tests share the outcome."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import quick
from outcomes import assert_same_run, checkpoint_steps, differing

import canter
from canter.runs.checkpoints import Checkpoints

# The stored formats' tests resume a run under torchrun in `make test`.
pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.long]
SUPPORT = Path(quick.__file__).parent
each_algorithm = pytest.mark.parametrize("name", ["ppo", "a2c", "pqn"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, SUPPORT / "torchrun.py", Path(__file__).with_name("ranks_script.py")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


@each_algorithm
def test_two_halves_give_the_gradient_statistics_and_metrics_of_the_joined_batch(found, name):
    assert found[0][f"{name} halved"] == found[1][f"{name} halved"]
    assert found[0][f"{name} halved"] == pytest.approx(found[0][f"{name} alone"], abs=2e-6)


@each_algorithm
def test_ranks_stay_identical_and_give_the_same_run(found, folder, name):
    assert found[0][name] == found[1][name]
    assert pd.read_csv(folder / name / "metrics.csv")["updates"].max() > 2


@each_algorithm
def test_a_resumed_run_equals_the_unbroken_one(folder, name):
    assert_same_run(folder / f"{name}-resumed", folder / name)


def test_the_clock_and_the_log_count_both_ranks_and_their_episodes_differ(found, folder):
    episodes = pd.read_csv(folder / "ppo" / "episodes.csv")
    assert found[0]["ppo"]["steps"] == 400
    assert 250 < episodes["length"].sum() <= 400
    assert episodes.duplicated().mean() < 0.25


def test_all_ranks_stop_at_a_return_or_after_a_time(found):
    assert [(rank["reached"], rank["timed"]) for rank in found] == [(200, [4, 8])] * 2


def test_each_environment_has_an_index_of_its_own_and_hears_a_call(found):
    assert found[0]["indices"] == [0, 1, 2, 3]


def test_a_team_resumes_although_an_agent_of_a_follower_waits(folder):
    assert_same_run(folder / "team-resumed", folder / "team")


def test_a_curious_team_on_a_curriculum_stays_identical_and_counts_all_decisions(found, folder):
    assert found[0]["pairs"] == found[1]["pairs"]
    assert pd.read_csv(folder / "pairs" / "metrics.csv")["decisions"].max() == 2 * 32


@pytest.mark.parametrize("run", ["warm", "distilled"])
def test_curiosity_has_the_same_statistics_on_every_rank(folder, run):
    state = Checkpoints(folder / run / "checkpoints").peek()
    assert differing(*(rank["updater"]["curiosity"]["module"] for rank in (state, *state["followers"]))) == []


def test_all_ranks_have_begun_their_next_episodes_when_metrics_are_written(found):
    assert found[0]["times"] == [[0, 0]] * 8


def test_what_a_callback_does_to_the_agent_reaches_every_rank(found):
    assert found[0]["meddled"] == found[1]["meddled"]
    assert (found[1]["scale"], found[1]["critic"]) == (0.5, 3)


def test_ranks_go_on_together_when_the_leaders_chunks_are_lost(found):
    assert found[0]["chunks"]
    assert found[0]["damaged"] == found[1]["damaged"]
    assert found[0]["damaged"][0] >= 130


def test_each_rank_resumes_with_the_buffers_that_were_its_own(folder):
    assert_same_run(folder / "normed-resumed", folder / "normed")
    assert Checkpoints(folder / "normed" / "checkpoints").peek()["followers"][0]["own_weights"]


def test_only_the_leader_prints_and_needs_its_settings_for_logs(found):
    assert "8 steps" in found[0]["printed"]
    assert not found[1]["printed"]


def test_nothing_listens_beyond_this_machine(found):
    assert set(found[0]["addresses"] + found[1]["addresses"]) <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_what_cannot_be_shared_is_refused(found, folder):
    for rank in found:
        assert "learns from a replay" in rank["replay"]
        assert "num_envs=3 counts all ranks" in rank["odd"]
        assert "cannot run under torchrun" in rank["study"]
    assert "differ in seed" in found[0]["seeds"]
    assert "lost touch" in found[1]["seeds"]
    assert not (folder / "seeds").exists()


def test_ctrl_c_saves_the_run_and_releases_the_others(found, folder):
    assert found[0]["interrupted"] == "KeyboardInterrupt()"
    assert "has saved the run" in found[1]["interrupted"]
    assert checkpoint_steps(folder / "interrupted")[0] == 100


def test_a_shared_run_is_not_continued_by_one_process(folder):
    with pytest.raises(canter.CanterError, match="under torchrun with 2 processes"):
        quick.train(folder / "interrupted")
    assert canter.load(folder / "interrupted")([0, 0, 0, 0]) in (0, 1)
