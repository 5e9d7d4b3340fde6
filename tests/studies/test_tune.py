"""On a bandit that pays the number of the arm, with an agent whose arm is a setting, every score is known."""

import os
import runpy
import signal
import sys
import tomllib
from pathlib import Path

import optuna
import pandas as pd
import pytest
import quick
from cluster import dask_cluster
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from outcomes import differing, stored_policy

import canter
from canter import CanterError, CanterWarning
from canter.cli import main
from canter.core.code import load_object
from canter.studies.folder import Score, read_score
from canter.studies.job import TrialJob
from canter.studies.seed_batches import TrialBatchJob
from canter.studies.tuning import journal
from canter.studies.tuning.journal import TuningFolder
from canter.studies.tuning.search import Search
from canter.studies.tuning.tune import Tuner
from canter.workers.pool import SerialPool

CODE = """
import gymnasium
import torch

import canter


class Bandit(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(20)

    def __init__(self, pay=1.0, broken=()):
        self.pay, self.broken = pay, broken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if action in self.broken:
            raise OverflowError("the arm broke")
        return 0, self.pay * float(action), True, False, {"cost": float(action)}


def costly():
    return Bandit(pay=-1.0)


def same(env):
    return env


class Fixed(canter.agents.QLearning):
    class Settings(canter.agents.QLearning.Settings):
        arm: int = 5

    def act(self, obs, random, greedy):
        return canter.Decision(torch.full_like(self.q(obs).argmax(-1), self.settings.arm))
"""
SMALL = {"steps": 6, "seeds": 1, "fresh_seeds": 3, "score_episodes": 1, "eval_every_steps": 0, "compile": "off"}
FILE = """
algorithm = "mine.py:Fixed"
env = "mine.py:Bandit"
steps = 6
seeds = 1
fresh-seeds = 3
score_episodes = 1
eval_every_steps = 0
prune = false
jobs = 1

[space]
arm = [6, 8]
"""


@pytest.fixture(autouse=True)
def _code(_own_folder):
    Path("mine.py").write_text(CODE)


def tune(arms, algorithm="mine.py:Fixed", **settings):
    settings = SMALL | {"jobs": 1, "out": "t", "progress": False, "prune": False} | settings
    return canter.tune(algorithm, "mine.py:Bandit", space={"arm": arms}, **settings)


def policies(folder):
    return {path.relative_to(folder): path.stat().st_mtime_ns for path in Path(folder).rglob("policy.safetensors")}


def test_the_winner_is_found_confirmed_on_fresh_seeds_and_written_for_config():
    verbosity = optuna.logging.get_verbosity()
    tuning = tune([3, 9, 7], seeds=2, env_kwargs={"pay": 2.0}, wrappers=["mine.py:same"], lr="0.1:0")
    assert optuna.logging.get_verbosity() == verbosity
    assert tuning.best == {"arm": 9}
    assert tuning.trials[["arm", "score"]].to_numpy().tolist() == [[9, 18], [7, 14], [3, 6]]
    assert pd.read_csv("t/trials.csv")["score"].tolist() == [18, 14, 6]
    name = f"trial {tuning.trials['trial'][0]}"
    runs = tuning.study.runs
    assert runs.groupby("method")["score"].agg(list).to_dict() == {"default": [10] * 3, name: [18] * 3}
    assert tuning.verdict.startswith("Tuning helped. On 3 fresh seeds the winner scores 18.0 and the default 10.0")
    assert "--config t/best.toml" in str(tuning)

    of_trial = sorted(path for path in Path("t/trials/0").iterdir() if path.is_dir())
    assert ([path.name for path in of_trial], set(runs["seed"])) == (["seed-1000", "seed-1001"], {0, 1, 2})
    assert read_score(of_trial[0]).episode_seed != read_score(runs["path"][0]).episode_seed
    assert not list(Path("t/trials").rglob("checkpoints"))
    assert canter.Study("t").table.equals(tuning.study.table)  # The seeds that chose the winner do not count for it.

    run = canter.train("mine.py:Fixed", "mine.py:Bandit", config=tuning.config, progress=False)
    assert run.episodes["return"].tolist() == [18] * 6
    assert tomllib.loads(tuning.config.read_text())["wrappers"] == ["mine.py:same"]

    before = policies("t")
    assert tune([3, 9, 7], seeds=2, env_kwargs={"pay": 2.0}, wrappers=["mine.py:same"], lr="0.1:0").best == tuning.best
    assert policies("t") == before


