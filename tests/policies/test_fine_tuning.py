"""`init_from` keeps what the weights mean, or is refused."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import canter
from canter.agents.building import build_agent
from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions
from canter.policies.fine_tuning import init_from

OBS = Box(-5, 5, (3,))
ROWS = np.random.default_rng(0).uniform(-5, 5, (20, 3)).astype(np.float32)


def started_from(run, obs, action, **changes):
    codec = Codec.from_spaces(obs, action, EnvOptions(), masked=False)
    settings = type(run.agent.given_settings)(**run.agent.given_settings.as_dict() | changes)
    init_from(agent := build_agent(type(run.agent), codec.spaces, settings, seed=9), codec, str(run.path))
    return canter.Policy(agent, codec)


def mixed(low, high):
    return Dict({"gear": Discrete(3), "push": Box(np.float32(low), np.float32(high))})


@pytest.mark.parametrize("algorithm", ["ppo", "aux-ppo", "dac"])
def test_a_gaussian_policy_keeps_its_actions_and_their_spread(train_briefly, algorithm):
    run = train_briefly(algorithm, OBS, mixed([-2, 10], [2, 30]), lr=0.003, greedy_allows_for_clipping=False)
    for bounds in (([-10, 0], [10, 100]), ([-1, 15], [5, 25]), ([-np.inf, 0], [np.inf, np.inf])):
        new = started_from(run, OBS, mixed(*bounds))
        for sample in (False, True):
            run.policy.reset(seed=1), new.reset(seed=1)
            for was, now in zip(run.policy.batch(ROWS, sample=sample), new.batch(ROWS, sample=sample), strict=True):
                assert was["gear"] == now["gear"]
                within_both = [each["push"].clip([-2, 10], [2, 30]).clip(*bounds) for each in (was, now)]
                np.testing.assert_allclose(*within_both, atol=1e-4)


@pytest.mark.parametrize("allows", [False, True])
def test_a_new_run_chooses_its_greedy_action_as_its_first_policy_did(train_briefly, allows):
    run = train_briefly("dac", OBS, Box(-2, 2, (1,)), lr=0.03, greedy_allows_for_clipping=allows)
    new = train_briefly("dac", OBS, Box(-2, 2, (1,)), lr=0, init_from=run.path)
    assert new.agent.settings.greedy_allows_for_clipping is allows


def test_an_activation_that_was_left_to_canter_is_the_first_policys(train_briefly):
    picture = Box(0, 255, (8, 8, 3), np.uint8)
    for activation in "tanh", "auto":
        run = train_briefly("ppo", picture, Discrete(2), activation=activation)
        new = train_briefly("ppo", picture, Discrete(2), init_from=run.path)
        assert new.agent.settings.activation == run.agent.settings.activation


def test_a_policy_that_relies_on_its_bound_is_not_let_past_it(train_briefly):
    class Push(canter.Callback):
        @torch.no_grad()
        def on_end(self, training):
            training.agent.actor.head.bias += 3

    run = train_briefly("ppo", OBS, Box(-2, 2, (1,)), callbacks=[Push()])
    with pytest.raises(canter.CanterError, match=r"where it gives 2 it would give [56].*RescaleAction"):
        started_from(run, OBS, Box(-10, 10, (1,)))
    assert started_from(run, OBS, Box(-10, 1, (1,)))(ROWS[0]) == 1


def test_a_squashed_policy_is_refused_other_bounds(train_briefly):
    run = train_briefly("sac", OBS, Box(-2, 2, (1,)))
    with pytest.raises(canter.CanterError, match="between -2 and 2, not -10 and 10"):
        started_from(run, OBS, Box(-10, 10, (1,)))
    assert started_from(run, Box(-50, 50, (3,)), Box(-2, 2, (1,)))(ROWS[0]) == run.policy(ROWS[0])


def ordered(*keys):
    return Dict([(key, OBS) for key in keys])


def picture(high, dtype):
    return Box(0, high, (8, 8, 3), dtype)


@pytest.mark.parametrize(
    ("before", "after", "finding"),
    [
        ((OBS, Discrete(3, start=-1)), (OBS, Discrete(3)), "values -1 to 1, not the values 0 to 2"),
        ((OBS, MultiDiscrete([2, 3])), (OBS, MultiDiscrete([3, 2])), "values 0 to 1, 0 to 2, not"),
        ((Discrete(4), Discrete(2)), (Discrete(4, start=1), Discrete(2)), "values 0 to 3, not"),
        (
            (OBS, Dict([("a", Discrete(2)), ("b", Discrete(2))])),
            (OBS, Dict([("b", Discrete(2)), ("a", Discrete(2))])),
            "in that order",
        ),
        ((picture(1, np.float32), Discrete(2)), (picture(4, np.float32), Discrete(2)), "pixels within"),
        ((ordered("a", "b"), Discrete(2)), (ordered("a", "renamed"), Discrete(2)), "may be the same sensors"),
        ((picture(255, np.uint8), Discrete(2)), (picture(1, np.float32), Discrete(2)), None),
    ],
)
def test_spaces_that_give_the_weights_another_meaning_are_refused(train_briefly, before, after, finding):
    run = train_briefly("dqn", *before)
    if finding is None:
        assert torch.equal(started_from(run, *after).agent.q.head.weight, run.agent.q.head.weight)
    else:
        with pytest.raises(canter.CanterError, match=finding):
            started_from(run, *after)


def test_settings_that_give_the_weights_another_meaning_are_refused(train_briefly):
    run = train_briefly("c51", OBS, Discrete(2), normalize_obs=False, frame_stack=2)
    with pytest.raises(canter.CanterError, match=r"Give support=\[-10.0, 10.0\]"):
        started_from(run, OBS, Discrete(2), support=(0, 100))
    with pytest.raises(canter.CanterError, match="Give frame_stack=2"):
        started_from(run, Box(-5, 5, (6,)), Discrete(2), frame_stack=1)


def test_observed_keys_in_another_order_keep_their_meaning(train_briefly):
    run = train_briefly("ppo", ordered("a", "b"), Box(-2, 2, (1,)), lr=0.01)
    new, rows = started_from(run, ordered("b", "a"), Box(-2, 2, (1,))), [{"a": row, "b": -row} for row in ROWS]
    np.testing.assert_allclose(new.batch(rows), run.policy.batch(rows), atol=1e-5)
