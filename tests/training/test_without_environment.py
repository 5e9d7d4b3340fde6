"""Runs on data alone: their summary, resuming, the command line, studies, tuning and auto."""

import functools
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import plant
import pytest
from outcomes import StopAt, assert_same_run, stored_policy
from plant import COLUMNS

import canter
from canter import CanterError, CanterWarning
from canter.cli import main
from canter.offline import FQE

# One step, in which action 1 earns 1 and is logged a quarter of the time.
BANDIT = {"obs": np.zeros((40, 1)), "action": np.arange(40) % 4 // 3, "terminated": np.ones(40)}
BANDIT["reward"] = BANDIT["action"] * 1.0
SHORT = {"hidden": (8,), "lr": "2e-2:0", "batch_size": 32, "compile": "off", "progress": False, "gamma": 0.5}


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch, request):
    short = FQE.Settings(updates=getattr(request, "param", 150), lr="2e-2:0", hidden=(8,), batch_size=64)
    monkeypatch.setattr(FQE, "settings_for", lambda gamma, given: short)


only_ranks = pytest.mark.parametrize("_short_fits", [40], indirect=True)  # A rough estimate is enough for that.


@pytest.mark.usefixtures("real_curves")
def test_the_summary_has_the_estimate_beside_the_logged_return():
    run = canter.train("iql", data=BANDIT, updates=120, **SHORT)
    row = run.metrics.dropna(subset="estimated_return").iloc[0]
    assert row[["estimated_return", "estimated_logged_return"]].tolist() == pytest.approx([1, 0.25], abs=0.06)
    for words in ("120 updates", "logged return 0.25", "An estimate, not a measurement", "75% of its choices are not"):
        assert words in run.summary
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert canter.train("iql", data=BANDIT, out=run.path).summary.splitlines()[1:] == run.summary.splitlines()[1:]


@pytest.mark.parametrize("_short_fits", [500], indirect=True)
def test_episodes_with_a_time_limit_are_estimated_up_to_it_with_a_clock_that_the_log_lacks():
    """Action 1 pays in the first of three steps and costs in the second. Every other episode is lost after that."""
    episode, time = np.divmod(np.arange(160), 4)
    action, is_lost = episode // 2 % 2, episode % 2 == 1
    reward = 10 + action * np.array([4, -4, 0, 0])[time]
    table = {"obs": 0.0, "action": action, "reward": reward, "episode": episode, "terminated": is_lost & (time == 1)}
    run = canter.train("iql", data=pd.DataFrame(table)[~is_lost | (time < 2)], updates=60, **SHORT)
    row, idle = run.metrics.dropna(subset="estimated_return").iloc[0], 10 + 0.5 * 10 + 0.25 * 10 / 2
    expected = [idle + run.policy([0.0]) * (4 - 0.5 * 4), idle + (4 - 0.5 * 4) / 2]
    assert row[["estimated_return", "estimated_logged_return"]].tolist() == pytest.approx(expected, abs=0.3)
    assert "Returns of 3 steps, discounted by 0.5" in run.summary


@pytest.mark.filterwarnings("ignore:All .* episodes were identical")
def test_a_policy_from_single_columns_acts_in_an_environment_whose_keys_are_boxes_of_one():
    space = gymnasium.spaces.Dict(level=gymnasium.spaces.Box(-1, 1, (1,)), door=gymnasium.spaces.Discrete(2))

    def env():
        def as_dict(obs):
            return {"level": np.float32([0.5]), "door": 1}

        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), as_dict, space)

    table = pd.DataFrame({"obs.level": np.linspace(-1, 1, 40), "obs.door": np.arange(40) % 2, "action": [0, 1] * 20})
    run = canter.train("bc", data=table, updates=2, eval_every_steps=0, **SHORT)
    assert canter.evaluate(run.policy, env, episodes=1).mean > 5
    declared = canter.Dataset(table.assign(reward=0.0), observation_space=space)
    assert canter.offline.estimate(run.policy, declared, gamma=0.5, methods="fqe", seeds=1).transitions == 39
    of_env = canter.train("bc", data=table, eval_env=env, updates=2, eval_every_steps=0, **SHORT).policy
    assert of_env({"level": 0.5, "door": 1}) == of_env({"level": [0.5], "door": 1})
    with pytest.raises(CanterError, match=r"inferred from its data.*observation_space=env.observation_space"):
        canter.train("ppo", env, init_from=run.path, steps=8)


