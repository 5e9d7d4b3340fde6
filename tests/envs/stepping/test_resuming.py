import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from canter.core.errors import RunError
from canter.core.serialization import tag_as_text
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping import resuming
from canter.envs.stepping.envs import open_envs


def opened(env, count=3, workers=0):
    return open_envs(EnvFactory(env), EnvOptions(), count=count, seed=1, workers=workers)


def stored(state):
    """A copy that only arrays and JSON values survive."""
    if isinstance(state, dict):
        return {key: stored(value) for key, value in state.items()}
    return state.copy() if isinstance(state, np.ndarray) else json.loads(json.dumps(state))


def hashes(envs):
    """Without the flags that say which objects were refilled, and which replaced."""
    carried = envs.state_dict()["carried"]
    return {(key, path): entry[::2] for key in carried for path, entry in json.loads(carried[key]).items()}


@pytest.fixture
def assert_resumes(advance, snapshot):
    def check(envs, copy, rounds=20):
        with copy:
            assert copy.load_state_dict(stored(envs.state_dict())), copy.inexact_reason
            assert (snapshot(copy), copy.steps, copy.fingerprint) == (snapshot(envs), envs.steps, envs.fingerprint)
            assert advance(copy, rounds) == advance(envs, rounds)
            np.testing.assert_equal(*(each.state_dict() | {"carried": hashes(each)} for each in (copy, envs)))

    return check


