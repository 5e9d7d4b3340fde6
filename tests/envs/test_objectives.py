import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation

import canter
from canter.envs.objectives import Discounted, Excursions, FiniteHorizon, Flipped, MeanValue, NoisyActions
from canter.envs.probes import Recall
from canter.envs.puzzles import Parabola


class Counting(gymnasium.Env):
    """Pays 1, 2, 4 and so on, and shows how many steps it has taken."""

    observation_space, action_space = gymnasium.spaces.Discrete(99), gymnasium.spaces.Discrete(2)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, 2.0 ** (self.steps - 1), False, self.steps == self.length, {}


def rewards(env, seed=0):
    env.reset(seed=seed)
    paid, ended = [], False
    while not ended:
        _, reward, terminated, truncated, _ = env.step(0)
        paid.append(reward)
        ended = terminated or truncated
    return paid


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Discounted(Counting(), 0.5), [1, 1, 1]),
        (MeanValue(Counting(), 0.5), [0, 0, (3 + 4 + 4) / 3]),
        (Flipped(Counting(6), 0.5), [1, 2, 4, 8, -16, -32]),  # ln 0.05 / ln 0.5 is 4.3.
        (Discounted(Counting(6), 0.5, flipped=True), [1, 1, 1, 1, -1, -1]),
    ],
)
def test_each_episode_is_paid_as_worked_by_hand(env, expected):
    assert rewards(env) == rewards(env) == pytest.approx(expected)


def test_an_excursion_starts_anywhere_by_its_seed_and_is_discounted_from_there():
    env = Excursions(Counting(), gamma=0.5, longest=20)
    assert {tuple(rewards(env, seed)) for seed in range(30)} == {(1, 1, 1), (2, 2), (4,)}
    assert [rewards(env, seed) for seed in range(9)] == [rewards(env, seed) for seed in range(9)]


def test_an_excursion_obeys_masks():
    env = Excursions(Recall(2, False), longest=30)  # It raises on an illegal action.
    assert len({env.reset(seed=seed) and env.unwrapped.time for seed in range(20)}) == 3


def test_a_finite_horizon_shows_the_time_and_terminates():
    env = FiniteHorizon("Pendulum-v1")
    assert env.reset(seed=0)[0]["time"] == 0
    steps = [env.step(np.zeros(1, np.float32)) for _ in range(200)]
    assert [step[0]["time"][0] for step in steps[99::100]] == [0.5, 1]
    assert [step[2:4] for step in steps[-2:]] == [(False, False), (True, False)]
    with pytest.raises(canter.CanterError, match="Give it `steps`"):
        FiniteHorizon(Counting())


def test_a_finite_horizon_keeps_a_mask_that_is_in_the_observation():
    space = gymnasium.spaces.Dict(steps=Counting.observation_space, action_mask=gymnasium.spaces.MultiBinary(2))
    masked = TransformObservation(Counting(), lambda obs: {"steps": obs, "action_mask": np.int8([0, 1])}, space)
    env = FiniteHorizon(masked, 3)
    result = canter.evaluate(lambda obs, mask: mask.argmax(), env, episodes=1, table=True)
    assert result.table["action"].tolist() == [1, 1, 1]


def test_noisy_actions_add_noise_of_that_size_within_the_bounds():
    env, costs = NoisyActions(Parabola(), std=0.1), []
    env.reset(seed=0)
    costs = [env.step(np.full(1, 0.5, np.float32))[1] for _ in range(2000)]
    assert np.mean(costs) == pytest.approx(-0.01, rel=0.1)
    assert max(env.step(np.ones(1, np.float32))[1] for _ in range(50)) > -0.25
    with pytest.raises(canter.CanterError, match="needs a Box"):
        NoisyActions("CartPole-v1")


@pytest.mark.parametrize(
    ("wrapper", "name", "value"),
    [
        (Discounted, "gamma", 1),
        (Excursions, "longest", -1),
        (FiniteHorizon, "steps", -5),
        (NoisyActions, "std", np.nan),
    ],
)
def test_a_number_out_of_range_is_refused_by_name(wrapper, name, value):
    with pytest.raises(canter.CanterError, match=f"{name}={value} is not"):
        wrapper(Parabola(), **{name: value})


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda env: FiniteHorizon(env, 3), [1, 2, 4]),
        (lambda env: Discounted(env, 0.5), [1, 1, 1]),
        (lambda env: MeanValue(env, 0.5), [0, 0, (3 + 4 + 4) / 3]),
        (lambda env: Flipped(env, 0.2), [1, -2, -4]),
    ],
)
def test_each_part_of_a_vector_reward_is_treated_alike(wrap, expected):
    env = wrap(gymnasium.wrappers.TransformReward(Counting(), lambda reward: [reward, -10 * reward]))
    np.testing.assert_allclose(rewards(env), np.outer(expected, [1, -10]))


def test_a_cost_that_is_returned_as_a_sixth_value_passes_through():
    class Costly(Counting):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward, 0.5, *rest

    env = FiniteHorizon(Costly(), 3)
    env.reset()
    assert env.step(0)[1:] == (1, False, False, {"cost": 0.5})
