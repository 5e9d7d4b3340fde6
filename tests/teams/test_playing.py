"""A team's policy after training: seats, evaluation, recording, export and the command line."""

import copy
import dataclasses
import functools
import json
import os
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from games import Crowd, Scripted, train
from PIL import Image

import canter
from canter.cli import main
from canter.runs.policy_file import PolicyFile

CROWD = f"{Path(__file__).parents[1]}/support/games.py:Crowd"
ALL = np.ones(3, bool)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"identity": True, "memory": "gru", "critic_only": ["state"], "eval_every_steps": 60, "eval_episodes": 2}
    return train("ppo", CROWD, out=tmp_path_factory.mktemp("crowd"), lr=0.03, **settings)


@pytest.fixture
def command(capsys):
    def call(line, status=0):
        assert main(shlex.split(line)) == status
        return capsys.readouterr()[status]

    return call


def test_each_seat_has_its_own_identity_and_memory(run):
    policy = canter.load(run.path)
    assert list(dict(policy)) == ["ant_0", "ant_1", "bee"]
    blank, other = (policy[seat].inspect(5, ALL)["probabilities"] for seat in ("ant_0", "ant_1"))
    assert not np.allclose(blank, other)
    twin = copy.copy(policy)
    policy["ant_0"](6, ALL)
    assert not np.allclose(policy["ant_0"].inspect(5, ALL)["probabilities"], blank)
    assert (policy["ant_1"].inspect(5, ALL)["probabilities"] == other).all()
    assert (twin["ant_0"].inspect(5, ALL)["probabilities"] == blank).all()
    policy.reset()
    assert (policy["ant_0"].inspect(5, ALL)["probabilities"] == blank).all()

    with pytest.raises(canter.CanterError, match=r"no seat for the agent 'be'.*Did you mean 'bee'"):
        policy["be"]
    for use in (lambda: policy(5, ALL), lambda: policy.agent, lambda: canter.export(policy, "all.onnx")):
        with pytest.raises(canter.CanterError, match=r"Take one seat's, as policy\['ant_0'\]"):
            use()


def test_returns_are_given_by_agent_and_summed(run):
    result = canter.evaluate(canter.load(run.path), Crowd, episodes=6, table=True)
    assert result.returns.tolist() == canter.evaluate(run.policy, Crowd, episodes=6).returns.tolist()
    assert result.mean == pytest.approx(sum(returns.mean() for returns in result.agent_returns.values()))
    summed = result.table.groupby(["agent", "episode"])["reward"].sum()
    assert all(summed[agent].tolist() == returns.tolist() for agent, returns in result.agent_returns.items())
    evaluated = run.metrics.dropna(subset="eval_return")
    assert evaluated["eval_return"].tolist() == evaluated.filter(like="eval_return/").sum(axis=1).tolist()
    assert "  bee " in run.summary


def test_seats_can_be_given_to_other_policies(run):
    perfect = {"ant_0": lambda obs: obs - 5, "bee": lambda obs: obs["cue"] - 5}
    table = canter.evaluate({**run.policy, "ant_1": "random", **perfect}, Crowd, episodes=9, table=True).table
    paid = table.dropna(subset="action").groupby("agent")["reward"].mean()
    assert paid["ant_0"] == paid["bee"] == 1 > paid["ant_1"]
    for players, message in [
        (perfect, "No policy is given for ant_1"),
        ({**run.policy, "wasp": "random"}, "given for 'wasp', but the agents of .* are ant_0, ant_1, bee"),
        ({**run.policy, "bee": run.policy["ant_0"]}, "For agent 'bee': The policy's actions"),
        ({**run.policy, "bee": "randm"}, "For agent 'bee': 'randm' is not a policy"),
    ]:
        with pytest.raises(canter.CanterError, match=message):
            canter.evaluate(players, Crowd)


def test_a_shared_policy_plays_more_seats_than_it_had_each_with_its_own_noise():
    def crowd(agents):
        return functools.partial(Scripted, [dict.fromkeys(agents, (word, 1)) for word in ["acts"] * 20 + ["wins"]])

    policy = canter.load(train("ppo", crowd("ab"), steps=8).path, sample=True)
    assert policy(np.zeros(2)) in range(3)
    result = canter.evaluate(policy, crowd([1, 2, 3]), episodes=1, table=True)
    assert (result.mean, result.success_rate, list(result.agent_returns)) == (60, 1, [1, 2, 3])
    assert len({tuple(actions) for _, actions in result.table.groupby("agent")["action"]}) == 3


def test_a_table_can_be_grouped_by_agents_whose_ids_are_tuples():
    frames = [{("ant", 0): (word, 1), ("ant", 1): (word, 2)} for word in ("acts", "wins")]
    table = canter.evaluate("random", functools.partial(Scripted, frames), episodes=1, table=True).table
    assert table.groupby("agent")["reward"].sum().to_dict() == {"('ant', 0)": 1, "('ant', 1)": 2}


