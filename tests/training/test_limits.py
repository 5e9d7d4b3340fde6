"""`cost_limit` and `reward_weights`: what is learned from, what is logged and preferred, and what is refused."""

import functools
import math

import gymnasium
import numpy as np
import pytest
import quick
import torch
from applied import Branches, Tempted
from gymnasium.spaces import Box, Discrete
from outcomes import StopAt, assert_same_run, final_state
from small_study import SETTINGS as STUDY

import canter
from canter.cli import main
from canter.core.records import Episode
from canter.maths.control import PID
from canter.training.limits import CostLimits

pytestmark = pytest.mark.filterwarnings("ignore:All .* episodes were identical")


def test_the_controller_gives_the_worked_multipliers():
    pid = PID(proportional=0.1, integral=0.01)
    assert [pid.step(cost - 25) for cost in (35, 30, 10)] == pytest.approx([1.1, 0.65, 0])


def test_the_derivative_acts_only_on_a_rise():
    pid = PID(proportional=0, integral=0, derivative=2)
    assert [pid.step(error) for error in (1, 4, 2)] == [0, 6, 0]


def test_prices_follow_the_units_of_reward_and_cost():
    def prices(reward_unit, cost_unit, constant=0):
        limits, generator = CostLimits({"cost": 5 * cost_unit}, budget=100), np.random.default_rng(0)
        for return_, cost in generator.uniform(0, 20, (40, 2)):
            limits.add_episode(
                Episode(step=0, return_=return_ * reward_unit + constant, length=1, totals={"cost": cost * cost_unit})
            )
            limits.adjust(0)
            yield limits.prices["cost"]

    usual = np.array(list(prices(1, 1)))
    assert usual.max() > 0
    np.testing.assert_allclose(list(prices(1e4, 1e-3)), 1e7 * usual)
    np.testing.assert_allclose(list(prices(1, 1, constant=1000))[3:], usual[3:])


