"""A study or a tuning that is run again keeps its settings, whatever has become of the defaults."""

import shutil
import tomllib
from pathlib import Path

import pytest
from next_release import next_release
from outcomes import no_stray_warnings
from small_study import SETTINGS, Paid, launch
from subjects import without_curve

import canter
from canter.studies.compare import Launch
from canter.studies.folder import read_score

pytestmark = no_stray_warnings


@pytest.fixture(autouse=True)
def _quickly():
    with without_curve():
        yield


def values(study, name):
    return [tomllib.loads((run.folder / "config.toml").read_text())[name] for run in study.runs]


@pytest.mark.parametrize(
    "more",
    [
        {"seeds": 2},
        {"seeds": [5], "vectorize": True},
        {"seeds": 3, "index": 2},
        {"grid": {"lr": [2e-3, 1e-3]}},
        {"envs": ["Acrobot-v1", "CartPole-v1"], "score_episodes": 1},
    ],
    ids=["seeds", "other seeds in a cohort", "one job of an array", "grid values", "environments"],
)
@pytest.mark.long(but_first=True)
def test_a_method_never_mixes_old_defaults_with_new_ones(more):
    first = {"seeds": 1, "grid": {"lr": [1e-3]}}
    launch(**first)
    with next_release():
        study = launch(**first | more)
    assert set(values(study, "gamma")) == {0.99}
    assert "as stored, since none were given: eval_episodes=10, gamma=0.99" in study.listing()


def test_a_new_method_a_restart_and_the_preset_of_a_new_environment_take_the_present_values():
    launch({"old": "ppo", "again": "ppo"}, Paid, seeds=1, preset="auto")
    with next_release():
        methods = {"old": "ppo", "again": {"algorithm": "ppo", "restart": True}, "new": "ppo"}
        study = launch(methods, [Paid, "CartPole-v1"], seeds=1, preset="auto")
    assert values(study, "gamma") == [0.99, 0.99, 0.5, 0.5, 0.5, 0.5]
    assert values(study, "gae_lambda") == ["auto", 0.5] * 3


def test_baselines_and_new_methods_meet_the_environment_that_the_earlier_runs_keep():
    launch("ppo", Paid, seeds=1, env_kwargs={"pay": 10.0})
    study = launch({"ppo": "ppo", "other": "ppo", "ones": lambda obs: 1}, Paid, seeds=1)
    assert all(read_score(run.folder).mean >= 5 for run in study.runs)


def test_the_budget_is_the_last_that_the_study_was_given():
    launch(steps=64, lr=1e-3, entropy_weight=0.01)
    launch(steps=96, index=1)
    study = Launch("ppo", "CartPole-v1", {"out": "study", "seeds": 3, "score_episodes": 3})
    assert [(run.member.steps, state) for run, state in study.states.items()] == [
        (96, "started"),
        (96, "finished"),
        (96, "new"),
    ]


def test_a_tuning_keeps_its_settings_its_space_and_its_default():
    space = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "gamma": "auto", "hidden": [[8], [4, 4]]}
    fixed = {name: value for name, value in SETTINGS.items() if name not in space} | {"seeds": 1, "out": "tuning"}
    canter.tune("ppo", Paid, space=space, trials=1, fresh_seeds=3, prune=False, **fixed | {"steps": 32})
    shutil.rmtree("tuning/comparison")
    with next_release():
        with pytest.raises(canter.CanterError, match="activation was auto, and is now relu"):
            canter.tune("ppo", Paid, out="tuning", activation="relu")
        canter.tune("ppo", Paid, out="tuning", trials=2, jobs=1, progress=False)
        tuning = canter.tune("ppo", Paid, out="tuning", space=space, jobs=1, progress=False)
        winner = canter.train("ppo", Paid, config=tuning.config, progress=False)
    configs = {path: tomllib.loads(path.read_text()) for path in Path("tuning").rglob("config.toml")}
    assert len(tuning.trials) == 2
    assert {(each["activation"], each["steps"]) for each in configs.values()} == {("auto", 32)}
    assert [each["gamma"] for path, each in configs.items() if "default" in path.parts] == [0.99] * 3
    assert (winner.agent.settings.activation, winner.steps) == ("tanh", 32)
