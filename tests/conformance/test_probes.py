"""Tasks whose values and best actions are known."""

import numpy as np
import pytest
from gymnasium import spaces
from outcomes import no_stray_warnings
from subjects import OFF_POLICY

import canter
from canter.envs.probes import ConstantReward, CueMatching, DelayedReward, SignedReward

pytestmark = no_stray_warnings

# With a negligible temperature and no charge for risk, a value is the plain one.
PLAIN_VALUES = {"steps": 800, "gamma": 0.5, "epochs": 6, "alpha": 1e-4, "learn_alpha": False, "risk_aversion": 0}
PLAIN_VALUES |= {"support": (-25, 25)}  # A constant reward is normalised to 10, so its value reaches 20.
PLAIN_VALUES |= {"noise_std": 0.1}  # The value is read at the actor's own action, so the data must lie near it.
PLAIN_VALUES |= {"expectile": 0.5, "penalty_weight": 0}  # Nor is it raised toward the best or the logged actions.
# These have few updates in which to get that far, or an optimiser that starts slowly.
HASTE = {"naive-q": {"lr": "4e-2:0"}, "nstep-dqn": {"lr": "4e-2:0"}, "pqn": {"lr": "1e-1:0", "epochs": 12}}
HASTE |= {"quota": {"lr": "1e-1:0"}, "ppo-fhtd": {"lr": "4e-2:0"}}
HASTE["sunrise"] = {"update_every_steps": 1, "compile": "on"}  # A member's own actions are seldom the ones tried.
HASTE["sac"] = {"update_every_steps": 2}  # Each of its choices has a value to learn.
HASTE["iql"] = {"update_every_steps": 1, "compile": "on"}  # Each step back passes through two networks.
# Running batch statistics take some hundred updates to settle, and those of a small batch are noisy.
OFTEN = {"update_every_steps": 1, "actor_every_updates": 1, "batch_size": 128, "compile": "on"}
SETTLING = {"crossq": OFTEN, "flash-sac": OFTEN}


def values(subject, probe, observations, **kwargs):
    if subject.name == "bc":
        pytest.skip("cloning has no values")
    make = subject.probe(probe, continuous=subject.continuous, **kwargs)
    policy = subject.train(make, **PLAIN_VALUES | (HASTE | SETTLING).get(subject.name, {})).policy
    return [policy.inspect(subject.sees(np.array([obs], np.float32)))["value"] for obs in observations]


def test_a_termination_stops_the_bootstrap(subject):
    assert values(subject, ConstantReward, [0], ending="terminated") == pytest.approx([1], abs=0.05)


def test_a_time_limit_does_not_stop_the_bootstrap(subject):
    assert values(subject, ConstantReward, [0], ending="truncated") == pytest.approx([2], abs=0.1)  # 1 + 1/2 + ...


def test_the_value_depends_on_the_observation(subject):
    assert values(subject, SignedReward, [-1, 1]) == pytest.approx([-1, 1], abs=0.05)


def test_a_later_reward_is_discounted(subject):
    assert values(subject, DelayedReward, [0, 1]) == pytest.approx([0.5, 1], abs=0.05)


def test_the_better_action_is_chosen(subject):
    if subject.name == "bc":
        pytest.skip("cloning knows no rewards")
    actions = spaces.Box(-2, 6, (1,)) if subject.continuous else spaces.Discrete(3)
    make = subject.probe(CueMatching, spaces.Box(-1, 1, (2,)), actions)
    # Few of the actions of those that act at random are near the best.
    few_near = {"steps": 6_400, "num_envs": 16, "compile": "on"} if subject.name in OFF_POLICY else {}
    settings = {"steps": 1_200, "epochs": 4, "noise_std": 0.4} | few_near | SETTLING.get(subject.name, {})
    policy = subject.train(make, **settings).policy
    assert canter.evaluate(policy, make, episodes=12).returns.min() >= 0.9
