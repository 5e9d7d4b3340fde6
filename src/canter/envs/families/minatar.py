"""MinAtar's five small games (Young and Tian 2019)."""

import functools
import importlib.util
import runpy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.envs.families import require_flags, require_probabilities

_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
_ALL_ACTIONS = range(6)
# The background, then a colour for each channel.
_COLOURS = np.frombuffer(
    bytes.fromhex("101018 4c9be8 ffffff 7a7a8c e8624c f2c14e 5fc480 b57edc 4cd5d0 f28fb8 a5794f"), np.uint8
).reshape(-1, 3)


def specs() -> dict[str, EnvSpec]:
    """MinAtar's own ids: version 0 has all six actions, and version 1 those that the game uses."""
    found = [
        EnvSpec(
            f"MinAtar/{game.title().replace('_', '')}-v{version}",
            f"{__name__}:MinAtarGame",
            kwargs={"game": game, "use_minimal_action_set": bool(version)},
        )
        for game in _GAMES
        for version in (0, 1)
    ]
    return {spec.id: spec for spec in found}


@functools.cache
def _game_class(game: str) -> Any:
    """Runs the game's file alone: importing its package would spend seconds on seaborn and pyplot."""
    package: Any = importlib.util.find_spec("minatar")
    return runpy.run_path(str(Path(package.origin).with_name("environments") / f"{game}.py"))["Env"]


class MinAtarGame(gymnasium.Env[Array, Any]):
    """Unlike MinAtar's own wrapper, it does not let a sticky action outlive its episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        game: str,
        use_minimal_action_set: bool = True,
        sticky_action_prob: float = 0.1,
        difficulty_ramping: bool = True,
        render_mode: str | None = None,
    ) -> None:
        if game not in _GAMES:
            raise SettingError(f"env_kwargs has game={game!r}: choose one of {', '.join(_GAMES)}.")
        require_probabilities(sticky_action_prob=sticky_action_prob)
        require_flags(use_minimal_action_set=use_minimal_action_set, difficulty_ramping=difficulty_ramping)
        self.render_mode = render_mode
        self._game = _game_class(game)(ramping=difficulty_ramping)
        # Wrappers draw from np_random. Sharing the game's bits seeds both at once.
        bits = np.random.MT19937()
        self._game.random, self.np_random = np.random.RandomState(bits), np.random.Generator(bits)
        self._moves = self._game.minimal_action_set() if use_minimal_action_set else _ALL_ACTIONS
        self._stickiness = sticky_action_prob
        self._move = 0
        self.observation_space = spaces.Box(0, 1, tuple(self._game.state_shape()), np.bool_)
        self.action_space = spaces.Discrete(len(self._moves))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        if seed is not None:
            self._game.random.seed(seed % 2**32)  # Several times faster than a new generator, and episodes are short.
        self._move = 0
        self._game.reset()
        return self._game.state(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        game = self._game
        if game.random.random() >= self._stickiness:
            self._move = self._moves[action]
        reward, over = game.act(self._move)
        return game.state(), float(reward), bool(over), False, {}

    def render(self) -> Any:
        return picture_of(self._game.state())


def picture_of(cells: Array) -> Array:
    """A pixel for each cell, in the colour of its last channel."""
    return np.asarray(_COLOURS[(cells * np.arange(1, cells.shape[-1] + 1)).max(-1)])
