"""The newest transitions, whole episodes, hindsight and shaping, against the naive store."""

import collections

import numpy as np
import pytest
import torch
from feeder import GAMMA, OFFSET, Feeder, seeded, shapes
from hypothesis import given
from hypothesis import strategies as st

from canter.core.errors import EnvError, SettingError
from canter.experience.batches import BatchSpec
from canter.experience.rollout import Rollout
from canter.experience.sampler import NothingToSampleError
from canter.experience.transform import Pipeline
from canter.experience.windows import Windows
from canter.transforms.hindsight import Hindsight
from canter.transforms.shaping import UsersShaping

draws = shapes | {"n": st.integers(1, 3), "exponent": st.sampled_from([0, 0.5])}
sequences = st.sampled_from([None, 3])
FOREVER = 10**6


def rows_of(batch):
    return (batch.action - OFFSET).tolist()


def finished_episodes(feeder):
    """As lists of rows, in the order in which they ended."""
    starts = (row for row, step in feeder.steps.items() if step.stack[-1] not in feeder.steps)
    episodes = [[step.row for step in steps] for row in starts if (steps := feeder.window(row, FOREVER))]
    return sorted(episodes, key=lambda rows: rows[-1])


def test_a_uniform_draw_looks_ahead_once(monkeypatch):
    feeder, calls, after = Feeder(1, 500), [], Windows.after
    for _ in range(400):
        feeder.step({0: None})
    monkeypatch.setattr(Windows, "after", lambda *arguments: calls.append(1) or after(*arguments))
    feeder.check(feeder.replay(n=3).sample(16), n=3)
    assert len(calls) == 1


@seeded
@given(reach=st.integers(1, 4), sequence_steps=st.sampled_from([None, 3]), **shapes)
def test_shortened_windows_are_those_of_a_smaller_n_step(streams, frames, seed, reach, sequence_steps):
    feeder = Feeder(streams, 200, frames, seed)
    feeder.wander(20)
    replay = feeder.replay(4, sequence_steps=sequence_steps)
    replay.follow(torch.tensor(float(reach)), None)
    feeder.check(replay.sample(24), reach)


# Combined replay.


@seeded
@given(newest=st.integers(1, 6), **draws)
def test_a_batch_begins_with_the_newest_whole_transitions(streams, frames, seed, n, exponent, newest):
    feeder = Feeder(streams, 50, frames, seed)
    replay = feeder.replay(n, exponent, newest=newest)
    for _ in range(3):
        feeder.wander(20)
        rows = feeder.check(replay.sample(6), n)
        assert rows[:newest] == [row for row in feeder.steps if feeder.window(row, n)][-newest:]


def test_the_newest_have_full_weight_and_get_their_priorities():
    feeder = Feeder(1, 10)
    for _ in range(3):
        feeder.step({0: None})
    replay = feeder.replay(exponent=1.0, newest=1)
    replay.sample(1)
    replay.prioritize(torch.tensor([3.99]))
    batch = replay.sample(7)
    assert rows_of(batch) == [3, 1, 2, 3, 3, 3, 3]
    assert batch.weight.tolist() == pytest.approx([1, 1, 1, 0.25, 0.25, 0.25, 0.25])


def test_the_newest_sequence_ends_at_the_newest_step_and_is_not_drawn_early(monkeypatch):
    monkeypatch.setattr("canter.experience.replay.PREFETCH_BYTES", 0)
    feeder = Feeder(2, 200)
    replay = feeder.replay(sequence_steps=3, newest=1)
    with replay.prefetching():
        for _ in range(3):
            feeder.wander(9)
            assert rows_of(replay.sample(9))[-1][0] == max(feeder.steps)


# Whole episodes.


@seeded
@given(most=st.integers(1, 4), **draws)
def test_only_the_latest_whole_episodes_are_drawn_from(streams, frames, seed, n, exponent, most):
    feeder = Feeder(streams, 30, frames, seed)
    replay = feeder.replay(n, exponent, episodes=most)
    for _ in range(5):
        feeder.wander(6)
        held = [
            rows for rows in finished_episodes(feeder)[-most:] if feeder.steps[rows[0]].stack[0] >= replay.storage.start
        ]
        if held:
            feeder.check(replay.sample(8), n)
            assert set(rows_of(replay.sample(600))) == {row for rows in held for row in rows}
        else:
            with pytest.raises(NothingToSampleError):
                replay.sample(8)


