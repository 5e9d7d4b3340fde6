"""A policy that is called often compiles itself, and nothing but its speed shows that."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import quick
import torch
from gymnasium import spaces

import canter
from canter.accel import Accelerator
from canter.accel.cpu.program import Program
from canter.core.errors import EnvError, SettingError
from canter.policies.policy import freeze

pytestmark = pytest.mark.filterwarnings("error::canter.CanterWarning")

OBS = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
MASKS = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0]] * 4)
EAGER_CALLS = 5


@pytest.fixture(scope="module")
def folder(train_briefly):
    """Of a policy with a memory, masks, a choice and numbers."""
    action = spaces.Tuple([spaces.Discrete(3), spaces.Box(-9, 9, (2,))])
    return train_briefly("ppo", action=action, flags=3, frame_stack=2).path


@pytest.fixture(autouse=True)
def compiled_calls(monkeypatch):
    calls, run = [], Program.run
    monkeypatch.setattr("canter.policies.steps.EAGER_CALLS", EAGER_CALLS)
    monkeypatch.setattr(Program, "run", lambda *args, **kwargs: (calls.append(1), run(*args, **kwargs))[1])
    return calls


def play(policy, observations=OBS):
    policy.reset()
    return np.array([np.hstack(policy(obs, mask)) for obs, mask in zip(observations, MASKS, strict=True)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("sample", [False, True])
def test_the_mode_says_when_and_changes_no_action(folder, compiled_calls, sample):
    expected = play(canter.load(folder, sample=sample, compile="off"))
    assert not compiled_calls
    for mode, calls in {"auto": len(OBS) - EAGER_CALLS, "on": len(OBS)}.items():
        compiled_calls.clear()
        assert_close(play(canter.load(folder, sample=sample, compile=mode)), expected)
        assert len(compiled_calls) == calls
    with pytest.raises(SettingError, match="auto, on or off"):
        canter.load(folder, compile=True)


def test_it_follows_weights_hooks_and_modes_and_keeps_its_checks(folder, compiled_calls):
    compiled, eager = (canter.load(folder, compile=mode) for mode in ("on", "off"))
    before = play(compiled)
    for policy in (compiled, eager):
        layer = next(each for each in policy.agent.actor.modules() if isinstance(each, torch.nn.Linear))
        layer.weight.data.mul_(3)
        layer.bias = torch.nn.Parameter(layer.bias + 1)
        layer.register_forward_hook(lambda module, given, result: -result)
        policy.agent.train()
    compiled_calls.clear()
    with torch.inference_mode():
        assert_close(after := play(compiled), play(eager))
    assert len(compiled_calls) == len(OBS)
    assert np.abs(after - before).max() > 1e-3
    memory = compiled.memory
    bad = {"NaN": (OBS[0] * np.nan, MASKS[0]), "shape": (OBS[:2], MASKS[0]), "masks": (OBS[0], None)}
    for fault, call in (bad | {"all false": (OBS[0], [0, 0, 0])}).items():
        with pytest.raises(EnvError, match=fault):
            compiled(*call)
    np.testing.assert_equal(compiled.memory, memory)


def test_copies_share_the_program_but_not_their_memory_or_their_noise(folder, compiled_calls):
    def episode(policy, seed):
        (mine := copy.copy(policy)).reset(seed=seed)
        return [play(mine, OBS * seed) for _ in range(5)]

    policy, eager = (canter.load(folder, sample=True, compile=mode) for mode in ("auto", "off"))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(episode, [policy] * 4, range(4))), [episode(eager, seed) for seed in range(4)])
    assert len(compiled_calls) >= 4 * 5 * len(OBS) - 4 * EAGER_CALLS


def test_a_deep_copy_is_on_its_own_and_the_original_is_freed(folder):
    expected = play(policy := canter.load(folder, compile="on"))
    twins, agent = [copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))], weakref.ref(policy.agent)
    for weight in policy.agent.parameters():
        weight.data.zero_()
    for twin in twins:
        assert np.array_equal(play(twin), expected)
    del policy
    gc.collect()
    assert agent() is None


def test_without_a_compiler_only_whoever_asked_is_told(folder, compiled_calls, monkeypatch):
    monkeypatch.setattr("canter.accel.cpu.accelerator.find_compiler", lambda: None)
    assert np.array_equal(play(canter.load(folder)), play(canter.load(folder, compile="off")))
    with pytest.warns(canter.CanterWarning, match="no C compiler"):
        play(canter.load(folder, compile="on"))
    assert not compiled_calls


def test_a_run_decides_for_the_policies_that_are_called_in_it(folder, compiled_calls):
    policy = canter.load(folder)
    quick.train(steps=32, callbacks=[quick.At(2, lambda training: play(policy))])
    with Accelerator():
        play(canter.load(folder, compile="off"))
        assert not compiled_calls
        play(policy)
    assert len(compiled_calls) == len(OBS)


def test_an_evaluation_compiles_at_the_same_step_whatever_came_before(compiled_calls):
    policy = quick.train(steps=32).policy
    for _ in range(2):
        compiled_calls.clear()
        assert canter.evaluate(policy, "CartPole-v1", episodes=2).lengths.sum() == len(compiled_calls) + EAGER_CALLS


def test_a_frozen_policy_has_the_very_bits_of_its_moment(folder):
    expected = play(policy := canter.load(folder, compile="on"))
    frozen = freeze(policy, Accelerator())
    for weight in policy.agent.parameters():
        weight.data.zero_()
    for each in (frozen, frozen, pickle.loads(pickle.dumps(frozen))):
        assert np.array_equal(play(each), expected)


class Restless(canter.agents.PPO):
    def act(self, obs, random, greedy):
        if self.does == "counts":
            self.reward_scale.divisor.add_(1)
        return super().act(obs, random, greedy and self.does != "draws")

    does = ""


@pytest.mark.parametrize("does", ["counts", "draws"])
def test_one_that_draws_or_changes_itself_is_not_frozen(does):
    policy = quick.train(algorithm=Restless, steps=32).policy
    policy.agent.does = does
    assert freeze(policy, accelerator := Accelerator()) is None
    assert accelerator.programs
