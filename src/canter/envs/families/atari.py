"""Atari games under the standard protocol (Mnih et al. 2015; Machado et al. 2018), on ALE's native vector engine."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from canter.core.arrays import Array
from canter.core.errors import SettingError
from canter.envs.codec.codec import Codec
from canter.envs.codec.masks import refuse_mask_name
from canter.envs.families import require_flags, require_integers, require_probabilities
from canter.envs.options import EnvOptions
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.stepper import EnvInfo, Seeds, Stepper, allocate

_FRAMES_PER_SECOND = 60
_SCREEN_HEIGHT, _SCREEN_WIDTH = 210, 160
_UNSEEDED = -1


def specs() -> dict[str, EnvSpec]:
    """ALE's ids, less those that skip a random number of frames. Each keeps its game and its sticky actions."""
    return {
        spec.id: EnvSpec(
            spec.id,
            f"{__name__}:AtariGame",
            kwargs={key: spec.kwargs[key] for key in ("game", "repeat_action_probability")},
        )
        for spec in gymnasium.registry.values()
        if spec.entry_point == "ale_py.env:AtariEnv" and isinstance(spec.kwargs.get("frameskip"), int)
    }


@dataclass(frozen=True)
class Rules:
    """What `env_kwargs` may set."""

    game: str
    repeat_action_probability: float = 0.0  # That a frame keeps the action of the frame before.
    frameskip: int = 4  # The observation is the maximum of the last two.
    noop_max: int = 30  # A game starts after a random number of idle frames, fewer than this.
    screen_size: int = 84
    max_num_frames_per_episode: int = 108_000  # A longer game is truncated.
    full_action_space: bool = False  # All 18 actions, and not only the game's own.
    terminal_on_life_loss: bool = True  # For the learner alone: the game, the frame stack and the memory go on.
    press_fire: bool = True  # In place of the agent's first action of each life, in evaluations too.

    def __post_init__(self) -> None:
        if self.game not in roms.get_all_rom_ids():
            raise SettingError(
                f"env_kwargs has game={self.game!r}, for which there is no ROM: choose a game by its id."
            )
        # The engine does not check these, and may crash on them.
        require_integers(1, 60, frameskip=self.frameskip)
        require_integers(0, 1_000, noop_max=self.noop_max)
        require_integers(8, _SCREEN_WIDTH, screen_size=self.screen_size)
        require_integers(1, 2**31 - 1, max_num_frames_per_episode=self.max_num_frames_per_episode)
        require_probabilities(repeat_action_probability=self.repeat_action_probability)
        require_flags(
            full_action_space=self.full_action_space,
            terminal_on_life_loss=self.terminal_on_life_loss,
            press_fire=self.press_fire,
        )


class Consoles:
    """Several copies of a game. The engine skips, pools and shrinks frames; lives and FIRE are handled here.

    The engine's own options do not serve: they restart the game at a lost life, and press FIRE only at its start.
    """

    def __init__(self, rules: Rules, count: int, threads: int = 1, *, colour: bool = False) -> None:
        self._rules = rules
        self._engine = AtariVectorEnv(
            rules.game,
            count,
            num_threads=threads,
            repeat_action_probability=rules.repeat_action_probability,
            frameskip=rules.frameskip,
            maxpool=rules.frameskip > 1,
            noop_max=rules.noop_max,
            max_num_frames_per_episode=rules.max_num_frames_per_episode,
            full_action_space=rules.full_action_space,
            grayscale=not colour,
            img_height=_SCREEN_HEIGHT if colour else rules.screen_size,
            img_width=_SCREEN_WIDTH if colour else rules.screen_size,
            stack_num=1,
            reward_clipping=False,
            use_fire_reset=False,
        )
        self.observation_space = spaces.Box(0, 255, (rules.screen_size, rules.screen_size), np.uint8)
        self.action_space = self._engine.single_action_space
        actions = self._engine.ale.get_action_set()
        self._fire = actions.index(Action.FIRE) if rules.press_fire and Action.FIRE in actions else None
        # Sticky actions swallow one press in 256, and a greedy policy would then wait for ever.
        self._presses = 2 if rules.repeat_action_probability else 1
        self._presses_due = [0] * count
        self.lives = [0] * count

    def reset(self, seeds: Mapping[int, int | None]) -> Array:
        """Starts new games in these copies, and returns every copy's frame. Seeding reloads the ROM, which is slow."""
        chosen = sorted(seeds)
        frames, info = self._engine.reset(
            seed=np.array([_UNSEEDED if seeds[index] is None else seeds[index] for index in chosen]),
            options={"reset_mask": np.isin(np.arange(len(self.lives)), chosen)},
        )
        for index in chosen:
            self.lives[index], self._presses_due[index] = int(info["lives"][index]), self._presses
        return np.asarray(frames)[:, 0]

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, list[int]]:
        """Frames, raw rewards, game over, out of time, and the copies whose lost life counts as a termination."""
        if self._fire is not None and any(self._presses_due):
            actions = np.where(self._presses_due, self._fire, actions)
            self._presses_due = [max(0, due - 1) for due in self._presses_due]
        frames, rewards, over, out_of_time, info = self._engine.step(actions)
        before, self.lives = self.lives, info["lives"].tolist()
        # Some games show no lives for a few frames before they are over.
        lost = [index for index, lives in enumerate(self.lives) if 0 < lives < before[index]]
        for index in lost:
            self._presses_due[index] = self._presses
        return frames[:, 0], rewards, over, out_of_time, lost if self._rules.terminal_on_life_loss else []

    def close(self) -> None:
        """The engine has no such method: its threads end when it is collected. One that is left is reported at exit."""
        vars(self).pop("_engine", None)


