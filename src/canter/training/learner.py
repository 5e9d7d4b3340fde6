"""Training inside a loop of the user's own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space

from canter.agents.agent import Agent
from canter.core.arrays import Array
from canter.core.console import deferring_ctrl_c
from canter.core.errors import EnvError, RunError, SettingError, warn
from canter.core.ranks import refuse_torchrun
from canter.envs.codec.observations import MASK_KEY
from canter.envs.contract import as_flag, is_mapping
from canter.policies.policy import Policy
from canter.runs.config import Config, resolve_config
from canter.runs.config_file import RECORD_TABLE, RunRecord, stored_config
from canter.runs.settings_file import read_settings_file
from canter.training.callbacks import Callback
from canter.training.resuming import warn_not_exact
from canter.training.session import Session
from canter.training.sources.collector import Collected, Ended
from canter.training.sources.simple import SimpleSource
from canter.training.sources.teams import AnyCollector
from canter.training.wrap_up import Run

_ONLY_VALUES = {"num_envs": 1, "env_kwargs": {}, "env_workers": 0, "asynchronous": False}


class Learner:
    """Learns from one stream of steps that you take: call `act`, take the step, and call `observe`.

    It takes the settings of `train`, and keeps and continues a run's folder in the same way. Use it in a `with`
    block, or call `close`. If your steps have action masks outside the observation, say `masks=True`.
    It leaves signals to your program, but holds a first Ctrl-C back until `act` or `observe` returns, so that leaving
    the block can save.
    """

    def __init__(
        self,
        algorithm: str | type[Agent],
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        config: str | Path | None = None,
        callbacks: Iterable[Callback] | None = (),
        **settings: Any,
    ) -> None:
        resolved = resolve_config(algorithm, None, {"num_envs": 1, **settings}, config, has_own_source=True)
        values = resolved.values() | {"env_workers": resolved.run.fixed_env_workers}
        for name, only_value in _ONLY_VALUES.items():
            if values[name] != only_value:
                raise SettingError(
                    f"{name} cannot apply to a Learner, which has one stream that you step. Leave it out."
                )
        if resolved.run.wrappers and resolved.run.eval_env is None:
            raise SettingError("wrappers apply only to a Learner's eval_env. Wrap the environment in your own loop.")
        masked = "masks" in settings or (config is not None and _sets_masks(config)) or _had_masks(resolved)
        self._stream = UserSource(resolved, observation_space, action_space, masked)
        refuse_torchrun("A Learner")
        self._session = Session(resolved, callbacks, lambda: self._stream)
        self._parts, self._clock = self._session.parts, self._session.clock
        self._closed = self._is_half_done = False
        self._resumed = self._clock.step > 0
        self.run: Run | None = None  # The result, once the run has finished or been stopped.
        if not self._clock.running:
            self._finish()

    @property
    def step(self) -> int:
        """How many steps it has learned from, those before an interruption included."""
        return self._clock.step

    @property
    def finished(self) -> bool:
        """From then on `act` gives the final policy's actions, and nothing is learned."""
        return self.run is not None

    @property
    def agent(self) -> Agent:
        """The agent that is learning."""
        self._parts.execution.lend()
        return self._parts.agent

    @property
    def policy(self) -> Policy:
        """The policy as it is now, or the final one once the run is closed."""
        self._parts.execution.lend()
        return self._parts.policy if self.run is None else self.run.policy

    @deferring_ctrl_c()
    def act(self, obs: Any, mask: Any = None) -> Any:
        """The action to take. An observation other than the last `next_obs` starts a new episode."""
        if self.run is not None:
            return self.run.policy(obs, mask)
        stream, collector = self._stream, self._parts.execution.collector
        self._refuse_unexpected(mask)
        continues = stream.in_episode and stream.is_at(obs)
        if continues and mask is not None and not stream.has_mask(mask):
            raise EnvError("act() got another mask than observe() did for this observation. Give both the same one.")
        if not continues:
            if stream.in_episode:
                self._warn_of_dropped_episode()
            stream.in_episode = stream.acted = False
            stream.writer.write_reset(0, obs, None, mask)
            for field in () if self.step else stream.codec.fields:
                for notice in field.precision_notices(obs):
                    warn(notice)
        with self._working():
            if not continues:
                collector.begin(stream.time_step, [0])
            if not stream.acted:
                collector.act(self._clock.step)
            stream.in_episode, stream.acted, self._resumed = True, True, False
        return stream.codec.decode(collector.parts, 0)

    @deferring_ctrl_c()
    def observe(
        self,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
        mask: Any = None,
        action: Any = None,
    ) -> None:
        """What the last action led to. `mask`, or `info["action_mask"]`, is that of `next_obs`.

        `action` is what was really done, if an operator or a safety system overrode the one that `act` gave.
        """
        terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
        if self.run is not None:
            if terminated or truncated:
                self.run.policy.reset()
            return
        stream, loop = self._stream, self._session.loop
        if not stream.acted or loop is None:
            raise RunError("observe() tells what an action led to, so call act() before each observe().")
        if mask is None and info is not None and is_mapping(info):
            mask = info.get(MASK_KEY)
        self._refuse_unexpected(mask)
        if mask is None and stream.codec.masked and not terminated and stream.codec.mask_in(next_obs) is None:
            raise EnvError(f"observe() needs the mask of next_obs too. Pass it as mask=, or in info[{MASK_KEY!r}].")
        executed = None if action is None else stream.encode_action(action, self.step)
        stream.writer.steps = self.step
        stream.writer.write_step(0, next_obs, reward, terminated, truncated, info, mask)
        if executed is not None:
            self._parts.groups[0].collector.note_executed(executed)
        has_ended = terminated or truncated
        stream.last_info = {0: stream.writer.episode_info(0, info, stream.keeps_whole_info)} if has_ended else {}
        with self._working():
            loop.collect()
            loop.learn()
        if not self._clock.running:
            self._finish()

    def close(self) -> None:
        """Saves an unfinished run, so that a new Learner with the same `out` continues it."""
        if self._closed:
            return
        try:
            if self.run is None and not self._is_half_done and (self.step or self._parts.storages[0].stop):
                with self._parts.engine:
                    self._session.save()
        finally:
            self._closed = True
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _refuse_unexpected(self, mask: Any) -> None:
        codec = self._stream.codec
        if mask is not None and not codec.masked and codec.spaces.choices and self._session.config.run.masks:
            raise SettingError(
                "This Learner was not told of masks. Build it with masks=True, or with masks=False to ignore them."
            )

    def _warn_of_dropped_episode(self) -> None:
        with self._session.text_log.noting_warnings():
            if self._resumed:
                why = ": the run was saved in mid-episode, and you start a new one"
                warn_not_exact(self._session.folder.path, self.step, why)
            else:
                warn("act() got another observation than the last next_obs, so the episode was dropped for a new one.")

    def _finish(self) -> None:
        with self._working():
            if (loop := self._session.loop) and loop.collector.holds_episodes_back:
                loop.learn()  # An earlier process may have failed on the last episodes.
            self.run = self._session.finish()
        self.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """What an exception leaves half done must not be saved, or built upon."""
        if self._closed or self._is_half_done:
            state = "is closed" if self._closed else "failed in an earlier call"
            raise RunError(f"This Learner {state}. Build a new one with the same `out` to continue the run.")
        self._is_half_done = True
        with self._parts.engine, self._session.text_log.noting_warnings():
            yield
        self._is_half_done = False


