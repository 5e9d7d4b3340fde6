"""Plays a policy, with noise if asked for, and writes its episodes as a Minari dataset."""

import dataclasses
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from canter.core.arrays import copy_of
from canter.core.code import unqualified
from canter.core.errors import DataError, EnvError
from canter.core.seeds import derive_generator
from canter.core.settings import CountOrZero, Settings, Share
from canter.data.minari_datasets import import_minari, minari_root
from canter.envs.channels import Channels
from canter.envs.codec.actions import action_tree
from canter.envs.codec.legal import LegalActions, pointer_of
from canter.envs.codec.masks import find_mask, flatten_mask, mask_method
from canter.envs.codec.observations import MASK_KEY
from canter.envs.codec.spaces import branches, walk
from canter.envs.contract import as_flag, five_values
from canter.envs.factory import EnvFactory, opened
from canter.envs.random_actions import RandomPolicy
from canter.envs.stepping.first_slot import FirstSlot
from canter.evaluation.episodes import MAX_EPISODE_STEPS
from canter.evaluation.evaluate import Evaluation, evaluate_on
from canter.evaluation.seating import check_against_training, options_of
from canter.policies.sharing import is_a_librarys
from canter.runs.files import TEMPORARY_PREFIX, write_error

_STORABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)


class _Noise(Settings):
    epsilon: Share
    seed: CountOrZero


def collect(
    policy: Callable[..., Any],
    env: Any,
    path: str | Path,
    *,
    episodes: int = 100,
    seed: int = 0,
    epsilon: float = 0.0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
) -> Evaluation:
    """Writes the episodes that `evaluate` would play to the new folder `path`, and returns their scores.

    The folder is a Minari dataset, and appears only once it is complete. A share `epsilon` of the actions is replaced
    by legal ones drawn at random. A late reward is logged only if it is among the `wrappers`.
    """
    noise, source = _Noise(epsilon=epsilon, seed=seed), EnvFactory(env, env_kwargs, wrappers or ())
    with opened(source, seed=noise.seed) as made:
        check_against_training(policy, source, made, env_kwargs=env_kwargs, wrappers=wrappers)
        single = FirstSlot(made, policy, options_of(policy)) if isinstance(made, VectorEnv) else made
        if not isinstance(single, gymnasium.Env):
            raise EnvError(f"A Minari dataset holds one agent's episodes, and {source.name} has several agents.")
        name = unqualified(source.name)
        description = f"Played on {name} with Canter, with seed {noise.seed} and epsilon {noise.epsilon}."
        with dataset_writer(Path(path).expanduser(), single, description, is_a_librarys(source)) as add:
            recorder = _Recorder(single, add, noise, policy)
            result = evaluate_on(policy, recorder, episodes=episodes, seed=seed, max_steps=max_steps)
            recorder.flush()
    return result


