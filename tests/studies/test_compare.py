"""Studies that are run in this process: what is trained, what is scored, and what is left alone."""

import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import quick
from games import Scripted
from outcomes import assert_same_run, snapshot
from small_study import SETTINGS, Paid, launch

import canter
from canter.runs.folder import RunFolder
from canter.studies.compare import Launch
from canter.studies.folder import members_among, read_failure, read_member, read_score
from canter.studies.progress import StudyProgress


def as_given(algorithms, env, **settings):
    """Without the settings that make PPO quick."""
    started = Launch(algorithms, env, {"seeds": 2, "jobs": 1, "out": "study"} | settings)
    started.run()
    return started


def states(started):
    return list(started.states.values())


def means(started):
    return [read_score(run.folder).mean for run in started.runs]


def test_a_studys_run_is_an_ordinary_run_scored_on_the_episodes_of_evaluate():
    study = canter.compare("ppo", "CartPole-v1", **SETTINGS | {"seeds": [3], "out": None})
    (folder,) = members_among(Path("runs/study-1").rglob("*"))
    alone = quick.train("alone", seed=3, steps=96)
    assert_same_run(folder, "alone")
    expected = canter.evaluate(alone.policy, "CartPole-v1", episodes=3)
    assert read_score(folder).returns == expected.returns.tolist()
    assert study.runs["score"].tolist() == [pytest.approx(expected.mean)]


def test_only_what_is_new_is_run():
    first = launch(envs=Paid, seeds=1, grid={"gamma": [0.5]})
    before = snapshot("study")
    assert states(launch(envs=Paid, seeds=1, grid={"gamma": [0.5]})) == ["finished"]
    assert snapshot("study") == before
    wider = launch(envs=Paid, grid={"gamma": [0.9, "0.50"]})
    assert states(wider) == ["new", "finished", "new", "new"]
    assert wider.runs[1].folder == first.runs[0].folder
    assert snapshot("study").items() >= before.items()
    assert len(means(wider)) == 4


def test_ctrl_c_stops_the_study_and_the_same_call_ends_where_an_unbroken_one_does(capsys):
    class Press(canter.Callback):
        def on_step(self, training):
            if training.step == 40 and len(list(Path("study").rglob("*.score.json"))) == 1:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        launch(seeds=3, callbacks=[Press()])
    assert capsys.readouterr().err.startswith("Stopping with 1 of 3 runs finished")  # And no advice for one run.
    again = launch(seeds=3)
    assert states(again) == ["finished", "started", "new"]
    assert_same_run(again.runs[1].folder, launch(seeds=[1], out="unbroken").runs[0].folder)


@pytest.mark.filterwarnings("ignore:The budget changes")
def test_more_steps_extend_the_runs_and_fewer_are_refused():
    launch(envs=Paid, seeds=1)
    (run,) = launch(envs=Paid, seeds=1, steps=160).runs
    assert read_score(run.folder).step == read_member(run.folder).steps == 160
    assert "from step 96" in RunFolder(run.folder).log_path.read_text()
    with pytest.raises(canter.CanterError, match="has taken 160 steps"):
        launch(envs=Paid, seeds=1)


@pytest.mark.parametrize("damage", ["score", "member", "folder"])
def test_what_was_lost_is_made_again(damage):
    (run,) = launch(seeds=1).runs
    score = read_score(run.folder)
    if damage == "folder":
        shutil.rmtree(run.folder)
    else:
        Path(f"{run.folder}.{damage}.json").write_text("{")
    assert states(launch(seeds=1)) == [{"score": "trained", "member": "finished", "folder": "new"}[damage]]
    assert (read_score(run.folder), read_member(run.folder)) == (score, run.member)


def test_a_run_that_lacks_only_its_score_is_not_told_to_restart(capsys):
    (run,) = launch(envs=Paid, seeds=1).runs
    run.job.run()
    assert capsys.readouterr().err == ""


def test_other_scoring_needs_no_training():
    settings = {"seeds": 1, "eval_every_steps": 32, "eval_episodes": 1}
    (run,) = launch(**settings).runs
    before = snapshot(run.folder)
    launch(best=True, score_episodes=4, score_seed=5, **settings)
    expected = canter.evaluate(canter.load(run.folder, best=True), "CartPole-v1", episodes=4, seed=5)
    score = read_score(run.folder)
    assert (score.policy, score.returns) == ("best", expected.returns.tolist())
    assert snapshot(run.folder) == before


