import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text

from canter.envs.codec.codec import Codec
from canter.envs.codec.spaces import describe_leaf, describe_part
from canter.envs.diagnosis import Scale, diagnose
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.probes import DelayedReward, Recall, Rescaled


def examine(env, seconds=60, episodes=10):
    return diagnose(EnvFactory(env), EnvOptions(), seconds=seconds, episodes=episodes)


def test_a_sound_environment_is_measured():
    diagnosis = examine(lambda: Rescaled(DelayedReward(), shift=1000, reward_scale=50))
    assert (diagnosis.faults, diagnosis.seeding_repeats, diagnosis.resumes_exactly) == ([], True, True)
    assert (diagnosis.random_return, diagnosis.lengths, diagnosis.terminations) == (50, [2] * 10, 10)
    assert (diagnosis.scales["obs"].low, diagnosis.scales["obs"].high, diagnosis.reward.high) == (1000, 1001, 50)
    assert diagnosis.spaces.choices == (2,)
    assert diagnosis.steps_per_second > 0


def test_masks_are_obeyed_and_measured():
    diagnosis = examine(Recall)
    assert not diagnosis.faults
    assert 0.5 < diagnosis.legal_share < 0.8


def test_a_vector_environments_resets_are_not_steps():
    diagnosis = examine(lambda: gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"))
    assert diagnosis.returns == diagnosis.lengths
    assert (diagnosis.reward.low, diagnosis.resumes_exactly) == (1, True)


def test_what_would_not_stop_a_run_is_a_warning():
    class Awkward(gymnasium.Env):
        observation_space = action_space = Box(-np.inf, np.inf, (1,))

        def reset(self, *, seed=None, options=None):
            return np.random.default_rng().random(1), {}

        def step(self, action):
            return action, 0, False, False, {}

    diagnosis = examine(Awkward, seconds=0.05)
    assert (diagnosis.faults, diagnosis.seeding_repeats, diagnosis.episodes_end) == ([], False, False)
    for remedy in ("super().reset(seed=seed)", "TimeLimit", "finite bounds", "reward 0"):
        assert sum(remedy in warning for warning in diagnosis.warnings) == 1, remedy


SHARED = DelayedReward()


@pytest.mark.parametrize(
    ("env", "fault"),
    [
        (lambda: wrappers.TransformReward(DelayedReward(), lambda reward: np.nan), "at step 1: the reward is NaN"),
        (lambda: wrappers.TransformReward(DelayedReward(), lambda reward: 1 / reward), "ZeroDivisionError"),
        (lambda: wrappers.TransformObservation(DelayedReward(), str, Text(5)), "`charset`"),
        (lambda: wrappers.NormalizeReward(DelayedReward()), "normalize_reward=True"),
        (lambda: SHARED, "same environment twice"),
    ],
)
def test_a_fault_is_reported_not_raised(env, fault):
    (found,) = examine(env).faults
    assert fault in found


def test_a_scale_equals_the_statistics_of_all_its_values():
    values, scale = np.random.default_rng(0).normal(1e6, 3, 50), Scale()
    for chunk in np.split(values, [1, 20]):
        scale.add(chunk)
    assert (scale.low, scale.high) == (values.min(), values.max())
    assert (scale.mean, scale.std) == pytest.approx((values.mean(), values.std()))


@pytest.mark.parametrize(
    ("space", "as_leaf", "as_part"),
    [
        (Box(-1, 1, (6,)), "6 numbers", "6 numbers from -1 to 1"),
        (Box(-np.inf, np.inf, ()), "1 number", "1 number without bounds"),
        (Box(0, np.float32([1, 5])), "2 numbers", "2 numbers, each with its own bounds, from 0 to 5"),
        (Discrete(4), "1 category of 4, one-hot", "1 choice of 4"),
        (MultiDiscrete([2, 5]), "2 categories of 2 to 5, one-hot", "2 choices of 2 to 5"),
        (MultiBinary(3), "3 flags", "3 choices of 2"),
        (Box(0, 255, (9, 8, 3), np.uint8), "9x8 image, 3 channels last", "216 numbers from 0 to 255"),
        (Box(0, 255, (1, 9, 8), np.uint8), "9x8 image, 1 channel first", "72 numbers from 0 to 255"),
        (Box(0, 255, (9, 8), np.uint8), "9x8 grey image", "72 numbers from 0 to 255"),
    ],
)
def test_spaces_in_few_words(space, as_leaf, as_part):
    spaces = Codec.from_spaces(Dict(a=space, b=space), space, EnvOptions(critic_only=("b",)), False).spaces
    assert list(map(describe_leaf, spaces.leaves)) == [as_leaf, f"{as_leaf}, for the critic only"]
    assert describe_part(spaces.parts[0]) == as_part