@pytest.mark.parametrize(
    ("algorithm", "limit", "cost", "return_", "price"),
    [
        ("ppo", 3, 3, 4, 0.5),
        pytest.param("ppo", 0.5, 0.5, 2, 2, marks=pytest.mark.long),
        pytest.param("ppo", 6, 5, 5, 0, marks=pytest.mark.long),
        pytest.param("dqn", 3, 3, 4, 0.5, marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_it_finds_the_linear_programmes_answer(algorithm, limit, cost, return_, price):
    steps = {"ppo": 100_000, "dqn": 50_000}[algorithm]
    run = canter.train(algorithm, Branches, cost_limit=limit, gamma=1, steps=steps, eval_every_steps=0, progress=False)
    late, prices = (table[table["step"] > 2 * steps / 3] for table in (run.episodes, run.metrics))
    assert late["cost"].mean() == pytest.approx(cost, abs=min(0.2, limit / 5))
    assert late["return"].mean() >= return_ - 0.2
    if algorithm == "ppo":  # A greedy agent mixes by switching, as the price swings about that.
        assert prices["price/cost"].median() == pytest.approx(price, rel=0.4)


class Counted(gymnasium.Env):
    """Step k of four pays 1, and has a cost of 2 ** k and a wear of 1."""

    observation_space, action_space = Box(0, 4, (1,)), Discrete(2)

    def __init__(self, change=None):
        self.change = change or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info, self.time = {"cost": 2.0**self.time, "wear": 1}, self.time + 1
        info = {key: x for key, x in (info | self.change if self.time == 3 else info).items() if x is not None}
        return np.float32([self.time]), 1.0, self.time == 4, False, info


def test_costs_are_folded_as_rewards_are_and_charged_at_the_present_prices():
    seen = []

    class Spy(canter.agents.DQN):
        def learn(self, experience):
            batch = self.sample(experience)
            columns = (batch.obs.leaves["obs"].flatten(), batch.info["cost"], batch.info["wear"], batch.reward)
            seen[:] = torch.stack(columns, 1).tolist()
            yield {"reward": batch.reward.mean()}

    settings = {"n_step": 3, "gamma": 0.5, "normalize_reward": False, "warmup_steps": 20, "update_every_steps": 1}
    limits = {"cost": 1, "wear": 2}
    common = {"steps": 100, "num_envs": 1, "compile": "off", "progress": False, "eval_every_steps": 0}
    run = canter.train(Spy, Counted, cost_limit=limits, log_every_steps=1, **common | settings)
    time, cost, wear, reward = np.unique(seen, axis=0).T
    assert (time.tolist(), cost.tolist(), wear.tolist()) == ([0, 1, 2, 3], [3, 6, 8, 8], [1.75, 1.75, 1.5, 1])
    of_cost, of_wear = run.metrics[["price/cost", "price/cost/wear"]].iloc[-2]  # The last row is after the last update.
    assert min(of_cost, of_wear) > 0
    np.testing.assert_allclose(reward, wear - of_cost * cost - of_wear * wear, rtol=1e-4)
    assert run.episodes[["return", "cost", "cost/wear"]].drop_duplicates().to_numpy().tolist() == [[4, 15, 4]]


def test_a_limit_that_never_binds_changes_no_weight():
    free, held = quick.train("free", Counted), quick.train("held", Counted, cost_limit=100)
    torch.testing.assert_close(held.agent.state_dict(), free.agent.state_dict(), rtol=0, atol=0)


def test_it_resumes_to_the_bit():
    train = functools.partial(quick.train, env=Branches, cost_limit=1, eval_every_steps=80, eval_episodes=3)
    train("resumed", callbacks=[StopAt(110)])
    assert_same_run(train("resumed").path, train("whole").path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, r"info\['cost'\] is missing. Every step must"),
        (-1, r"info\['cost'\] is -1.0. A cost must be finite, and 0 or more: put a gain into the reward"),
        (math.nan, "is NaN"),
        (math.inf, "is inf"),
        (1e39, "must be finite"),
        ([1, 2], "A cost is one number"),
    ],
)
def test_a_bad_cost_is_named_with_its_copy_and_step(value, message):
    with pytest.raises(canter.CanterError, match=rf"Environment 0, at step 6: .*{message}"):
        quick.train(env=Counted, env_kwargs={"change": {"cost": value}}, cost_limit=1)


@pytest.mark.parametrize("limit", [-1, "soon", math.nan, {"cost": -1}])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(canter.CanterError, match="cost_limit"):
        quick.train(env=Counted, cost_limit=limit)


class SixValues(Counted):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, info["cost"], terminated, truncated, {}


def vector():
    return gymnasium.vector.SyncVectorEnv([Counted] * 2, autoreset_mode="SameStep")


@pytest.mark.parametrize("env", [SixValues, vector])
def test_the_cost_is_found_in_six_values_and_in_a_vectors_last_info(env):
    run = quick.train(env=env, cost_limit=20)
    assert set(run.episodes["cost"]) == set(canter.evaluate(run.policy, env, episodes=2).totals["cost"]) == {15}


def test_costs_are_shown_beside_their_limit_and_one_out_of_reach_is_a_finding(real_curves, capsys):
    run = quick.train(env=Counted, cost_limit=10, eval_every_steps=120, eval_episodes=2, progress=True)
    said = "".join(capsys.readouterr())
    assert "15.0 in evaluation, 15.0 sampled, 15.0 at random, 15.0 in training; the limit is 10" in said
    assert run.metrics[["eval_cost", "eval_sampled_cost"]].dropna().to_numpy().tolist() == [[15, 15]] * 2
    assert run.findings[0].name == "limit looks unreachable"
    assert str(canter.evaluate(canter.load("run"), Counted, episodes=2)).endswith("cost 15.0 (over its limit of 10)")


def test_the_best_policy_is_the_best_within_the_limit():
    def prefer(action):
        def set_weights(training):
            *_, weight, bias = training.agent.actor.parameters()
            weight.data.zero_()
            bias.data.copy_(9 * torch.eye(2)[action])

        return set_weights

    turns = [quick.At(step, prefer(action)) for step, action in ((20, 1), (100, 0), (180, 1))]
    settings = {"lr": 1e-9, "eval_every_steps": 80, "eval_episodes": 2, "callbacks": turns}
    run = quick.train(env=Tempted, cost_limit=0.5, stop_at_return=1, **settings)
    assert run.metrics["eval_return"].dropna().tolist() == [1, 0, 1]  # Nor does one that is over it end the run.
    assert canter.load("run", best=True)(0) == 0


def test_a_study_shows_each_methods_cost():
    def careful(obs):
        return 0

    study = canter.compare(["ppo", careful], Counted, cost_limit={"wear": 5}, **STUDY)
    assert study.costs[["mean", "limit"]].to_numpy().tolist() == [[4, 5]] * 2
    assert "wear" in str(study)


def test_limits_and_weights_can_be_typed():
    flags = ["--steps", "64", "--rollout-steps", "8", "--compile", "off", "--eval-every-steps", "0"]
    for out, typed, limit in (("one", ["25"], 25), ("two", ["cost=2", "wear=3"], {"cost": 2, "wear": 3})):
        main(["train", "ppo", f"{__file__}:Counted", "--out", out, "--cost-limit", *typed, *flags])
        assert dict(canter.load(out).origin.limits) == (limit if isinstance(limit, dict) else {"cost": limit})


class Thrifty(canter.TensorEnv):
    observation_space, action_space, max_episode_steps = Discrete(1), Discrete(2), 3

    def reset(self, count, random):
        return torch.zeros(count, dtype=torch.int64)

    def step(self, state, action, random):
        return state, action.float(), torch.zeros_like(action, dtype=torch.bool), {"cost": 2.0 * action}

    def observe(self, state):
        return state


@pytest.mark.long
def test_in_tensors_many_steps_in_a_call_keep_the_limit_as_single_steps_do():
    train = functools.partial(quick.train, env=Thrifty, cost_limit=1, compile="on", steps=8_000, lr=1e-2)
    together, singly = train("together"), train("singly", callbacks=[quick.At(0, print)])
    np.testing.assert_equal(final_state(together.path), final_state(singly.path))
    assert (together.episodes["cost"] == 2 * together.episodes["return"]).all()
    assert together.episodes["cost"].tail(500).mean() < 1.5


class TwoAims(Tempted):
    def step(self, action):
        return 0, np.float32([action, 3 - 2 * action]), True, False, {}


@pytest.mark.parametrize(("weights", "action"), [((1, 0.2), 1), ((1, 1), 0)])
def test_weights_decide_between_aims_and_each_part_is_logged(weights, action):
    run = quick.train(env=TwoAims, reward_weights=weights, lr=0.03, steps=480)
    np.testing.assert_allclose(run.episodes[["reward/0", "reward/1"]] @ np.array(weights), run.episodes["return"])
    score = canter.evaluate(canter.load("run"), TwoAims, episodes=1)
    assert {name: each[0] for name, each in score.totals.items()} == {"reward/0": action, "reward/1": 3 - 2 * action}
    assert score.mean == pytest.approx(np.dot(weights, [action, 3 - 2 * action]))


@pytest.mark.parametrize(("weights", "remedy"), [((), "give reward_weights"), ((1, 2, 3), "one weight for each")])
def test_a_vector_reward_needs_a_weight_for_each_part(weights, remedy):
    with pytest.raises(canter.CanterError, match=remedy):
        quick.train(env=TwoAims, reward_weights=weights)


def test_a_study_of_weights_shows_the_parts_and_says_that_returns_differ_by_them():
    grid = {"reward_weights": [(1, 0), (0, 1)]}
    study = canter.compare("ppo", TwoAims, grid=grid, **STUDY | {"lr": 0.03, "steps": 480})
    assert sorted(study.costs.groupby("method")["mean"].agg(tuple)) == [(0, 3), (1, 1)]
    assert "differ in reward_weights" in " ".join(str(study).split())


@pytest.mark.parametrize(("change", "limit"), [({"cost": None}, 20), ({}, {"cots": 20})])
def test_an_evaluation_refuses_a_cost_that_is_missing(change, limit):
    with pytest.raises(canter.CanterError, match="is missing"):
        canter.evaluate(lambda obs: 0, Counted(change), cost_limit=limit, episodes=1)


def test_a_limit_that_only_exploring_breaks_is_not_called_unreachable():
    settings = {"steps": 600, "warmup_steps": 20, "epsilon": 0.5, "compile": "off", "progress": False, "hidden": (8,)}
    run = canter.train("dqn", Tempted, cost_limit=0, update_every_steps=8, lr=0.03, **settings)
    assert run.findings[0].name == "exploring uses up the limit"