def test_steps_are_equally_likely_whatever_the_length_of_their_episode():
    feeder = Feeder(1, 20)
    for ending in ("terminated", None, None, "truncated", None):
        feeder.step({0: ending})
    counts = collections.Counter(rows_of(feeder.replay(episodes=5).sample(4000)))
    assert counts == pytest.approx(dict.fromkeys([1, 3, 4, 5], 1000), rel=0.1)


@seeded
@given(sequence_steps=sequences, **shapes)
def test_sampled_episodes_are_whole_in_order_and_never_empty(streams, frames, seed, sequence_steps):
    feeder = Feeder(streams, 60, frames, seed)
    feeder.wander(40)
    feeder.step(dict.fromkeys(range(streams), "truncated"))
    batch = feeder.replay(sequence_steps=sequence_steps).sample_episodes(5)
    feeder.check(batch)
    assert batch.weight.mean().item() == pytest.approx(1)
    assert (batch.obs.history is None) == (sequence_steps is None)
    for rows, real, continues in zip((batch.action - OFFSET).T, (batch.weight > 0).T, batch.continues.T, strict=True):
        assert rows[real].tolist() in finished_episodes(feeder)
        assert continues.tolist() == [*real[1:].tolist(), False]


def test_an_episode_that_was_dropped_halfway_is_not_whole():
    feeder = Feeder(1, 20)
    feeder.step({0: None})
    feeder.begin(0)
    feeder.step({0: "terminated"})
    assert rows_of(feeder.replay().sample_episodes(3)) == [[3, 3, 3]]


# Hindsight. A row's achieved goal is its number, and its own desired goal is zero.


def telling_reward(achieved, desired, info):
    return achieved * 256.0 + desired


def hindsight(strategy="future", share=0.7, reward=telling_reward, ends=True):
    return Hindsight(strategy, share, reward, (lambda achieved, desired, info: achieved == desired) if ends else None)


def check_relabelled(feeder, batch, n, ends=True, reward_of=lambda step, goal: step.row * 256 + goal):
    """Gives each weighted sample's row and goal."""
    pairs = []
    for index in map(tuple, (batch.weight > 0).nonzero().tolist()):
        row, shown = batch.action[index].item() - OFFSET, batch.obs.leaves["desired_goal"][index].tolist()
        goal = shown[0]
        assert shown == batch.next_obs.leaves["desired_goal"][index].tolist() == [goal] * feeder.frames
        steps = feeder.window(row, n)
        assert not goal or goal in [step.row for step in feeder.window(row, FOREVER)]
        steps = [step for step in steps if step.row <= goal] if goal and ends else steps
        terminated = steps[-1].terminated or (ends and steps[-1].row == goal)  # No goal of zero caused an ending.
        rewards = [reward_of(step, goal) if goal else step.reward for step in steps]
        assert batch.reward[index] == sum(GAMMA**k * reward for k, reward in enumerate(rewards))
        assert batch.discount[index] == GAMMA ** len(steps) * (not terminated)
        assert batch.truncated[index] == ((steps[-1].terminated or steps[-1].truncated) and not terminated)
        assert (batch.next_obs.leaves["x"][index] - OFFSET).tolist() == steps[-1].next_stack
        pairs.append((row, goal))
    return pairs


@seeded
@given(sequence_steps=sequences, ends=st.booleans(), **draws)
def test_a_new_goal_is_one_achieved_later_in_the_episode(streams, frames, seed, n, exponent, sequence_steps, ends):
    feeder = Feeder(streams, 50, frames, seed)
    replay = feeder.replay(n, exponent, sequence_steps, burn_in=1, hindsight=hindsight(ends=ends))
    for _ in range(2):
        feeder.wander(25)
        check_relabelled(feeder, batch := replay.sample(12), n, ends)
        for obs in (batch.obs, batch.next_obs) if sequence_steps else ():
            remembered = obs.history.leaves["desired_goal"][..., -1].gather(0, obs.position)
            assert torch.equal(remembered[batch.weight > 0], obs.leaves["desired_goal"][..., -1][batch.weight > 0])
    assert not feeder.storage.columns["obs/desired_goal"].any()


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("future", {(1, 1): 0.2, (1, 2): 0.2, (2, 2): 0.4}), ("final", {(1, 2): 0.4, (2, 2): 0.4})],
)
def test_how_often_each_goal_is_chosen(strategy, expected):
    feeder = Feeder(1, 10)
    for ending in (None, "truncated"):
        feeder.step({0: ending})
    batch = feeder.replay(hindsight=hindsight(strategy, share=0.8)).sample(4000)
    counts = collections.Counter(zip(rows_of(batch), batch.obs.leaves["desired_goal"][:, 0].tolist(), strict=True))
    assert {pair: count / 4000 for pair, count in counts.items()} == pytest.approx(
        expected | {(1, 0): 0.1, (2, 0): 0.1}, abs=0.03
    )