def _sets_masks(config: str | Path) -> bool:
    values = read_settings_file(config)
    # A run's own config.toml lists every setting, whether it was given or not.
    return RunRecord.from_table(values[RECORD_TABLE], config).masked if RECORD_TABLE in values else "masks" in values


def _had_masks(config: Config) -> bool:
    found = stored_config(config.run.out, checked=False) if config.stored else None
    return found is not None and found[1].masked


class UserSource(SimpleSource):
    """The user's own loop. Its actions are chosen and its episodes begun in `Learner.act`."""

    def __init__(self, config: Config, observation_space: Space[Any], action_space: Space[Any], masked: bool) -> None:
        super().__init__(config, observation_space, action_space, masked=masked)
        self.in_episode = self.acted = False
        self.last_info: Ended = {}  # If the step that was last written ended the episode.

    def begin(self, collector: AnyCollector) -> None:
        """Nothing is known before the user's first observation."""

    def collect(self, collector: AnyCollector, step: int) -> Collected:
        self.acted, self.in_episode = False, not self.last_info
        return collector.record(self.time_step, step, self.last_info)

    def encode_action(self, action: Any, step: int) -> dict[str, Array]:
        try:
            parts = self.codec.encode_action(action, self.time_step.legal(self.codec, 0))
        except EnvError as fault:
            raise EnvError(f"At step {step:,}, observe() was given an invalid action: {fault}") from None
        return {name: part[None] for name, part in parts.items()}

    def is_at(self, obs: Any) -> bool:
        return all(np.array_equal(leaf, self.time_step.obs[name][0]) for name, leaf in self.codec.encode(obs).items())

    def has_mask(self, mask: Any) -> bool:
        return self.time_step.mask is None or np.array_equal(self.codec.encode_mask(mask), self.time_step.mask[0])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise RunError(f"A Learner has no environments to call {name} of. Call it in your own loop.")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"in_episode": self.in_episode, "acted": self.acted}

    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> None:
        if state is not None:
            self.in_episode, self.acted = state["in_episode"], state["acted"]
            self._put_back(state)
