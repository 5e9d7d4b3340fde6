"""`stop_at_return` and `stop_after_seconds`."""

import shutil
from pathlib import Path

import gymnasium
import pytest
import quick
from outcomes import StopAt, assert_same_run, differing, final_state, snapshot, stored_policy
from subjects import without_curve

import canter
from canter.cli import main
from canter.runs.log_tables import read_metrics
from canter.runs.settings import RunSettings

AT_ONCE = 1e-9  # Seconds. Every start takes one step, so no test depends on the clock.
EVALUATED = {"eval_every_steps": 64, "eval_episodes": 2}
WIDE = {"num_envs": 50, "batch_size": 800, "checkpoint_every_steps": 0, "log_every_steps": 1000}


@pytest.fixture(autouse=True)
def _no_curve():
    with without_curve():
        yield


def evaluated_at(folder):
    return read_metrics(Path(folder, "metrics.csv")).dropna(subset="eval_return")["step"].tolist()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_run_that_reaches_its_return_is_finished_with_that_policy_until_more_is_asked(asynchronous, capsys):
    settings = EVALUATED | {"asynchronous": asynchronous, "eval_every_steps": 128}
    run = quick.train(stop_at_return=5, **settings)
    assert (run.steps, evaluated_at("run")) == (128, [128])
    assert run.finished
    assert "reached stop_at_return=5" in run.summary
    assert differing(stored_policy("run").weights, stored_policy("run", "policy-best").weights) == []
    before = snapshot("run")
    assert quick.train(steps=1000, **settings).steps == 128
    assert "Give it a higher stop_at_return" in capsys.readouterr().err
    assert snapshot("run") == before
    assert quick.train(stop_at_return=501, **settings).steps == 240
    quick.train("unbroken", **settings)
    assert differing(final_state("run"), final_state("unbroken")) == []


def test_a_run_that_died_after_reaching_its_return_only_wraps_up():
    quick.train(stop_at_return=5, **EVALUATED)
    weights = stored_policy("run").weights
    Path("run/policy.safetensors").unlink()
    assert quick.train(stop_at_return=5, **EVALUATED).steps == 64
    assert differing(stored_policy("run").weights, weights) == []


def test_a_run_that_reached_its_return_is_finished_without_checkpoints_and_in_a_report():
    quick.train(stop_at_return=5, **EVALUATED)
    shutil.rmtree("run/checkpoints")
    assert quick.train(**EVALUATED).finished
    assert canter.Study("run").runs["status"].tolist() == ["finished"]


def test_by_default_a_huge_budget_does_not_put_the_evaluations_off():
    settings = RunSettings(steps="3M", stop_at_return=1)
    periods = [settings.eval_period_at(step) for step in (0, 49_999, 50_000, 100_000, 1_000_000, 2_000_000)]
    assert periods == [5_000, 5_000, 10_000, 20_000, 160_000, 300_000]
    assert quick.train(steps="1000M", stop_at_return=5, eval_every_steps=None, **WIDE).steps == 5_000


def test_the_evaluation_of_a_pause_does_not_finish_the_run():
    quick.train(stop_at_return=5, callbacks=[StopAt(20)], **EVALUATED)
    assert quick.train(stop_at_return=5, **EVALUATED).steps == 64
    quick.train("unbroken", stop_at_return=5, **EVALUATED)
    assert_same_run("run", "unbroken")


def test_only_the_last_task_of_a_curriculum_counts():
    assert quick.train(env=["CartPole-v1"] * 2, stop_at_return=5, **EVALUATED).steps == 128


def test_a_return_needs_evaluations():
    with pytest.raises(canter.CanterError, match="Give eval_every_steps a period"):
        quick.train(stop_at_return=5)
    with pytest.raises(canter.CanterError, match="Give eval_env"):
        quick.train(env=gymnasium.make("CartPole-v1"), stop_at_return=5, eval_every_steps=None)
    assert not Path("run").exists()


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.long(but_first=True)
def test_a_run_that_is_out_of_time_is_saved_and_goes_on_without_a_trace(asynchronous, capsys):
    run = quick.train(stop_after_seconds=AT_ONCE, asynchronous=asynchronous, **EVALUATED)
    assert (run.steps, run.finished) == (2, False)
    assert "Saved at step 2. To continue: canter resume run" in capsys.readouterr().err
    assert quick.train(stop_after_seconds=AT_ONCE, **EVALUATED).steps == 4
    assert main(["resume", "run", "--stop-after-seconds", str(AT_ONCE)]) == 0
    assert stored_policy("run").step == 6
    assert main(["resume", "run"]) == 0
    quick.train("unbroken", stop_after_seconds=1e6, asynchronous=asynchronous, **EVALUATED)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("stop", "steps"),
    [({"stop_after_seconds": AT_ONCE}, 2), ({"stop_at_return": 5, "eval_env": "CartPole-v1", **EVALUATED}, 64)],
)
def test_a_learner_stops_too(stop, steps):
    env = gymnasium.make("CartPole-v1")
    settings = quick.SETTINGS | {"num_envs": 1} | stop
    with canter.Learner("ppo", env.observation_space, env.action_space, **settings) as learner:
        obs, _ = env.reset(seed=0)
        while not learner.finished:
            obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
            learner.observe(reward, obs, terminated, truncated)
            obs = env.reset()[0] if terminated else obs
    assert learner.run.steps == steps


@pytest.mark.parametrize("vectorize", [False, True])
def test_the_runs_of_a_study_stop_at_their_return_which_cannot_change(vectorize):
    settings = quick.SETTINGS | EVALUATED | {"seeds": 2, "jobs": 1, "score_episodes": 2, "vectorize": vectorize}
    canter.compare(["ppo"], "CartPole-v1", out="study", stop_at_return=5, **settings)
    assert [stored_policy(path.parent).step for path in Path("study").rglob("config.toml")] == [64, 64]
    before = snapshot("study")
    canter.compare(["ppo"], "CartPole-v1", out="study", **settings)
    with pytest.raises(canter.CanterError, match="was trained with stop_at_return=5"):
        canter.compare(["ppo"], "CartPole-v1", out="study", stop_at_return=50, **settings)
    assert snapshot("study") == before


def test_studies_and_tunings_refuse_the_clock():
    for start in (
        lambda **given: canter.compare(["ppo"], **given),
        lambda envs, **given: canter.tune("ppo", envs, **given),
    ):
        with pytest.raises(canter.CanterError, match="stop_after_seconds cannot apply to a study or a tuning"):
            start(envs="CartPole-v1", stop_after_seconds=5, out="study")
    assert not Path("study").exists()
