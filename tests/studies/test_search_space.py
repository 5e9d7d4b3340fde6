import math
from dataclasses import replace

import numpy as np
import pytest

from canter import CanterError
from canter.agents import DQN, PPO, SAC
from canter.agents.registry import ALGORITHMS
from canter.runs.config import resolve_config
from canter.studies.tuning.journal import TrialJournal, TuningFolder, quiet_optuna
from canter.studies.tuning.search_space import read_space


def shown(space):
    return {name: str(dimension) for name, dimension in space.dimensions.items()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_has_a_default_space_of_valid_settings(algorithm):
    base = ALGORITHMS[algorithm].load().Settings()
    space = read_space(None, base, fixed=())
    assert {"lr", "gamma"} <= space.dimensions.keys()
    space.check(lambda values: replace(base, **values))


def test_the_default_space_lies_around_the_values_in_use():
    base = DQN.Settings(lr="2e-3:1e-4", gamma=0.9, batch_size=64, target_every_steps=500, epsilon="1:0.1@10k")
    assert shown(read_space(None, base, fixed=["n_step"])) == {
        "gamma": "0.9, 0.95, 0.98, 0.99, 0.995",
        "lr": "0.0002 to 0.02 on a logarithmic scale, shaped like 0.002:0.0001",
        "batch_size": "32, 64, 128",
        "epsilon": "1.0:0.1@5%, 1.0:0.1@20%, 1.0:0.1@50%, 1.0:0.1@10000",
        "target_every_steps": "100 to 2500 on a logarithmic scale",
    }
    assert "epsilon" not in read_space(None, replace(base, noisy=True), ()).dimensions
    assert shown(read_space({"tau": "auto"}, SAC.Settings(tau=0.5), ())) == {"tau": "0.1 to 1 on a logarithmic scale"}


def test_a_value_of_one_is_searched_around_unless_it_switches_something_off():
    space = shown(read_space(None, SAC.Settings(lr=1, tau=1), ()))
    assert space["lr"] == "0.1 to 10 on a logarithmic scale"
    assert "tau" not in space


def test_a_trace_that_adapts_is_searched_beside_fixed_ones():
    expected = {"gae_lambda": "0.8, 0.9, 0.95, 0.98, auto"}
    assert shown(read_space(None, PPO.Settings(), ())).items() >= expected.items()
    assert shown(read_space({"gae_lambda": "auto"}, PPO.Settings(), ())) == expected
    assert shown(read_space(None, PPO.Settings(), (), earlier=expected)) == expected


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_a_range_of_n_step_has_whole_numbers(algorithm):
    space = read_space({"n_step": {"low": 1, "high": 7}}, algorithm.Settings(), ())
    assert (space.size, shown(space), space.values_at({"n_step": 3})) == (7, {"n_step": "1 to 7"}, {"n_step": 3})


def test_a_subclass_gets_what_its_own_rules_allow():
    class Mine(PPO.Settings):
        model_lr: float = 0.01
        bonus: float = 0.5

        def __post_init__(self):
            assert self.batch_size <= 256
            if self.clip.start > 0.3:
                raise ValueError("too large")

    space = shown(read_space(None, Mine(), ()))
    assert space["model_lr"] == "0.001 to 0.1 on a logarithmic scale"
    assert space["batch_size"] == "128, 256"
    assert not {"bonus", "clip", "critic_lr"} & space.keys()


def test_drawn_values_are_rounded_and_keep_a_schedules_shape():
    given = {
        "lr": {"low": "1e-5", "high": 1e-2, "log": True},
        "gamma": {"low": 0.99, "high": 0.9999},
        "rollout-steps": {"low": 8, "high": "1k"},
        "value_weight": {"low": 0, "high": 1},
        "hidden": ["64,64", [8]],
        "epochs": np.array([2, 4]),
    }
    space = read_space(given, PPO.Settings(lr="1e-3:1e-4@50%"), ())
    drawn = [0.000123456, 0.998765432, 77, 0.123456, "[64, 64]", "4"]
    values = space.values_at(dict(zip(space.dimensions, drawn, strict=True)))
    assert list(values.values()) == ["0.000123:1.23e-05@50%", 0.99877, 77, 0.12, [64, 64], 4]
    assert [each.size for each in space.dimensions.values()] == [math.inf, math.inf, 993, math.inf, 2, 2]


def test_a_setting_is_left_out_of_the_trials_in_which_it_is_idle():
    space = read_space({"memory": [None, "gru"], "memory_size": [16]}, PPO.Settings(), ())
    space.check(lambda values: resolve_config("ppo", "CartPole-v1", values))
    assert space.settings_at({"memory": "none", "memory_size": "16"}) == {"memory": "none"}
    assert space.settings_at({"memory": "gru", "memory_size": "16"}) == {"memory": "gru", "memory_size": 16}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "must be a table"),
        (["lr"], "must be a table"),
        ({"gama": [0.9]}, "Did you mean 'gamma'"),
        ({"steps": [1, 2]}, r"not one of the algorithm's own settings\. In a file.*above \[space\]"),
        ({"epochs": [1, 2]}, "both fixed and in the space"),
        ({"batch-size": [8], "batch_size": [8]}, "two spellings"),
        ({"lr": 0.1}, "a fixed setting goes outside"),
        ({"lr": "0.1,0.2"}, "a list of choices"),
        ({"lr": []}, "a list of choices"),
        ({"lr": (1e-4, 1e-2)}, "could be a range or two choices"),
        ({"lr": [1e-3, "0.001"]}, "0.001 twice"),
        ({"batch_size": range(1, 10**12)}, "limit of 1,000"),
        ({"gamma": [0.9, 1.5]}, "gamma=1.5 is not valid"),
        ({"gamma": {"low": 0.9, "high": 2}}, "gamma=2 is not valid"),
        ({"lr": {"min": 1, "max": 2}}, "has min, max.*low = "),
        ({"lr": {"low": 2, "high": 1}}, "low that is below its high"),
        ({"lr": {"low": 0, "high": 1, "log": True}}, "logarithmic scale cannot"),
        ({"lr": {"low": 1, "high": 2, "log": "maybe"}}, "true or false"),
        ({"lr": {"low": "1:0", "high": 2}}, "cannot have a range"),
        ({"activation": {"low": "relu", "high": "tanh"}}, "cannot have a range"),
        ({"shared": {"low": False, "high": True}}, "cannot have a range"),
        ({"hidden": "auto"}, "no default range"),
        ({"memory_size": [8, 16]}, "cannot apply: the agent has no memory"),
        ({"shared": [False, True], "critic_lr": ["none", 0.1]}, "allows shared=True, critic_lr=0.1.*cannot combine"),
        ({"shared": [False, True], "critic_lr": [0.1], "batch_size": range(1, 200)}, "cannot combine"),
    ],
)
def test_a_wrong_space_is_refused_with_its_cause(given, message):
    with pytest.raises(CanterError, match=message):
        read_space(given, PPO.Settings(), ["epochs"]).check(lambda values: PPO.Settings(**values))