def test_eval_env_decides_and_a_winner_that_does_harm_is_called_so():
    tuning = tune([8, 9], eval_env="mine.py:costly", wrappers=[load_object("mine.py:same")])
    assert tuning.best == {"arm": 8}
    assert tuning.verdict.startswith("Tuning did harm: keep the default.")
    text = tuning.config.read_text()
    assert "keep the default" in text
    assert "your own wrappers again" in text.replace("\n#", "")
    assert tomllib.loads(text)["eval_env"] == "mine.py:costly"


def test_the_trials_and_the_comparison_can_be_scored_as_they_sample():
    class Exploring(load_object("mine.py:Fixed")):
        def act(self, obs, random, greedy):
            arm = self.settings.arm if greedy else 19 - self.settings.arm
            return canter.Decision(self.q(obs).argmax(-1) * 0 + arm)

    tuning = tune([3], Exploring, score_sampled=True)
    assert tuning.trials["score"].tolist() == [16]
    assert sorted(tuning.study.table["mean"]) == [14, 16]
    with pytest.raises(CanterError, match="score_sampled was True"):
        tune([3], Exploring, score_sampled=False)


def test_a_winner_that_was_only_lucky_is_not_believed():
    class Lucky(load_object("mine.py:Fixed")):
        def act(self, obs, random, greedy):
            return canter.Decision(self.q(obs).amax(-1).long() * self.settings.arm)

    class OnTheTrialsSeeds(canter.Callback):
        def on_step(self, training):
            training.agent.q.values.fill_(training.parts.config.run.seed >= 1000)

    tuning = tune([6, 9], Lucky, callbacks=[OnTheTrialsSeeds()], lr=0)
    assert tuning.trials["score"].tolist() == [9, 6]
    assert tuning.verdict.startswith("Tuning is not shown to help. On 3 fresh seeds the winner scores 0")
    assert "in the search it scored 9" in tuning.verdict


def test_trials_behind_the_median_are_pruned_and_more_trials_add_to_a_tuning():
    first = tune({"low": 0, "high": 19}, trials=5, prune=True)
    before = policies("t/trials")
    table = tune({"low": 0, "high": 19}, trials=10, prune=True).trials.sort_values("trial")
    assert before.items() <= policies("t/trials").items()
    assert set(first.trials["status"]) == {"finished"}
    assert set(table["status"][5:]) == {"finished", "pruned"}
    for row in table[5:].itertuples():
        earlier = table[(table["trial"] < row.trial) & (table["status"] == "finished")]
        assert (row.status, row.step) == (("pruned", 2) if row.arm < earlier["arm"].median() else ("finished", 6))
        assert len(pd.read_csv(f"t/trials/{row.trial}/seed-1000/episodes.csv")) == row.step
    statuses = canter.Study("t/trials").runs["status"]
    assert (statuses == "finished").sum() == (table["status"] == "finished").sum()


def test_seed_batches_are_scored_and_a_failed_seed_fails_only_its_trial():
    together = tune([3, 7], seeds=2, vectorize=True, env_kwargs={"broken": [7]}, epsilon=0)
    assert together.trials["status"].tolist() == ["finished", "failed"]
    assert together.trials["score"][0] == 3
    assert "the arm broke" in together.trials["problem"][1]


@pytest.mark.long
def test_an_interrupted_seed_batch_is_the_runs_alone_even_on_a_vector_environment(monkeypatch):
    sizes, run = [], TrialBatchJob.run
    monkeypatch.setattr(TrialBatchJob, "run", lambda self: sizes.append(len(self.seeds)) or run(self))
    monkeypatch.setattr("canter.studies.tuning.tune.available_memory", lambda: 2**40)
    own = {"seeds": 2, "fresh_seeds": 3, "score_episodes": 1, "jobs": 1, "out": "t", "vectorize": True}
    own |= quick.SETTINGS | {"space": {"lr": [0.01]}, "callbacks": [InterruptSecondSeed()]}
    with pytest.raises(KeyboardInterrupt):
        canter.tune("ppo", CartPoleVectorEnv, **own)
    tuning = canter.tune("ppo", CartPoleVectorEnv, **own)
    assert sizes == [2] * 4
    fresh = tuning.study.runs.set_index(["method", "seed"])["path"]["trial 0", 2]
    for seed, folder in ((1001, "t/trials/0/seed-1001"), (2, fresh)):
        quick.train(f"whole-{seed}", CartPoleVectorEnv, lr=0.01, seed=seed, threads=1)
        assert differing(stored_policy(folder).weights, stored_policy(f"whole-{seed}").weights) == []


