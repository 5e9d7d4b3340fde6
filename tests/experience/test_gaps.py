"""A storage that has lost rows, beside the naive store."""

import numpy as np
from feeder import OFFSET, Feeder, seeded, shapes
from hypothesis import given
from hypothesis import strategies as st

from canter.experience.sampler import NothingToSampleError
from canter.experience.windows import Episodes

losses = {"share": st.floats(0, 1), "size": st.integers(1, 30), "capacity": st.sampled_from([100, 1000])}


def with_a_gap(streams, frames, seed, share, size, capacity):
    """A feeder that has gone on after a resume, and the rows that were lost."""
    feeder = Feeder(streams, capacity, frames, seed)
    feeder.wander(60)
    storage, start, stop = feeder.storage, feeder.storage.start, feeder.storage.stop
    lost = range(first := min(start + int(share * (stop - start)), stop - 1), min(first + size, stop))
    before, after = storage.read(start, lost.start), storage.read(lost.stop, stop)
    for column in storage.columns.values():
        column[...] = 0
    storage.clear(start)
    storage.write(start, before)
    storage.skip(lost.stop)
    storage.write(lost.stop, after)
    feeder.wander(15)
    return feeder, lost


@seeded
@given(**shapes, **losses, n=st.integers(1, 3), exponent=st.sampled_from([0, 0.5]), steps=st.sampled_from([None, 3]))
def test_no_sample_reads_or_crosses_a_gap(n, exponent, steps, **history):
    feeder, lost = with_a_gap(**history)
    replay = feeder.replay(n, exponent, sequence_steps=steps, burn_in=2 if steps else 0)
    batch = replay.sample(60)
    assert not set(feeder.check(batch, n)) & set(lost)
    if steps:
        assert (batch.obs.history.leaves["x"] >= OFFSET).all()


@seeded
@given(**shapes, **losses)
def test_no_episode_is_joined_across_a_gap(**history):
    feeder, _ = with_a_gap(**history)
    episodes, rows = Episodes(feeder.storage), feeder.storage.arrivals(0)
    rows = rows[episodes.finished(rows)]
    assert episodes.later(rows, 1.0).tolist() == [feeder.window(row, 999)[-1].row for row in rows]
    if history["frames"] == 1:
        try:
            feeder.check(feeder.replay().sample_episodes(8))
        except NothingToSampleError:
            assert not episodes.kept(episodes.steps_at(np.zeros(1))).any()
