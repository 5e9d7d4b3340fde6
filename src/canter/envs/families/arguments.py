"""Checks on the `env_kwargs` of Canter's own adapters. Each keyword is an argument's name."""

from canter.core.errors import SettingError


def require_integers(low: int, high: int, /, **arguments: object) -> None:
    for name, value in arguments.items():
        if type(value) is not int or not low <= value <= high:
            raise _refusal(name, value, f"a whole number from {low} to {high:,}")


def require_probabilities(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise _refusal(name, value, "a number from 0 to 1")


def require_flags(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, bool):
            raise _refusal(name, value, "true or false")


def _refusal(name: str, value: object, wanted: str) -> SettingError:
    return SettingError(f"env_kwargs has {name}={value!r}: give {wanted}.")
