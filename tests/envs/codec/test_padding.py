"""Sets, graphs and text on their way to arrays and back, what is refused, and what `check` notices."""

import functools

import gymnasium
import numpy as np
import pandas as pd
import pytest
import quick
from applied import Flagged, Yard
from gymnasium.spaces import Box, Dict, Discrete, GraphInstance, MultiBinary
from gymnasium.utils.env_checker import data_equivalence
from outcomes import differing, stored_policy

import canter
from canter.cli import main
from canter.envs.diagnosis import diagnose
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions

pytestmark = pytest.mark.filterwarnings("ignore:All .* episodes were identical")

JOB = {"size": np.ones(2, np.float32), "kind": 0}
NODES = np.zeros((2, 2), np.float32)


class Spoiled(Yard):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def observe(self):
        return super().observe() | (self.change if self.time == 2 else {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jobs": (JOB,) * 5}, r"'jobs' has 5 entities, and room for 4\. .*capacity=\{'jobs': 5\}"),
        ({"jobs": (JOB | {"size": [1, np.nan]},)}, "'jobs.size'.*NaN"),
        ({"jobs": (JOB | {"kind": 3},)}, "'jobs.kind'"),
        ({"jobs": ({"kind": 0},)}, "lacks one of"),
        ({"roads": GraphInstance(NODES, np.array([0]), np.array([[0, 2]]))}, r"link \[0, 2\] .*only 2 nodes\. Number"),
        ({"roads": GraphInstance(NODES, np.array([0]), np.array([[-1, 0]]))}, r"link \[-1, 0\]"),
        ({"roads": GraphInstance(NODES, np.zeros(7, int), np.zeros((7, 2), int))}, r"capacity=\{'roads.edges': 7\}"),
        ({"order": "abé"}, "the character 'é' in 'abé', which its space lacks. Add it to the `charset`"),
        ({"order": "abcabca"}, "7 characters, and room for 6"),
        ({"tool": (2, 0)}, "an index below 2"),
    ],
)
def test_a_bad_value_is_named_with_its_copy_and_step(change, message):
    with pytest.raises(canter.CanterError, match=rf"Environment 0, at step 4: .*{message}"):
        quick.train(env=lambda: Spoiled(change), capacity=Yard.CAPACITY)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capacity": None}, r"'jobs' may be of any length.*capacity=\{'jobs': 64\}"),
        ({"capacity": {"job": 4}}, "capacity names 'job'.*'jobs'"),
        ({"capacity": 10**9}, "capacity"),
        ({"points_to": "hour"}, "points_to='hour' is not a set"),
        ({"points_to": "job"}, "points_to='job' is not a set.*'jobs'"),
        ({"drop_keys": ("jobs.present",)}, "without the rest of its set"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(canter.CanterError, match=message):
        quick.train(env=Yard, **{"capacity": 4} | settings)


def test_a_teacher_is_shown_the_observations_that_the_environment_gave():
    given, shown = [], []

    class Kept(Yard):
        def observe(self):
            given.append(super().observe())
            return given[-1]

    def teacher(obs):
        shown.append(obs)
        return 0

    settings = {"steps": 24, "num_envs": 1, "compile": "off", "progress": False, "eval_every_steps": 0}
    canter.train("bc", Kept, teacher=teacher, capacity=Yard.CAPACITY, **settings)
    assert len(shown) >= 24
    assert all(any(repr(obs) == repr(each) or data_equivalence(obs, each) for each in given) for obs in shown)


class Padded(Flagged):
    """With `garbage`, flags say which rows are entities. Otherwise the others are zeros."""

    def __init__(self, garbage=None):
        super().__init__(pointing=True)
        self.garbage, rows = garbage, Box(0, 1, (4, 2))
        self.observation_space = Dict(rows=rows, there=MultiBinary(4)) if garbage else rows

    def padded(self):
        rows, there = np.full((4, 2), self.garbage or 0, np.float32), np.arange(4) < len(self.rows)
        rows[there] = self.rows
        return {"rows": rows, "there": there} if self.garbage else rows

    def reset(self, **given):
        super().reset(**given)
        return self.padded(), {}

    def step(self, action):
        _, *others = super().step(action)
        return self.padded(), *others


def test_garbage_in_the_padding_changes_no_bit_of_a_run():
    settings = {"layouts": {"rows": "set:there"}, "points_to": "rows", "eval_every_steps": 120, "eval_episodes": 4}
    runs = [quick.train(str(each), functools.partial(Padded, each), **settings) for each in (0.5, np.nan, 1e30)]
    for run in runs[1:]:
        assert not differing(stored_policy(run.path).weights, stored_policy(runs[0].path).weights)
        assert run.metrics["eval_return"].equals(runs[0].metrics["eval_return"])


def test_zero_rows_are_padding_and_are_never_pointed_to():
    run = quick.train(env=Padded, layouts={"obs": "set"}, points_to="obs", steps=640, lr=1e-2)
    assert canter.evaluate(run.policy, Padded, episodes=30).mean == 1


def test_a_policy_takes_more_entities_than_it_was_trained_on():
    quick.train(env=functools.partial(Flagged, pointing=True), points_to="obs", steps=640, lr=1e-2)
    rows = np.random.default_rng(0).random((50, 2), np.float32) * [0, 1]
    rows[37, 0] = 1
    with pytest.raises(canter.CanterError, match=r"room for 4.*canter\.load"):
        canter.load("run")(rows)
    assert canter.load("run", capacity=50)(rows) == 37


def warnings_of(env, **options):
    return " ".join(diagnose(EnvFactory(env), EnvOptions(**options), seconds=60, episodes=60).warnings)


def test_check_says_when_a_box_looks_like_a_set():
    assert "layouts={'rows': 'set:there'}" in warnings_of(lambda: Lenient(0.5))
    assert "layouts={'obs': 'set'}" in warnings_of(Lenient)
    assert "like a set" not in warnings_of(Lenient, layouts={"obs": "set"})


class Lenient(Padded):
    def step(self, action):
        return super().step(0)


class OtherName(gymnasium.Env):
    """Only action 2 is legal."""

    observation_space, action_space = Discrete(1), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"allowed": [0, 0, 1, 0]}

    def step(self, action):
        return 0, float(action == 2), True, False, {"allowed": [0, 0, 1, 0]}

    def valid_action_mask(self):
        return np.arange(4) == 2

    def moves(self):
        return [2]


