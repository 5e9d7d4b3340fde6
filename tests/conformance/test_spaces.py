"""Every kind of space that an algorithm claims. CueMatching raises on an action that is not in its space."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from outcomes import no_stray_warnings
from subjects import OFF_POLICY

import canter
from canter.envs.probes import CueMatching

pytestmark = no_stray_warnings

COUNTABLE = Tuple((Discrete(3, start=-1), Dict(grid=MultiDiscrete([[2, 3], [4, 2]]), flags=MultiBinary(3))))
PICTURE = Box(0, 255, (10, 12, 3), np.uint8)
EVERY_LEAF = Dict(
    scalar=Box(-np.inf, np.inf, (), np.float64),
    counts=Box(0, 900, (2, 2), np.int32),
    inner=COUNTABLE,
    picture=PICTURE,
)
LOPSIDED = Box(np.array([0, -30], np.float32), np.array([0.1, -10], np.float32))

# An observation space, with discrete and with continuous actions: one run covers a kind of each.
CASES = {
    "every-leaf": (EVERY_LEAF, Discrete(3, start=5), LOPSIDED),
    "odd-shapes": (Discrete(4, start=2), MultiDiscrete([[2, 3]], start=[[1, -1]]), Box(-3, 5, (), np.float64)),
    "image-and-nested-actions": (
        Box(0, 255, (1, 36, 36), np.uint8),
        Dict(keys=MultiBinary(2), pair=Tuple((Discrete(2), Discrete(3)))),
        Dict(grid=Box(0, 1, (2, 2)), pair=Tuple((LOPSIDED, LOPSIDED))),
    ),
}
MIXED = Dict(gear=Discrete(3), pedals=LOPSIDED, free=Box(-np.inf, np.inf, (1,)))


def assert_trains_and_acts(subject, observation_space, action_space):
    taught = {"teacher": lambda obs: action_space.sample()} if subject.name == "bc" else {}
    run = subject.train(lambda: CueMatching(observation_space, action_space), steps=64, log_every_steps=64, **taught)
    assert run.metrics["updates"].max() > 0
    policy = canter.load(run.path)
    observation_space.seed(0)
    for sample in (False, True) * 4:
        assert action_space.contains(policy(observation_space.sample(), sample=sample))


@pytest.mark.parametrize("case", CASES)
def test_takes_the_spaces_it_claims(subject, case):
    observation_space, discrete, continuous = CASES[case]
    if subject.tabular and not isinstance(observation_space, Discrete):
        observation_space = COUNTABLE
    assert_trains_and_acts(subject, observation_space, continuous if subject.continuous else discrete)


def test_a_small_image_is_taken_or_refused_with_an_algorithm_that_fits(subject):
    action_space = LOPSIDED if subject.continuous else Discrete(2)
    if subject.tabular:
        with pytest.raises(canter.CanterError, match=r"needs discrete observations.*dqn"):
            subject.train(lambda: CueMatching(PICTURE, action_space))
    else:
        assert_trains_and_acts(subject, PICTURE, action_space)


def test_mixed_actions_are_taken_or_refused_with_an_algorithm_that_fits(subject):
    if subject.name in (*OFF_POLICY, "mrq"):
        with pytest.raises(canter.CanterError, match="these have none"):
            subject.train(lambda: CueMatching(Discrete(2), MIXED))
        assert_trains_and_acts(subject, Discrete(2), Dict(gear=Discrete(3), pedals=LOPSIDED))
    elif subject.name == "sac":
        with pytest.raises(canter.CanterError, match=r"(?s)squashes actions into their bounds.*ppo"):
            subject.train(lambda: CueMatching(Discrete(2), MIXED))
        assert_trains_and_acts(subject, Discrete(2), Dict(gear=Discrete(3), pedals=LOPSIDED))
    elif subject.takes == "any":
        assert_trains_and_acts(subject, Discrete(2), MIXED)
    else:
        with pytest.raises(canter.CanterError, match=rf"(?s)takes only {subject.takes}.*ppo"):
            subject.train(lambda: CueMatching(Discrete(2), MIXED))