def test_the_last_trials_are_divided_among_the_processes():
    class Inline(SerialPool):
        def submit(self, function, batch):
            sizes.append(len(batch.seeds))
            return super().submit(lambda: [Score([1.0], 6)] * len(batch.seeds))

    tuner = Tuner("mine.py:Fixed", "mine.py:Bandit", {"arm": [1, 2]}, SMALL | {"seeds": 4, "prune": False})
    for processes, expected in ((1, [4, 4]), (2, [4, 4]), (4, [2] * 4), (8, [1] * 8)):
        sizes, Inline.size = [], processes
        with (folder := TuningFolder(Path(str(processes)))).claimed():
            trials = journal.TrialJournal(folder.journal_path, folder.lock)
            Search(folder, trials, tuner.space, tuner.settings, TrialJob(tuner._job, tuner._member, 6)).run(Inline(), 4)
        assert sizes == expected


class InterruptSecondSeed(canter.Callback):
    def on_step(self, training):
        if training.parts.config.run.seed == 1001 and training.step >= 100 and not Path("interrupted").exists():
            Path("interrupted").touch()
            os.kill(os.getpid(), signal.SIGINT)


class InterruptOnce(canter.Callback):
    def on_step(self, training):
        if training.step == 100 and Path("t/trials/1").exists() and not Path("interrupted").exists():
            Path("interrupted").touch()
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.long
def test_stages_and_an_interruption_leave_no_trace_in_a_real_run(capsys):
    fixed = {name: value for name, value in quick.SETTINGS.items() if name != "progress"}
    space = {"lr": {"low": 1e-3, "high": 1e-1, "log": True}}
    own = {"trials": 2, "seeds": 1, "fresh_seeds": 3, "score_episodes": 1, "jobs": 1, "callbacks": [InterruptOnce()]}
    with pytest.raises(KeyboardInterrupt):
        canter.tune("ppo", "CartPole-v1", space=space, out="t", **own, **fixed)
    assert "To continue, run it again with out='t'" in capsys.readouterr().err
    with Path("t/journal.jsonl").open("a") as journal:
        journal.write('{"op_code":')  # As after a power cut.
    tuning = canter.tune("ppo", "CartPole-v1", space=space, out="t", **own, **fixed)
    assert "1 trial to go" in capsys.readouterr().err
    assert tuning.trials["status"].tolist() == ["finished"] * 2
    lr = tuning.trials.set_index("trial")["lr"][1]
    whole = quick.train("whole", lr=lr, seed=1000, threads=1).agent.state_dict()
    staged = canter.load("t/trials/1/seed-1000").agent.state_dict()
    weights = [name for name in staged if name.endswith("weight")]
    assert weights
    assert all(staged[name].equal(whole[name]) for name in weights)


@pytest.mark.long
def test_the_trials_and_the_comparison_both_run_on_a_cluster():
    class NoteTheWorker(canter.Callback):
        def on_end(self, training):
            with Path("workers").open("a") as file:
                print(os.getppid(), file=file)

    with dask_cluster(workers=1) as cluster:
        tuning = tune([9], scheduler=cluster.address, callbacks=[NoteTheWorker()])
    assert Path("workers").read_text().split() == [str(cluster.workers[0].pid)] * 7
    assert tuning.verdict.startswith("Tuning helped.")


def test_a_failed_trial_is_reported_and_stops_no_other(capsys):
    tuning = tune([7, 8, 9], seeds=2, env_kwargs={"broken": [9]}, progress=True)
    assert tuning.best == {"arm": 8}
    failed = tuning.trials.iloc[-1]
    assert (failed["arm"], failed["status"]) == (9, "failed")
    assert f"trial {failed['trial']} failed: OverflowError: the arm broke" in capsys.readouterr().err
    assert "Traceback" in Path(f"t/trials/{failed['trial']}/seed-1000.failure.txt").read_text()
    assert not Path(f"t/trials/{failed['trial']}/seed-1001").exists()


def test_a_combination_that_the_algorithm_forbids_fails_its_trial_alone():
    class Picky(load_object("mine.py:Fixed")):
        class Settings(load_object("mine.py:Fixed").Settings):
            def __post_init__(self):
                assert self.gamma == 0.99 or self.epsilon.share == 0.5, "one at a time"

    settings = SMALL | {"jobs": 1, "trials": 4, "prune": False, "lr": 0.1}
    table = canter.tune(Picky, "mine.py:Bandit", **settings).trials
    is_allowed = (table["gamma"] == 0.99) | table["epsilon"].str.contains("50%")
    assert set(table["status"][is_allowed]) == {"finished"}
    assert set(table["problem"][~is_allowed].str.contains("one at a time")) == {True}
    assert Path("runs/tuning-1/best.toml").exists()


