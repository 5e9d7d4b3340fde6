"""Sequences without memory, rows of the user's choice and joined batches, against the naive store."""

import dataclasses

import numpy as np
import pytest
import torch
from feeder import GAMMA, OFFSET, Feeder, seeded, shapes
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.accel import Accelerator
from canter.core.errors import SettingError
from canter.core.nests import leaves_of
from canter.experience.batches import BatchSpec
from canter.experience.mixture import Mixture
from canter.experience.replay import ROW
from canter.experience.sampler import NothingToSampleError

few = settings(seeded, max_examples=12)
options = {"n": st.integers(1, 3), "exponent": st.sampled_from([0, 0.5])}


def wandered(streams=2, capacity=60, frames=1, seed=0, ticks=40):
    feeder = Feeder(streams, capacity, frames, seed)
    feeder.wander(ticks)
    return feeder


def following(feeder, row, steps):
    """The rows of up to so many steps of one episode."""
    chain = [feeder.steps[row]]
    while len(chain) < steps and chain[-1].successor:
        chain.append(chain[-1].successor)
    return [step.row for step in chain]


def assert_same_batch(first, second):
    torch.testing.assert_close(leaves_of(first, torch.Tensor), leaves_of(second, torch.Tensor), atol=0, rtol=0)


@few
@given(steps=st.integers(1, 5), **options, **shapes)
def test_a_sequence_runs_forward_until_its_episode_or_the_replay_ends(streams, frames, seed, steps, n, exponent):
    feeder = Feeder(streams, 50, frames, seed)
    replay = feeder.replay(n, exponent)
    for _ in range(3):
        feeder.wander(16)
        batch = replay.sample_sequences(12, steps)
        feeder.check(batch, n=1)
        is_step = batch.weight > 0
        for column, rows in enumerate((batch.action - OFFSET).T):
            expected = following(feeder, rows[0].item(), steps)
            assert rows[is_step[:, column]].tolist() == expected
            assert batch.continues[:, column].tolist() == [time + 1 < len(expected) for time in range(steps)]
            assert torch.equal(batch.extras[ROW][:, column], torch.where(is_step[:, column], rows[0], -1))
        assert batch.weight.mean() == pytest.approx(1)


def test_sequences_begin_where_the_priorities_say_and_give_theirs_back():
    feeder = wandered()
    replay = feeder.replay(exponent=1.0)
    favourite = replay.rows()[5:6]
    batch = replay.take(favourite, steps=3)
    replay.prioritize(1e9 * batch.weight)
    assert (replay.sample_sequences(8, 3).action[0] - OFFSET == favourite).all()


@pytest.mark.long
def test_sequences_are_shaped_and_the_same_compiled():
    feeder = wandered(frames=2)
    feeder.check(
        feeder.replay(shaping=lambda batch: 2 * batch.reward).sample_sequences(8, 3), 1, lambda x: 2 * x.reward
    )
    eager = feeder.replay(2, 0.5).sample_sequences(8, 3)
    with Accelerator() as accelerator:
        assert_same_batch(feeder.replay(2, 0.5).sample_sequences(8, 3), eager)
    assert accelerator.fallbacks == []


def test_sequences_and_rewards_of_a_mixture_have_the_datas_share():
    own, logged = Feeder(1, 60), Feeder(1, 60)
    for feeder, reward in ((own, 1.0), (logged, 5.0)):
        for _ in range(10):
            feeder.step({0: None}, reward)
    replay = Mixture(own.storage, BatchSpec(GAMMA), np.random.default_rng(0), data=logged.replay(), share=0.25)
    first = replay.sample_sequences(8, 2).at(0)
    assert first.reward.tolist() == [1] * 6 + [5] * 2
    assert (first.extras[ROW] >= 0).tolist() == [True] * 6 + [False] * 2
    assert replay.rewards().tolist() == [1] * 10 + [5] * 10


