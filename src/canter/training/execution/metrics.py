"""An update's metrics that are more than one number: vectors, which become columns, and histograms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.arrays import Array
from canter.core.capturing import copy_into, spoil_capture
from canter.core.errors import SettingError
from canter.core.records import Metrics

HISTOGRAM = "histogram/"  # Begins the name of a metric whose values are shown as one.
MOST_NUMBERS = 64  # In a vector. More are likely to be one for each sample.
_QUANTILES = {"min": 0, "q25": 0.25, "median": 0.5, "q75": 0.75, "max": 1}


def column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """For each number of a metric: `q/0`, `q/1` and so on."""
    return [name] if np.prod(shape) == 1 else ["/".join([name, *map(str, index)]) for index in np.ndindex(shape)]


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {
            name: value if isinstance(value, (int, float)) else value.item()
            for name, value in metrics.items()
            if name != "priority"
        }
    except (RuntimeError, ValueError, AttributeError):
        vectors = {name: _as_tensor(name, value) for name, value in metrics.items() if name != "priority"}
    numbers: dict[str, float] = {}
    for name, vector in vectors.items():
        if not 0 < vector.numel() <= MOST_NUMBERS:
            raise SettingError(
                f"The metric {name!r} has the shape {tuple(vector.shape)}, and must be one number or a vector of up to "
                f"{MOST_NUMBERS}. Use batch.mean, or name it {HISTOGRAM + name!r}."
            )
        numbers.update(zip(column_names(name, vector.shape), vector.flatten().tolist(), strict=True))
    return numbers


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return value if isinstance(value, Tensor) else torch.tensor(np.array(value), dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise SettingError(f"The metric {name!r} is {value!r:.60}. Give a number, a tensor or an array.") from None


class Histograms:
    """Keeps each one's latest values until they are logged. It only copies, so a round that has some is captured."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Tensor, Tensor]] = {}  # The values, and whether they are still to be logged.
        self._yes = torch.ones((), dtype=torch.bool, device="cpu")

    def remove_from(self, metrics: Metrics) -> Metrics:
        """Gives the other metrics."""
        if not (names := [name for name in metrics if name.startswith(HISTOGRAM)]):
            return metrics
        for name in names:
            values, held = _as_tensor(name, metrics[name]), self._latest.get(name)
            if held is None or _form(held[0]) != _form(values):
                spoil_capture()
                held = self._latest[name] = values.new_empty(values.shape), self._yes.clone()
            with torch.no_grad():
                copy_into(held[0], values)
            copy_into(held[1], self._yes)
        return {name: value for name, value in metrics.items() if name not in names}

    def take(self) -> dict[str, Array]:
        """Those that have been given since the last call."""
        found = self.state_dict()
        for _, is_new in self._latest.values():
            is_new.fill_(False)
        return found

    def state_dict(self) -> dict[str, Array]:
        """In the order of their names, which a resume does not change."""
        new = {name: values for name, (values, is_new) in sorted(self._latest.items()) if is_new}
        return {name: values.double().numpy(force=True).flatten() for name, values in new.items()}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._latest = {name: (torch.tensor(values), self._yes.clone()) for name, values in state.items()}


def _form(values: Tensor) -> tuple[Any, ...]:
    return values.shape, values.dtype, values.device


def quantiles_of(histograms: Mapping[str, Array]) -> dict[str, float]:
    """What stands for them in a row of metrics. As in the histogram, only finite values count."""
    row: dict[str, float] = {}
    for name, values in histograms.items():
        if len(finite := values[np.isfinite(values)]):
            found = np.quantile(finite, list(_QUANTILES.values())).tolist()
            row.update(zip((f"{name}/{each}" for each in _QUANTILES), found, strict=True))
    return row