def test_a_run_can_be_scored_again_as_it_samples():
    (run,) = launch(seeds=1).runs
    greedy = read_score(run.folder)
    launch(seeds=1, score_sampled=True)
    expected = canter.evaluate(canter.load(run.folder, sample=True), "CartPole-v1", episodes=3)
    assert read_score(run.folder).returns == expected.returns.tolist() != greedy.returns


def variant(bonus):
    class Mine(canter.agents.PPO):
        def extra_repr(self):
            return bonus

    return Mine


@pytest.mark.parametrize("change", ["setting", "code", "data"])
def test_a_change_is_refused_before_any_run_starts(change):
    launch([variant("a")], Paid, seeds=[1])
    before = snapshot("study")
    if change == "data":
        Path("data").write_text("3")
    message = {"setting": "gamma was 0.99, and is now 0.5", "code": "bonus.* changed", "data": "data behind it"}[change]
    with pytest.raises(canter.CanterError, match=message):
        launch([variant("b" if change == "code" else "a")], Paid, gamma=0.5 if change == "setting" else 0.99)
    assert snapshot("study") == before


def test_changed_data_is_noticed_at_any_value_of_the_grid():
    def either(reads_data):
        return Paid() if reads_data else gymnasium.make("CartPole-v1")

    grid = {"env_kwargs.reads_data": [False, True]}
    launch(envs=either, seeds=1, grid=grid)
    Path("data").write_text("3")
    with pytest.raises(canter.CanterError, match="data behind it"):
        launch(envs=either, seeds=1, grid=grid)


def test_a_run_that_died_before_its_first_checkpoint_keeps_its_settings_too():
    with pytest.warns(canter.CanterWarning, match="failed"):
        launch(envs=Paid, seeds=1, callbacks=[quick.At(20, lambda training: 1 / 0)])
    with pytest.raises(canter.CanterError, match="gamma was"):
        launch(envs=Paid, seeds=1, gamma=0.5)


def test_one_method_restarts_and_its_old_runs_leave_the_study():
    kept, redone = launch({"kept": "ppo", "redone": "ppo"}, Paid, seeds=1).runs
    old = snapshot(kept.folder), snapshot(redone.folder)
    changed = {"kept": "ppo", "redone": {"algorithm": "ppo", "gamma": 0.5, "restart": True}}
    with RunFolder.claim(redone.folder, "", False), pytest.raises(canter.CanterError, match="in use"):
        launch(changed, Paid, seeds=1)
    launch(changed, Paid, seeds=1)
    assert (snapshot(kept.folder), snapshot("study.old-1" / redone.member.place)) == old
    assert "gamma = 0.5" in RunFolder(redone.folder).config_path.read_text()
    assert len(list(Path("study").rglob("config.toml"))) == 2


def test_a_failed_run_is_reported_and_tried_again_and_the_others_go_on():
    def fragile():
        return Paid(fails=Path("broken").exists())

    Path("broken").touch()
    with pytest.warns(canter.CanterWarning, match="ppo on fragile, seed 0 failed: ZeroDivisionError: the simulator"):
        started = launch(envs=[fragile, Paid], seeds=1)
    failed, sound = started.runs
    assert started.failures == [failed]
    assert "in step\n" in read_failure(failed.folder)
    assert read_score(sound.folder)
    Path("broken").unlink()
    assert states(launch(envs=[fragile, Paid], seeds=1)) == ["failed", "finished"]
    assert read_score(failed.folder)
    assert read_failure(failed.folder) is None


def test_scores_come_from_eval_env_or_else_the_last_task():
    def rich():
        return Paid(pay=100)

    envs = {
        "held out": {"env": Paid, "eval_env": rich},
        "other arguments": {"env": Paid, "eval_env_kwargs": {"pay": 100}},
        "curriculum": [Paid, rich],
    }
    scores = means(launch({"ppo": {}, "one": lambda obs: 1}, envs, seeds=1))
    assert all(50 <= score <= 100 for score in scores[:3])
    assert scores[3:] == [100, 100, 100]


