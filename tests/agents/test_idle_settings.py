"""A setting that an agent's actions or networks leave without effect gets a warning, unless nobody chose it."""

import warnings
from pathlib import Path

import pytest
from equations import CHOICE, NUMBERS, VECTOR

from canter.agents import MRQ, PPO, SAC, TQC, DroQ
from canter.agents.building import build_agent
from canter.core.code import load_object
from canter.core.spaces import Spaces
from canter.runs.config import resolve_config

BetaPPO = load_object(f"{Path(__file__).parents[2]}/examples/beta_policy.py:BetaPPO")


class ReadsIt(BetaPPO):
    def make_actor(self, body):
        self.width = self.settings.initial_log_std
        return super().make_actor(body)


def warnings_of(cls, part, **given):
    settings = resolve_config(cls, None, {"hidden": (4,)} | given, has_own_source=True).agent
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build_agent(cls, Spaces(leaves=(VECTOR,), parts=(part,)), settings, seed=0)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("name", "value", "idle", "used"),
    [
        ("saturation_weight", 0.5, (MRQ, CHOICE), (MRQ, NUMBERS)),
        ("logit_weight", 0.5, (MRQ, NUMBERS), (MRQ, CHOICE)),
        ("initial_log_std", -1.0, (BetaPPO, NUMBERS), (PPO, NUMBERS)),
        ("initial_log_std", -1.0, (BetaPPO, NUMBERS), (ReadsIt, NUMBERS)),
        ("log_std_drop", 1.0, (BetaPPO, NUMBERS), (PPO, NUMBERS)),
        ("saturation_weight", 1.0, (BetaPPO, NUMBERS), (PPO, NUMBERS)),
        ("saturation_weight", 1.0, (PPO, CHOICE), (PPO, NUMBERS)),
    ],
)
def test_a_changed_setting_is_warned_of_only_where_it_is_idle(name, value, idle, used):
    (message,) = warnings_of(*idle, **{name: value})
    assert message.startswith(f"{name}={value} has no effect on {idle[0].__name__}: ")
    assert warnings_of(*used, **{name: value}) == []


@pytest.mark.parametrize(
    ("cls", "part", "given"),
    [
        (MRQ, CHOICE, {"preset": "mujoco-cpu"}),
        (MRQ, NUMBERS, {"logit_weight": 0}),
        (BetaPPO, NUMBERS, {}),
        (BetaPPO, NUMBERS, {"preset": "HalfCheetah-v5"}),
    ],
)
def test_defaults_presets_and_what_is_turned_off_pass(cls, part, given):
    assert warnings_of(cls, part, **given) == []


@pytest.mark.parametrize(("parent", "is_ignored"), [(DroQ, True), (TQC, True), (SAC, False)])
def test_a_count_of_critics_that_the_parent_ignores_is_warned_of(parent, is_ignored):
    class Many(parent):
        critic_count = 5

    assert ["does not read critic_count" in each for each in warnings_of(Many, NUMBERS)] == [True] * is_ignored