def test_check_says_when_a_mask_has_another_name():
    assert "masks='valid_action_mask'" in warnings_of(OtherName)


@pytest.mark.parametrize("name", ["valid_action_mask", "moves", "allowed"])
def test_a_mask_is_read_under_the_name_given(name):
    flags = ["--steps", "64", "--rollout-steps", "8", "--compile", "off", "--eval-every-steps", "0", "--out", "run"]
    main(["train", "ppo", f"{__file__}:OtherName", "--masks", name, *flags])
    assert set(pd.read_csv("run/episodes.csv")["return"]) == {1}
    assert canter.evaluate(canter.load("run", sample=True), OtherName, episodes=8).mean == 1


def test_a_name_that_is_nothing_is_refused():
    with pytest.raises(canter.CanterError, match="masks='legal' is not a method"):
        quick.train(env=OtherName, masks="legal")


def test_babyais_mission_is_read_unless_that_is_switched_off():
    pytest.importorskip("minigrid")
    env = EnvFactory("BabyAI-GoToLocal-v0").make()
    obs, _ = env.reset(seed=0)
    for mission in (True, False):
        policy = quick.train(str(mission), "BabyAI-GoToLocal-v0", steps=32, mission=mission).policy
        values = {float(policy.inspect(obs | {"mission": f"go to the {x} ball"})["value"]) for x in ("red", "blue")}
        assert len(values) == 1 + mission


@pytest.mark.long
def test_the_missions_of_every_level_fit_their_space():
    pytest.importorskip("minigrid")
    for name in [
        each for each in gymnasium.registry if each.startswith(("MiniGrid-", "BabyAI-")) and "WFC" not in each
    ]:
        env = EnvFactory(name).make()
        for seed in range(2):
            obs, _ = env.reset(seed=seed)
            assert "mission" not in obs or obs["mission"] in env.observation_space["mission"], name
