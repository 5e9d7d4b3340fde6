"""The storage, its replay and its rollouts, against a naive store that keeps every step whole."""

from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
from feeder import GAMMA, OFFSET, Feeder, seeded, shapes
from hypothesis import given
from hypothesis import strategies as st

from canter.accel import Accelerator
from canter.accel.nesting import Nest
from canter.core.errors import SettingError
from canter.experience.batches import BatchSpec
from canter.experience.priorities import SumTree
from canter.experience.rollout import Rollout
from canter.experience.sampler import NothingToSampleError
from canter.experience.storage import Storage


@seeded
@given(capacity=st.integers(36, 50), n=st.integers(1, 4), exponent=st.sampled_from([0, 0.5]), **shapes)
def test_replay_gives_exactly_the_whole_transitions_that_it_holds(streams, frames, seed, capacity, n, exponent):
    feeder = Feeder(streams, capacity, frames, seed)
    replay = feeder.replay(n, exponent)
    for _ in range(4):
        feeder.wander(14)
        feeder.check(replay.sample(8), n)
    drawn = set(np.concatenate([replay.sample(400).action.numpy() - OFFSET for _ in range(3)]).tolist())
    start = feeder.storage.start
    assert drawn == {row for row, step in feeder.steps.items() if step.stack[0] >= start and feeder.window(row, n)}


@seeded
@given(n=st.integers(1, 3), exponent=st.sampled_from([0, 0.5]), burn_in=st.integers(0, 2), **shapes)
def test_sequences_follow_one_stream_and_point_into_their_history(streams, frames, seed, n, exponent, burn_in):
    feeder = Feeder(streams, 70, frames, seed)
    feeder.wander(50)
    batch = feeder.replay(n, exponent, sequence_steps=4, burn_in=burn_in).sample(12)
    feeder.check(batch, n)
    history = batch.obs.history
    newest = history.leaves["x"][..., -1] - OFFSET
    assert history is batch.next_obs.history
    assert batch.weight.mean().item() == pytest.approx(1)
    for obs in (batch.obs, batch.next_obs):
        pointed_at = newest.gather(0, obs.position) + OFFSET
        assert torch.equal(pointed_at[batch.weight > 0], obs.leaves["x"][..., -1][batch.weight > 0])
    for t, b in np.ndindex(burn_in + 5, 3):
        step = feeder.steps.get(newest[t, b].item())
        assert history.linked[t, b] == (t > 0 and step is not None)
        assert not history.linked[t, b] or step.stack[-1] == newest[t - 1, b]


@pytest.mark.parametrize(
    ("ending", "reward", "discount"), [(None, 2.75, 0.125), ("truncated", 2.0, 0.25), ("terminated", 2.0, 0.0)]
)
def test_three_step_returns_by_hand(ending, reward, discount):
    feeder = Feeder(1, 10)
    for earned, ends in [(1.0, None), (2.0, ending), (3.0, None)]:
        feeder.step({0: ends}, earned)
    batch = feeder.replay(n=3).sample(30)
    first = batch.action == OFFSET + 1
    assert (batch.reward[first].unique().tolist(), batch.discount[first].unique().tolist()) == ([reward], [discount])


def test_a_lost_life_ends_a_window_although_the_episode_goes_on():
    feeder = Feeder(1, 10)
    for row, earned in enumerate((1.0, 2.0, 4.0), 1):
        feeder.put(0, row, reward=earned, terminated=row == 2)
        feeder.storage.append_all()
    batch = feeder.replay(n=3).sample(30)
    assert set(zip(batch.reward.tolist(), batch.discount.tolist(), strict=True)) == {(1 + 0.5 * 2, 0), (2, 0)}


def test_each_step_of_a_window_is_clipped_before_the_sum():
    feeder = Feeder(1, 10)
    for earned in (7.0, -30.0):
        feeder.step({0: None}, earned)
    assert (
        feeder.replay(n=2, spec={"clip_reward": True, "divisor": torch.tensor(2.0)}).sample(1).reward.item()
        == (1 - 0.5) / 2
    )


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_sampling_from_nothing_whole_raises_instead_of_looping(exponent):
    feeder = Feeder(1, 10)
    feeder.step({0: None})
    with pytest.raises(NothingToSampleError):
        feeder.replay(n=3, exponent=exponent).sample(4)


def test_priorities_set_the_frequencies_and_the_weights():
    feeder = Feeder(1, 10)
    feeder.step({0: None})
    feeder.step({0: None})
    replay = feeder.replay(exponent=0.5)
    replay.follow(None, torch.tensor(0.5))
    rows = replay.sample(2).action - OFFSET
    replay.prioritize(torch.where(rows == 1, 0.99, -15.99))  # Priorities 1 and 16: masses 1 and 4.
    feeder.step({0: None})  # Gets the highest so far.
    batch = replay.sample(900)
    assert (batch.action - OFFSET).bincount().tolist() == pytest.approx([0, 100, 400, 400], abs=1)
    assert torch.allclose(batch.weight, torch.where(batch.action == OFFSET + 1, 1.0, 0.5))