@pytest.mark.parametrize("how", ["sample_sequences", "take", "sample_episodes"])
def test_a_sequence_is_padding_after_the_step_that_a_new_goal_ends(how):
    feeder = Feeder(1, 10)
    for ending in (None, None, None, "truncated"):
        feeder.step({0: ending})
    feeder.storage.columns["obs/achieved_goal"][2] = 4  # The second step already achieves what the last one does.
    replay = feeder.replay(hindsight=hindsight("final", share=1))
    arguments = {"sample_sequences": (40, 4), "take": (replay.rows(), 4), "sample_episodes": (2,)}[how]
    batch = getattr(replay, how)(*arguments)
    is_step = batch.weight > 0
    found = {tuple(rows[real].tolist()) for rows, real in zip((batch.action - OFFSET).T, is_step.T, strict=True)}
    assert found == ({(1, 2)} if how == "sample_episodes" else {(1, 2), (2,), (3, 4), (4,)})
    assert torch.equal(batch.continues, is_step & ~batch.terminated)
    assert batch.weight.mean().item() == pytest.approx(1)
    assert how == "sample_episodes" or torch.equal(batch.extras["replay_row"] >= 0, is_step)


def test_a_replay_that_is_built_anew_draws_as_the_one_that_saw_every_row():
    feeder = Feeder(3, 40)
    settings = {"n": 2, "hindsight": hindsight(), "episodes": 6}
    old = feeder.replay(**settings)
    for _ in range(20):
        feeder.wander(7)
        new = feeder.replay(**settings)
        new.generator.bit_generator.state = old.generator.bit_generator.state
        assert check_relabelled(feeder, old.sample(9), 2) == check_relabelled(feeder, new.sample(9), 2)
        assert rows_of(old.sample_episodes(3)) == rows_of(new.sample_episodes(3))


@pytest.mark.parametrize(("own_goal", "stays"), [(0, False), (7, True)])
def test_a_new_goal_takes_away_only_an_ending_that_the_old_one_caused(own_goal, stays):
    feeder = Feeder(1, 10)
    for ending in (None, "terminated"):
        feeder.step({0: ending})
    feeder.storage.columns["obs/desired_goal"][:] = own_goal
    only_zero_ends = Hindsight("final", 1.0, telling_reward, lambda achieved, desired, info: desired == 0)
    batch = feeder.replay(hindsight=only_zero_ends).sample(50)
    found = zip(rows_of(batch), batch.discount.tolist(), batch.truncated.tolist(), strict=True)
    assert set(found) == {(1, GAMMA, False), (2, 0, False) if stays else (2, GAMMA, True)}


@pytest.mark.parametrize(
    "reward",
    [
        lambda achieved, desired, info: int(achieved) * 256 + int(desired),
        lambda achieved, desired, info: achieved * 256 + desired - info.get("cost", 0),
    ],
)
def test_a_compute_reward_for_one_step_at_a_time_does_as_well(reward):
    feeder = Feeder(2, 99)
    feeder.wander(20)
    one_by_one = hindsight(reward=reward)
    assert any(goal for _, goal in check_relabelled(feeder, feeder.replay(hindsight=one_by_one).sample(20), 1))


@pytest.mark.parametrize("result", [np.nan, [1, 2], None])
def test_a_compute_reward_that_gives_no_number_is_refused(result):
    feeder = Feeder(2, 99)
    feeder.wander(20)
    with pytest.raises(EnvError, match="compute_reward must give one finite number"):
        feeder.replay(hindsight=hindsight(reward=lambda *_: result)).sample(20)


# Shaping.


