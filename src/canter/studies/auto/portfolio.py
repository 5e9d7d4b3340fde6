"""The candidates of `auto`: an algorithm each, and the few settings in which it departs from its defaults.

They are few and far apart, since a race can tell only large differences. What a step may cost is judged from the spaces
and the budget, never by a clock.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from gymnasium.vector import VectorEnv

from canter.agents.presets import presets_of
from canter.agents.registry import ALGORITHMS, why_unfit
from canter.core.spaces import Spaces
from canter.envs.codec.codec import Codec
from canter.envs.codec.leaves import leaf_names
from canter.envs.factory import opened, spaces_of
from canter.envs.teams.groups import options_for
from canter.envs.teams.team import Team
from canter.envs.wrappers import layers
from canter.runs.config import Config
from canter.studies.auto.race import Candidate
from canter.training.sources.data import DataSource
from canter.transforms.hindsight import ACHIEVED, DESIRED

Values: TypeAlias = dict[str, Any]

RACED_ALGORITHMS = ("ppo", "pqn", "sac", "dqn")
_FEW_STEPS = 150_000  # Below this, learning more from each step is worth its time.
_MANY_STEPS = 600_000  # From here on, there are enough for PPO's updates to be larger and fewer.
_LARGE_IMAGE, _SMALL_VECTOR = 4096, 32  # Values in an observation.

# The most promising first. "replay" is sac or dqn, as the actions require. Any that do not fit are passed over.
_USUAL = "ppo pqn sac ppo-memory ppo-frames ppo-far ppo-near pqn-memory dqn ppo-wide replay-frames replay-far"
_WITH_FEW_STEPS = "replay ppo replay-frames replay-far replay-near pqn ppo-memory ppo-frames ppo-far ppo-near"
_WITH_GOALS = "replay ppo replay-near replay-far pqn ppo-memory"
_WITH_IMAGES = "pqn ppo replay ppo-memory"  # These learn slowly, so each needs more of the steps.


@dataclass(frozen=True)
class TaskTraits:
    """What can be known of an environment without taking a step in it."""

    spaces: tuple[Spaces, ...]  # Of each agent.
    copies: int | None  # How many are stepped together, unless a candidate may choose.
    time_limit: int | None
    preset: str | None
    has_goals: bool  # Whether hindsight can apply.
    has_rewards: bool = True  # Logged data may have none.

    @classmethod
    def of(cls, config: Config, num_envs: int | None = None) -> "TaskTraits":
        if config.is_offline:
            data = DataSource(config)
            assert data.log is not None
            return cls((data.groups[0].codec.spaces,), 1, None, None, False, data.log.has("reward"))
        source, run = config.tasks[0], config.run
        with opened(source, seed=run.seed, options=run.env_options) as env:
            pairs = [env.spaces(agent) for agent in env.agents] if isinstance(env, Team) else [spaces_of(env)]
            is_vector = isinstance(env, VectorEnv) and not source.slots(1)
            copies = env.num_envs if is_vector else 1 if source.is_instance else num_envs  # type: ignore[union-attr]
            time_limit = getattr(env.spec, "max_episode_steps", None)
            judges_goals = run.compute_reward is not None or (
                not isinstance(env, Team) and any(hasattr(layer, "compute_reward") for layer in layers(env))
            )
        options = (options_for(run.env_options, leaf_names(obs)) for obs, _ in pairs)
        spaces = tuple(Codec.from_spaces(*pair, each, False).spaces for pair, each in zip(pairs, options, strict=True))
        names = {leaf.name for leaf in spaces[0].leaves}
        has_goals = judges_goals and {ACHIEVED, DESIRED} <= names and run.late_reward is None
        return cls(spaces, copies, time_limit, run.preset, has_goals)

    @property
    def size(self) -> int:
        """The values in the largest observation."""
        return max(sum(leaf.size for leaf in each.leaves) for each in self.spaces)

    @property
    def pixels(self) -> int:
        return max(sum(leaf.size for leaf in each.leaves if leaf.kind == "image") for each in self.spaces)

    @property
    def has_continuous_actions(self) -> bool:
        return any(each.numbers for each in self.spaces)


def portfolio(task: TaskTraits, steps: int) -> list[Candidate]:
    """The candidates that fit the task's spaces, the most promising first. A race takes as many as it can afford."""
    if task.has_goals or steps < _FEW_STEPS:
        order = _WITH_GOALS if task.has_goals else _WITH_FEW_STEPS
    else:
        order = _WITH_IMAGES + " ppo-frames" * (task.pixels >= _LARGE_IMAGE) if task.pixels else _USUAL
    candidates = []
    for name in order.replace("replay", "sac" if task.has_continuous_actions else "dqn").split():
        algorithm, _, variant = name.partition("-")
        is_mixed = algorithm == "sac" and any(spaces.choices for spaces in task.spaces)  # It is not measured there.
        if not is_mixed and not any(why_unfit(ALGORITHMS[algorithm], spaces) for spaces in task.spaces):
            candidates.append(Candidate(name, algorithm, _settings(algorithm, variant, task, steps)))
    return candidates


