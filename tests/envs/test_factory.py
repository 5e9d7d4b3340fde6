import functools
import subprocess
import sys

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TimeLimit

from canter.core.errors import CanterError, EnvError, SettingError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import open_envs

CART_POLE_FILE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
class Mine(CartPoleEnv): pass
def short(env): return gymnasium.wrappers.TimeLimit(env, 3)
"""


def test_every_way_to_hand_one_over_gives_the_same_transitions(tmp_path, monkeypatch, advance):
    (tmp_path / "mine.py").write_text(CART_POLE_FILE)
    monkeypatch.chdir(tmp_path)
    short = functools.partial(TimeLimit, max_episode_steps=3)
    rewards = {"sutton_barto_reward": True}
    sources = [
        EnvFactory("CartPole-v1", rewards | {"max_episode_steps": 3}),
        EnvFactory("gymnasium.envs:CartPole-v1", rewards, ["mine.py:short"]),
        EnvFactory("mine.py:Mine", rewards, [short]),
        EnvFactory("gymnasium.envs.classic_control:CartPoleEnv", rewards, [short]),
        EnvFactory(CartPoleEnv, rewards, [short]),
        EnvFactory(lambda: short(CartPoleEnv(**rewards))),
        EnvFactory(CartPoleEnv(**rewards), wrappers=[short]),
        EnvFactory(lambda: gymnasium.make_vec("CartPole-v1", 1, "sync", wrappers=[short], **rewards)),
    ]
    histories = []
    for source in sources:
        with open_envs(source, EnvOptions(), count=1, seed=3) as envs:
            envs.reset()
            histories.append(advance(envs, 10))
    assert [record["truncated"] for record in histories[0][:6:2]] == [[False], [False], [True]]
    assert histories[0][0]["reward"] == [0]
    assert all(history == histories[0] for history in histories)
    assert [(source.name, source.id, source.family) for source in sources[1:3]] == [
        ("CartPole-v1", "CartPole-v1", "classic"),
        ("mine.py:Mine", None, None),
    ]
    assert [source.is_instance for source in sources].count(True) == 1


@pytest.mark.parametrize(
    ("env_id", "family"),
    [("Taxi-v4", "toy-text"), ("LunarLander-v3", "box2d"), ("Hopper-v5", "mujoco"), ("BabyAI-GoToObj-v0", "minigrid")],
)
def test_an_id_knows_its_family(env_id, family):
    assert EnvFactory(env_id).family == family


@pytest.mark.parametrize(
    ("env_id", "nearest"),
    [
        ("cartpole-v1", "CartPole-v1"),
        ("CartPol-v1", "CartPole-v1"),
        ("CartPole", "CartPole-v1"),
        ("Taxi-v3", "Taxi-v4"),
        ("LunarLander-v2", "LunarLander-v3"),
        ("Hopper-v3", "Hopper-v5"),
        ("Pusher-v4", "Pusher-v5"),
        ("MiniGrid-Emty-5x5-v0", "MiniGrid-Empty-5x5-v0"),
    ],
)
def test_an_unknown_or_outdated_id_gets_the_nearest_valid_one(env_id, nearest):
    with pytest.raises(SettingError, match=f"Did you mean '{nearest}'"):
        EnvFactory(env_id).make()


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [("LunarLander-v3", "Box2D", "box2d"), ("Ant-v5", "mujoco", "mujoco"), ("MiniGrid-X-v0", "minigrid", "minigrid")],
)
def test_a_missing_extra_is_named(monkeypatch, env_id, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CanterError, match=rf"pip install .*\[{extra}\]"):
        EnvFactory(env_id)


class Spaceless(gymnasium.Env):
    pass


class Seedless(CartPoleEnv):
    def reset(self):
        return super().reset()[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("Pendulum-v1", {"gg": 1}), SettingError, "Did you mean 'g'"),
        ((lambda size: None,), SettingError, "needs the argument 'size'"),
        ((CartPoleEnv(), {"a": 1}), SettingError, "already built"),
        (("mine.py",), SettingError, "mine.py:name"),
        ((3,), EnvError, "not a Gymnasium environment"),
        ((lambda: None,), EnvError, "returned None"),
        (("CartPole-v1", None, [lambda env: None]), EnvError, "The wrapper .* returned None"),
        (("CartPole-v1", None, [3]), SettingError, "wrappers holds 3"),
        ((Spaceless,), EnvError, "has no observation_space"),
        ((Seedless,), EnvError, r"reset\(self, \*, seed=None, options=None\)"),
    ],
)
def test_what_cannot_make_an_environment_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        EnvFactory(*arguments).make()


def test_one_shared_object_is_refused():
    shared = CartPoleEnv()
    with pytest.raises(EnvError, match="same environment twice"):
        open_envs(EnvFactory(lambda: TimeLimit(shared, 5)), EnvOptions(), count=2, seed=0)
    with pytest.raises(EnvError, match="hold the same environment"):
        EnvFactory(lambda: gymnasium.vector.SyncVectorEnv([lambda: shared] * 2)).make()


def test_a_maker_with_an_index_gets_each_copys_own(walk):
    def make(index):
        env = walk()
        env.level = index
        return env

    with open_envs(EnvFactory(make), EnvOptions(), count=3, seed=0) as envs:
        assert envs.call("level") == [0, 1, 2]


@pytest.mark.parametrize("env", ["CartPole-v1", CartPoleEnv, lambda: gymnasium.make("CartPole-v1")])
def test_a_copy_can_render(env):
    copy = EnvFactory(env).make(render_mode="rgb_array")
    copy.reset(seed=0)
    assert copy.render().shape == (400, 600, 3)


def test_minigrid_comes_as_category_codes():
    source = EnvFactory("MiniGrid-Empty-5x5-v0")
    env = source.make()
    assert env.observation_space.contains(env.reset(seed=0)[0])
    with open_envs(source, EnvOptions(), count=1, seed=0) as envs:
        leaves = {leaf.name: (leaf.kind, leaf.shape) for leaf in envs.codec.spaces.leaves}
        with_mission, _ = gymnasium.make("MiniGrid-Empty-5x5-v0").reset(seed=0)
        assert envs.codec.encode(with_mission)["image"].tolist() == envs.time_step.obs["image"][0].tolist()
    assert leaves == {"direction": ("category", ()), "image": ("category", (7, 7, 3))}


def test_mujoco_leaves_no_log_and_nothing_imports_torch(tmp_path):
    script = """
import os, sys, gymnasium
import canter.envs.diagnosis, canter.evaluation.episodes, canter.envs.probes, canter.envs.workers.stepper
from canter.envs.factory import EnvFactory
for env in (lambda: gymnasium.make("HalfCheetah-v5"), "HalfCheetah-v5"):
    EnvFactory(env).make()
    assert os.listdir() == []
assert sys.modules["mujoco"].get_mju_user_warning() is None and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0
