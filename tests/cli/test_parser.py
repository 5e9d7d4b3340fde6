import shlex

import pytest

from canter.agents import SAC
from canter.cli.parser import Parser
from canter.core.errors import SettingError
from canter.runs.settings import RunSettings


def read(line):
    parser = Parser("train", "", algorithm="", env="")
    parser.accept(RunSettings)
    parser.accept(SAC.Settings)
    arguments, typed = parser.read(shlex.split(line))
    assert (arguments.algorithm, arguments.env) == ("sac", "Env-v0")
    return typed


@pytest.mark.parametrize("order", ["sac Env-v0 {}", "{} sac Env-v0", "sac {} Env-v0"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--steps 1M --lr=3e-4:0", {"steps": "1M", "lr": "3e-4:0"}),
        ("--hidden 64 32", {"hidden": "64,32"}),
        ("--hidden 64,32", {"hidden": "64,32"}),
        ("--drop-keys a b", {"drop_keys": "a,b"}),
        ("--target-entropy -1e-3", {"target_entropy": "-1e-3"}),
        ("--batch_size 8", {"batch_size": "8"}),
        ("--restart", {"restart": "true"}),
        ("--no-normalize-obs", {"normalize_obs": "false"}),
        ("--normalize-obs false", {"normalize_obs": "false"}),
        ("--seed 1 --seed 2", {"seed": "2"}),
        ("--out 'my runs/é=1'", {"out": "my runs/é=1"}),
        ("""--env-kwargs '{"a": 1}'""", {"env_kwargs": '{"a": 1}'}),
        ("--env-kwargs a=-1.5 b=False c=8x8", {"env_kwargs": {"a": -1.5, "b": False, "c": "8x8"}}),
        ("--env-kwargs a=true,b=[1,2] --env-kwargs c=None", {"env_kwargs": {"a": True, "b": [1, 2], "c": None}}),
        ("--see 3", {"see": "3"}),
        ("--unknown", {"unknown": "true"}),
    ],
)
def test_flags_mean_the_same_wherever_they_stand(order, flags, expected):
    assert read(order.format(flags)) == expected


def test_positionals_may_follow_different_flags():
    assert read("--hidden 8 8 sac --drop-keys a Env-v0") == {"hidden": "8,8", "drop_keys": "a"}
    assert read("--drop-keys a -- sac Env-v0") == {"drop_keys": "a"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sac Env-v0 --seed", "--seed needs a value"),
        ("sac Env-v0 --seed 1 2", "belong to no flag"),
        ("sac Env-v0 --no-masks true", "takes no value"),
        ("sac Env-v0 --hidden 8 --hidden 4", "given twice"),
        ("sac --hidden 8 8", "required: ENV"),
    ],
)
def test_malformed_lines_are_refused(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(line)
    assert message in capsys.readouterr().err


def test_a_table_needs_pairs():
    with pytest.raises(SettingError, match="pairs such as size=8"):
        read("sac Env-v0 --env-kwargs size 8")
