"""What each paper claims, on a task small enough to show it. These run with `--everything`."""

import functools
import statistics

import gymnasium
import numpy as np
import pytest
import torch
from subjects import without_curve
from torch import nn

import canter
from canter.agents import COFPAC, QUOTA, EmphaticAC, GeoffPAC
from canter.agents.options import OptionTracker
from canter.envs.finite import FiniteEnv
from canter.envs.puzzles import LEFT, UP, Chain, FadingCue, Gamble, NowAndLater, Parabola, two_circles
from canter.nets.heads import ValueNetwork

QUIET = {"progress": False, "eval_every_steps": 0, "threads": 1, "compile": "on", "normalize_reward": False}
TABULAR = {
    "hidden": (),
    "optimizer": "sgd",
    "max_grad_norm": None,
    "num_envs": 1,
    "rollout_steps": 1,
    "target_every_steps": 1,
}
ZERO = np.zeros(1, np.float32)


@pytest.fixture(autouse=True)
def _only_with_everything(request):
    if not request.config.getoption("everything"):
        pytest.skip("make conformance runs it")


def train(algorithm, env, **settings):
    with without_curve():
        return canter.train(algorithm, env, **QUIET | settings)


def table(features, outputs):
    layer = nn.Linear(features, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def test_an_option_carries_a_cue_that_a_flat_policy_forgets():
    runs = (train(name, FadingCue, steps=50_000, lr=3e-3) for name in ("dac", "ppo"))
    dac, ppo = (run.episodes["return"][-2000:].mean() for run in runs)
    assert dac > 2
    assert ppo <= 1.1


class TabularQuota(QUOTA):
    def make_head(self, features, outputs):
        return table(features, outputs)

    def make_network(self):
        network = super().make_network()
        network.option_head = table(network.body.features, self.settings.options)
        return network


def acting_on(window):
    class Fixed(OptionTracker):
        def choose(self, obs, ending, fresh, random, greedy):
            return super().choose(obs, ending, torch.full_like(fresh, window), random, greedy)

    class OneWindow(TabularQuota):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.options = Fixed(settings.options)

    return OneWindow


class UntilSolved(canter.Callback):
    def on_episode(self, training, episode):
        means = training.agent.q.head.weight.detach().view(2, 3, -1).mean(1)
        if (means[LEFT] > means[UP]).all():
            training.stop()


@pytest.mark.parametrize("noisy", ["left", "up"])
@pytest.mark.parametrize("acts_on", ["mean", "lowest", "highest", "quota"])
def test_each_chain_needs_its_own_end_of_the_distribution_and_quota_solves_both(acts_on, noisy):
    kind = {"lowest": acting_on(0), "highest": acting_on(2)}.get(acts_on, TabularQuota)
    settings = TABULAR | {"quantiles": 3, "options": 1 if acts_on == "mean" else 3, "option_ending": 0, "gamma": 1}
    settings |= {"lr": 0.1, "epsilon": 0.1, "option_epsilon": 0.1, "steps": 6_000, "callbacks": [UntilSolved()]}
    steps, should_solve = [], acts_on in ("quota", "highest" if noisy == "left" else "lowest")
    while max(steps.count(6_000), len(steps) - steps.count(6_000)) < 6:  # By then the median of 11 is settled.
        steps.append(train(kind, functools.partial(Chain, noisy), seed=len(steps), **settings).steps)
    assert (statistics.median(steps) < 6_000) == should_solve, steps


@pytest.mark.parametrize(("aversion", "best"), [(0, 1), (2, -0.5)])
def test_mvpi_stakes_what_its_aversion_allows(aversion, best):
    window = {"risk_window": 500} if aversion else {}
    policy = train("mvpi", Gamble, steps=5_000, hidden=(32, 32), risk_aversion=aversion, **window).policy
    assert policy(ZERO)[0] == pytest.approx(best, abs=0.2)


def test_td3_learns_the_best_action_from_behaviour_that_stays_random():
    run = train("td3", Parabola, steps=3_000, hidden=(32, 32), random_steps="all", lr=1e-3)
    assert run.episodes["return"][1000:].mean() == pytest.approx(-7 / 12, abs=0.05)
    assert run.policy(ZERO)[0] == pytest.approx(0.5, abs=0.1)


class Circles(gymnasium.Wrapper):
    """Only state 0 offers a choice."""

    def __init__(self):
        super().__init__(FiniteEnv(two_circles()))

    def action_masks(self):
        return np.array([True, self.unwrapped.state == 0])


def tabular(kind, outer=None):
    """With `outer`, the policy is frozen at that chance of the outer route."""

    class Tabular(kind):
        def make_head(self, features, outputs):
            head = table(features, outputs)
            head.weight.data[0, 0] = 0 if outer is None else torch.tensor(outer).logit()
            return head

        def make_critics(self):
            critics = {name: ValueNetwork(self.make_body(critic=True)) for name in super().make_critics()}
            for critic in critics.values():
                critic.head = table(critic.body.features, 1)
            return critics

        def make_optimizer(self, parameters, lr):
            is_actors = hasattr(self, "critic_optimizer")
            return super().make_optimizer(parameters, (0.01 if outer is None else 0.0) if is_actors else lr)

    return Tabular


def on_circles(kind, outer=None, **settings):
    unclipped = dict.fromkeys(name for name in vars(kind.Settings()) if name.endswith("_clip"))
    plain = {"gamma": 0.6, "warmup_steps": 0, "lr": 0.1, "entropy_weight": 0, "steps": 10_000}
    return train(tabular(kind, outer), Circles, **TABULAR | unclipped | plain | settings)


@pytest.mark.parametrize(
    ("kind", "settings", "goes_outer"),
    [
        (EmphaticAC, {}, False),
        (COFPAC, {}, False),
        (GeoffPAC, {"gamma_hat": 0.2}, False),
        (GeoffPAC, {"gamma_hat": 0.9}, True),
    ],
    ids=["emphatic-ac", "cof-pac", "geoff-pac-near-behaviour", "geoff-pac-near-policy"],
)
def test_only_an_objective_near_the_policys_own_states_finds_the_richer_circle(kind, settings, goes_outer):
    whole = {"emphasis_lambda": 1, "shift_lambda": 1, "normalization_weight": 0} if kind is GeoffPAC else {}
    policy = on_circles(kind, batch_size=1, **whole | settings).policy
    outer = policy.inspect(0, [True, True])["probabilities"][0]
    assert outer > 0.9 if goes_outer else outer < 0.1


@pytest.mark.parametrize(
    ("kind", "name", "settings", "expected"),
    [
        (COFPAC, "emphasis", {}, [2.5, 3.7, 3.22, 2.932, 1.3, 1.78, 2.068, 2.5, 2.5, 2.5, 2.5]),
        (GeoffPAC, "ratio", {"gamma_hat": 0.5}, [1, 1.4, 1.2, 1.1, 0.6, 0.8, 0.9, 1, 1, 1, 1]),
    ],
    ids=["cof-pac", "geoff-pac"],
)
def test_the_second_critic_finds_its_closed_form(kind, name, settings, expected):
    agent = on_circles(kind, outer=0.9, num_envs=8, lr="0.5:0", steps=24_000, **settings).agent
    assert agent.critics[name].head.weight[0].tolist() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("name", "takes_it"), [("ppo", False), ("dis-ppo", True), ("aux-ppo", True)])
def test_only_an_actor_that_discounts_takes_a_gain_now_for_a_loss_later(name, takes_it):
    rollouts = {"num_envs": 8, "rollout_steps": 64, "normalize_advantage": "rollout", "entropy_weight": 0}
    policy = train(name, NowAndLater, steps=30_000, gamma=0.5, lr=1e-2, hidden=(), gae_lambda=0, **rollouts).policy
    chance = policy.inspect(ZERO)["probabilities"][1]
    assert chance > 0.9 if takes_it else chance < 0.1
