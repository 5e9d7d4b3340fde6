"""With a mixer, a member who is away has rows that are no steps. Curiosity must leave them out."""

import pytest
from games import Scripted, train
from outcomes import no_stray_warnings

import canter
from canter.transforms.curiosity import CuriosityModule
from canter.transforms.rnd import RNDModule

pytestmark = no_stray_warnings

LEAVING = [
    {"a": ("acts", 0), "b": ("acts", 0)},
    {"a": ("wins", 0), "b": ("acts", 0)},
    {"b": ("acts", 0)},
    {"b": ("wins", 0)},
]
STEPS = {(0, 0), (0, 1), (1, 1), (2, 1)}  # The frame and the member of each real step, which is what it observes.


def seen_in(batch):
    return [tuple(each) for each in batch.obs.leaves["obs"][:, -1].int().tolist()]


@pytest.mark.parametrize(("kind", "module"), [("icm", CuriosityModule), ("rnd", RNDModule)])
def test_it_learns_only_from_the_members_who_acted(monkeypatch, kind, module):
    seen, update = set(), module.update
    monkeypatch.setattr(module, "update", lambda self, batch: seen.update(seen_in(batch)) or update(self, batch))
    train("dqn", lambda: Scripted(LEAVING), steps=60, mixer="vdn", curiosity=kind)
    assert seen == STEPS


def test_a_member_who_has_left_adds_no_bonus_to_an_n_step_return(monkeypatch):
    rewards = {}

    class Spy(canter.agents.DQN):
        def sample(self, experience):
            batch = super().sample(experience)
            rewards.update(zip(seen_in(batch), batch.reward.tolist(), strict=True))
            return batch

    monkeypatch.setattr(RNDModule, "reward_with_bonus", lambda self, batch: batch.reward + 1)
    settings = {"mixer": "vdn", "curiosity": "rnd", "n_step": 3, "gamma": 0.5, "normalize_reward": False}
    train(Spy, lambda: Scripted(LEAVING), steps=60, **settings)
    assert (rewards[0, 0], rewards[0, 1]) == (1, 1.75)
