"""What a run needs of the place that its experience comes from."""

from typing import Any, Protocol

from canter.core.arrival import Arrival
from canter.envs.teams.groups import Group


class World(Protocol):
    """Environments that Canter steps, or the user's own loop."""

    @property
    def groups(self) -> tuple[Group, ...]: ...

    @property
    def arrival(self) -> Arrival: ...

    @property
    def fingerprint(self) -> str | None:
        """A hash of the first seeded observations, if they repeat."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]: ...

    def state_dict(self) -> dict[str, Any]: ...