def search(path, space, count, score, seed=0):
    """Opens the journal anew for each trial, as if the tuning were interrupted every time."""
    folder = TuningFolder(path)
    with folder.claimed(), quiet_optuna():
        for _ in range(count):
            journal = TrialJournal(folder.journal_path, folder.lock)
            trial = journal.ask(space, seed)
            if (value := score(trial.point)) is None:
                journal.end(trial, "failed", "It diverged.")
            else:
                journal.end(journal.report(trial, 1, value), "finished")
        return [trial.point for trial in journal.trials()]


def test_the_search_climbs_to_the_edge_of_what_fails_and_stays_there(tmp_path):
    space = read_space({"gamma": {"low": 0, "high": 1}}, PPO.Settings(), ())
    points = search(tmp_path, space, 40, lambda point: None if point["gamma"] > 0.3 else point["gamma"])
    late = np.array([point["gamma"] for point in points[20:]])
    assert (late > 0.3).mean() < 0.6  # At random 0.7, and more if failures were ignored.
    assert np.median(late[late <= 0.3]) > 0.15


def test_no_point_is_tried_twice_and_the_seed_sets_the_order(tmp_path):
    space = read_space({"epochs": {"low": 1, "high": 6}, "shared": [True, False]}, PPO.Settings(), ())
    first, other = (search(tmp_path / str(seed), space, 12, lambda point: point["epochs"], seed) for seed in (0, 1))
    assert len({tuple(point.values()) for point in first}) == 12
    assert first != other
