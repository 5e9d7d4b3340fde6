import os
import sys

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import canter
from canter.cli import main
from canter.core.errors import CanterError, EnvError, SettingError
from canter.envs.families.graphics import headless_backend

needs_opengl = pytest.mark.skipif(not headless_backend(), reason="There is neither EGL nor OSMesa to draw with.")
pytestmark = pytest.mark.filterwarnings("ignore:An episode had not ended", "ignore:All 2 episodes")


class Blind(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, self.time == 3, False, {}


class Lamp(Blind):
    """Turns redder at each step. Its frames have odd sides."""

    metadata = {"render_fps": 10}  # noqa: RUF012

    def __init__(self, draw=lambda time: np.full((301, 403, 3), (80 * time, 0, 0), np.uint8)):
        self.draw = draw

    def render(self):
        return self.draw(self.time) if self.render_mode == "rgb_array" else None


def idle(obs):
    return 0


def read(path):
    if path.suffix == ".mp4":
        with av.open(path) as video:
            return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    return [np.array(Image.open(file)) for file in sorted(path.iterdir())]


class Pacing(Lamp):
    """Goes back and forth between two pictures, with no time limit."""

    def step(self, action):
        self.time += 1
        return 0, 1.0, self.time == 12, False, {}


@pytest.mark.parametrize(
    ("given", "frames"),
    [({}, 2 + 4), ({"max_steps": 50}, 13), ({"wrappers": [lambda env: gymnasium.wrappers.TimeLimit(env, 50)]}, 13)],
)
def test_a_film_without_a_limit_leaves_out_what_only_repeats_itself(given, frames, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr("canter.evaluation.recording._MOST_REPEATS", 4)
    env = {"draw": lambda time: np.full((4, 4, 3), time % 2, np.uint8)}
    result = canter.record(idle, Pacing, tmp_path / "frames", episodes=2, env_kwargs=env, **given)
    assert (result.returns.tolist(), len(read(tmp_path / "frames"))) == ([12, 12], 2 * frames)
    assert any("nothing new for 4 steps" in str(each.message) for each in recwarn) == (not given)


@pytest.mark.parametrize("name", ["lamp.mp4", "lamp.gif", "frames"])
def test_every_frame_of_every_episode_is_written_in_order(name, tmp_path):
    result = canter.record(idle, Lamp, tmp_path / "new" / name, episodes=2)
    frames = read(tmp_path / "new" / name)
    assert result.returns.tolist() == [3, 3]
    np.testing.assert_allclose([frame[-1, -1] for frame in frames], [(80 * t, 0, 0) for t in range(4)] * 2, atol=4)
    assert frames[0].shape == ((302, 404, 3) if name == "lamp.mp4" else (301, 403, 3))
    assert os.listdir(tmp_path / "new") == [name]


def test_the_rate_is_the_environments_unless_given(tmp_path):
    canter.record(idle, Lamp, tmp_path / "a.gif")
    canter.record(idle, Lamp, tmp_path / "a.mp4", fps=12.5)
    with Image.open(tmp_path / "a.gif") as gif, av.open(tmp_path / "a.mp4") as video:
        assert (gif.info["duration"], video.streams.video[0].average_rate) == (100, 12.5)


def test_a_pattern_numbers_the_frames_and_old_ones_are_kept(tmp_path):
    canter.record(idle, Lamp, tmp_path / "at_%02d.png")
    assert sorted(os.listdir(tmp_path)) == [f"at_0{number}.png" for number in range(4)]
    with pytest.raises(SettingError, match="already holds frames"):
        canter.record(idle, Lamp, tmp_path / "at_%02d.png")


def test_tiny_grey_float_frames_are_scaled_up(tmp_path):
    canter.record(idle, Lamp, tmp_path, env_kwargs={"draw": lambda time: np.eye(10) * 0.2})
    np.testing.assert_array_equal(read(tmp_path)[0], np.kron(np.eye(10), np.full((40, 40), 51))[..., None].repeat(3, 2))


def test_a_vector_environment_shows_its_first_slot(tmp_path):
    canter.record(
        idle,
        lambda render_mode=None: gymnasium.make_vec("CartPole-v1", 2, "sync", render_mode=render_mode),
        tmp_path,
        max_steps=1,
    )
    assert [frame.shape for frame in read(tmp_path)] == [(400, 600, 3)] * 2


@pytest.mark.parametrize("name", ["old.mp4", "old.gif", "%d.png"])
def test_a_failure_midway_leaves_what_was_there(name, tmp_path):
    (tmp_path / name).write_text("before")
    with pytest.raises(EnvError, match="keep to one size"):
        canter.record(idle, Lamp, tmp_path / name, env_kwargs={"draw": lambda time: np.zeros((8 + time // 2, 8))})
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "before"}


class Textual(Blind):
    def __init__(self, render_mode=None):
        assert render_mode in (None, "ansi")


class OldFashioned(Blind):
    def render(self, mode):
        pass


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Blind, "Blind cannot render: it has no render"),
        (Lamp(), "Lamp cannot render: its render.. returned None"),
        (Textual, "Textual cannot render: it refuses the mode"),
        (OldFashioned, "OldFashioned cannot render: .*'mode'"),
    ],
)
def test_an_environment_that_cannot_render_is_refused(env, reason, tmp_path):
    with pytest.raises(EnvError, match=f"{reason}.*rgb_array.*--csv"):
        canter.record(idle, env, tmp_path / "a.mp4")
    assert not os.listdir(tmp_path)


def test_a_render_that_draws_random_numbers_changes_no_episode(tmp_path):
    class Flickering(Blind):
        def step(self, action):
            return 0, np.random.random(), True, False, {}

        def render(self):
            return np.random.random((8, 8))

    filmed = canter.record(idle, Flickering, tmp_path / "a.gif")
    assert filmed.mean == canter.evaluate(idle, Flickering, episodes=1).mean


def test_formats_that_cannot_be_written_are_refused(tmp_path, monkeypatch):
    for name in ("a.avi", "a.png"):
        with pytest.raises(SettingError, match=r"ends in \.mp4 or \.gif"):
            canter.record(idle, Lamp, tmp_path / name)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(CanterError, match=r"canter\[video\]"):
        canter.record(idle, Lamp, tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("env_id", "action", "shape"),
    [
        ("CartPole-v1", 0, (400, 600)),
        ("LunarLander-v3", 2, (400, 600)),
        ("Taxi-v4", 0, (456, 536)),
        ("MinAtar/Breakout-v1", 0, (400, 400)),
        ("ALE/Breakout-v5", 2, (420, 320)),
        pytest.param("InvertedPendulum-v5", np.ones(1), (480, 480), marks=needs_opengl),
        pytest.param("dm_control/cartpole-swingup-v0", np.ones(1), (360, 480), marks=needs_opengl),
    ],
)
def test_each_family_is_filmed_without_a_display(env_id, action, shape, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    before = dict(os.environ)
    canter.record(lambda obs: action, env_id, tmp_path, max_steps=2)
    first, _, last = read(tmp_path)
    assert first.shape == (*shape, 3)
    assert (first != last).any()
    assert {name: os.environ.get(name) for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "SDL_VIDEODRIVER")} == {
        name: before.get(name) for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "SDL_VIDEODRIVER")
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("recording") / "run"
    settings = {"num_envs": 1, "rollout_steps": 16, "batch_size": 16, "hidden": (4,), "threads": 1, "compile": "off"}
    return canter.train("ppo", "CartPole-v1", steps=16, out=out, eval_episodes=1, progress=False, **settings).path


def test_the_command_films_the_episodes_that_eval_scores(run, tmp_path, capsys):
    assert main(["record", str(run), "--max-steps", "3"]) == 0
    assert len(read(run / "video.mp4")) == 4
    assert "video.mp4" in capsys.readouterr().out
    assert main(["record", str(run), "--best", str(tmp_path / "best.mp4"), "--seed", "4"]) == 0
    (length,) = canter.evaluate(canter.load(run, best=True), "CartPole-v1", episodes=1, seed=4).lengths
    assert len(read(tmp_path / "best.mp4")) == length + 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can be without a display.")
def test_eval_draws_in_a_window_or_says_that_there_is_none(run, monkeypatch, capsys):
    import pygame

    words = ["eval", str(run), "--render", "--episodes", "1", "--max-steps", "3"]
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert main(words) == 1
    assert "no display" in capsys.readouterr().err

    shown = []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
    )
    assert main(words) == 0
    assert [picture.shape for picture in shown] == [(600, 400, 3)] * 4
    assert (shown[0] != shown[-1]).any()
