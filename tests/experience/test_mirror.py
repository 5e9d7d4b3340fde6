"""Batches for a GPU. The CPU stands in for it where values count, and the meta device where their place does."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from feeder import GAMMA, Feeder, seeded, shapes
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.accel.nesting import Nest
from canter.experience.batches import BatchSpec
from canter.experience.rollout import Rollout
from canter.experience.storage import Mirror, mirror_if_it_fits


@settings(seeded, max_examples=20)
@given(n=st.integers(1, 2), sequence_steps=st.sampled_from([None, 3]), ticks=st.sampled_from([9, 70]), **shapes)
def test_a_mirror_follows_the_ring_however_far_it_has_turned(streams, frames, seed, n, sequence_steps, ticks):
    feeder = Feeder(streams, 50, frames, seed)
    replay = feeder.replay(n, sequence_steps=sequence_steps, spec={"mirror": Mirror(feeder.storage, "cpu")})
    for _ in range(4):
        feeder.wander(ticks)
        assert feeder.check(replay.sample(12), n)


def test_a_rollout_is_gathered_from_the_mirror_to_which_each_row_is_sent_once(monkeypatch):
    feeder = Feeder(2, 99, frames=2)
    monkeypatch.setattr("canter.experience.storage._CHUNK_BYTES", 3 * feeder.storage.row_bytes)
    feeder.wander(6, in_step=True)
    spec = BatchSpec(GAMMA, 2, mirror=Mirror(feeder.storage, "cpu"))
    rollout = Rollout(feeder.storage, spec, np.random.default_rng(0), 6, 2)
    rollout.advance()
    feeder.storage.columns["obs/x"][:] = 0
    assert sum(len(feeder.check(batch)) for batch in rollout.minibatches(5)) == 12


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sequence_steps", [None, 3])
@pytest.mark.parametrize("mirrored", [False, True])
def test_every_tensor_of_a_batch_is_on_the_device(on_gpu, gpu, sequence_steps, mirrored):
    feeder, device = Feeder(2, 99), gpu if on_gpu else "meta"
    feeder.wander(20, in_step=True)
    spec = {"device": device, "mirror": Mirror(feeder.storage, device) if mirrored else None}
    replay = feeder.replay(sequence_steps=sequence_steps, spec=spec)
    rollout = Rollout(feeder.storage, replay.spec, np.random.default_rng(0), 6, 2)
    rollout.advance()
    minibatch, turn = next(rollout.minibatches(6, extra=torch.zeros(6, 2))), next(rollout.in_turn())
    batches = [replay.sample(6), replay.sample_episodes(2), rollout.batch, minibatch, turn]
    assert {tensor.device.type for tensor in Nest(batches).tensors} == {device}
    assert device == "meta" or all(map(feeder.check, batches))


@pytest.mark.parametrize(("free", "fits"), [(4800, True), (4799, False)])
def test_a_mirror_may_take_half_of_the_free_memory(free, fits, monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(mem_get_info=lambda _: (free, 10**9)))
    storage = Feeder(1, 100).storage  # Three leaves of 8 bytes.
    assert (mirror_if_it_fits(storage, "meta") is not None) == fits