def test_the_estimate_is_logged_once_however_the_run_was_interrupted():
    data = {name: column for name, column in BANDIT.items() if name != "reward"}
    train = functools.partial(canter.train, "bc", data=data, updates=20, log_every_steps=5, **SHORT)
    train(out="unbroken")
    assert "an estimate of fit" in train(out="run", callbacks=[StopAt(9)]).summary
    train(out="run")
    assert_same_run("run", "unbroken")
    Path("run/policy.safetensors").unlink()  # As if it was killed just after its last checkpoint.
    train(out="run")
    assert_same_run("run", "unbroken")


def test_a_policy_that_leaves_its_data_is_a_finding():
    obs = np.linspace(-1, 1, 400)[:, None]
    action = (obs[:, 0] > 0) * 1
    data = {"obs": obs, "action": action, "reward": -1.0 - action, "terminated": np.ones(400)}
    with pytest.warns(CanterWarning, match="trusts the values of actions that the data never take"):
        run = canter.train("dqn", data=data, updates=100, **SHORT)  # What was never tried looks best.
    assert [finding.name for finding in run.findings] == ["strays from the data"]


def test_a_resume_needs_the_same_data_wherever_they_are():
    table = plant.table()
    table.to_csv("logs.csv")
    unbroken = plant.train("logs.csv", updates=20, columns=COLUMNS)
    plant.train("logs.csv", updates=20, columns=COLUMNS, out="run", callbacks=[StopAt(9)])
    assert not list(Path("run/checkpoints").glob("rows-*"))
    Path("logs.csv").rename("moved.csv")
    table.assign(profit=table["profit"].mask(table.index == 11, 9)).to_csv("logs.csv")
    with pytest.raises(CanterError, match="its data have changed"):
        canter.train("iql", data="logs.csv", out="run")
    assert main(["resume", "run", "--data", "moved.csv"]) == 0
    assert_same_run("run", unbroken.path)
    assert b"moved" not in Path("run/policy.safetensors").read_bytes()


def test_the_command_line_trains_extends_and_estimates(capsys):
    plant.table(days=30).to_csv("logs.csv")
    columns = "--columns obs=temperature,price action=power reward=profit episode=day"
    assert main(shlex.split(f"train iql --data logs.csv {columns} --updates 5 --hidden 8 --out run")) == 0
    assert main(shlex.split("resume run --updates 8")) == 0
    assert stored_policy("run").step == 8
    assert main(shlex.split(f"estimate run logs.csv {columns} --seeds 1")) == 0
    assert "120 transitions in 30 episodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", None, {"data": BANDIT}, "needs an environment.*bc, iql"),
        ("iql", None, {}, "needs an environment, or `data`"),
        ("bc", "CartPole-v1", {"data": BANDIT}, "as eval_env"),
        ("sac", "Pendulum-v1", {"updates": 5}, "updates is the budget of a run without an environment"),
        ("iql", None, {"data": BANDIT, "warmup_steps": 5}, "there is no environment"),
        ("td3-bc", None, {"data": BANDIT}, "takes only continuous"),
        ("iql", None, {"data": {name: BANDIT[name] for name in ("obs", "action")}}, "no column 'reward'"),
        ("dqn", "CartPole-v1", {"data": BANDIT}, r"has shape \(40, 1\), where \(40, 4\)"),
        ("ppo", "CartPole-v1", {"columns": COLUMNS}, "there is no data"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, env, settings, message):
    with pytest.raises(CanterError, match=message):
        canter.train(algorithm, env, out="run", **settings)
    assert not Path("run").exists()


@pytest.mark.long
def test_a_study_ranks_by_the_estimate():
    study = canter.compare(["bc", "iql"], data=BANDIT, updates=120, seeds=2, jobs=1, out="study", **SHORT)
    assert study.runs.groupby("method")["score"].mean().to_dict() == pytest.approx({"bc": 0, "iql": 1}, abs=0.1)
    assert "estimate" in str(study)
    assert canter.report(study).exists()


@only_ranks
@pytest.mark.long
def test_a_tuning_finds_the_weight_that_improves_on_the_data():
    tuning = canter.tune(
        "iql", data=BANDIT, updates=90, space={"advantage_weight": [0, 3]}, seeds=1, fresh_seeds=3, jobs=1, **SHORT
    )
    assert tuning.best == {"advantage_weight": 3}


@only_ranks
def test_auto_chooses_by_the_estimate():
    run = canter.train("auto", data=BANDIT, updates=480, jobs=1, out="run", **SHORT)
    assert canter.load("run")([0]) == run.policy([0]) == 1
    assert "estimates of the discounted return" in run.summary
    assert {"bc", "iql", "cql"} <= {
        line.partition(",")[0] for line in Path("run/candidates.csv").read_text().splitlines()
    }
    assert canter.train("auto", data=BANDIT, out="run", progress=False).steps == run.steps == 120