class AtariGame(gymnasium.Env[Array, int]):
    """One copy as an ordinary environment, in which an episode is a whole game."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    keywords_of = Rules  # What `env_kwargs` is checked against.

    def __init__(self, render_mode: str | None = None, **rules: Any) -> None:
        self.render_mode = render_mode
        chosen = Rules(**rules)
        self.metadata = self.metadata | {"render_fps": _FRAMES_PER_SECOND / chosen.frameskip}
        self.max_episode_steps = -(-chosen.max_num_frames_per_episode // chosen.frameskip)
        self._console = Consoles(chosen, 1)
        # The engine shows only what it observes, so a second console plays along in colour.
        self._colour_console = Consoles(chosen, 1, colour=True) if render_mode else None
        self._screen: Array | None = None
        self._life_lost = False
        self.observation_space, self.action_space = self._console.observation_space, self._console.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        if seed is None and self._np_random is None:  # Both consoles need the same one.
            seed = int(self.np_random.integers(2**31))
        super().reset(seed=seed)
        seeds = {0: None if seed is None else seed % 2**31}
        if self._colour_console:
            self._screen = self._colour_console.reset(seeds)[0]
        self._life_lost = False
        return self._console.reset(seeds)[0], {"lives": self._console.lives[0]}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        actions = np.array([action], np.int64)
        if self._colour_console:
            self._screen = self._colour_console.step(actions)[0][0]
        frames, rewards, over, out_of_time, lost = self._console.step(actions)
        self._life_lost |= bool(lost)
        return frames[0], float(rewards[0]), bool(over[0]), bool(out_of_time[0]), {"lives": self._console.lives[0]}

    def render(self) -> Any:
        return self._screen

    def take_soft_termination(self) -> bool:
        """Whether a life was lost since this was last asked, however many steps a wrapper has made of one."""
        lost, self._life_lost = self._life_lost, False
        return lost

    def close(self) -> None:
        for console in filter(None, (self._console, self._colour_console)):
            console.close()


class AtariStepper(Stepper):
    """Gives the same time steps as `AtariGame`s that are stepped one by one."""

    def __init__(self, rules: Mapping[str, Any], options: EnvOptions, seeds: Seeds, threads: int) -> None:
        refuse_mask_name(options.mask_name, "an Atari game has no masks. Add them with `wrappers`, or leave it out.")
        self.count = len(seeds)
        self.episode_infos = {}
        self._consoles = consoles = Consoles(Rules(**rules), self.count, min(threads, self.count))
        codec = Codec.from_spaces(consoles.observation_space, consoles.action_space, options, masked=False)
        self.env_info = EnvInfo(codec, {}, (), [])
        self.time_step, self.actions = allocate(self.env_info, self.count)
        (self._frames,), (self._choices,) = self.time_step.obs.values(), self.actions.values()
        self.reset(seeds, 0)

    def reset(self, seeds: Seeds, steps: int) -> None:
        chosen = list(seeds)
        self._frames[chosen] = self._consoles.reset(seeds)[chosen]
        self.time_step.mark_first(chosen)

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        time_step = self.time_step
        self._frames[:], time_step.reward[:], over, out_of_time, lost = self._consoles.step(self._choices)
        time_step.first[:] = False
        time_step.terminated[:] = over
        for index in lost:
            time_step.terminated[index] = True
        time_step.truncated[:] = out_of_time & ~time_step.terminated
        ended: list[int] = (over | out_of_time).nonzero()[0].tolist()
        self.episode_infos.update((index, self.latest_info(index)) for index in ended)
        return ended

    def latest_info(self, index: int) -> EpisodeInfo:
        return EpisodeInfo(whole={"lives": self._consoles.lives[index]} if self.keeps_whole_info else None)

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        raise SettingError(f"An Atari game has no method {name!r}. Give it one with a wrapper, in `wrappers`.")

    def close(self) -> None:
        self._consoles.close()