def test_a_priority_for_an_overwritten_slot_is_dropped():
    feeder = Feeder(1, 4)
    feeder.step({0: None})
    replay = feeder.replay(exponent=1.0)
    replay.sample(1)
    for _ in range(4):
        feeder.step({0: None})
    replay.prioritize(torch.tensor([99.0]))
    assert replay.priorities.highest == 1


@seeded
@given(size=st.sampled_from([1, 31, 32, 33, 1025]), seed=st.integers(0, 999))
def test_the_sum_tree_finds_what_a_cumulative_sum_does_and_never_an_empty_slot(size, seed):
    generator, tree, masses = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for scale in (1e12, 1):  # A tree that added differences would keep the rounding of the large masses.
        slots = generator.permutation(size)
        masses[slots] = scale * generator.integers(0, 3, size)
        masses[slots[0]] = scale
        tree.set(torch.from_numpy(slots), torch.from_numpy(masses[slots]))
    positions = np.concatenate([np.arange(masses.sum()), generator.random(20) * masses.sum()])
    assert tree.total() == masses.sum()
    assert (
        tree.find(torch.from_numpy(positions)).tolist() == np.searchsorted(masses.cumsum(), positions, "right").tolist()
    )
    assert masses[tree.find(tree.total()[None]).item()] > 0


@seeded
@given(in_step=st.booleans(), sequence_steps=st.sampled_from([None, 3]), batch_size=st.integers(1, 20), **shapes)
def test_rollouts_hand_out_each_transition_once_an_epoch(streams, frames, seed, in_step, sequence_steps, batch_size):
    feeder, used = Feeder(streams, 200, frames, seed), []
    rollout = Rollout(feeder.storage, BatchSpec(GAMMA, frames, sequence_steps), np.random.default_rng(0), 5, streams)
    for count in range(1, 4):
        while len(feeder.steps) < count * rollout.size:
            feeder.wander(1, in_step)
        rollout.advance()
        whole = rollout.batch
        used += (rows := feeder.check(whole))
        steps = np.array([feeder.steps[row] for row in rows]).reshape(5, streams)
        for t, k in np.ndindex(5, streams):
            assert whole.continues[t, k] == (t < 4 and steps[t, k].successor is steps[t + 1, k])
            assert not in_step or steps[t, k].stream == k
        handed = []
        for batch in rollout.minibatches(batch_size, copy=whole.action.clone()):
            handed += feeder.check(batch)
            assert torch.equal(batch.extras["copy"], batch.action)
            assert batch.weight.mean().item() == pytest.approx(1)
        assert sorted(handed) == sorted(rows) == sorted(feeder.check(rollout.as_one_batch()))
    assert sorted(used) == sorted(feeder.steps)[: 3 * rollout.size]


def test_a_storage_restored_from_its_rows_goes_on_like_the_original():
    original, restored = Feeder(3, 40), Feeder(3, 40)
    original.wander(30)
    start, stop = original.storage.start, original.storage.stop
    restored.storage.clear(start)
    for first in range(start, stop, 7):
        restored.storage.write(first, original.storage.read(first, min(first + 7, stop)))
    for feeder in (original, restored):
        feeder.step(dict.fromkeys(range(3)), reward=1.0)
    np.testing.assert_equal(*(each.storage.read(stop - 37, stop + 3) for each in (original, restored)))


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_rows_are_counted_exactly_past_the_reach_of_float32_and_int32(exponent):
    feeder = Feeder(2, 40, frames=2)
    feeder.storage.clear(2**31 - 9)
    for stream in range(2):
        feeder.begin(stream)
    feeder.wander(30)
    assert min(feeder.check(feeder.replay(n=2, exponent=exponent).sample(50), n=2)) > 2**31


@pytest.mark.parametrize("sequence_steps", [None, 4])
def test_prefetched_batches_take_turns_and_get_their_own_priorities(sequence_steps, monkeypatch):
    monkeypatch.setattr("canter.experience.replay.PREFETCH_BYTES", 0)
    feeder = Feeder(2, 400, frames=2)
    feeder.wander(20)
    replay, batches = feeder.replay(n=2, exponent=1.0, sequence_steps=sequence_steps), []
    with replay.prefetching():
        for round_ in range(1, 5):
            batches.append(batch := replay.sample(8))
            replay.rest()  # The next batch is now whole, and must have left this one alone.
            feeder.check(batch, n=2)
            replay.prioritize(torch.full(batch.weight.shape, 10.0 * round_))
            drawn = (batch.action if sequence_steps is None else batch.action[-1]) - OFFSET
            assert replay.priorities.tree.masses[drawn.numpy()] == pytest.approx(10 * round_ + 0.01)
            feeder.wander(3)
    assert len({tuple(batch.action.flatten().tolist()) for batch in batches}) == 4