def test_success_is_the_share_of_all_agents_that_played():
    frames = [
        dict.fromkeys("abcd", ("acts", 0)),
        {"a": ("wins", 0), "b": ("loses", 0), "c": ("acts", 0), "d": ("acts", 0)},
    ]
    frames.append({"c": ("wins", 0), "d": ("is cut", 0)})
    env = functools.partial(Scripted, frames, [*"abcd", "absent"])
    assert canter.evaluate("random", env, episodes=1).success_rate == 0.5
    with pytest.warns(canter.CanterWarning, match="capped"):
        assert canter.evaluate("random", env, episodes=1, max_steps=1).success_rate == 0.25


@pytest.mark.long
def test_an_exported_seat_acts_as_that_seat(run, command):
    for seat in ("ant_0", "ant_1"):
        assert "identity" not in command(f"export {run.path} {seat}.onnx --agent {seat}")
        session, policy = onnxruntime.InferenceSession(f"{seat}.onnx"), canter.load(run.path)[seat]
        feed = {"obs": np.array([5, 6]), "mask": np.ones((2, 3), bool), "memory.state0": np.zeros((2, 64), np.float32)}
        action, memory = session.run(None, feed)
        assert action.tolist() == policy.batch([5, 6], [ALL, ALL]).tolist()
        np.testing.assert_allclose(memory, policy.memory["state0"], atol=1e-5)
    assert "--agent" in command(f"export {run.path} all.onnx", status=1)


def test_a_whole_shared_policy_is_exported_with_its_identity_as_an_input():
    frames = [dict.fromkeys("ab", (word, 1)) for word in ("acts", "wins")]
    exported = canter.export(train("ppo", functools.partial(Scripted, frames), steps=8, identity=True).path, "p.onnx")
    assert exported.inputs == {"obs": ("batch", 2), "identity": ("batch",)}
    metadata = onnxruntime.InferenceSession("p.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["canter"])["agents"] == ["a", "b"]


def test_the_commands_evaluate_and_film_a_team(run, command):
    expected = canter.evaluate({**run.policy, "bee": "random"}, Crowd, episodes=3, table=True)
    flags = f"--env {CROWD} --episodes 3 --seats bee=random ant_1={run.path}"
    document = json.loads(command(f"eval {run.path} {flags} --json --csv steps.csv"))
    assert document["agent_returns"] == {agent: each.tolist() for agent, each in expected.agent_returns.items()}
    assert pd.read_csv("steps.csv")["action"].astype("Int64").equals(expected.table["action"])
    assert "  bee " in command(f"eval {run.path} {flags}")

    command(f"record {run.path} frames {flags}")
    shades = [Image.open(f"frames/{name}").getpixel((0, 0))[0] for name in sorted(os.listdir("frames"))]
    assert shades == [time for length in expected.lengths for time in range(length + 1)]


def test_a_stock_environment_needs_only_its_name(command):
    tiny = "--steps 50 --num-envs 1 --rollout-steps 10 --epochs 1 --hidden 8 --eval-every-steps 0 --compile off"
    command(f"train ppo simple_spread_v4 simple_spread_v4 {tiny} --out curriculum")
    assert 'preset = "mpe"' in Path("curriculum/config.toml").read_text()
    command(f"train ppo simple_spread_v4 {tiny} --env-kwargs N=2 --groups one=agent_0 --critic-only state --out run")
    command("resume run --steps 75")
    assert canter.load("run").groups == {"one": ("agent_0",), "agent_1": ("agent_1",)}
    assert json.loads(command("eval run --env simple_spread-v4 --episodes 1 --json"))["step"] == 75
    command("record run film.gif --max-steps 25")
    assert Image.open("film.gif").n_frames > 1


def test_check_describes_each_group(command):
    text = command(f"check {CROWD} --critic-only state --seconds 60")
    assert "no faults" in text
    assert all(part in text for part in ("ant: ant_0, ant_1", "1 choice of 4", "critic only", "resumes exactly"))
    document = json.loads(command(f"check {CROWD} --json --seconds 60"))
    assert (document["scales"]["bee/cue"]["low"], document["groups"]["bee"]["agents"]) == (5, ["bee"])
    assert "td3" not in document["algorithms"]
    reward = json.loads(command("check tictactoe_v3 --json --seconds 60"))["reward"]
    assert (reward["low"], reward["high"]) == (-1, 1)


@pytest.mark.parametrize(
    "change", [{"agents": ("bee", "ant_1")}, {"agents": ()}, {"agents": ("ant_0",)}, {"identity": "obs"}, {"name": 3}]
)
def test_an_unsound_team_in_a_file_is_refused(run, change):
    stored = PolicyFile.read(run.path / "policy.safetensors")
    team = (dataclasses.replace(stored.team[0], **change), stored.team[1])
    dataclasses.replace(stored, team=team).write(Path("odd.safetensors"))
    with pytest.raises(canter.CanterError, match="not a valid policy file"):
        canter.load("odd.safetensors")
