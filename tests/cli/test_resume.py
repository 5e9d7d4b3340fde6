import tomllib
from pathlib import Path

import pytest
import tomli_w

from canter.runs.policy_file import PolicyFile


def test_an_extended_run_equals_a_longer_one(canter):
    constant = "ppo CartPole-v1 TINY --lr 1e-3 --clip 0.2"
    canter(f"train {constant} --out short")
    canter(f"train {constant} --steps 128 --out long")
    assert canter("resume --steps 128 short").status == 0
    extended, unbroken = (PolicyFile.read(Path(name, "policy.safetensors")) for name in ("short", "long"))
    assert extended.step == 128
    assert all((extended.weights[name] == weight).all() for name, weight in unbroken.weights.items())
    assert "already finished" in canter("resume short").err
    assert "gamma was" in canter("resume short --gamma 0.1").err


def test_a_missing_folder_is_not_made(canter):
    done = canter("resume nowhere")
    assert done.status == 1
    assert "no run in nowhere" in done.err
    assert not Path("nowhere").exists()


def test_own_code_is_named_again(canter, own_code):
    canter("train mine.py:Mine mine.py:Paid TINY --encoder mine.py:Net --wrappers mine.py:doubled --out run")
    refused = canter("resume run --steps 96")
    assert refused.status == 1
    assert all(flag in refused.err for flag in ("--algorithm", "--env", "--encoder", "--wrappers"))
    code = "--algorithm mine.py:Mine --env mine.py:Paid --encoder mine.py:Net --wrappers mine.py:doubled"
    assert "96 steps" in canter(f"resume run --steps 96 {code}").out


@pytest.mark.parametrize(
    ("settings", "record"),
    [
        ({"encoder": "mine.py:Net"}, {}),
        ({"wrappers": ["mine.py:doubled"]}, {}),
        ({"wrappers": "mine.py:doubled"}, {}),
        ({"eval_env": "mine:CartPole-v1"}, {}),
        ({}, {"algorithm": "mine.py:Mine"}),
        ({}, {"env": "mine:CartPole-v1"}),
    ],
)
def test_nothing_that_the_folder_names_is_executed(canter, own_code, settings, record):
    canter("train ppo CartPole-v1 TINY --out run")
    path = Path("run/config.toml")
    stored = tomllib.loads(path.read_text())
    path.write_text(tomli_w.dumps(stored | settings | {"canter": stored["canter"] | record}))
    done = canter("resume run --steps 96")
    assert done.status == 1
    assert "name it again" in done.err
    assert not Path("ran").exists()
