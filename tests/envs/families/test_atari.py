import dataclasses
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from canter.core.errors import SettingError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import open_envs
from canter.evaluation.episodes import play

BREAKOUT, STICKY_BREAKOUT = "BreakoutNoFrameskip-v4", "ALE/Breakout-v5"
NOOP = {"action": np.zeros(1, np.int64)}


def short_games(**extra):
    """Games of about 45 steps, so that a life is lost in each and a seed lasts for two."""
    source = EnvFactory(STICKY_BREAKOUT, {"max_num_frames_per_episode": 190, "screen_size": 32}, **extra)
    source._family = dataclasses.replace(source._family, reseed_every_steps=60)
    return source


def idle_through_a_game(source):
    """The steps that were marked as terminations."""
    with open_envs(source, EnvOptions(), count=1, seed=0) as envs:
        envs.reset()
        terminations = []
        while not envs.ended and envs.steps < 400:
            envs.step(NOOP)
            assert not envs.time_step.first[0]
            terminations += [envs.steps] * bool(envs.time_step.terminated[0])
        return terminations, envs.ended


def test_ids_bring_their_protocol():
    plain, sticky = EnvFactory(BREAKOUT), EnvFactory(STICKY_BREAKOUT)
    assert plain.family == sticky.family == "atari"
    assert plain.protocol_settings == {"frame_stack": 4, "clip_reward": True, "normalize_reward": False}
    assert [each.maker.kwargs["repeat_action_probability"] for each in (plain, sticky)] == [0, 0.25]


def test_each_lost_life_terminates_and_only_the_last_ends_the_episode():
    terminations, ended = idle_through_a_game(EnvFactory(BREAKOUT))
    assert (len(terminations), ended) == (5, [0])
    assert idle_through_a_game(EnvFactory(BREAKOUT, {"terminal_on_life_loss": False})) == (terminations[-1:], [0])


def test_without_fire_an_idle_player_never_gets_a_ball():
    assert idle_through_a_game(EnvFactory(BREAKOUT, {"press_fire": False})) == ([], [])


def test_evaluation_plays_whole_games_of_single_frames():
    env, steps = EnvFactory(STICKY_BREAKOUT).make(), []
    (episode,) = play(env, lambda obs: 0, episodes=1, seed=0, max_steps=1_000, on_step=steps.append)
    assert not episode.capped
    assert list(dict.fromkeys(step.info["lives"] for step in steps)) == [5, 4, 3, 2, 1, 0]
    assert env.observation_space == gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    assert all(step.next_obs in env.observation_space for step in steps)


def test_rewards_are_raw():
    with open_envs(EnvFactory("MsPacmanNoFrameskip-v4"), EnvOptions(), count=1, seed=0) as envs:
        envs.reset()
        while not envs.time_step.reward[0] and envs.steps < 200:
            envs.step(NOOP)
        assert envs.time_step.reward[0] == 10  # A dot.


@pytest.mark.long
def test_the_engine_and_wrapped_single_games_agree_and_resume_each_other(advance):
    with open_envs(short_games(), EnvOptions(), count=2, seed=3, threads=2) as native:
        native.reset()
        before = advance(native, 150)
        state = native.state_dict()
        after = advance(native, 45)
    steps = before[::2]
    assert sum(len(step["ended"]) for step in steps) >= 6
    assert state["episodes"] == [1, 1]  # Most games were not seeded.
    assert any(sum(step["terminated"]) > len(step["ended"]) for step in steps)

    with open_envs(short_games(wrappers=[gymnasium.Wrapper]), EnvOptions(), count=2, seed=3) as wrapped:
        wrapped.reset()
        assert advance(wrapped, 100) == before[:200]
    for workers in (0, 1):
        with open_envs(short_games(), EnvOptions(), count=2, seed=3, workers=workers) as resumed:
            assert resumed.load_state_dict(state), resumed.inexact_reason
            assert advance(resumed, 45) == after


def test_the_colour_screen_shows_the_game_that_is_observed(monkeypatch):
    # The reset has no seed, but has to repeat: with some, the ball crosses the paddle's row.
    seeded = gymnasium.utils.seeding.np_random
    monkeypatch.setattr("gymnasium.utils.seeding.np_random", lambda seed=0: seeded(seed))
    env = EnvFactory(STICKY_BREAKOUT, {"screen_size": 160}).make(render_mode="rgb_array")
    env.reset()
    paddles = []
    for action in np.repeat([2, 3, 2, 3], 6):
        obs, *_ = env.step(action)
        screen = env.render()
        assert (screen.shape, screen.dtype) == ((210, 160, 3), np.uint8)
        paddles.append(int(obs[145, 9:151].astype(bool).argmax()))
        assert paddles[-1] == screen[191, 9:151].any(-1).argmax()
    assert len(set(paddles)) > 5
    assert (screen[..., 0] != screen[..., 2]).any()


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("ALE/Brekout-v5", {}, "Did you mean 'ALE/Breakout-v5'"),
        (BREAKOUT, {"noops_max": 3}, "Did you mean 'noop_max'"),
        (BREAKOUT, {"frameskip": 0}, "frameskip=0: give a whole number from 1"),
        (BREAKOUT, {"repeat_action_probability": 2}, "from 0 to 1"),
        (BREAKOUT, {"press_fire": "no"}, "true or false"),
        (BREAKOUT, {"game": "chess960"}, "no ROM"),
    ],
)
def test_mistakes_are_refused(env_id, kwargs, message):
    with pytest.raises(SettingError, match=message):
        EnvFactory(env_id, kwargs).make()


@pytest.mark.long
def test_a_command_leaves_no_console_for_the_emulator_to_report_as_leaked():
    flags = (
        "--steps 8 --num-envs 1 --hidden 8 --compile off --eval-episodes 1 --env-kwargs max_num_frames_per_episode=200"
    )
    command = [sys.executable, "-m", "canter", "train", "ppo", BREAKOUT, *flags.split()]
    assert "leaked" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
