import copy
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import quick
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import canter
from canter.accel import Accelerator

OBS = np.random.default_rng(0).uniform(-5, 5, (6, 3)).astype(np.float32)
PUSH = spaces.Box(-2, 4, (2,))


@pytest.fixture(scope="module")
def recurrent_run(train_briefly):
    return train_briefly("ppo", action=PUSH, memory="gru", frame_stack=2)


@pytest.fixture
def recurrent(recurrent_run):
    return canter.load(recurrent_run.path)


@pytest.fixture(scope="module")
def masked(train_briefly):
    return train_briefly("ppo", flags=4).policy


def play(policy, observations=OBS, **options):
    return np.array([policy(obs, **options) for obs in observations])


def test_it_is_deterministic_and_reset_starts_again(recurrent):
    first = play(recurrent)
    assert not np.array_equal(play(recurrent), first)
    recurrent.reset()
    assert np.array_equal(play(recurrent), first)
    assert all(action in PUSH for action in first)


def test_samples_repeat_by_seed(recurrent_run):
    first, same, other = (play(canter.load(recurrent_run.path, sample=True, seed=seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
    recurrent_run.policy.reset(seed=1)
    assert np.array_equal(play(recurrent_run.policy, sample=True), first)


def test_samples_follow_the_inspected_probabilities_and_the_mask(masked):
    mask = [1, 0, 1, 1]
    probabilities = masked.inspect(OBS[0], mask)["probabilities"]
    counts = np.bincount(masked.batch([OBS[0]] * 1500, [mask] * 1500, sample=True), minlength=4)
    assert counts[1] == probabilities[1] == 0
    assert counts / 1500 == pytest.approx(probabilities, abs=0.04)


def test_a_masked_policy_refuses_to_act_without_a_usable_mask(masked):
    for call in (lambda: masked(OBS[0]), lambda: masked.batch(OBS), lambda: masked.inspect(OBS[0])):
        with pytest.raises(canter.CanterError, match="trained with action masks"):
            call()
    with pytest.raises(canter.CanterError, match="no action is legal"):
        masked(OBS[0], [0, 0, 0, 0])
    with pytest.raises(canter.CanterError, match="got 6 and 1"):
        masked.batch(OBS, [[1, 1, 1, 1]])


def test_each_row_of_a_batch_has_its_own_memory(recurrent):
    alone = [play(copy.copy(recurrent), OBS[row::2]) for row in (0, 1)]
    together = np.array([recurrent.batch(pair) for pair in OBS.reshape(3, 2, 3)])
    assert together == pytest.approx(np.stack(alone, 1), abs=1e-6)
    with pytest.raises(canter.CanterError, match="remembers 2 streams"):
        recurrent(OBS[0])


@pytest.mark.parametrize(
    ("rows", "cleared"), [([1], [1]), (np.array([True, False, True]), [0, 2]), ([], []), ([False] * 3, [])]
)
def test_reset_clears_only_the_rows_named(recurrent, rows, cleared):
    recurrent.batch(OBS[:3])
    twin = copy.copy(recurrent)
    recurrent.reset(rows)
    for name, after in recurrent.memory.items():
        assert [row for row in range(3) if not after[row].any()] == cleared
        assert all(row.any() for row in twin.memory[name])
    with pytest.raises(canter.CanterError, match="Cannot reset"):
        recurrent.reset([3])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(3), spaces.Discrete(4)]),
        spaces.Tuple([PUSH, spaces.Dict(level=spaces.Discrete(3), speed=PUSH)]),
        spaces.Dict(arm=spaces.Tuple([PUSH, spaces.Discrete(2)]), note=spaces.Text(5)),
    ],
)
def test_a_batch_is_a_sequence_or_what_a_vector_environment_gives(train_briefly, space):
    dropped = ("note",) if isinstance(space, spaces.Dict) else ()
    policy = train_briefly("ppo", space, PUSH, drop_keys=dropped).policy
    space.seed(0)
    rows = [space.sample(), space.sample()]  # As many rows as members, so that a transposition would fit.
    for given in (rows, tuple(rows), concatenate(space, rows, create_empty_array(space, 2))):
        assert policy.batch(given) == pytest.approx(play(policy, rows), abs=1e-6)


def test_critic_only_keys_are_not_needed_and_masks_are_found_in_a_batch(train_briefly):
    space = spaces.Dict(seen=PUSH, state=PUSH, action_mask=spaces.Box(1, 1, (4,), np.int8))
    policy = canter.load(train_briefly("ppo", space, critic_only=("state",), memory="gru").path)
    assert list(policy.inspect({"seen": [0, 0], "action_mask": [1] * 4})) == ["probabilities"]
    assert policy.batch({"seen": np.zeros((4, 2)), "action_mask": np.eye(4)}).tolist() == [0, 1, 2, 3]
    with pytest.raises(canter.CanterError, match="same number of rows"):
        policy.batch({"seen": 1.0, "action_mask": np.eye(4)})


