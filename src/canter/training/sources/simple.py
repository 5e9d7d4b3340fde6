"""A base for sources with one policy and Gymnasium's spaces, which checks what it is given and in what order."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space

from canter.core.errors import EnvError, SettingError
from canter.envs.codec.codec import Codec
from canter.envs.codec.leaves import bounded_beyond_float32
from canter.envs.stepping.writer import StepWriter
from canter.envs.teams.groups import GroupSpec
from canter.runs.config import Config
from canter.training.sources.collector import Collected
from canter.training.sources.source import Source, env_options
from canter.training.sources.teams import AnyCollector


class SimpleSource(Source):
    """A subclass writes `begin` and `collect` with `start_episode`, `act` and `record`, and may save a state."""

    def __init__(
        self,
        config: Config,
        observation_space: Space[Any],
        action_space: Space[Any],
        count: int = 1,
        masked: bool = False,
    ) -> None:
        options = env_options(config)
        if options.float64_keys is None:  # No observation is at hand yet.
            options = replace(options, float64_keys=bounded_beyond_float32(observation_space))
        self.codec = Codec.from_spaces(observation_space, action_space, options, masked)
        self.writer = StepWriter(self.codec, count, options)
        super().__init__([GroupSpec(self.codec)], self.writer.time_step)
        self._in_episode, self._has_acted = [False] * count, False

    @abstractmethod
    def begin(self, collector: AnyCollector) -> None:
        """Starts an episode in every stream."""

    def get_state(self) -> dict[str, Any] | None:
        """For an exact resume: all that its next steps depend on, as numbers, text, lists, dicts and NumPy arrays."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        raise SettingError(f"{type(self).__name__} has a get_state, and so needs a set_state that puts it back.")

    def start_episode(
        self, collector: AnyCollector, stream: int, obs: Any, info: Mapping[str, Any] | None = None
    ) -> None:
        if self._in_episode[stream]:
            raise self._misuse(f"starts an episode in stream {stream}, whose last goes on. First record its ending")
        self.writer.write_reset(stream, obs, info)
        collector.begin(self.time_step, [stream])
        self._in_episode[stream] = True

    def act(self, collector: AnyCollector, step: int) -> list[Any]:
        """Each stream's action, as a member of the action space."""
        if not all(self._in_episode):
            raise self._misuse(f"acts in stream {self._in_episode.index(False)}, which needs a start_episode first")
        parts, self._has_acted = collector.act(step), True
        return [self.codec.decode(parts, stream) for stream in range(len(self._in_episode))]

    def record(self, collector: AnyCollector, step: int, results: Sequence[tuple[Any, ...]]) -> Collected:
        """`results` are what `env.step` would return for each stream, with the final observation at an ending."""
        if not self._has_acted or len(results) != len(self._in_episode):
            raise self._misuse(f"must call act, and then record a result for each of {len(self._in_episode)} streams")
        self.writer.steps, self._has_acted, ended = step, False, {}
        for stream, (obs, reward, terminated, truncated, info) in enumerate(results):
            self.writer.write_step(stream, obs, reward, terminated, truncated, info)
            if terminated or truncated:
                ended[stream] = self.writer.episode_info(stream, info, self.keeps_whole_info)
                self._in_episode[stream] = False
        return collector.record(self.time_step, step, ended)

    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> str | None:
        if state is None or state["own"] is None:
            self.begin(collector)
            return None if state is None else f"{type(self).__name__} has no get_state"
        self.set_state(state["own"])
        self._put_back(state)
        self._in_episode = list(state["in_episode"])
        return None

    def state_dict(self) -> dict[str, Any]:
        newest = {"obs": self.time_step.obs, "mask": self.time_step.mask}
        return newest | {"in_episode": self._in_episode, "own": self.get_state()}

    def _put_back(self, state: dict[str, Any]) -> None:
        for name, leaf in self.time_step.obs.items():
            leaf[...] = state["obs"][name]
        if self.time_step.mask is not None:
            self.time_step.mask[...] = state["mask"]

    def _misuse(self, what: str) -> EnvError:
        return EnvError(f"{type(self).__name__} {what}.")
