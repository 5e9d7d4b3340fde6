"""Plays a policy for people to watch: in an MP4, a GIF, numbered PNG files or a window."""

import functools
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import VectorEnv
from PIL import GifImagePlugin, Image

from canter.core.arrays import Array
from canter.core.errors import CanterError, EnvError, SettingError, missing_extra, warn
from canter.core.seeds import GlobalGenerators
from canter.envs.factory import AnyEnv, EnvFactory, opened
from canter.envs.families.graphics import has_display, no_opengl, offscreen
from canter.envs.stepping.first_slot import FirstSlot
from canter.envs.teams.team import Team
from canter.envs.wrappers import time_limit_of
from canter.evaluation.episodes import MAX_EPISODE_STEPS, Players
from canter.evaluation.evaluate import Evaluation, evaluate_on, whole_number
from canter.evaluation.seating import check_against_training, options_of
from canter.runs.files import TEMPORARY_PREFIX, replacing, write_error

Show: TypeAlias = Callable[[Array], None]  # Takes a frame [height, width, 3] of uint8.
Screen: TypeAlias = Callable[[float], AbstractContextManager[Show]]  # Is opened with the frames per second.

_NUMBER = re.compile(r"%(0[1-9])?d")
_SHORTEST_GIF_MILLISECONDS = 20  # Browsers stretch shorter frames to 100.
_USUAL_FPS = 30
_MOST_REPEATS = 300  # Frames in a row that were all shown before. Without a time limit, the policy is then stuck.
_LEAST_SIDE = 400  # A smaller frame is enlarged by a whole factor, until its longer side has this many pixels.
_REMEDY = (
    "Give it a render_mode argument, and a render() that returns an array [height, width, 3] of uint8 "
    'when that is "rgb_array". An instance must have been built with that mode. If there is nothing to draw, read '
    "the episodes as a table instead: `canter eval RUN --csv steps.csv`, or canter.evaluate(..., table=True)."
)


def record(
    policy: Players,
    env: Any,
    path: str | Path,
    *,
    episodes: int = 1,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
    fps: float | None = None,
) -> Evaluation:
    """Films the episodes that `evaluate` would play, and returns their scores. It needs no display.

    `path` ends in .mp4 or .gif; for PNG frames it is a folder, or a pattern such as "frames/%04d.png".
    `fps` is by default the environment's own rate. In a notebook, the result shows the film.
    """
    if fps is not None and not (isinstance(fps, int | float) and 0.1 <= fps <= 1_000):
        raise SettingError(f"fps={fps!r} is not a frame rate: give a number from 0.1 to 1,000.")
    given: dict[str, Any] = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "fps": fps}
    target = _target(Path(path).expanduser())
    result = play_on(_file_screen(target), policy, env, env_kwargs=env_kwargs, wrappers=wrappers, **given)
    return replace(result, recording=target.absolute())


def play_on(
    screen: Screen,
    policy: Players,
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Iterable[Any] | None,
    episodes: int,
    seed: int,
    max_steps: int,
    fps: float | None = None,
    table: bool = False,
) -> Evaluation:
    source = EnvFactory(env, env_kwargs, wrappers or ())
    with offscreen(), _opened_to_render(source, whole_number("seed", seed)) as made:
        check_against_training(policy, source, made, env_kwargs=env_kwargs, wrappers=wrappers)
        is_limited = max_steps != MAX_EPISODE_STEPS or bool(time_limit_of(made))
        with screen(fps or made.metadata.get("render_fps") or _USUAL_FPS) as show:
            filmed = _filmed(made, _Camera(made, source, show).shoot, policy, is_limited)
            return evaluate_on(policy, filmed, episodes=episodes, seed=seed, max_steps=max_steps, table=table)


@contextmanager
def _opened_to_render(source: EnvFactory, seed: int) -> Iterator[AnyEnv]:
    with ExitStack() as stack:
        try:
            env = stack.enter_context(opened(source, render_mode="rgb_array", seed=seed))
        except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError) as error:
            with opened(source):  # Raises if the mode is not to blame.
                raise EnvError(
                    f"{source.name} cannot render: it refuses the mode rgb_array ({error!r}). {_REMEDY}"
                ) from error
        yield env


def _filmed(env: AnyEnv, shoot: Callable[[], Array], policy: Players, is_limited: bool) -> AnyEnv:
    """The environment, with `shoot` called after each reset and step."""
    if not isinstance(env, Team):
        single = FirstSlot(env, policy, options_of(policy)) if isinstance(env, VectorEnv) else env
        return _Filmed(single, shoot, is_limited)
    env.watch = shoot
    return env


class _Filmed(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], shoot: Callable[[], Array], is_limited: bool) -> None:
        super().__init__(env)
        self._shoot, self._is_limited = shoot, is_limited
        self._seen, self._repeats = set[int](), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed)
        self._seen, self._repeats = set(), 0
        self._film()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._repeats < _MOST_REPEATS:
            self._film()
        return result

    def _film(self) -> None:
        frame = self._shoot()
        if self._is_limited:
            return
        checksum = zlib.crc32(frame.tobytes())
        self._repeats = self._repeats + 1 if checksum in self._seen else 0
        self._seen.add(checksum)
        if self._repeats == _MOST_REPEATS:
            warn(
                f"An episode showed nothing new for {_MOST_REPEATS} steps and has no time limit, so the rest of it is "
                "played but not filmed. To film it all the same, give max_steps."
            )