def test_priorities_that_fit_no_batch_are_refused():
    feeder = Feeder(1, 40)
    feeder.wander(20)
    replay = feeder.replay(exponent=0.5)
    replay.sample(4)
    with pytest.raises(SettingError, match="one value for each transition"):
        replay.prioritize(torch.ones(8))


def tensors_of(batch):
    return [tensor.clone() for tensor in Nest(batch).tensors]


@pytest.mark.parametrize(
    ("options", "frames", "waits"),
    [
        ({"spec": {"clip_reward": True, "divisor": torch.tensor(3.0)}}, 1, False),
        ({"n": 3, "exponent": 0.5, "recent": 12}, 2, True),
        ({"n": 2, "exponent": 0.5, "sequence_steps": 3, "burn_in": 1, "recent": 12}, 1, False),
    ],
)
@pytest.mark.long(but_first=True)
def test_compiled_batches_are_the_eager_ones(options, frames, waits):
    feeder, accelerator = Feeder(3, 40, frames, seed=1, waits=waits), Accelerator()
    feeder.wander(9)
    compiled, eager = feeder.replay(**options), feeder.replay(**options)
    for _ in range(30):
        feeder.wander(2)
        batches = []
        for replay, engine in ((compiled, accelerator), (eager, nullcontext())):
            with engine:
                batches.append(tensors_of(batch := replay.sample(9)))
                if replay.priorities:
                    replay.prioritize(batch.reward)
        torch.testing.assert_close(*batches, rtol=1e-6, atol=0)
    assert accelerator.programs
    assert not accelerator.fallbacks
    assert not any(program.left_to_pytorch for program in accelerator.programs)


def test_a_compiled_draw_copies_no_column_and_leaves_an_empty_one_untouched():
    feeder = Feeder(1, 3_000_000)
    feeder.wander(20)
    replay, before = feeder.replay(n=3, exponent=0.5, recent=4), psutil.Process().memory_info().rss
    with Accelerator() as accelerator:
        for _ in range(2):
            feeder.step({0: None})
            replay.prioritize(replay.sample(8).reward)
    arenas = [method.last_program.plan.lowered.layout.arena_bytes for method in accelerator._methods.values()]
    assert len(arenas) == 3
    assert max(arenas) < 100_000
    assert psutil.Process().memory_info().rss - before < feeder.storage.row_bytes * 3_000_000 / 2


def test_rows_that_begin_episodes_do_not_shrink_a_batch():
    feeder = Feeder(1, 100_000)
    for _ in range(5_000):
        feeder.step({0: "terminated"})
    assert len(set(feeder.replay().sample(100).action.tolist())) > 95


def test_a_replay_with_no_transition_raises_instead_of_looping():
    with pytest.raises(NothingToSampleError):
        Feeder(2, 10).replay().sample(4)


@pytest.mark.parametrize("batch_size", [4, 5])
def test_a_pass_that_is_begun_inside_another_leaves_both_whole(batch_size):
    feeder = Feeder(2, 99, frames=2)
    feeder.wander(6, in_step=True)
    rollout = Rollout(feeder.storage, BatchSpec(GAMMA, 2), np.random.default_rng(0), 6, 2)
    rollout.advance()
    extras, everything = {"copy": rollout.batch.action.clone()}, sorted(rollout.batch.action.flatten().tolist())

    def taken(batches):
        assert all(torch.equal(batch.extras["copy"], batch.action) for batch in batches)
        return sorted(torch.cat([batch.action[batch.weight > 0] for batch in batches]).tolist())

    outer = []
    for batch in rollout.minibatches(batch_size, **extras):
        outer.append(batch)
        assert taken(list(rollout.minibatches(batch_size, **extras))) == everything
    assert taken(outer) == everything


@pytest.mark.parametrize("streams", [1, 3])
def test_a_storage_stores_columns_of_any_type_and_layout(streams):
    kinds = [bool, np.uint8, np.int64, np.float16, np.float32, np.float64]
    sources = {f"{kind}{shape}": np.zeros((streams, *shape), kind) for kind in kinds for shape in [(), (2,), (0,)]}
    sources |= {"first": np.zeros(streams, bool), "strided": np.zeros((streams, 2), np.float32)[:, 0]}
    storage, generator, expected = Storage(sources, 7), np.random.default_rng(0), []
    for tick in range(8):
        for source in sources.values():
            source[...] = generator.integers(0, 2, source.shape) * generator.uniform(0, 99, source.shape)
        chosen = range(streams) if tick % 3 else [streams - 1]
        storage.append_all() if tick % 3 else storage.append(chosen)
        expected += [{name: source[stream].copy() for name, source in sources.items()} for stream in chosen]
    held = storage.read(storage.start, storage.stop)
    for name in sources:
        np.testing.assert_equal(held[name], np.array([row[name] for row in expected[-7:]]).astype(held[name].dtype))
