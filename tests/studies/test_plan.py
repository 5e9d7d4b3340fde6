"""Which runs a study's description stands for. Nothing is trained here."""

import functools
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from small_study import Paid

import canter
from canter.envs.probes import CueMatching
from canter.studies.compare import Launch
from canter.studies.planning.outline import outline
from canter.studies.planning.plan import plan

CART, ACRO = "CartPole-v1", "Acrobot-v1"


def runs_of(algorithms, envs=CART, flags=None, **settings):
    return plan(outline(algorithms, envs, {"seeds": 1} | settings, flags or {}), Path("study"), ())


class Mine(canter.agents.DQN):
    pass


def rule(obs):
    return 0


def test_the_product_is_whole_and_goes_seed_by_seed():
    runs = runs_of(["dqn", "ppo"], [CART, ACRO], seeds=[4, 1], grid={"gamma": [0.5, 0.9], "hidden": [8, (8, 8)]})
    assert len({run.folder for run in runs}) == len(runs) == 32
    assert [run.member.seed for run in runs] == [4] * 16 + [1] * 16
    for run in runs:
        member, config = run.member, run.config
        assert (config.algorithm, config.env_name, config.run.seed) == (member.method, member.env, member.seed)
        assert member.grid == {"gamma": config.agent.gamma, "hidden": list(config.agent.hidden)}
        assert run.job.settings["seed"] == member.seed


def test_more_seeds_leave_the_numbers_of_the_runs_alone():
    few, more = ([run.folder for run in runs_of(["dqn", "ppo"], seeds=seeds)] for seeds in (2, 5))
    assert more[:4] == few


def test_the_more_particular_table_has_the_last_word():
    algorithms = {"dqn": {}, "mine": {"algorithm": "dqn", "gamma": 0.3, "on": {ACRO: {"gamma": 0.4}}}}
    envs = {CART: {}, ACRO: {"gamma": 0.2}}
    gammas = [run.config.agent.gamma for run in runs_of(algorithms, envs, gamma=0.1)]
    assert gammas == [0.1, 0.2, 0.3, 0.4]
    assert {run.config.agent.gamma for run in runs_of(algorithms, envs, {"gamma": "0.7"}, gamma=0.1)} == {0.7}


def test_a_method_has_its_own_grid_seeds_and_environments():
    algorithms = {
        "dqn": {"gamma": 0.7, "grid": {"n-step": range(1, 3)}},
        "sac": {"envs": "swing, v1: up", "seeds": [9]},
        "random": {},
    }
    envs = {"swing, v1: up": {"env": "Pendulum-v1", "steps": "2k"}}
    found = [
        (run.member.method, run.member.grid, run.member.seed, run.member.steps)
        for run in runs_of(algorithms, envs, grid={"gamma": np.array([0.5, 0.75])})
    ]
    assert found == [
        ("dqn", {"n_step": 1}, 0, 2000),
        ("dqn", {"n_step": 2}, 0, 2000),
        ("sac", {"gamma": 0.5}, 9, 2000),
        ("sac", {"gamma": 0.75}, 9, 2000),
        ("random", {}, 0, 0),
    ]


def test_arguments_of_an_environment_are_merged_and_varied_entry_by_entry():
    envs = {"paid": {"env": Paid, "env_kwargs": {"fails": False}}}
    runs = runs_of(["ppo", rule], envs, env_kwargs={"pay": 7}, grid={"env_kwargs": {"pay": [2, 3]}})
    assert [run.member.grid for run in runs] == [{"env_kwargs.pay": 2}, {"env_kwargs.pay": 3}] * 2
    assert runs[1].config.run.env_kwargs == runs[3].job.settings.env_kwargs == {"pay": 3, "fails": False}


def test_a_value_is_the_same_run_however_it_is_spelled():
    first, second = (
        runs_of("ppo", grid=grid) for grid in ({"lr": ["1e-3"], "steps": ["1k"]}, {"steps": [1e3], "lr": [0.001]})
    )
    assert first[0].folder == second[0].folder


def test_a_settings_file_lies_beneath_the_studys_own_values():
    Path("tuned.toml").write_text("gamma = 0.5\nsteps = 999\nseed = 8\n")
    (run,) = runs_of({"tuned": {"algorithm": "ppo", "config": "tuned.toml"}}, steps=100, seeds=[3])
    assert [run.job.settings[name] for name in ("gamma", "steps", "seed")] == [0.5, 100, 3]


