"""From an id to its spec, with advice for an id that is unknown, retired or lacks a package."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import EnvSpec

from canter.core.code import load_object
from canter.core.errors import EnvError, SettingError, suggestion
from canter.envs.families import known_specs, warn_if_off_protocol
from canter.envs.families.zoo import TeamSpec

_VERSION = re.compile(r"[-_]v(\d+)$")

_MOST_FILES = 200
_PACKAGES = {
    "(Fetch|Hand|Adroit|Franka|PointMaze|AntMaze)": "gymnasium_robotics",
    "(highway|merge|roundabout|parking|intersection|racetrack)-": "highway_env",
    "Panda": "panda_gym",
    "MiniWorld-": "miniworld",
    "FlappyBird": "flappy_bird_gymnasium",
    "(stocks|forex)-": "gym_anytrading",
    "Meta-World/": "metaworld",
    "Vizdoom": "vizdoom.gymnasium_wrapper",
}


@contextlib.contextmanager
def explaining_imports(spec: EnvSpec) -> Iterator[None]:
    """For an id that needs a package, or a version of one, that is not installed."""
    env_id = spec.id
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        newest = _newest_version(env_id, gymnasium.registry)
        if newest not in (None, env_id):
            raise SettingError(f"{env_id} cannot be built: {error} Did you mean {newest!r}?") from None
        if isinstance(error, ImportError) and isinstance(spec, TeamSpec):
            raise EnvError(f"{env_id} needs a package that is not installed: {error}. See its documentation.") from None
        if isinstance(error, ImportError):
            raise
        raise EnvError(f"{env_id} cannot be built: {error}") from None


def _newest_version(env_id: str, known: Mapping[str, EnvSpec]) -> str | None:
    versions = [name for name in known if _VERSION.sub("", name) == _VERSION.sub("", env_id)]
    return max(versions, key=lambda name: known[name].version or 0, default=None)


def is_id(text: str) -> bool:
    """After `module:` may come an id that the module registers, or one of its attributes."""
    module, _, name = text.rpartition(":")
    if not module or re.search(r"-v\d+$", name):
        return True
    load_object(f"{module}:__name__")
    with contextlib.suppress(SettingError):
        load_object(text)
        return False
    return name in gymnasium.registry


def find_spec(env_id: str) -> EnvSpec:
    module, _, env_id = env_id.rpartition(":")
    if module:
        load_object(f"{module}:__name__")  # Running it registers the id.
    specs = known_specs(env_id)
    if env_id.endswith(".py"):
        raise SettingError(f"Say which environment in {env_id} to use, as {env_id}:name.")

    # Ids that Gymnasium has retired remain in its registry, with an entry point that only raises.
    usable = {
        known: spec
        for known, spec in specs.items()
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise")
    }
    if env_id in usable:
        warn_if_off_protocol(usable[env_id])
        return usable[env_id]
    if (newest := _newest_version(env_id, specs)) in usable:
        raise SettingError(f"There is no usable environment {env_id!r}. Did you mean {newest!r}?")
    raise SettingError(f"There is no environment {env_id!r}.{suggestion(env_id, usable)} {_advice_for_unknown(env_id)}")


def _advice_for_unknown(env_id: str) -> str:
    """For an id that nothing has registered. It imports nothing, since the user has not asked for that."""
    if module := _likely_module(env_id):
        return f"{module} seems to register it. To have that imported first, write {module}:{env_id}."
    return (
        f"If a package or a file of yours registers it, put that in front: module:{env_id} or file.py:{env_id}. "
        "Give an environment that has no id as file.py:name."
    )


def _likely_module(env_id: str) -> str | None:
    for path in islice((*Path().glob("*.py"), *Path().glob("*/__init__.py")), _MOST_FILES):
        try:
            text = path.read_text("utf-8", errors="replace")
        except OSError:
            continue
        if re.search(rf"register\(\s*(id\s*=\s*)?[\"']{re.escape(env_id)}[\"']", text):
            return path.parent.name or path.name
    namespace = env_id.rpartition("/")[0]
    if namespace.isidentifier() and importlib.util.find_spec(namespace):
        return namespace
    return next((package for pattern, package in _PACKAGES.items() if re.match(pattern, env_id)), None)