class _Camera:
    """Shows what is rendered: in colour, at one size, and large enough to watch."""

    def __init__(self, env: AnyEnv, source: EnvFactory, show: Show) -> None:
        self._subject, self._show = env, show
        self._name, self._uses_opengl = source.name, source.family == "mujoco"
        self._generators = GlobalGenerators(0)  # What `render` draws must not change the episode.
        self._shape: tuple[int, ...] | None = None

    def shoot(self) -> Array:
        with self._generators:
            self._show(frame := self._frame())
        return frame

    def _frame(self) -> Array:
        frame = self._colours(self._render())
        self._shape = self._shape or frame.shape
        if frame.shape != self._shape:
            raise EnvError(f"{self._name} rendered a frame of {frame.shape} after {self._shape}: keep to one size.")
        factor = -(-_LEAST_SIDE // max(frame.shape[:2]))
        return frame.repeat(factor, 0).repeat(factor, 1)

    def _render(self) -> Any:
        try:
            rendered: Any = self._subject.render()
        except NotImplementedError:
            raise EnvError(f"{self._name} cannot render: it has no render() method. {_REMEDY}") from None
        except DependencyNotInstalled:
            raise missing_extra("video", f"Rendering {self._name}") from None
        except Exception as error:
            if self._uses_opengl:
                raise no_opengl(self._name, error) from error
            if isinstance(error, TypeError) and "render() missing" in str(error):  # The old Gym API's render(mode).
                raise EnvError(f"{self._name} cannot render: {error}. {_REMEDY}") from None
            raise
        return rendered[0] if isinstance(self._subject, VectorEnv) and isinstance(rendered, tuple | list) else rendered

    def _colours(self, rendered: Any) -> Array:
        is_array = isinstance(rendered, np.ndarray) and rendered.size and rendered.dtype.kind in "biuf"
        if not (is_array and rendered.ndim >= 2 and rendered.shape[2:] in ((), (1,), (3,), (4,))):
            found = f"an array of shape {rendered.shape}" if isinstance(rendered, np.ndarray) else f"{rendered!r:.60}"
            raise EnvError(f"{self._name} cannot render: its render() returned {found}. {_REMEDY}")
        frame: Array = np.atleast_3d(rendered)[..., :3]
        if frame.dtype.kind in "bf" and frame.max() <= 1:
            frame = np.rint(frame * 255.0)
        if frame.dtype != np.uint8:
            frame = frame.clip(0, 255).astype(np.uint8)
        return np.broadcast_to(frame, (*frame.shape[:2], 3))


def frame_name(pattern: str, number: int) -> str:
    return _NUMBER.sub(lambda field: field[0] % number, pattern, count=1)


def _target(path: Path) -> Path:
    """A folder stands for numbered frames in it."""
    return path / "%06d.png" if path.is_dir() or not (path.suffix or _NUMBER.search(path.name)) else path


def _file_screen(path: Path) -> Screen:
    """Chosen by the path's ending. Nothing appears under that path unless every frame was written."""
    suffix = path.suffix.lower()
    if suffix == ".png" and _NUMBER.search(path.name):
        return lambda fps: _pngs(path.parent, path.name)
    if suffix in (".mp4", ".gif"):
        return lambda fps: (_mp4 if suffix == ".mp4" else _gif)(path, fps)
    raise SettingError(
        f"A recording cannot be written to {path}. Give a name that ends in .mp4 or .gif, "
        "or for PNG frames a folder or a pattern such as frames/%04d.png."
    )


def window_screen(title: str) -> Screen:
    if not has_display():
        raise CanterError("There is no display to open a window on. Write a video with `canter record` instead.")
    return lambda fps: _window(title, fps)


@contextmanager
def _mp4(path: Path, fps: float) -> Iterator[Show]:
    try:
        import av
    except ImportError:
        raise missing_extra("video", "Writing an MP4, unlike a GIF or PNG frames,") from None

    _make_folder(path.parent)
    with replacing(path) as temporary, temporary.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1_000))
        stream.pix_fmt = "yuv420p"  # What every player reads. It needs even sides.

        def show(frame: Array) -> None:
            frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

        yield show
        container.mux(stream.encode(None))


@contextmanager
def _gif(path: Path, fps: float) -> Iterator[Show]:
    """Pillow's `save` would hold every frame until the end."""
    milliseconds = max(_SHORTEST_GIF_MILLISECONDS, round(1_000 / fps, -1))
    _make_folder(path.parent)
    with replacing(path) as temporary, temporary.open("wb") as file:

        def show(frame: Array) -> None:
            image = Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
            if not file.tell():
                file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
            file.writelines(GifImagePlugin.getdata(image, duration=milliseconds, include_color_table=True))

        yield show
        file.write(b";")


@contextmanager
def _pngs(folder: Path, pattern: str) -> Iterator[Show]:
    name = functools.partial(frame_name, pattern)
    if (folder / name(0)).exists():
        raise SettingError(f"{folder} already holds frames, which would be mixed with these. Choose another folder.")
    _make_folder(folder)
    numbers = count()
    try:
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=folder) as staging:
            yield lambda frame: Image.fromarray(frame).save(Path(staging, name(next(numbers))))
            for file in Path(staging).iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise write_error(folder, error) from error


@contextmanager
def _window(title: str, fps: float) -> Iterator[Show]:
    """Closing it ends the program as Ctrl-C would."""
    try:
        import pygame
    except ImportError:
        raise missing_extra("video", "A window") from None
    try:
        pygame.display.init()
    except pygame.error as error:
        raise CanterError(f"No window could be opened: {error}. Write a video with `canter record` instead.") from None
    pygame.display.set_caption(title)
    due = 0.0

    def show(frame: Array) -> None:
        nonlocal due
        picture: Any = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        (pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())).blit(picture, (0, 0))
        time.sleep(max(0.0, due - time.monotonic()))
        due = time.monotonic() + 1 / fps
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt

    try:
        yield show
    finally:
        pygame.display.quit()


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