@pytest.mark.parametrize(
    ("env", "rounds"),
    [
        ("CartPole-v1", 1100),
        ("Pendulum-v1", 230),
        ("Taxi-v4", 230),
        ("Hopper-v5", 70),
        ("Ant-v5", 20),
        ("LunarLander-v3", 250),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", 40),
        (lambda: gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"), 50),
    ],
)
def test_real_environments_resume_to_the_bit(advance, assert_resumes, env, rounds):
    with opened(env, count=2) as envs:
        envs.reset()
        advance(envs, rounds)
        assert_resumes(envs, opened(env, count=2))


def test_bipedal_walker_resumes_although_its_world_outlives_a_reset(advance, assert_resumes):
    source = EnvFactory("BipedalWalker-v3", {"max_episode_steps": 70})
    with open_envs(source, EnvOptions(), count=4, seed=0) as envs:
        envs.reset()
        advance(envs, 190)
        assert_resumes(envs, open_envs(source, EnvOptions(), count=4, seed=0))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.long(but_first=True)
def test_a_run_with_calls_and_masks_resumes_from_any_moment(walk, advance, assert_resumes, mode):
    env = walk if mode is None else lambda: SyncVectorEnv([walk] * 3, autoreset_mode=mode)
    with opened(env) as envs:
        envs.call("set_level", np.float32([0.1, 0.2]))
        envs.reset()
        for moment in range(25):
            assert_resumes(envs, opened(env), rounds=1)
            if moment % 3 == 0:
                envs.call("raise_level", by=np.float32(0.1))


def test_a_call_between_an_ending_and_its_restart_keeps_its_place(walk, advance, assert_resumes):
    with opened(lambda: walk(masks=None, length=2)) as envs:
        envs.reset()
        advance(envs, 1)
        envs.step({"move": np.zeros(3, np.int64), "push": np.zeros((3, 2), np.float32)})
        envs.call("raise_level", by=1)
        assert envs.restart()
        envs.call("raise_level", by=2)
        assert_resumes(envs, opened(lambda: walk(masks=None, length=2)))


def test_a_native_vector_environment_resumes_while_a_slot_waits_to_restart(advance, assert_resumes):
    def make():
        return gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point")

    with opened(make) as envs:
        envs.reset()
        while not envs.ended:
            advance(envs, 1)
        assert_resumes(envs, opened(make))


def test_the_number_of_workers_may_change(walk, advance, assert_resumes):
    with opened(walk, workers=2) as envs:
        envs.reset()
        envs.call("raise_level", by=1)
        advance(envs, 12)
        assert_resumes(envs, opened(walk))
        assert_resumes(envs, opened(walk, workers=1))


def test_arguments_come_back_as_they_were_given():
    log = resuming.ActionLog({"action": np.zeros(1)}, 1)
    args = (1, 1.0, True, None, "list", (1, [2]), {3: {"a": ()}}, np.float32(0.1), np.int8([[1, 2]]), float("inf"))
    log.add_call("method", args, {"key": ["dict", []]})
    assert repr(log.calls[0].unpack()) == repr((args, {"key": ["dict", []]}))


class Drifting(gymnasium.Env):
    """Never ends, and starts from `start`. `noise` ignores the seed, at resets or only at steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, start=0.0, noise=None):
        self.start, self.noise, self.seeds, self.note = start, noise, [], None

    def set_note(self, note):
        self.note = note

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.position = self.start + (self.noise == "reset") * np.random.default_rng().random()
        return [self.position], {}

    def step(self, action):
        self.position += action + (self.noise == "step") * np.random.default_rng().random()
        return [self.position], 0.0, False, False, {}


def resume_inexactly(envs, copy, reason):
    used = envs.call("seeds")[0]
    assert not copy.load_state_dict(stored(envs.state_dict()))
    assert reason in copy.inexact_reason
    assert copy.time_step.first.all()
    assert copy.steps == envs.steps
    assert copy.call("seeds")[0][-1] not in used


@pytest.mark.parametrize(("noise", "reason"), [("reset", "same way twice"), ("step", "another observation")])
def test_an_environment_that_does_not_replay_starts_anew_but_keeps_its_curriculum(advance, noise, reason):
    envs, copy = opened(lambda: Drifting(noise=noise)), opened(lambda: Drifting(noise=noise))
    envs.reset()
    advance(envs, 3)
    envs.call("set_note", "level 2")
    resume_inexactly(envs, copy, reason)
    assert copy.call("note") == ["level 2"] * 3
    assert (copy.fingerprint is None) == (noise == "reset")


def test_an_environment_that_refuses_a_logged_action_starts_anew(advance):
    class Refusing(Drifting):
        def step(self, action):
            raise ValueError("illegal")

    envs = opened(Drifting)
    envs.reset()
    advance(envs, 3)
    resume_inexactly(envs, opened(Refusing), "ValueError('illegal')")


def test_an_instance_is_never_replayed(advance):
    envs, instance = opened(Drifting()), Drifting()
    envs.reset()
    advance(envs, 5)
    envs.call("set_note", "moved")
    instance.step = None
    resume_inexactly(envs, opened(instance), "instance")
    assert instance.note is None


def test_the_action_log_is_bounded(monkeypatch, advance, assert_resumes):
    monkeypatch.setattr(resuming, "MAX_ROUNDS", 10)
    envs = opened(Drifting)
    envs.reset()
    advance(envs, 10)
    assert_resumes(envs, opened(Drifting), rounds=45)
    assert envs.state_dict()["journal"]["actions"].nbytes == 10 * 3 * 8
    resume_inexactly(envs, opened(Drifting), "too long to replay")
    envs.reset()
    assert_resumes(envs, opened(Drifting), rounds=1)


def test_the_call_log_is_bounded_and_keeps_each_methods_latest(monkeypatch):
    monkeypatch.setattr(resuming, "MAX_CALL_BYTES", 20_000)
    envs, copy = opened(Drifting), opened(Drifting)
    envs.reset()
    for note in range(2000):
        envs.call("set_note", note)
    assert envs.state_dict()["journal"]["calls"].nbytes < 25_000
    resume_inexactly(envs, copy, "outgrew")
    assert copy.call("note") == [1999] * 3


@pytest.mark.parametrize(
    ("call", "reason"), [(("set_note", object()), "type object"), (("__setattr__", "note", 1), "private method")]
)
def test_a_call_that_cannot_be_stored_makes_the_resume_inexact(call, reason):
    envs = opened(Drifting)
    envs.reset()
    envs.call(*call)
    resume_inexactly(envs, opened(Drifting), reason)


def test_the_fingerprint_shows_other_data_behind_the_environment():
    envs, other = opened(Drifting), opened(lambda: Drifting(start=1.0))
    envs.reset()
    other.load_state_dict(envs.state_dict())
    assert envs.fingerprint == opened(Drifting).fingerprint
    assert other.fingerprint not in (None, envs.fingerprint)


def test_state_that_shows_only_in_earlier_rewards_makes_the_resume_inexact(advance):
    class Tiring(Drifting):
        def step(self, action):
            reward, self.note = self.note or 0.0, None
            return super().step(action)[0], reward, False, False, {}

    def used():
        (env := Tiring()).note = 1.0
        return env

    envs = opened(used)
    envs.reset()
    advance(envs, 3)
    resume_inexactly(envs, opened(Tiring), "another observation or reward")


def test_a_checkpoint_cannot_have_a_method_of_gymnasiums_called():
    envs, copy = opened(Drifting), opened(Drifting)
    envs.reset()
    state = envs.state_dict()
    calls = [[0, "set_wrapper_attr", tag_as_text((("note", "changed"), {}))]]
    state["journal"]["calls"] = np.frombuffer(json.dumps(calls).encode(), np.uint8)
    copy.load_state_dict(state)
    assert copy.call("note") == [None] * 3


def test_masks_are_read_from_an_attribute():
    class Masked(Drifting):
        action_masks = np.array([True, False])

        def step(self, action):
            self.action_masks = ~self.action_masks
            return super().step(action)

    envs = opened(Masked, count=1)
    envs.reset()
    assert envs.time_step.mask.tolist() == [[True, False]]
    envs.step(dict.fromkeys([part.name for part in envs.codec.spaces.parts], 0))
    assert envs.time_step.mask.tolist() == [[False, True]]


def test_another_count_is_refused():
    with pytest.raises(RunError, match="had 3 parallel environments"):
        opened(Drifting, count=2).load_state_dict(opened(Drifting).state_dict())
