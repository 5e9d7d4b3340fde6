"""A batch that user code holds stays what it was, and its priorities go back to it."""

import copy
import dataclasses

import numpy as np
import pytest
import quick
import torch
from feeder import GAMMA, OFFSET, Feeder

import canter
from canter.core.records import borrowed
from canter.experience.batches import BatchSpec
from canter.experience.replay import ROW
from canter.experience.rollout import Rollout

DQN = canter.agents.DQN
REPLAYS = {
    "plain": {},
    "windows": {"n": 3},
    "priorities": {"exponent": 1.0},
    "sequences": {"sequence_steps": 4, "burn_in": 2},
}


def filled():
    feeder = Feeder(2, 400)
    feeder.wander(40, in_step=True)
    return feeder


def train_dqn(algorithm, **settings):
    small = {"steps": 60, "warmup_steps": 40, "hidden": (8,), "batch_size": 8, "compile": "off", "out": None}
    return canter.train(algorithm, "CartPole-v1", progress=False, eval_every_steps=0, preset="none", **small | settings)


@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("kind", REPLAYS)
def test_batches_that_are_looked_into_later_are_those_that_were_drawn(kind, prefetches, monkeypatch):
    if prefetches:
        monkeypatch.setattr("canter.experience.replay.PREFETCH_BYTES", 0)
    feeder = filled()
    at_once, later = (feeder.replay(**REPLAYS[kind]) for _ in range(2))
    with at_once.prefetching(), later.prefetching():
        expected = [feeder.check(at_once.sample(8), at_once.n_step) for _ in range(4)]
        held = [later.sample(8) for _ in range(4)]
    assert [feeder.check(batch, later.n_step) for batch in held] == expected
    assert expected[0] != expected[1]


def test_episodes_and_a_part_of_a_batch_stay():
    replay = filled().replay()
    episodes, part = replay.sample_episodes(3), replay.sample(8).obs.leaves["x"][:2].numpy()
    first, values = borrowed(episodes).action.clone(), part.copy()
    for _ in range(9):
        replay.sample_episodes(3), replay.sample(8)
    assert torch.equal(episodes.action, first)
    assert np.array_equal(part, values)


def test_a_change_to_one_batch_reaches_no_other():
    replay = filled().replay()
    changed = replay.sample(8)
    changed.weight.zero_()
    changed.obs.leaves["x"], changed.extras["mine"] = None, None
    fresh = replay.sample(8)
    assert fresh.weight.all()
    assert "mine" not in fresh.extras
    assert fresh.obs.leaves["x"].shape == (8, 1)


def test_an_untouched_batch_costs_no_copy_and_is_an_ordinary_record():
    replay = filled().replay()
    assert borrowed(replay.sample(8)) is borrowed(replay.sample(8))
    for made in (copy.copy, copy.deepcopy, dataclasses.replace, lambda batch: canter.Batch(**vars(batch))):
        assert type(batch := made(replay.sample(8))) is canter.Batch
        assert batch.reward.shape == (8,)
    batch = replay.sample(8)
    with torch.inference_mode():
        assert not batch.reward.is_inference()


@pytest.mark.parametrize("sequence_steps", [None, 2])
def test_a_rollouts_batches_outlast_their_pass_and_their_round(sequence_steps):
    feeder = filled()
    rollout = Rollout(feeder.storage, BatchSpec(GAMMA, 1, sequence_steps), np.random.default_rng(0), 8, 2)
    rounds = []
    for _ in range(2):
        rollout.advance()
        extra = borrowed(rollout.batch).action - OFFSET
        minibatches = list(rollout.minibatches(4, row=extra))
        rounds.append([[rollout.batch], [rollout.as_one_batch(row=extra)], minibatches, list(rollout.in_turn())])
    rows = [[sorted(row for batch in way for row in feeder.check(batch)) for way in ways] for ways in rounds]
    assert all(len(set(way)) == 16 and way == ways[0] for ways in rows for way in ways)
    assert max(rows[0][0]) < min(rows[1][0])
    assert all(torch.equal(batch.extras["row"], batch.action - OFFSET) for batch in rounds[0][1] + rounds[0][2])


class Scored(DQN):
    """A transition's priority is a number that its observation shows."""

    @staticmethod
    def score(batch):
        return batch.obs.leaves["obs"][..., 0, 0].abs() + 5

    def update(self, batch, random):
        return super().update(batch, random) | {"priority": self.score(batch)}


def in_order(agent, experience):
    first, second = agent.sample(experience), agent.sample(experience)
    yield from [agent.update(batch, experience.random) for batch in (first, second)]


def a_round_ahead(agent, experience):
    batch, agent._next = getattr(agent, "_next", None), agent.sample(experience)
    if batch is not None:
        metrics = agent.update(dataclasses.replace(batch, reward=2 * batch.reward), experience.random)
        assert agent._next.reward.shape == (8,)
        yield {"priority": 1 * metrics["priority"]}


def in_plain_python(agent, experience):
    for batch in [agent.sample(experience), agent.sample(experience)]:
        yield {"priority": agent.score(batch)}


@pytest.mark.parametrize(
    ("learn", "mode"), [(in_order, "off"), (in_order, "on"), (a_round_ahead, "off"), (in_plain_python, "off")]
)
def test_priorities_go_back_to_their_own_batch(learn, mode):
    replays = []

    class Mine(Scored):
        def learn(self, experience):
            replays.append(experience.replay)
            yield from learn(self, experience)

    train_dqn(Mine, priority_exponent=1.0, compile=mode)
    masses, storage = replays[0].priorities.tree.masses, replays[0].storage
    rows = np.flatnonzero(masses[:40] > 1)  # These were all admitted with a priority of 1.
    assert len(rows) > 10
    assert masses[rows] == pytest.approx(np.abs(storage.take("obs/obs", storage.previous(rows))[:, 0]) + 5.01)


def test_padding_counts_toward_no_priority():
    feeder = filled()
    replay = feeder.replay(exponent=1.0, sequence_steps=4)
    batch, _ = replay.sample(64), replay.sample(64)
    assert (batch.weight == 0).any()
    replay.prioritize(torch.where(batch.weight > 0, 2.99, 100.0), batch.extras[ROW])
    assert replay.priorities.tree.masses[batch.action[-1] - OFFSET] == pytest.approx(3)


def test_reward_shaping_may_keep_and_change_its_batch():
    kept = []

    def shaping(batch):
        kept.append((batch.reward, batch.obs.leaves["obs"], batch.obs.leaves["obs"].clone()))
        batch.weight.zero_()
        return batch.reward + 1

    train_dqn("dqn", reward_shaping=shaping)
    assert all((reward == 1).all() and torch.equal(obs, was) for reward, obs, was in kept)


def test_act_may_keep_and_change_its_observation():
    kept, stacks = [], []

    class Keeping(canter.agents.PPO):
        def act(self, obs, random, greedy):
            kept.append((obs.leaves["obs"], obs.leaves["obs"].add_(100).clone()))
            stacks.append(obs.leaves["obs"].max())
            return super().act(obs, random, greedy)

    for frame_stack in (1, 3):
        quick.train(None, algorithm=Keeping, steps=32, frame_stack=frame_stack)
    assert all(torch.equal(*pair) for pair in kept)
    assert max(stacks) < 150  # No frame was changed twice.