def test_a_baseline_plays_in_the_environment_of_the_settings_file():
    Path("tuned.toml").write_text("gamma = 0.5\nenv_kwargs.pay = 7\n")
    trained, fixed = runs_of(["ppo", rule], Paid, config="tuned.toml")
    assert trained.config.run.env_kwargs == fixed.job.settings.env_kwargs == {"pay": 7}


class Holder:
    def __init__(self, network):
        self.network = network

    def __call__(self, obs):
        return self.network(obs)


@pytest.mark.parametrize(
    "around",
    [
        lambda network: network,
        Holder,
        lambda network: Holder(network).__call__,
        lambda network: lambda obs: network(obs),
        lambda network: functools.partial(rule, network),
        lambda network: (lambda model: lambda obs: model.network(obs))(SimpleNamespace(network=network)),
    ],
)
def test_a_baseline_changes_with_the_weights_that_it_uses(around):
    def fingerprint(weight):
        network = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(network.weight, weight)
        return runs_of({"mine": around(network)})[0].job.fingerprint

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


def test_labels_are_short_names():
    runs = runs_of(["DQN", Mine, rule, "random"], [[CART, CART], functools.partial(Paid, pay=2)])
    assert [run.member.method for run in runs[::2]] == ["dqn", "Mine", "rule", "random"]
    assert [run.member.env for run in runs[:2]] == [f"{CART} then {CART}", "Paid"]
    assert [len(run.config.tasks) for run in runs[:2]] == [2, 1]


def test_any_label_has_a_folder_of_its_own_inside_the_studys():
    labels = ["../../up", "/etc", "..", "=1+1", "$HOME", "<b>", "a/b", "a-b", "A-B", "con", "x" * 300, "é", "\0"]
    runs = runs_of(dict.fromkeys(labels, "random"), dict.fromkeys(labels, CART))
    assert len({str(run.folder).lower() for run in runs}) == len(labels) ** 2
    for run in runs:
        assert run.folder.resolve().parents[2] == Path("study").resolve()


@pytest.mark.parametrize(
    "settings",
    [
        {"seeds": 100_001},
        {"seeds": range(10**30)},
        {"seeds": 11, "grid": {"lr": range(100), "gamma": range(100)}},
        {"grid": {f"setting{number}": range(10) for number in range(5000)}},
    ],
)
def test_too_many_runs_are_refused_without_being_listed(settings):
    with pytest.raises(canter.CanterError, match="past the limit of 100,000"):
        outline("ppo", CART, settings, {})


def test_the_limit_is_of_the_whole_study():
    assert len(outline(["ppo", "dqn"], CART, {"seeds": 50_000}, {})) == 2
    with pytest.raises(canter.CanterError, match="150,000 runs"):
        outline(["ppo", "dqn", "a2c"], CART, {"seeds": 50_000}, {})


