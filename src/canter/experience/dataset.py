"""Logged data as the user names them. They are read by `canter.data`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from canter.core.errors import SettingError

if TYPE_CHECKING:
    from gymnasium import Space


@dataclass(frozen=True, eq=False)
class Dataset:
    """Logged steps, with what is needed to read them. Nothing is read until they are used.

    `source` is a CSV, Parquet, Excel or .npz file, a table, a dict of columns, a Minari dataset or a run's folder.
    `columns` names the table's own columns for each role, as in `{"obs": ["level", "price"], "action": "power"}`.
    A space that is not given is that of the environment, if there is one, or else is inferred from the data.
    """

    source: Any = field(repr=False)
    columns: Mapping[str, Any] | None = None
    _: KW_ONLY
    observation_space: "Space[Any] | None" = None
    action_space: "Space[Any] | None" = None

    def __post_init__(self) -> None:
        from gymnasium import Space  # The command line's help names this class, and must stay quick.

        if not isinstance(self.columns, Mapping | None):
            raise SettingError(f'columns must be a dict such as {{"obs": ["level"], ...}}, not {self.columns!r:.60}.')
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self, name), Space | None):
                raise SettingError(f"{name} must be one of Gymnasium's spaces, such as a Box, not {space!r:.60}.")

    @classmethod
    def of(cls, data: Any, columns: Mapping[str, Any] | None = None) -> Self:
        """Further `columns` go over those that a Dataset has."""
        if not isinstance(data, cls):
            return cls(data, columns)
        return replace(data, columns={**(data.columns or {}), **columns}) if columns else data
