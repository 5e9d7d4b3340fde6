"""What the loop asks of whatever its experience comes from."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from canter.core.errors import CanterError, RunError
from canter.envs.codec.codec import Codec
from canter.envs.contract import Env
from canter.envs.options import EnvOptions
from canter.envs.stepping.time_step import TimeStep
from canter.envs.teams.groups import GroupSpec, float64_keys
from canter.runs.config import Config
from canter.runs.config_file import stored_config
from canter.runs.policy_file import PolicyFile, find_policy_file
from canter.training.evaluator import Evaluations
from canter.training.sources.collector import Collected
from canter.training.sources.teams import AnyCollector

if TYPE_CHECKING:
    from canter.data.log import Log

SOURCE_KEY = "world"  # The key of a source's state in a checkpoint.


class Source(ABC):
    """Takes steps in N streams, and hands them to a collector. To write a new one, start from `SimpleSource`."""

    fingerprint: str | None = None  # A hash of the first seeded observations, if they repeat.
    is_in_tensors = False
    log: "Log | None" = None  # The run's data, if it has read them for their spaces.
    restarts_due: Collection[int] = ()  # Streams whose new episodes are left to `restart`.
    keeps_whole_info = False  # A callback reads more of an episode's last info than the numbers that are logged.

    def __init__(self, groups: Sequence[GroupSpec], time_step: TimeStep) -> None:
        """`groups` has the spaces of each policy. `time_step` has arrays of the shapes that the steps will have."""
        self.groups, self.time_step = groups, time_step

    @abstractmethod
    def collect(self, collector: AnyCollector, step: int) -> Collected:
        """One or more times: `collector.act`, a step, `collector.record`. `step` is the run's count so far."""

    def restart(self, collector: AnyCollector) -> None:  # noqa: B027
        """Starts episodes in the streams that are in `restarts_due`."""

    @abstractmethod
    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> str | None:
        """Restores `state`, or else starts new episodes. If a state could not be restored, it returns the reason."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, lists, dicts and NumPy arrays, for a checkpoint."""

    def close(self) -> None:  # noqa: B027
        """When the run ends."""

    # What only sources with environments can do.

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every environment."""
        raise RunError(f"{type(self).__name__} has no environments to call {name} of.")

    def move_to(self, device: str) -> None:  # noqa: B027
        """Takes an environment in tensors to the agent's device."""

    def keep_whole_info(self) -> None:
        self.keeps_whole_info = True

    def attach_evaluations(self, evaluations: Evaluations) -> None:  # noqa: B027
        """Lets it save the evaluation environment's state, and tell the evaluations of a curriculum's next task."""

    def fresh_fingerprint(self) -> str | None:
        """The `fingerprint` of a second source that is built like this one."""
        return None

    @property
    def swaps_generators(self) -> bool:
        """Whether a step replaces this process's global generators for a while."""
        return False

    @property
    def own_copies(self) -> Sequence[Env]:
        """The plain environments that were made for this run in this process, and may therefore be cloned."""
        return ()


def env_options(config: Config) -> EnvOptions:
    """A run that continues, or starts from a policy, reads observations as that did. A new one will see what fits."""
    keys = None
    if config.stored and (found := stored_config(config.run.out, checked=False)):
        keys = tuple(found[1].float64_keys)
    elif config.run.init_from is not None:
        with suppress(CanterError):  # Loading its weights says what is wrong with it.
            groups = PolicyFile.read(find_policy_file(config.run.init_from)).groups
            keys = float64_keys(GroupSpec(Codec.from_json(each.spaces)) for each in groups)
    return replace(config.run.env_options, float64_keys=keys)


def source_state(checkpoint: dict[str, Any] | None, withhold_calls: str | None) -> dict[str, Any] | None:
    """With the reason, if there is one, why the calls that callbacks made to environments must not be repeated."""
    if checkpoint is None:
        return None
    state: dict[str, Any] = checkpoint[SOURCE_KEY]
    return state | {"withhold_calls": withhold_calls}