@pytest.mark.parametrize(
    ("algorithms", "envs", "settings", "message"),
    [
        (["ppo", "dqm"], CART, {}, "Did you mean 'dqn'"),
        ({"mine": {"gamma": 0.5}}, CART, {}, "say which it is"),
        (["ppo", "ppo"], CART, {}, "Two of the algorithms are called 'ppo'"),
        ([{"algorithm": "ppo"}], CART, {}, "need labels"),
        ([], CART, {}, "list of algorithms is empty"),
        ([Paid], CART, {}, "does not derive from canter.Agent"),
        ([3], CART, {}, "is not an algorithm"),
        ("ppo", None, {}, "ppo has no environment"),
        ("ppo", [CART, "Acrobot-v9"], {}, "Did you mean 'Acrobot-v1'"),
        ("ppo", gymnasium.make(CART), {}, "an environment of its own"),
        (["dqn", "td3"], CART, {}, "td3 does not fit this environment"),
        (["dqn", "ppo"], CART, {"late_reward": rule}, "late_reward cannot apply to ppo"),
        ("ppo", [CART, [CART, ACRO]], {}, f"This is for ppo on {CART} then {ACRO}"),
        ("ppo", CART, {"eval_env": ACRO, "eval_every_steps": 0}, "could not be scored"),
        ("ppo", CART, {"init_from": "nowhere"}, "nowhere"),
        ("dqn", CART, {"replay_capacity": 10**13}, "of memory"),
        ("dqn", CART, {"grid": {"replay_capacity": [5000, 10**13]}}, r"(?s)of memory.*dqn \(replay_capacity=10{13}\)"),
        ("ppo", CART, {"lr": [1e-3, 1e-4]}, "lr takes one value.*in the grid"),
        ("ppo", CART, {"ppo": {"lr": 1e-3}}, r"table is \[algorithms\.ppo\]"),
        (["dqn", "ppo"], CART, {"double": True}, "ppo has no setting 'double'.*their own tables"),
        ("ppo", CART, {"grid": {"gamma": [0.9, 2]}}, r"at most 1.\nThis is for ppo \(gamma=2\) on CartPole-v1"),
        ("ppo", CART, {"grid": {"gamma": [0.5, "0.50"]}}, "gamma=0.5 twice"),
        ("ppo", CART, {"grid": {"gamma": 0.5}}, "not a list of values"),
        ("ppo", CART, {"grid": {"gamma": []}}, "not a list of values"),
        ("ppo", CART, {"grid": {"gamma": [0.5]}, "gamma": 0.5}, "both fixed and in the grid"),
        ("ppo", CART, {"grid": {"seeds": [1]}}, "cannot vary seeds"),
        ("ppo", CART, {"grid": {"config": ["a.toml"]}}, "cannot vary config"),
        ("ppo", CART, {"grid": ["gamma"]}, "must be a table"),
        ("ppo", CART, {"seed": 3}, "A study takes seeds=5"),
        ("ppo", CART, {"seeds": 0}, "at least one seed"),
        ("ppo", CART, {"seeds": [1, 1]}, "each once"),
        ("ppo", CART, {"seeds": [-1]}, "at least 0"),
        ("ppo", CART, {"jobs": 0}, "at least 1 and at most 1,024"),
        ("ppo", CART, {"job": 2}, "Did you mean 'jobs'"),
        ("random", CART, {"score_episode": 2}, "Did you mean 'score_episodes'"),
        ("ppo", CART, {"best": True, "eval_every_steps": 0}, "makes none"),
        ("ppo", CART, {"index": 5}, "numbered from 0 to 4"),
        ("ppo", CART, {"index": 0, "out": None}, "needs `out`"),
        ("ppo", CART, {"index": 0, "restart": True}, "other jobs' runs"),
        ("ppo", CART, {"device": "cuda:99"}, "is not there"),
        ({"ppo": {"jobs": 2}}, CART, {}, "applies to the whole study"),
        ({"ppo": {"on": {"CartPole": {}}}}, CART, {}, "Did you mean 'CartPole-v1'"),
        ({"random": {"lr": 1}}, CART, {}, "is a fixed policy"),
        ({"ppo": {}, "gamma": 0.5}, CART, {}, "above the first"),
        ("ppo", CART, {"baselines": ["random"]}, "among the algorithms"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(algorithms, envs, settings, message, tmp_path):
    with pytest.raises(canter.CanterError, match=message):
        canter.compare(algorithms, envs, **{"out": "study", "steps": 64} | settings)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_may_be_made_on_a_machine_too_small_for_the_runs(capsys):
    canter.compare("dqn", CART, seeds=2, replay_capacity=10**13, device="cuda:99", dry_run=True)
    assert capsys.readouterr().out.splitlines()[-1] == "2 runs: 0 finished, 2 to go"
    assert not Path("runs").exists()


def test_the_pool_is_told_what_the_runs_will_really_use(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    screen = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    envs = {"small": {"env": CART, "threads": 3}, "images": lambda: CueMatching(screen, gymnasium.spaces.Discrete(2))}
    demands = Launch(["dqn", "random"], envs, {"device": "auto"}).demands()
    assert sorted((each.device, each.threads) for each in demands) == [("cpu", 3), ("cuda", 1)]
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # A cluster's workers may have what this one lacks.
    demands = Launch(["dqn"], envs, {"device": "auto", "scheduler": "tcp://127.0.0.1:1"}).demands()
    assert sorted(each.device for each in demands) == ["auto", "cpu"]
