"""A mask that `masks` names is read, or refused, by every way of stepping."""

import functools

import gymnasium
import numpy as np
import pytest
from games import Scripted
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from canter.core.errors import EnvError, SettingError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.probes import Recall
from canter.envs.stepping.envs import open_envs

NAMED = EnvOptions(masks="legal")


def opened(env, options=NAMED):
    return open_envs(EnvFactory(env), options, count=2, seed=0)


def test_an_attribute_of_a_vector_environment_is_read():
    class Masked(CartPoleVectorEnv):
        legal = np.eye(2, dtype=bool)

    with opened(Masked(num_envs=2)) as envs:
        assert envs.time_step.mask.tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_the_methods_of_a_vector_wrapper_are_found(mode):
    class Masking(gymnasium.vector.VectorWrapper):
        def action_masks(self):
            return np.eye(2, dtype=bool)

        def double(self, number):
            return 2 * number

    with opened(lambda: Masking(gymnasium.make_vec("CartPole-v1", 2, mode)), EnvOptions()) as envs:
        assert envs.time_step.mask.tolist() == [[True, False], [False, True]]
        assert envs.call("double", 3) == [6, 6]
        with pytest.raises(SettingError, match=r"no method 'duble'\. Did you mean 'double'"):
            envs.call("duble")


def test_an_empty_list_means_that_no_action_is_legal():
    class Stuck(Recall):
        legal = ()

    with pytest.raises(EnvError, match="no action is legal"):
        opened(functools.partial(Stuck, masked=False))


def test_an_agent_that_is_truncated_with_an_empty_list_keeps_its_last_mask():
    class Listing(Scripted):
        def _frame(self):
            *others, infos = super()._frame()
            return *others, {agent: info | {"legal": [2] if self.agents else []} for agent, info in infos.items()}

    with opened(functools.partial(Listing, [{"a": ("acts", 0)}, {"a": ("is cut", 0)}])) as envs:
        envs.reset()
        (group,) = envs.step({"0/action": np.full(2, 2)}).groups
        assert group.truncated.all()
        assert group.mask.tolist() == [[False, False, True]] * 2


@pytest.mark.parametrize("env", ["tensor/CartPole-v1", "PongNoFrameskip-v4"])
def test_an_engine_that_would_ignore_the_name_refuses_it(env):
    if "Pong" in env:
        pytest.importorskip("ale_py")
    with pytest.raises(SettingError, match="masks='legal'"):
        opened(env)