def test_inspect_gives_values_in_the_environments_units(train_briefly):
    policy = train_briefly("dqn", flags=4).policy
    policy.agent.q.head.weight.data.zero_()
    policy.agent.q.head.bias.data.copy_(policy.agent.q.head.bias.new_tensor([1, 9, 3, 2]))
    policy.agent.reward_scale.divisor.fill_(10)
    found = policy.inspect(OBS[0], [1, 0, 1, 1])
    assert (found["q"].tolist(), found["value"]) == ([10, -np.inf, 30, 20], 30)


def test_inspecting_and_bad_observations_leave_the_memory_alone(recurrent):
    twin = copy.deepcopy(recurrent)
    for obs in OBS:
        mean = recurrent.inspect(obs)["mean"]
        for bad in ([0, 0], [0, np.nan, 0], None):
            with pytest.raises(canter.CanterError, match="the observation"):
                recurrent(bad)
        assert np.array_equal(action := recurrent(obs), twin(obs))
        assert action == pytest.approx(1 + 3 * mean, abs=1e-6)
    recurrent.reset()
    recurrent.inspect(OBS[0])
    assert recurrent.batch(OBS).shape == (6, 2)


def test_a_service_can_keep_the_memory_as_json_between_calls(recurrent):
    expected, stored = play(copy.deepcopy(recurrent)), None
    for obs, action in zip(OBS, expected, strict=True):
        recurrent.reset()
        if stored:
            recurrent.memory = json.loads(stored)
        assert np.array_equal(recurrent(obs), action)
        stored = json.dumps({name: array.tolist() for name, array in recurrent.memory.items()})


@pytest.mark.parametrize("wrong", [0, "text", np.zeros((1, 3)), np.zeros((2, 64))])
def test_foreign_memory_is_refused(recurrent, wrong):
    with pytest.raises(canter.CanterError, match="memory"):
        recurrent.memory = recurrent.memory | {"state0": wrong}


def test_copies_act_side_by_side_in_threads(recurrent):
    episodes = [np.tile(OBS * scale, (5, 1)) for scale in (1, -1, 0.5, 0.1)]
    expected = [play(copy.deepcopy(recurrent), episode) for episode in episodes]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda episode: play(copy.copy(recurrent), episode), episodes)), expected)


def test_a_compiled_policy_and_its_copy_act_as_eager_ones_whatever_the_batch():
    policy = quick.train(memory="gru", steps=32, batch_size=32).policy
    observations = np.random.default_rng(0).normal(size=(4, 3, 4))

    def play():
        first, second, seen = copy.copy(policy), copy.copy(policy), []
        for rows in (3, 1):
            first.reset()
            second.reset()
            for batch in observations[:, :rows]:
                seen += [first.batch(batch), second.batch(-batch), *first.memory.values(), *second.memory.values()]
        return seen

    expected = play()
    with Accelerator():
        for actual, wanted in zip(play(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_a_deep_copy_of_a_policy_that_ran_compiled_sees_new_observations(train_briefly):
    policy = train_briefly("ppo", action=PUSH).policy
    expected = play(policy)
    with Accelerator():
        policy(OBS[0])
        assert play(copy.deepcopy(policy)) == pytest.approx(expected, abs=1e-6)


class Echo(canter.agents.PPO):
    """Remembers its last two observations as views, and cannot be compiled."""

    def carry_shapes(self):
        return {"last": (3,), "before": (3,)}

    def act(self, obs, random, greedy):
        decision, (seen,) = super().act(obs, random, greedy), obs.leaves.values()
        seen.sum().item()
        return dataclasses.replace(decision, carry={"last": seen[:, -1], "before": obs.carry["last"]})


def test_an_uncompilable_policy_remembers_the_same_under_an_accelerator():
    run = quick.train(env="Pendulum-v1", algorithm=Echo, steps=32)
    with Accelerator(), pytest.warns(canter.CanterWarning, match="runs eagerly"):
        play(run.policy)
    assert [run.policy.memory[name].tolist() for name in ("before", "last")] == [[each] for each in OBS[-2:].tolist()]


def test_a_carry_that_views_another_is_handed_on_in_training_too():
    class Compares(canter.Callback):
        def on_step(self, training):
            memory = training.parts.execution.collector.actor.group("memory/")
            assert (memory["before"] == self.state.get("last", 0)).all()
            self.state["last"] = memory["last"].copy()

    quick.train(env="Pendulum-v1", algorithm=Echo, steps=32, callbacks=[Compares()])


def test_a_seats_sampling_clone_keeps_its_identity():
    games = pytest.importorskip("games")
    frames = [{"ant_0": (word, 1), "ant_1": (word, 1)} for word in ("acts", "acts", "wins")]
    seat = games.train("ppo", lambda: games.Scripted(frames), steps=16, identity=True).policy["ant_1"]
    assert np.array_equal(*(each.inspect([0, 1])["probabilities"] for each in (seat, seat.sampling_clone())))


def test_a_policy_with_other_capacities_keeps_its_seed(train_briefly):
    path = train_briefly("ppo", spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True), PUSH, capacity=99).path
    obs = np.full((2, 2), 0.5, np.float32)
    same, wider = (canter.load(path, sample=True, seed=7).with_capacities({"obs": room}) for room in (99, 100))
    assert wider(obs) == pytest.approx(same(obs), abs=1e-5)
