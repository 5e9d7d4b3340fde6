"""Every example runs, and those that extend Canter are compiled and learn."""

import functools
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import canter
from canter.accel import Accelerator, engine
from canter.cli import main
from canter.envs.probes import CueMatching, Recall

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def accelerator(monkeypatch):
    used = Accelerator()
    monkeypatch.setattr(engine, "Accelerator", lambda traces: used)
    return used


@pytest.fixture(autouse=True)
def blank_curves(monkeypatch):
    monkeypatch.setattr("canter.training.wrap_up.draw_curve", lambda path, *_, **__: path.touch())


def override(monkeypatch, name, **settings):
    """Makes a script's call of `canter.NAME` cheaper."""
    original = getattr(canter, name)
    monkeypatch.setattr(canter, name, lambda *args, **given: original(*args, **given | settings))


def run_script(name, steps, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, steps])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def cue_matching():
    from gymnasium.spaces import Box, Discrete

    return CueMatching(Box(0, 1, (3,)), Discrete(3))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (f"{EXAMPLES}/own_parts.py:BottleneckDQN", {"warmup_steps": 100, "hidden": (16,), "batch_size": 16}),
        (f"{EXAMPLES}/reinforce.py:Reinforce", {"rollout_steps": 16}),
        ("ppo", {"encoder": f"{EXAMPLES}/own_parts.py:NormalizedEncoder", "rollout_steps": 32}),
    ],
)
@pytest.mark.long(but_first=True)
def test_own_parts_compile_and_learn(algorithm, settings, accelerator):
    run = canter.train(algorithm, cue_matching, steps=3000, compile="on", eval_every_steps=0, **settings)
    assert canter.evaluate(run.policy, cue_matching, episodes=20).mean == 1
    assert any(program.name.endswith(".update") for program in accelerator.programs)
    assert not any(program.left_to_pytorch for program in accelerator.programs)
    assert not accelerator.fallbacks


@pytest.mark.long
def test_munchausen_gets_nested_observations_masks_and_memory_unchanged(accelerator):
    small = {"hidden": (32,), "memory_size": 16, "sequence_steps": 8, "burn_in_steps": 2, "batch_size": 64}
    algorithm = f"{EXAMPLES}/munchausen.py:MDQN"
    run = canter.train(algorithm, Recall, steps=6000, memory="gru", lr=3e-3, compile="on", eval_every_steps=0, **small)
    assert canter.evaluate(canter.load(run.path), Recall, episodes=40).mean == 1
    assert not accelerator.fallbacks


def test_the_study_of_munchausen_gives_a_verdict_and_a_figure_in_25_lines(monkeypatch, capsys):
    small = {"steps": 100, "warmup_steps": 50, "hidden": 8, "compile": "off", "eval_every_steps": 0}
    small |= {"updates_per_round": 1, "score_episodes": 2, "seeds": 2, "jobs": 1}
    override(monkeypatch, "compare", **small)
    study = runpy.run_path(str(script := EXAMPLES / "munchausen_study.py"))["study"]
    assert study.runs.groupby("method")["score"].count().to_dict() == {"MDQN": 2, "dqn": 2}
    assert "inconclusive" in capsys.readouterr().out
    assert Path("runs/munchausen/curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(script.read_text().splitlines()) <= 25


def test_the_callback_reaches_a_harder_level(monkeypatch, capsys):
    override(monkeypatch, "train", eval_every_steps=0)
    run_script("callback.py", "20k", monkeypatch)
    assert "Reached level 0" not in (output := capsys.readouterr().out)
    assert "Reached level" in output


def test_the_own_loop_learns_for_its_steps(monkeypatch):
    override(monkeypatch, "Learner", hidden=(8,), batch_size=8, compile="off")
    override(monkeypatch, "evaluate", episodes=2)
    learner = run_script("own_loop.py", "1050", monkeypatch)["learner"]
    assert (learner.step, len(learner.run.episodes), learner.run.metrics["updates"].max()) == (1050, 5, 50)


def test_the_battery_takes_its_agent_and_its_rule_as_they_are():
    example = runpy.run_path(str(EXAMPLES / "battery.py"))
    battery, rule = example["Battery"], example["MovingAverageRule"](window=24, margin=0.15)
    run = canter.train("ppo", battery, memory="gru", steps=256, rollout_steps=16, epochs=1, eval_every_steps=0)
    assert canter.evaluate(run.policy, battery, episodes=2).lengths.tolist() == [168, 168]  # No illegal action.
    assert canter.evaluate(rule, battery, episodes=10).mean > 0


POLICIES = {
    "acrobot": ("gymnasium", -120),
    "half-cheetah": ("mujoco", 3000),
    "hopper": ("mujoco", 2000),
    "lunar-lander": ("Box2D", 200),
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("policies/*")), ids=lambda path: path.stem)
@pytest.mark.long(but_first=True)
def test_a_shipped_policy_plays_well_with_no_other_argument(path, capsys):
    simulator, least = POLICIES[path.stem]
    pytest.importorskip(simulator)
    assert main(["eval", str(path), "--episodes", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] > least


@pytest.mark.filterwarnings("ignore:Fitted Q evaluation looks")
@pytest.mark.long
def test_from_logs_goes_from_a_csv_file_to_an_export(monkeypatch):
    shutil.copy(EXAMPLES / "heating.csv", "heating.csv")
    monkeypatch.syspath_prepend(EXAMPLES)
    train = canter.train

    def briefly(*args, **given):
        budget = {"updates": 600} if "updates" in given else {"steps": 120, "warmup_steps": 100, "compile": "off"}
        return train(*args, **given | budget, eval_every_steps=0)

    monkeypatch.setattr(canter, "train", briefly)
    monkeypatch.setattr(canter.offline, "estimate", functools.partial(canter.offline.estimate, seeds=1, updates=20))
    found = runpy.run_path(str(EXAMPLES / "from_logs.py"))
    assert canter.evaluate(found["tuned"].policy, found["Hall"], episodes=10).mean > -40  # The logs earn about -45.
    assert Path("heating.onnx").exists()
    assert len((EXAMPLES / "from_logs.py").read_text().splitlines()) < 20


@pytest.mark.parametrize("steps", ["2k", pytest.param("200k", marks=pytest.mark.long)])
def test_the_plant_keeps_its_cap_and_earns_more_than_a_steady_load(steps, monkeypatch):
    override(monkeypatch, "train", eval_every_steps=0)
    agent, rule = run_script("capped_plant.py", steps, monkeypatch)["scores"].values()
    assert rule.costs == pytest.approx({"cost": 60})
    assert steps == "2k" or (agent.costs["cost"] < 63 and agent.mean > 1.05 * rule.mean)


@pytest.mark.parametrize("steps", ["1k", pytest.param("100k", marks=pytest.mark.long)])
def test_the_dispatcher_beats_both_rules(steps, monkeypatch):
    override(monkeypatch, "train", eval_every_steps=0)
    override(monkeypatch, "evaluate", episodes=2 if steps == "1k" else 100)
    scores = run_script("dispatch.py", steps, monkeypatch)["scores"]
    assert set(scores[32, "agent"].lengths) == {32}
    assert steps == "1k" or max(list(scores)[:3], key=lambda key: scores[key].mean) == (16, "agent")