def test_a_score_includes_the_late_reward():
    dqn = {"dqn": {"steps": 40, "warmup_steps": 20, "hidden": 8, "eval_every_steps": 0}, "one": lambda obs: 1}
    learned, fixed = means(as_given(dqn, Paid, seeds=1, score_episodes=2, late_reward=lambda episode: [100.0]))
    assert 100.5 <= learned <= fixed == 101


def test_a_team_is_trained_and_scored_beside_its_baselines():
    env, short = "mpe/simple_speaker_listener-v4", {"env_kwargs": {"max_cycles": 5}}  # Two groups.
    trained, _ = launch(["ppo", "random"], env, seeds=1, **short).runs
    policy = canter.load(trained.folder)
    again = launch({"ppo": {}, "random": {}, "stored": policy}, env, seeds=1, **short)
    assert states(again) == ["finished", "finished", "new"]
    expected = canter.evaluate(policy, env, episodes=3, **short).mean
    assert means(again)[::2] == [pytest.approx(expected)] * 2


class Coin:
    def __init__(self, chance):
        self.chance, self.generator = chance, np.random.default_rng(0)

    def __call__(self, obs):
        return int(self.generator.random() < self.chance)


def test_a_baseline_starts_afresh_for_each_seed_and_is_scored_again_when_it_changes():
    coin, other, coin_again, other_again = means(as_given([Coin(0.5), "random"], Paid, score_episodes=50))
    assert coin == coin_again
    assert other != other_again
    changed = as_given([Coin(1.0), "random"], Paid, score_episodes=50)
    assert states(changed) == ["new", "finished"] * 2
    assert means(changed) == [1, other, 1, other_again]


@pytest.mark.filterwarnings("ignore::canter.CanterWarning")
def test_a_baseline_is_scored_again_against_other_opponents():
    def game():
        return Scripted([{"a": ("acts", 0), "b": ("acts", 0)}, {"a": ("wins", 1), "b": ("wins", 3)}])

    def score(**settings):
        return means(as_given("random", game, seeds=1, score_episodes=2, **settings))

    assert score() == [4]  # The team's return.
    assert score(eval_opponent="random") == [2]  # The mean of its seats.


def test_a_baseline_is_scored_again_without_the_mask():
    class Masked(Paid):
        def action_masks(self):
            return np.array([False, True])

    assert means(as_given("random", Masked, seeds=1, score_episodes=20)) == [1]
    assert means(as_given("random", Masked, seeds=1, score_episodes=20, masks=False))[0] < 1


@pytest.mark.filterwarnings("ignore::canter.CanterWarning")
def test_a_baseline_plays_behind_the_normalizing_wrappers_that_the_study_allows():
    allowed = {"wrappers": [gymnasium.wrappers.NormalizeObservation], "allow_normalizing_wrappers": True}
    assert means(as_given(lambda obs: 1, Paid, seeds=1, score_episodes=2, **allowed)) == [1]


def test_a_trained_policy_is_a_baseline_too():
    policy = quick.train(steps=64).policy
    expected = canter.evaluate(policy, "CartPole-v1", episodes=3).mean
    assert means(as_given({"deployed": policy}, "CartPole-v1", seeds=1, score_episodes=3)) == [pytest.approx(expected)]
    sampling = canter.load("run", sample=True)
    assert states(as_given({"deployed": sampling}, "CartPole-v1", seeds=1, score_episodes=3)) == ["new"]


def test_a_single_runs_folder_is_not_taken_for_a_study():
    quick.train("study", steps=64)
    with pytest.raises(canter.CanterError, match="a single run's folder"):
        launch()


def test_progress_counts_the_steps_of_runs_that_are_under_way():
    runs = Launch("ppo", "CartPole-v1", SETTINGS | {"steps": 1000, "seeds": 4}).runs
    progress = StudyProgress(runs, runs[1:], shown=False)
    progress.start(runs[1])
    progress.end(runs[1], failed=True)
    progress.start(runs[2])
    runs[2].folder.mkdir(parents=True)
    RunFolder(runs[2].folder).metrics_path.write_text("step,return\n200,1.0\n400,2.0\n6")
    assert progress.describe() == (2400, "1/4 runs  1 running  1 failed  60% of the steps")
