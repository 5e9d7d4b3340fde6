"""Gymnasium's interface: what `reset` and `step` may return, and the errors for an environment that breaks it."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
import numpy as np

from canter.core.arrays import Array
from canter.core.errors import CanterError, EnvError
from canter.core.limits import COST

if TYPE_CHECKING:
    from canter.envs.options import EnvOptions
    from canter.envs.stepping.stepper import Stepper

Env: TypeAlias = gymnasium.Env[Any, Any]
Step: TypeAlias = tuple[Any, float, bool, bool, dict[str, Any]]  # obs, reward, terminated, truncated, info

# An environment's method of this name says whether, since it was last asked, something has happened that is a
# termination for learning, although the episode goes on.
SOFT_TERMINATION = "take_soft_termination"

_NUMBERS = frozenset((int, float, np.float64, np.float32, np.int64, np.int32))


class InTensors(ABC):
    """Gymnasium's interface around an environment in tensors. A run steps what is inside, and not this.

    It is declared here so that asking for it does not import PyTorch.
    """

    @abstractmethod
    def stepper_for(self, count: int, options: "EnvOptions", seed: int, owned: bool) -> "Stepper": ...


def checked_reset(env: Any, seed: Any, where: str, **options: Any) -> tuple[Any, Any]:
    try:
        result = env.reset(seed=seed, **options)
    except Exception as error:
        _add_note(error, f"{where}: raised by reset().")
        raise
    # A vector environment may give a list of infos.
    if not (isinstance(result, tuple) and len(result) == 2 and (is_mapping(result[1]) or isinstance(result[1], list))):
        raise EnvError(f"{where}: reset() returned no info, as in the old Gym API. End it with `return obs, {{}}`.")
    return result if isinstance(result[1], dict | list) else (result[0], as_info(result[1]))


def five_values(result: Any) -> Any:
    """What `step` returned, as five values. Safety-Gymnasium's third of six is a cost, which goes into the info."""
    if len(result) != 6:
        return result
    obs, reward, cost, terminated, truncated, info = result
    return obs, reward, terminated, truncated, {**as_info(info), COST: cost}


def explain_step(error: Exception, where: str) -> None:
    """Call while handling what `step`, or the unpacking of its result, raised; then raise that again."""
    # The text is the only sign when it was one of Gymnasium's wrappers that did the unpacking.
    if isinstance(error, ValueError) and "expected 5, got 4" in str(error):
        raise EnvError(
            f"{where}: step() returned four values, as in the old Gym API. Return "
            "(obs, reward, terminated, truncated, info): terminated when the task ends, truncated when time runs out."
        ) from None
    if isinstance(error, ValueError) and "too many values to unpack (expected 5" in str(error):
        raise EnvError(
            f"{where}: step() returned more than five values, which a wrapper or a vector environment cannot take. "
            f"If the third of six is a cost, give the bare environment, or return the cost as info[{COST!r}]."
        ) from error
    _add_note(error, f"{where}: raised by step().")


@contextmanager
def located(where: str, method: str) -> Iterator[None]:
    """Adds `where` to whatever is raised inside: to the text of an EnvError, or else as a note."""
    try:
        yield
    except EnvError as fault:
        raise EnvError(f"{where}: {fault}") from None
    except Exception as error:
        _add_note(error, f"{where}: raised by {method}().")
        raise


class SecondCopyError(EnvError):
    """An environment failed to start while another copy of it was open."""


@contextmanager
def beside_others(name: str) -> Iterator[None]:
    """Encloses the building or the first reset of any copy but the first, which a licence or a port may forbid."""
    try:
        yield
    except CanterError:
        raise
    except Exception as error:
        raise SecondCopyError(
            f"{name} raised {error!r:.300} as it was started beside another environment. A run opens num_envs copies, "
            "and one more for evaluation. If the simulator allows only one at a time, set num_envs=1 and "
            "eval_every_steps=0 (--num-envs 1 --eval-every-steps 0), and call canter.evaluate afterwards. If it allows "
            "one in each process, set env_workers to num_envs. If each needs a port or a file of its own, give the "
            "constructor an `index` parameter."
        ) from error


def _add_note(error: Exception, note: str) -> None:
    if not isinstance(error, CanterError):  # Canter's own errors already say where they arose.
        error.add_note(note)


def is_from_env(error: Exception) -> bool:
    """Whether an environment raised it, or gave the data that it refuses."""
    return isinstance(error, EnvError) or any(": raised by " in note for note in getattr(error, "__notes__", ()))


def as_reward(reward: Any) -> float:
    if type(reward) not in _NUMBERS:
        array = as_numbers(reward, "the reward")
        if array.size != 1:
            raise EnvError(
                f"the reward has shape {array.shape}. Return one number, or give reward_weights a weight for each part."
            )
        reward = array.item()
    if not math.isfinite(reward):
        shown = "NaN" if math.isnan(reward) else reward
        raise EnvError(f"the reward is {shown}. It must be finite: look for a division by zero or an overflow.")
    return float(reward)


def as_flag(value: Any, name: str) -> bool:
    if type(value) in (bool, np.bool_):
        return bool(value)
    array = as_numbers(value, name)
    if array.size != 1 or array.item() not in (0, 1):
        raise EnvError(f"{name} is {value!r:.80}. Return True or False.")
    return bool(array.item())


def is_mapping(value: Any) -> bool:
    """A pandas Series maps its labels to its values too, without being a `Mapping`."""
    return isinstance(value, Mapping) or (hasattr(value, "keys") and hasattr(value, "to_dict"))


def as_info(info: Any) -> Mapping[Any, Any]:
    if isinstance(info, Mapping):
        return info
    if not is_mapping(info):
        raise EnvError(f"info is {info!r:.80}. Return a dict, which may be empty.")
    return dict(info.items())


def as_numbers(value: Any, label: str) -> Array:
    """A numeric array, perhaps `value` itself. Every number from an environment or a policy's caller passes here."""
    try:
        array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else to_array(value)
    except (ValueError, TypeError, RuntimeError):
        raise EnvError(f"{label} is not a regular array: {value!r:.80}. Return an array of numbers.") from None
    if array.dtype.kind not in "biuf":
        raise EnvError(f"{label} is {value!r:.80}, which is not numeric. Return numbers.")
    return array


def to_array(value: Any) -> Array:
    """An array from a list, a tensor or a table's row: numeric if all its values are. Raises ValueError if ragged."""
    if hasattr(value, "detach"):  # A tensor, which may have gradients, lie on a GPU, or be of a dtype that NumPy lacks.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        array: Array = (value.float() if is_narrow else value).numpy(force=True)
        return array
    if isinstance(value, np.ma.MaskedArray):
        value = np.where(np.ma.getmaskarray(value), math.nan, value.data)
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # Some of its members are such tensors.
        if not isinstance(value, Sequence):
            raise
        return np.array([to_array(member) for member in value])
    if array.dtype.names:  # A row of a structured array.
        return to_array(array.tolist())
    if array.dtype.kind != "O":
        return array
    members = np.array([_member(each) for each in array.ravel().tolist()])
    return members.reshape(array.shape + members.shape[1:])


def _member(value: Any) -> Any:
    """Of an array of objects, such as a row of a table whose columns differ in type."""
    if isinstance(value, numbers.Real | Decimal):
        return value if isinstance(value, int) and abs(value) < 2**63 else float(value)
    if type(value).__name__ == "NAType":  # A missing value of pandas.
        return math.nan
    is_array = hasattr(value, "__array__") or isinstance(value, list | tuple)
    return to_array(value) if is_array else value