def test_failures_alone_end_the_search_and_give_way_once_mended():
    with pytest.raises(CanterError, match=r"(?s)10 trials failed in a row.*the arm broke"):
        tune({"low": 0, "high": 19}, env_kwargs={"broken": list(range(20))})
    with pytest.raises(CanterError, match=r"(?s)Every trial failed.*the arm broke"):
        tune([7], env_kwargs={"broken": [7]})
    with pytest.warns(CanterWarning, match="default on Bandit, seed . failed"):
        verdict = tune([7], env_kwargs={"broken": [5]}).verdict
    assert verdict == "There is no verdict on the tuning, since 3 runs of the default failed on the fresh seeds."
    assert Path("t.old-2/journal.jsonl").exists()


def test_another_tuning_is_refused_in_the_folder_until_it_restarts():
    tune([7])
    journal = Path("t/journal.jsonl").read_bytes()
    with pytest.raises(CanterError, match=r"steps was 6, and is now 9\n.*seeds was 1.*\n.*had 7, and now has 7, 8"):
        tune([7, 8], steps=9, seeds=2)
    Path("mine.py").write_text(CODE.replace("self.pay * float", "-self.pay * float"))
    with pytest.raises(CanterError, match=r"Bandit\.step changed\n.*allow_code_change"):
        tune([7])
    with TuningFolder(Path("t")).claimed(), pytest.raises(CanterError, match="in use by another tuning"):
        tune([7])
    assert Path("t/journal.jsonl").read_bytes() == journal
    for damaged, message in [
        (journal.replace(b'"format":1', b'"format":2'), "newer format 2"),
        (b"garbage\n" + journal, "damaged"),
        (journal + b"garbage\n", "damaged"),
        (b"[1]\n", "damaged"),
    ]:
        Path("t/journal.jsonl").write_bytes(damaged)
        with pytest.raises(CanterError, match=message):
            tune([7])
    assert tune([7], restart=True).trials["score"].tolist() == [-7]
    assert Path("t.old-1/best.toml").exists()


def test_the_users_own_files_are_not_overwritten():
    Path("t").mkdir()
    Path("t/best.toml").write_text("lr = 1")
    with pytest.raises(CanterError, match=r"holds best\.toml, but no tuning's journal"):
        tune([7], restart=True)
    assert os.listdir("t") == ["best.toml"]


def test_the_command_reads_a_file_as_windows_saves_it_and_flags_override_it(capsys):
    Path("arms.toml").write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert main(["tune", "arms.toml", "--dry-run", "--seeds", "4"]) == 0
    assert capsys.readouterr().out == "Fixed on Bandit: 2 trials of 4 seeds and 6 steps\n  arm  6, 8\n"
    assert not Path("runs").exists()
    assert main(["tune", "arms.toml"]) == 0
    assert "Tuning helped." in capsys.readouterr().out
    assert tomllib.loads(Path("runs/arms/best.toml").read_text())["arm"] == 8


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 6", "steps = 6k", "line 4: 'steps = 6k' is not valid TOML"),
        ("steps = 6", "trails = 6", "line 4: A tuning has no setting 'trails'. Did you mean 'trials'?"),
        ("steps = 6", "gama = 0.9", "line 4: mine.py:Fixed has no setting 'gama'. Did you mean 'gamma'?"),
        ("seeds = 1", "seeds = 0", "line 5: seeds=0 is not valid"),
        ("seeds = 1", 'trials = "1B"', "3,000,000,000 runs, past the limit of 100,000"),
        ("jobs = 1", "jobs = 5000", "line 10: jobs=5000 is not valid"),
        ("[space]", "[grid]", "Give the choices as `space`"),
        ("arm = [6, 8]", "arm = [6, 8]\ntrials = 3", "goes above [space]"),
        ("arm = [6, 8]", "arm = [6, 8.5]", "In the space, arm=8.5 is not valid"),
        ('env = "mine.py:Bandit"', "", "needs an environment"),
        ('env = "mine.py:Bandit"', 'env = "CartPole-v1"', "needs discrete observations"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_is_written(capsys, old, new, message):
    Path("arms.toml").write_text(FILE.replace(old, new, 1))
    assert main(["tune", "arms.toml"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: arms.toml")
    assert message in error
    assert not Path("runs").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(CanterError, match=r'pip install "\.\[tune\]"'):
        runpy.run_path(journal.__file__)


@pytest.mark.parametrize(("limit", "arm"), [(8, 7), (1, 3)])
def test_the_winner_keeps_a_limit_or_comes_nearest(limit, arm):
    assert tune([3, 9, 7], cost_limit=limit).best == {"arm": arm}