class _Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records each episode, with the noise in its actions. Values are converted at the end, once they are checked."""

    def __init__(self, env: gymnasium.Env[Any, Any], add: Callable[..., None], noise: _Noise, policy: Any) -> None:
        super().__init__(env)
        self._add, self._epsilon, self._options = add, noise.epsilon, options_of(policy)
        pointer = pointer_of(policy, env.observation_space, env.action_space, self._options)
        self._legal = LegalActions(env.action_space, self._options.mask_name, pointer)
        self._generator = derive_generator(noise.seed, "epsilon")
        self._random, self._tree = RandomPolicy(env.action_space, noise.seed), action_tree(env.action_space)
        self._steps: list[tuple[Any, ...]] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.flush()
        result = self.env.reset(seed=seed)
        self._seed, self._mask_method = seed, mask_method(self.env, result[1], self._options.mask_name)
        self._seen = [self._snapshot(*result)]
        return result

    def step(self, action: Any) -> Any:
        if self._generator.random() < self._epsilon:
            action = self._random(None, self._legal(*self._seen[-1]))
        taken = copy_of(action)
        obs, reward, terminated, truncated, info = five_values(self.env.step(action))
        self._steps.append((taken, copy_of(reward), copy_of(terminated)))
        self._seen.append(self._snapshot(obs, info))
        return obs, reward, terminated, truncated, info

    def flush(self) -> None:
        """Adds the recorded episode to the dataset."""
        if not self._steps:
            return
        (obs, masks), (actions, rewards, ends) = zip(*self._seen, strict=True), zip(*self._steps, strict=True)
        terminated = np.array([as_flag(each, "terminated") for each in ends])
        is_last = np.arange(len(terminated)) == len(terminated) - 1
        # Only after a termination, where nothing is chosen, does the lack of a mask allow everything.
        has_masks = all(mask is not None for mask in masks[: len(masks) - int(terminated[-1])])
        is_masked = has_masks and any(field.part.sizes for field in self._tree.fields())
        self._add(
            obs,
            actions,
            [flatten_mask(self._tree, mask) for mask in masks] if is_masked else [],
            seed=self._seed,
            rewards=np.array([Channels.of(self._options).weigh(each)[0] for each in rewards]),
            terminations=terminated,
            truncations=is_last & ~terminated,  # By the time limit, or at max_steps.
        )
        self._steps = []

    def _snapshot(self, obs: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
        """The observation and its mask, copied, since an environment may refill one array at every step."""
        return copy_of(obs), copy_of(find_mask(obs, info, self._mask_method, self._options.mask_name))


@contextmanager
def dataset_writer(
    path: Path, env: gymnasium.Env[Any, Any], description: str, is_public: bool
) -> Iterator[Callable[..., None]]:
    """Gives a function that adds an episode, from lists. The dataset appears at `path` if the block succeeds.

    Datasets are shared, so one holds the arguments of its environment only if that `is_public`.
    """
    minari = import_minari()
    _require_storable(env.observation_space, env.action_space)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise DataError(f"{path} already exists, and nothing is overwritten. Name a new folder for the dataset.")

    def add(obs: Sequence[Any], action: Sequence[Any], mask: Sequence[Any], **others: Any) -> None:
        episode = minari.data_collector.EpisodeBuffer(
            observations=_stacked(env.observation_space, obs),
            actions=_stacked(env.action_space, action),
            infos={MASK_KEY: np.array(mask)} if mask else {},
            **others,
        )
        with _reporting_write_errors(path):
            storage.update_episodes([episode])

    with _reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=path.parent)).resolve()  # Minari needs that.
    try:
        with _reporting_write_errors(path):
            (whole := temporary / "dataset").mkdir()  # With the usual permissions, which a temporary folder lacks.
            storage = minari.dataset.minari_storage.MinariStorage.new(
                whole / "data", env.observation_space, env.action_space, jpeg_encoding=False
            )
            about = {"dataset_id": _dataset_id(path), "minari_version": minari.__version__, "description": description}
            storage.update_metadata(about | _env_spec(env, is_public))
        yield add
        with _reporting_write_errors(path):
            whole.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    """Around Canter's own writing alone, so that an OSError from the user's environment keeps its traceback."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def _require_storable(*roots: Space[Any]) -> None:
    for keys, space in (each for root in roots for each in walk(root)):
        if not isinstance(space, _STORABLE) or 0 in (space.shape or ()):
            raise EnvError(f"A Minari dataset cannot hold the space {space}. Remove it with a wrapper.")
        for key in keys:
            if key in ("", ".") or "/" in str(key):
                raise EnvError(f"A Minari dataset cannot hold the key {key!r}. Rename it with a wrapper.")


def _stacked(space: Space[Any], rows: Sequence[Any]) -> Any:
    members = branches(space)
    if members is None:
        return list(rows) if isinstance(space, spaces.Text) else np.array(rows, space.dtype)
    columns = {str(key): _stacked(member, [row[key] for row in rows]) for key, member in members.items()}
    return columns if isinstance(space, spaces.Dict) else tuple(columns.values())


def _env_spec(env: gymnasium.Env[Any, Any], is_public: bool) -> dict[str, str]:
    """How Minari's users can build the environment again, where an id and plain arguments say all of it."""
    with suppress(TypeError, ValueError, KeyError):
        if env.spec and not env.spec.additional_wrappers and (is_public or not env.spec.kwargs):
            named = gymnasium.registry[env.spec.id].entry_point  # Once built, a spec holds the class itself.
            return {"env_spec": dataclasses.replace(env.spec, entry_point=named).to_json()}
    return {}


def _dataset_id(path: Path) -> str:
    """Minari's ids are paths from its own folder, and end in a version."""
    path, root = path.resolve(), minari_root().resolve()
    name = re.sub(r"[^-\w/]", "_", path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
