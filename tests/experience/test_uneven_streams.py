"""Streams whose steps take different times, and that stand still while others go on."""

import numpy as np
import pytest
from feeder import GAMMA, OFFSET, Feeder, seeded, shapes
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.core.spaces import Spaces
from canter.experience.batches import BatchSpec
from canter.experience.rollout import Rollout
from canter.runs.config import resolve_config
from canter.training.execution.schedule import ByRollouts
from canter.training.execution.updater import Updater


def rollout_of(feeder, steps):
    spec = BatchSpec(GAMMA, feeder.frames)
    return Rollout(feeder.storage, spec, np.random.default_rng(0), steps, len(feeder.stacks), uneven=True)


def test_discounts_multiply_along_a_window_by_hand():
    feeder = Feeder(1, 10, waits=True)
    for row, (earned, elapsed) in enumerate([(3.0, 3), (8.0, 1)], 1):
        feeder.put(0, row, reward=earned, elapsed=elapsed)
        feeder.storage.append_all()
    batch = feeder.replay(n=2).sample(1)
    assert (batch.reward.item(), batch.discount.item()) == (3 + 8 / 8, 1 / 16)


@seeded
@given(n=st.integers(1, 3), sequence_steps=st.sampled_from([None, 3]), **shapes)
def test_a_replay_discounts_by_the_steps_that_elapsed(streams, frames, seed, n, sequence_steps):
    feeder = Feeder(streams, 60, frames, seed, waits=True)
    feeder.wander(40)
    assert feeder.check(feeder.replay(n, sequence_steps=sequence_steps).sample(12), n)


@seeded
@given(**shapes)
def test_a_rollout_is_due_when_it_has_its_transitions_and_uses_each_once(streams, frames, seed):
    feeder, used = Feeder(streams, 60, frames, seed, waits=True), []
    schedule = ByRollouts(rollout := rollout_of(feeder, 2))
    for step in range(1, 30):
        feeder.wander(1)
        for _ in range(schedule.rounds(step)):
            rollout.advance()
            used += feeder.check(rollout.batch)
        assert sorted(used) == sorted(feeder.steps)[: len(feeder.steps) // rollout.size * rollout.size]


def test_a_step_whose_start_was_overwritten_is_left_out_with_a_warning():
    feeder = Feeder(2, 8)
    rollout = rollout_of(feeder, 1)
    for _ in range(4):
        feeder.step({0: None})
        feeder.step({0: None})
        rollout.advance()
    for stream in (1, 1, 0):
        feeder.step({stream: None})
    with pytest.warns(canter.CanterWarning, match="so long between two decisions"):
        rollout.advance()
    assert sorted((rollout.batch.action - OFFSET).flatten().tolist()) == [11, 12]


def test_the_reward_scale_discounts_by_the_steps_that_elapsed():
    class Idle(canter.Agent):
        class Settings(canter.ReplaySettings):
            pass

        def learn(self, experience):
            yield {}

    feeder = Feeder(1, 10, waits=True)
    for row, elapsed in enumerate((1, 3), 1):
        feeder.put(0, row, reward=8.0, elapsed=elapsed)
        feeder.storage.append_all()
    config = resolve_config(Idle, None, {"gamma": GAMMA, "warmup_steps": 0}, has_own_source=True)
    agent = Idle(Spaces(leaves=(), parts=()), config.agent)
    list(Updater(agent, feeder.storage, 1, config, "cpu", uneven=True).learn(1))
    assert agent.reward_scale.peak == 8 + 8 / 8