def test_rewards_are_in_a_batchs_units():
    feeder = wandered(capacity=200)
    raw = torch.tensor([step.reward for step in feeder.steps.values()])
    scaled = feeder.replay(spec={"clip_reward": True, "divisor": torch.tensor(4.0)})
    assert torch.equal(scaled.rewards(), raw.sign() / 4)
    assert torch.equal(feeder.replay(shaping=lambda batch: batch.reward + 1).rewards(), raw + 1)


@few
@given(**options, **shapes)
def test_the_rows_are_those_that_can_be_drawn_and_taking_them_gives_their_transitions(
    streams, frames, seed, n, exponent
):
    feeder = wandered(streams, 50, frames, seed)
    replay, start = feeder.replay(n, exponent), feeder.storage.start
    whole = [row for row, step in feeder.steps.items() if step.stack[0] >= start and feeder.window(row, n)]
    assert replay.rows().tolist() == whole
    assert replay.rows(newest=4).tolist() == whole[-4:]
    batch = replay.take(replay.rows().flip(0))
    assert feeder.check(batch, n) == batch.extras[ROW].tolist() == whole[::-1]


@pytest.mark.parametrize("memory", [{}, {"sequence_steps": 3, "burn_in": 1}], ids=["transitions", "memory"])
def test_taking_the_rows_of_a_batch_gives_that_batch(memory):
    replay = wandered(frames=2).replay(2, **memory)
    batch = replay.sample(12)
    assert_same_batch(replay.take(batch.extras[ROW][-1] if memory else batch.extras[ROW]), batch)


def test_a_row_that_cannot_be_drawn_is_named_with_the_line():
    with pytest.raises(NothingToSampleError):
        Feeder(1, 20).replay().rows()
    storage = (feeder := wandered()).storage
    replay = feeder.replay()
    first = next(row for row in range(storage.start, storage.stop) if row not in feeder.steps)
    for row in (-1, storage.start - 1, first, storage.stop):
        with pytest.raises(SettingError, match=rf"replay.take, called at .*test_choosing.py:\d+, was given row {row},"):
            replay.take(torch.tensor([replay.rows()[0], row]))
    with pytest.raises(SettingError, match=r"whole numbers.*float32"):
        replay.take(torch.ones(2))
    with pytest.raises(SettingError, match="steps=0"):
        replay.sample_sequences(4, 0)


@pytest.mark.parametrize("memory", [{}, {"sequence_steps": 3, "burn_in": 1}], ids=["transitions", "memory"])
def test_joined_batches_are_the_batch_of_all_their_rows(memory):
    replay = wandered(frames=2).replay(2, **memory)
    rows = replay.rows()[:7]
    joined, whole = replay.take(rows[:2]).join(replay.take(rows[2:4]), replay.take(rows[4:])), replay.take(rows)
    assert torch.equal(joined.weight > 0, whole.weight > 0)
    assert_same_batch(dataclasses.replace(joined, weight=whole.weight), whole)


def test_batches_that_differ_are_not_joined():
    replay = wandered().replay()
    batch = replay.sample(4)
    with pytest.raises(SettingError, match=r"batch.extras is \['replay_row'\] in one and \['mine', 'replay_row'\]"):
        batch.join(dataclasses.replace(batch, extras=batch.extras | {"mine": batch.reward}))
    with pytest.raises(SettingError, match=r"batch.obs.leaves.x is .*\['B', 1\] in one and .*\['B', 4, 1\]"):
        batch.join(replay.sample_sequences(4, 2))


def test_one_step_of_sequences_is_a_batch_of_transitions():
    feeder = wandered(frames=2)
    batch = feeder.replay().sample_sequences(8, 3)
    assert feeder.check(batch.at(1)) == (batch.action[1] - OFFSET)[batch.weight[1] > 0].tolist()
    with pytest.raises(SettingError, match="lone transitions"):
        batch.at(0).at(0)