def squared_plus_stride(batch):
    """Not linear, so that shaping a sum gives another result."""
    assert batch.reward.dim() == 1
    return batch.reward**2 + (batch.next_obs.leaves["x"][:, -1] - batch.obs.leaves["x"][:, -1])


def as_shaped(step):
    return step.reward**2 + step.row - step.stack[-1]


@seeded
@given(sequence_steps=sequences, waits=st.booleans(), **draws)
def test_each_step_of_a_window_is_shaped_before_the_sum(streams, frames, seed, n, exponent, sequence_steps, waits):
    feeder = Feeder(streams, 60, frames, seed, waits)
    feeder.wander(40)
    assert feeder.check(
        feeder.replay(n, exponent, sequence_steps, shaping=squared_plus_stride).sample(12), n, as_shaped
    )


def test_rewards_are_clipped_then_shaped_then_scaled():
    feeder = Feeder(1, 10)
    feeder.step({0: None}, 7.0)
    replay = feeder.replay(
        shaping=lambda batch: batch.reward + 4, spec={"clip_reward": True, "divisor": torch.tensor(2.0)}
    )
    assert replay.sample(1).reward.item() == (1 + 4) / 2


def test_shaping_sees_no_pair_that_spans_a_reset():
    def shaping(batch):
        pairs.update(
            zip(*(obs.leaves["achieved_goal"][:, 0].tolist() for obs in (batch.obs, batch.next_obs)), strict=True)
        )
        return batch.reward

    feeder, pairs = Feeder(1, 99), set()
    for ending in [None, "terminated"] * 4:
        feeder.step({0: ending})
    feeder.replay(n=2, sequence_steps=4, shaping=shaping).sample(200)
    assert {pair for pair in pairs if pair[0] != pair[1]} == {(row - 1, row) for row in feeder.steps}


@seeded
@given(sequence_steps=sequences, **draws)
def test_shaping_sees_the_new_goals_and_their_rewards(streams, frames, seed, n, exponent, sequence_steps):
    def shaping(batch):
        goal = batch.next_obs.leaves["desired_goal"][:, 0]
        return torch.where(goal > 0, batch.reward + 2 * goal + 8 * batch.terminated, batch.reward)

    feeder = Feeder(streams, 60, frames, seed)
    feeder.wander(30)
    batch = feeder.replay(n, exponent, sequence_steps, shaping=shaping, hindsight=hindsight()).sample(12)
    check_relabelled(feeder, batch, n, reward_of=lambda step, goal: step.row * 256 + 3 * goal + 8 * (step.row == goal))


def test_a_rollout_is_shaped_once_and_its_minibatches_agree():
    feeder, shapings = Feeder(2, 99), {"shaping": squared_plus_stride}
    feeder.wander(8, in_step=True)
    pipeline = Pipeline(feeder.storage, BatchSpec(GAMMA), [UsersShaping(lambda batch: shapings["shaping"](batch))])
    rollout = Rollout(feeder.storage, BatchSpec(GAMMA), np.random.default_rng(0), 8, 2, pipeline=pipeline)
    rollout.advance()
    shapings["shaping"] = lambda batch: batch.reward  # As a model that has learned meanwhile.
    assert len(feeder.check(rollout.batch, reward_of=as_shaped)) == 16
    assert sum(len(feeder.check(batch, reward_of=as_shaped)) for batch in rollout.minibatches(5)) == 16


@pytest.mark.parametrize(
    ("shaping", "message"),
    [
        (lambda batch: batch.reward + batch.obs.leaves["x"], r"of shape \(4,\), but gave shape \(4, 4\)"),
        (lambda batch: None, "but gave None"),
        (lambda batch: batch.reward / 0, "not finite"),
    ],
)
def test_a_shaping_that_gives_no_reward_for_each_step_is_refused(shaping, message):
    feeder = Feeder(1, 10)
    feeder.step({0: None})
    with pytest.raises(SettingError, match=message):
        feeder.replay(shaping=shaping).sample(4)


def test_an_entry_of_info_that_was_not_kept_names_the_setting():
    feeder = Feeder(1, 10)
    feeder.step({0: None})
    with pytest.raises(SettingError, match=r"^batch.info has no 'cost'.*info_keys=\('cost',\)"):
        feeder.replay().sample(1).info["cost"]
