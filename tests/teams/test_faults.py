"""What is refused, by name."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import pytest
from games import Crowd, Scripted, train
from pettingzoo import make

import canter
from canter.envs.factory import EnvFactory
from canter.runs.config import resolve_config

FRAMES = [dict.fromkeys("ab", ("acts", 0))] * 3 + [dict.fromkeys("ab", ("is cut", 0))]


class Faulty(Scripted):
    def __init__(self, spoil):
        super().__init__(FRAMES)
        self.spoil = spoil

    def step(self, actions):
        results = super().step(actions)
        return self.spoil(self, *results) or results


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, obs, *_: obs.update(z=obs["a"]), "an observation for the agent 'z', which is not declared.*a, b"),
        (lambda env, obs, rewards, *_: rewards.update(z=1), "a reward for the agent 'z', which is not declared"),
        (lambda env, *results: results[2].update(__all__=True), "a termination for the agent '__all__', which is not"),
        (lambda env, *results: results[3].update({0: True}), "a truncation for the agent 0, which is not declared"),
        (lambda env, *_: env.agents.append("z"), "`agents` lists the agent 'z'"),
        (lambda env, obs, *_: obs.__delitem__("b"), "agent 'b', it must act, but has no observation"),
        (lambda env, obs, *_: obs.update(b=np.array([0, np.nan])), r"agent 'b', the observation holds NaN at \[1\]"),
        (lambda env, obs, rewards, *_: rewards.update(b=np.inf), "agent 'b', the reward is inf"),
        (lambda env, *results: results[:4], r"step\(\) must return \(observations, rewards"),
        (lambda env, *results: results[4].update(a={"action_required": "no"}), "agent 'a', info.'action_required'"),
    ],
)
def test_a_faulty_step_is_refused_in_training_and_in_evaluation(spoil, message):
    env = functools.partial(Faulty, spoil)
    with pytest.raises(canter.CanterError, match=f"Environment 0, at step 2: .*{message}"):
        train("ppo", env)
    with pytest.raises(canter.CanterError, match=f"Evaluation episode 0, at step 1: .*{message}"):
        canter.evaluate("random", env)


def test_only_a_termination_may_come_without_an_observation():
    def spoil(env, obs, *_):
        if not env.agents:
            obs.clear()

    with pytest.raises(canter.CanterError, match="agent 'a', it is truncated, but has no final observation"):
        train("ppo", functools.partial(Faulty, spoil))
    env = Faulty(spoil)
    env.frames = [FRAMES[0], dict.fromkeys("ab", ("wins", 1))]
    assert train("ppo", env, num_envs=1, steps=8).episodes["return"].tolist() == [2] * 8


def test_a_game_that_forgets_the_empty_step_is_told_of_it():
    game = make("aec", "classic/tictactoe-v3").unwrapped
    game._was_dead_step = int  # As if None were read as a move.
    with pytest.raises(TypeError) as caught:
        canter.evaluate("random", game)
    assert "empty step of a finished agent" in caught.value.__notes__[0]


def test_an_exception_of_the_environment_keeps_its_type_and_gains_its_place():
    with pytest.raises(ZeroDivisionError) as caught:
        train("ppo", functools.partial(Faulty, lambda *_: 1 / 0))
    assert caught.value.__notes__ == ["Environment 0, at step 2: raised by step()."]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Crowd, {"groups": {"all": ["*"]}}, "group 'all' cannot share a policy: 'ant_0' observes Discrete.*'bee'"),
        (Crowd, {"groups": {"x": ["ant0"]}}, "'ant0' in 'x', but the agents are ant_0, .*Did you mean 'ant_0'"),
        (Crowd, {"groups": {"x": ["ant_*"], "y": ["ant_1"]}}, "'ant_1' in both 'x' and 'y'"),
        (Crowd, {"groups": {"x": []}}, "'x' with 0 agents"),
        (Crowd, {"drop_keys": ["nose"]}, "drop_keys names 'nose'.*Did you mean 'noise'"),
        (Crowd, {"late_reward": len}, "late_reward cannot apply to several agents"),
        (functools.partial(Scripted, FRAMES), {"critic_only": ["state"]}, r"has no state\(\)"),
        (functools.partial(Scripted, FRAMES, [3, "3"]), {}, "give each a name of its own"),
        (functools.partial(Scripted, [{}]), {}, "declares no agents"),
        (functools.partial(Scripted, [{}], ["a"]), {}, "left no agent"),
        ("CartPole-v1", {"identity": True}, "identity cannot apply: it is for PettingZoo"),
        ("simple_spread_v3", {}, "Did you mean 'simple_spread_v4'"),
        ("mpe/simple_sprad-v4", {}, "Did you mean 'mpe/simple_spread-v4'"),
        ("simple_spread_v4", {"env_kwargs": {"n": 2}}, "env_kwargs does not fit mpe/simple_spread-v4.*'n'"),
    ],
)
def test_a_bad_start_is_refused_and_leaves_no_folder(env, settings, message):
    with pytest.raises(canter.CanterError, match=message):
        train("ppo", env, out="run", **settings)
    assert not Path("run").exists()


def test_an_algorithm_that_does_not_fit_a_group_names_it():
    with pytest.raises(canter.CanterError, match="For ant: td3 does not fit"):
        train("td3", Crowd)


@pytest.mark.parametrize(
    ("absent", "env_id", "extra"),
    [
        ("flatland", "Flatland-v0", "flatland"),
        ("mpe2", "mpe/simple_spread-v4", "multi-agent"),
        ("pettingzoo", "classic/tictactoe-v3", "multi-agent"),
        ("pettingzoo", "simple_spread_v4", "multi-agent"),
    ],
)
def test_a_missing_extra_is_named(absent, env_id, extra, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == absent else find(name, *rest))
    with pytest.raises(canter.CanterError, match=rf"{env_id} needs .*canter\[{extra}\]"):
        EnvFactory(env_id)


@pytest.mark.parametrize(
    ("name", "env_id", "family"),
    [
        ("simple_spread_v4", "mpe/simple_spread-v4", "mpe"),
        ("mpe/simple_spread_v4", "mpe/simple_spread-v4", "mpe"),
        ("connect_four-v3", "classic/connect_four-v3", "pettingzoo"),
    ],
)
def test_each_spelling_of_an_id_is_the_same_environment(name, env_id, family):
    source = EnvFactory(name)
    assert (source.id, source.family, source.with_kwargs({}).family) == (env_id, family, family)


def test_a_preset_is_found_under_any_spelling():
    assert resolve_config("dqn", "tictactoe_v3", {}).run.preset == "classic/tictactoe-v3"
