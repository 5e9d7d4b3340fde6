"""Which environment `canter eval` plays in, and with which arguments."""

import json
import shutil
import zipfile
from pathlib import Path

import gymnasium
import pytest

from canter.core.code import load_object

MORE = """
import functools

class Test(Paid):
    pass

generous = functools.partial(Paid, 7)
mean = functools.partial(Paid, pay=0)
built = Paid(pay=9)
"""


@pytest.fixture
def played(canter, own_code):
    Path("mine.py").write_text(Path("mine.py").read_text() + MORE)

    def play(line):
        outcome = canter(f"eval {line} --episodes 1 --json")
        result = json.loads(outcome.out or pytest.fail(outcome.err))
        return result["mean"], result["env_role"]

    return play


def lone(run="run"):
    return shutil.copy(f"{run}/policy.safetensors", "policy.safetensors")


def test_held_out_arguments_overrule_those_of_training(canter, played):
    canter("train ppo mine.py:Paid TINY --env-kwargs pay=3 fails=None --eval-env-kwargs pay=4 --out run")
    assert played("run --env mine.py:Paid") == (4, "held-out")
    assert played("run --env mine.py:Paid --no-held-out") == (3, "training")
    assert played("run --env mine.py:Test") == (1, "other")
    assert "held-out environment; given pay, fails" in canter("eval run --env mine.py:Paid --episodes 1").out
    assert "--env-kwargs fails=..." in canter(f"eval {lone()} --env mine.py:Paid --env-kwargs pay=4").err
    assert played(f"{lone()} --env mine.py:Paid --env-kwargs pay=4 fails=None") == (4, "held-out")


def test_a_held_out_environment_of_ones_own_is_asked_for(canter, played):
    canter("train ppo mine.py:Paid TINY --env-kwargs pay=3 --eval-env mine.py:Test --eval-env-kwargs pay=5 --out run")
    assert all(words in canter("eval run").err for words in ("mine.py:Test", "--eval-env", "--no-held-out"))
    assert played("run --env mine.py:Test") == played("run --env mine.py:Paid --eval-env mine.py:Test")
    assert played("run --env mine.py:Test") == (5, "held-out")
    assert played("run --env mine.py:Paid") == (3, "training")


def test_two_files_may_give_their_environments_one_name(canter, played):
    shutil.copy("mine.py", "test.py")
    canter("train ppo mine.py:Paid TINY --env-kwargs pay=3 --eval-env test.py:Paid --out run")
    assert [played(f"run --env {file}.py:Paid") for file in ("mine", "test")] == [(3, "training"), (1, "held-out")]


def test_a_benchmarks_options_travel_with_the_file(canter, played):
    limits = "--env-kwargs max_episode_steps=9 --eval-env MountainCar-v0 --eval-env-kwargs max_episode_steps=4"
    canter(f"train ppo MountainCar-v0 TINY {limits} --out run")
    assert played(lone()) == (-4, "held-out")
    assert played(f"{lone()} --no-held-out") == (-9, "training")
    assert "held-out environment" in canter("record run run.gif").out
    assert "-4" in canter("record run run.gif").out


@pytest.mark.parametrize(("maker", "pay"), [("generous", 7), ("built", 9)])
def test_the_arguments_of_a_partial_or_an_instance_are_not_dropped(canter, played, maker, pay):
    canter(f"train ppo mine.py:{maker} TINY --num-envs 1 --out run")
    assert "Give --env-kwargs pay=...;" in canter("eval run --env mine.py:Paid").err
    assert played(f"run --env mine.py:{maker}") == (pay, "training")


def test_a_partial_gives_way_only_where_it_did_in_training(canter, played):
    canter("train ppo mine.py:mean TINY --eval-env-kwargs pay=4 --out run")
    assert played("run --env mine.py:mean") == (4, "held-out")
    assert "--env-kwargs pay=..." in canter(f"eval {lone()} --env mine.py:mean").err
    canter("train ppo mine.py:Paid TINY --env-kwargs pay=3 --out plain")
    assert played("plain --env mine.py:generous")[0] == 7


def test_the_size_of_a_vector_environment_is_not_asked_for(canter, played):
    Path("vector.py").write_text("import gymnasium\nenvs = gymnasium.make_vec('CartPole-v1', 2)\n")
    canter("train ppo vector.py:envs TINY --out run")
    assert played("run --env CartPole-v1")[1] == "training"


def test_an_id_that_a_module_registers_is_asked_for_with_that_module(canter, played, monkeypatch):
    Path("ids.py").write_text("import gymnasium, mine\ngymnasium.register('Paid-v0', mine.Paid)\n")
    monkeypatch.setitem(gymnasium.registry, "Paid-v0", gymnasium.envs.registration.EnvSpec("Paid-v0"))
    gymnasium.registry["Paid-v0"].entry_point = load_object("mine.py:Paid")
    canter("train ppo Paid-v0 TINY --env-kwargs pay=2 --out run")
    del gymnasium.registry["Paid-v0"]
    for flags in ("", "--env Paid-v0"):
        assert "--env MODULE:Paid-v0" in canter(f"eval run {flags}").err
    assert played("run --env ids.py:Paid-v0") == (2, "training")


def test_a_table_is_written_only_as_csv(canter):
    canter("train ppo CartPole-v1 TINY --out run")
    for line in ("eval run --csv steps.xlsx", "export run policy.tflite", "export run policy.pt"):
        assert "does not end in" in canter(line).err
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize(
    "line",
    [
        "eval logs/model.zip",
        "eval logs/model --best",
        "record logs",
        "export logs/model.zip policy.onnx",
        "train ppo CartPole-v1 TINY --init-from logs/model.zip",
    ],
)
def test_a_stable_baselines_model_is_recognised(canter, line):
    Path("logs").mkdir()
    with zipfile.ZipFile("logs/model.zip", "w") as archive:
        for name in ("data", "policy.pth", "_stable_baselines3_version"):
            archive.writestr(name, "never read")
    assert all(words in canter(line).err for words in ("Stable-Baselines3", "canter.evaluate", "teacher=model"))