def offline_portfolio(task: TaskTraits) -> list[Candidate]:
    """From the one that keeps nearest to the data to the one that may leave them furthest, as a tie keeps the order."""
    candidates = [Candidate("bc", "bc", {})]
    if task.has_rewards:
        candidates += [
            Candidate("iql", "iql", {}),
            Candidate("iql-bold", "iql", {"expectile": 0.9, "advantage_weight": 3}),
        ]
        candidates += [Candidate(name, name, {}) for name in ("td3-bc", "cql")]
    return [each for each in candidates if not why_unfit(ALGORITHMS[each.algorithm], task.spaces[0])]


def _settings(algorithm: str, variant: str, task: TaskTraits, steps: int) -> Values:
    variants: dict[str, Values] = {
        "": {},
        "far": {"gamma": 0.999},  # For rewards that come late.
        "near": {"gamma": 0.95},  # For rewards that are mostly luck.
        "memory": {"memory": "gru"},
        "frames": {"frame_stack": 8 if task.size <= _SMALL_VECTOR else 4, "gamma": 0.97},  # Learned sooner than memory.
        "wide": {"hidden": [256, 256], "lr": "3e-4:0"},
    }
    if algorithm in ("sac", "dqn"):
        values = _with_replay(algorithm, task, steps)
    elif task.preset in presets_of(algorithm):  # A preset was tuned for this very task.
        return variants[variant]
    elif algorithm == "pqn":
        values = {"epsilon": "1:0.05@5%"}  # Over within the first round, whose training returns are evidence.
    else:
        values = _of_ppo(task, is_steady=steps >= _MANY_STEPS and variant != "near" and not task.pixels)
    return values | (_with_images(algorithm, task) if task.pixels else {}) | variants[variant]


def _of_ppo(task: TaskTraits, is_steady: bool) -> Values:
    """Where rewards are noisy, a quick critic and large batches keep the actor from settling on doing nothing."""
    values: Values = {} if task.pixels else {"critic_lr": "3e-3:0"}
    if (length := (2048 if is_steady else 1024) // (task.copies or 8)) > 128:  # Few copies need longer rollouts.
        values["rollout_steps"] = length
    return values | ({"batch_size": 512} if is_steady else {})


def _with_replay(algorithm: str, task: TaskTraits, steps: int) -> Values:
    values: Values = {"hindsight": "future"} if task.has_goals else {}
    if steps < 10_000:
        values["warmup_steps"] = steps // 10
    if steps >= _FEW_STEPS:
        # Updates take nearly all of the time, so their number stays about the same until they are this sparse.
        period = min(1 << (steps // _FEW_STEPS).bit_length(), 4 if task.has_goals else 16)
        values |= {"update_every_steps": period} if period > (1 if algorithm == "sac" else 4) else {}
        values |= {"num_envs": 8, "warmup_steps": 4000} if period >= 8 and task.copies is None else {}
        values |= {"epsilon": "1:0.05@10%"} if algorithm == "dqn" else {}
    return values


def _with_images(algorithm: str, task: TaskTraits) -> Values:
    """Each step goes through the convolutions fewer times."""
    cheaper: dict[str, Values] = {
        "ppo": {"epochs": 4, "shared": True, "activation": "relu", "hidden": [128]},
        "pqn": {"epochs": 2, "batch_size": 128, "hidden": [128], "lr": "1e-3:0"}
        | ({} if task.copies else {"num_envs": 16}),
    }
    is_raw = algorithm == "pqn" and task.pixels < _LARGE_IMAGE  # Its layer normalisation does better alone there.
    return ({} if is_raw else {"normalize_pixels": True}) | cheaper.get(algorithm, {"batch_size": 64})
