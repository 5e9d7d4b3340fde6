"""Sets, graphs and text on their way to arrays and back, what is refused, and what `check` notices."""

import functools
import runpy
from pathlib import Path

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
        policy = quick.train(str(mission), "BabyAI-GoToLocal-v0", steps=64, mission=mission).policy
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


class Pointed(Flagged):
    """Four entities, always. It keeps the actions that it is given."""

    def __init__(self, values=4, start=0, legal=None):
        super().__init__(pointing=True)
        self.action_space, self.legal, self.taken = Discrete(values, start=start), legal, set()

    def reset(self, *, seed=None, options=None):
        self.rows = np.eye(4, 2, dtype=np.float32)
        return self.rows, {}

    def step(self, action):
        self.taken.add(action)
        return self.rows, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Pointed(values=3), {"capacity": 8}, "4 entities, and the action only 3 values"),
        (Pointed(legal=[0, 0, 0, 0]), {"masks": "legal"}, "allows none of the 4 entities"),
        (Pointed(6, legal=[0, 0, 0, 0, 1, 0]), {"masks": "legal"}, "allows none of the 4 entities"),
        (Pointed(legal=[1, 1]), {"masks": "legal"}, "2 flags for 4 entities"),
    ],
)
def test_a_pointer_that_could_not_choose_rightly_is_refused(env, settings, message):
    with pytest.raises(canter.CanterError, match=f"step 0.*{message}"):
        quick.train(env=env, num_envs=1, points_to="obs", **settings)


def test_an_action_with_more_values_than_a_box_has_rows_is_refused():
    (env := Padded()).action_space = Discrete(5)
    with pytest.raises(canter.CanterError, match="4 rows, and the action has 5 values"):
        quick.train(env=env, num_envs=1, layouts={"obs": "set"}, points_to="obs")


@pytest.mark.parametrize("pointing", [{"points_to": "obs"}, {"capacity": 4}])
@pytest.mark.parametrize(("start", "legal"), [(1, [1, 2]), (0, {0, 1}), (-2, np.array([-2, 1]))])
def test_a_listed_mask_holds_values_of_the_action(pointing, start, legal):
    env = Pointed(start=start, legal=legal)
    run = quick.train(env=env, num_envs=1, masks="legal", steps=32, **pointing)
    canter.evaluate(canter.load(run.path, sample=True), env, episodes=16)
    assert env.taken == set(legal)


def test_the_other_slots_of_a_vector_environment_point_only_to_entities():
    def vector():
        return gymnasium.vector.SyncVectorEnv([functools.partial(Flagged, pointing=True)] * 2)

    run = quick.train(env=vector, points_to="obs", steps=32, eval_every_steps=32, eval_episodes=12)
    assert len(canter.evaluate(run.policy, vector, episodes=12).returns) == 12  # Flagged refuses any other.


def test_the_mask_can_say_which_rows_are_entities():
    class Masked(Padded):
        def __init__(self):
            super().__init__(np.nan)
            self.observation_space = Dict(rows=Box(0, 1, (4, 2)), action_mask=MultiBinary(4))

        def padded(self):
            return dict(zip(("rows", "action_mask"), super().padded().values(), strict=True))

    run = quick.train(env=Masked, layouts={"rows": "set:action_mask"}, points_to="rows", steps=640, lr=1e-2)
    assert canter.evaluate(run.policy, Masked, episodes=20).mean == 1


def test_a_teacher_gets_room_for_more_entities():
    quick.train("small", functools.partial(Flagged, pointing=True), points_to="obs", steps=640, lr=1e-2)
    large = functools.partial(Flagged, pointing=True, most=9)
    run = quick.train("large", large, points_to="obs", teacher="small", teacher_share="1:0@100%", cloning_updates=1)
    assert run.episodes["return"][:20].mean() > 0.8


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        pytest.param(Yard, {"capacity": Yard.CAPACITY, "points_to": "jobs"}, marks=pytest.mark.long),
        (functools.partial(Padded, np.nan), {"layouts": {"rows": "set:there"}, "points_to": "rows"}),
    ],
)
@pytest.mark.long
def test_the_serving_example_pads_as_canter_does(env, settings):
    pytest.importorskip("onnxruntime")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/serve_onnx.py"))
    policy = quick.train(env=env, steps=32, **settings).policy
    served = example["ServedPolicy"](canter.export(policy, "policy.onnx").path)
    for obs, _ in (env().reset(seed=seed) for seed in range(12)):
        np.testing.assert_equal(
            {x: example["read_leaf"](y, obs) for x, y in served.leaves.items()}, policy.codec.encode(obs)
        )
        assert served.act(obs)[0] == policy(obs)


def test_the_random_actions_of_a_dataset_point_only_to_entities():
    pytest.importorskip("minari")
    policy = quick.train(env=Padded, layouts={"obs": "set"}, points_to="obs", steps=32).policy
    result = canter.offline.collect(policy, Padded, "logs", episodes=30, epsilon=1.0)
    assert len(result.returns) == 30  # Padded refuses any other.
