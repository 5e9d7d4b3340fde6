import tomllib
from pathlib import Path

import pytest

from canter.agents import DQN
from canter.core.settings import settings_of
from canter.runs.settings import RunSettings


@pytest.mark.parametrize("progress", ["--progress", "--no-progress"])
@pytest.mark.usefixtures("real_curves")
def test_the_summary_is_printed_once(canter, progress):
    done = canter(f"train ppo CartPole-v1 TINY --out run {progress}")
    assert done.status == 0
    assert (done.out + done.err).count("curve.png") == 1
    assert Path("run/curve.png").read_bytes().startswith(b"\x89PNG")


def test_flags_override_the_file_and_the_file_the_preset(canter):
    Path("my settings.toml").write_text("seed = 5\ngamma = 0.5\nprogress = false\n")
    done = canter("train --config 'my settings.toml' --no-normalize-reward ppo CartPole-v1 TINY --seed 7 --out run")
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert (stored["seed"], stored["gamma"], stored["normalize_reward"]) == (7, 0.5, False)
    assert stored["preset"] == "CartPole-v1"
    assert "curve.png" in done.out


def test_a_subclass_gets_flags_even_before_its_name(canter, own_code):
    assert (
        canter("train --encoder mine.py:Net --careful mine.py:Mine CartPole-v1 TINY --bonus -2 --out run").status == 0
    )
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert (stored["careful"], stored["bonus"]) == (True, -2)


def test_help_lists_the_algorithms_settings(canter, own_code):
    shown = canter("train dqn --help").out
    for name in settings_of(DQN.Settings) | settings_of(RunSettings):
        assert f"--{name.replace('_', '-')}" in shown
    assert "--epochs" not in shown
    assert "--bonus X Adds 100% more. [0.25]" in " ".join(canter("train mine.py:Mine --help").out.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pop CartPole-v1", "no algorithm 'pop'"),
        ("ppo CartPole-v7", "Did you mean 'CartPole-v1'?"),
        ("ppo CartPole-v1 --gama 0.9", "Did you mean 'gamma'?"),
        ("ppo CartPole-v1 --ste 5", "no setting 'ste'"),
        ("ppo CartPole-v1 --no-double", "It is a setting of dqn"),
        ("ppo CartPole-v1 --callbacks a", "no setting 'callbacks'"),
        ("ppo CartPole-v1 --gamma 2", "at most 1"),
        ("ppo CartPole-v1 --config missing.toml", "Cannot read"),
        ("td3 CartPole-v1", "ppo"),
    ],
)
def test_bad_input_is_refused_briefly_and_leaves_nothing(canter, tmp_path, line, message):
    done = canter(f"train {line}")
    assert done.status == 1
    assert done.err.startswith("error: ")
    assert message in done.err
    assert done.err.count("\n") <= 3
    assert not list(tmp_path.iterdir())
