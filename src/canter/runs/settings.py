"""The settings of a run, whatever its algorithm."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

from canter.core.code import load_object
from canter.core.errors import SettingError
from canter.core.limits import CostLimit, by_cost
from canter.core.schedule import Schedule
from canter.core.settings import Code, Count, CountOrZero, Positive, Setting, Settings, Share, Within
from canter.envs.options import OPTION_SETTINGS, Capacity, EnvOptions
from canter.experience.dataset import Dataset

Workers = Annotated[int, Within(0, 1024)] | Literal["auto"]


class RunSettings(Settings):
    steps: Count = 200_000  # The budget: calls of an environment's step, summed over the copies.
    stop_at_return: float | None = None  # The run is finished once an evaluation's mean return is at least this.
    stop_after_seconds: Positive | None = None  # Save and stop after training this long. The same command goes on.
    seed: CountOrZero = 0  # Every random stream of the run derives from it.
    out: str | None = None  # The run's folder; an existing run there is continued. None: a new one under runs/.
    preset: str | None = "auto"  # Tuned settings to start from: auto (the environment's, if any), none, or a name.
    init_from: str | None = None  # A run's folder or a policy file, whose weights a new run starts from.
    changed_sensors: tuple[str | int, ...] = ()  # Inputs added or removed since init_from; old=new renames one.
    restart: bool = False  # Move the run in `out` aside, and start again.
    allow_code_change: bool = False  # Continue the run although your code was edited.

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Arguments for building the environment.
    wrappers: tuple[Code, ...] = ()  # Applied in order, to the evaluation environment too.
    eval_env: Any | None = None  # Another environment to evaluate on, such as held-out data.
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # eval_env's arguments, or changes to env_kwargs.
    env_workers: Workers = "auto"  # Processes that step the environments; 0 for none. auto: if safe and quicker.
    masks: bool | str = True  # Obey an action mask if there is one. Text names the method or key that gives it.
    critic_only: tuple[str, ...] = ()  # Observation keys that only the critic sees, so that the policy needs none.
    drop_keys: tuple[str, ...] = ()  # Observation keys to ignore.
    layouts: dict[str, str] = field(default_factory=dict)  # By key: channels_first, channels_last, vector or set.
    capacity: Capacity = None  # The most entities in a Sequence or a Graph: one number, or one for each by name.
    points_to: str | None = None  # A set in the observation. The action is then the choice of one of its entities.
    mission: bool = True  # Read the mission of a MiniGrid or BabyAI id, where that varies.
    info_keys: tuple[str, ...] = ()  # Entries of info that the agent gets as batch.info.
    log_info: tuple[str, ...] = ()  # Entries of info to log when an episode ends.
    seed_globals: bool = True  # Give each environment seeded states of its own for random, np.random and torch.
    allow_normalizing_wrappers: bool = False  # Train through Gymnasium's, although no policy has their statistics.

    data: Any | None = None  # Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
    columns: dict[str, Any] = field(default_factory=dict)  # The data's own name for each role: obs, action, reward...
    updates: Count | None = None  # Without an environment: the budget, in place of steps. None: 30,000.
    data_share: Share = 0.5  # With an environment: the share of each replayed batch that is data. 0 ignores them.
    teacher: Any | None = None  # A rule, a policy or a run's folder that the agent imitates, and then improves on.
    teacher_share: Annotated[Schedule, Within(0, 1)] = Schedule("0.98:0@5%")  # The teacher's share of the steps.
    cloning_updates: CountOrZero | None = None  # Behaviour cloning at the start. None: steps / 4, and at most 5,000.
    critic_warmup_share: Share = 0.05  # After cloning, only the critic learns for this share of the run.
    imitation_weight: Annotated[Schedule, Within(0)] = Schedule("0.15:0")  # The strength of imitation after cloning.
    imitation_noise: Share = 0.2  # The cloned policy's exploration noise, for actions scaled to -1 and 1.

    groups: dict[str, list[Any]] = field(default_factory=dict)  # Each group's agents, or patterns, share a policy.
    share_policy: bool = True  # Agents outside `groups` share a policy if their spaces are equal.
    identity: bool = False  # Tell a shared policy which agent it acts for.
    team_reward: bool = False  # Every agent learns from the sum of all agents' rewards.
    discount_per: Literal["step", "decision"] = "step"  # Apply gamma at each step, or at each of an agent's turns.

    cost_limit: CostLimit = None  # A limit on an episode's mean total of info["cost"]; or several, by key of info.
    reward_weights: tuple[float, ...] = ()  # For a reward that is a vector: what each part is worth.
    reward_shaping: Code | None = None  # Your function from a batch of steps to the rewards that the agent learns from.
    compute_reward: Code | None = None  # With hindsight: takes the place of the environment's method of that name.
    late_reward: Code | None = None  # Your function that scores a finished episode. For agents with a replay.
    reward_workers: Annotated[int, Within(0, 1024)] | None = None  # Processes that run late_reward. None: one a core.
    pending_episodes: CountOrZero = 8  # An episode's late reward is taken when this many more have ended.

    device: str = "cpu"  # cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
    threads: Annotated[int, Within(1, 1024)] | None = None  # None: chosen by the size of an update.
    compile: Literal["auto", "on", "off"] = "auto"  # auto compiles unless the run is too short to repay it.
    precision: Literal["float32", "bfloat16"] = "float32"  # bfloat16 speeds up large matrix products in updates.
    asynchronous: bool = False  # Learn in a second thread while the environments step, on slightly older weights.

    progress: bool = True  # Show progress and a summary.
    track: Literal["wandb", "mlflow"] | None = None  # Also send the settings, the metrics and the final policy there.
    log_every_steps: Count = 2_000  # Steps between two rows of metrics.csv.
    log_gradients: bool = False  # Also log the length of each layer's gradient, as grad_norm/LAYER.
    eval_every_steps: CountOrZero | None = None  # 0: never evaluate. None: a tenth of the run, and at least 5,000.
    eval_episodes: Count = 10  # Episodes in each evaluation.
    eval_max_steps: Count | None = None  # An evaluation plays only as many of them as fit in this many steps.
    eval_opponent: Literal["auto", "self", "random"] = "auto"  # For several agents. auto: random, if they compete.
    checkpoint_every_steps: CountOrZero | None = None  # 0: not by steps. None: 100,000, but at most every 10 seconds.
    checkpoint_every_seconds: Positive | None = 300.0  # None: not by the clock.
    keep_policy_every_steps: CountOrZero = 0  # Keep a copy of the policy this often; 0 for never.

    def __post_init__(self) -> None:
        vars(self).update(data=_as_data(self.data), teacher=_as_teacher(self.teacher))
        vars(self)["changed_sensors"] = tuple(map(str, self.changed_sensors))  # A flag gives a place as text.
        _check_call("reward_shaping", self.reward_shaping, "batch")
        _check_call("compute_reward", self.compute_reward, "achieved_goal", "desired_goal", "info")
        _check_call("late_reward", self.late_reward, "episode")
        if self.reward_weights and self.late_reward is not None:
            raise SettingError("reward_weights cannot combine with late_reward, which has parts of its own. Drop one.")

    def inapplicable(self) -> dict[str, str]:
        """The settings that the others leave without effect, and why. Changing one of them is an error."""
        needs: dict[str, tuple[Any, ...]] = {
            "late_reward": (self.late_reward, "reward_workers", "pending_episodes"),
            "init_from": (self.init_from, "changed_sensors"),
            "data": (self.data, "columns", "data_share"),
            "teacher": (self.teacher, "teacher_share"),
            "teacher, and no data": (self.data if self.teacher is None else self.teacher, *WARM_START_SETTINGS),
        }
        return {
            name: f"there is no {needed}. Give one, or leave the setting out"
            for needed, (value, *names) in needs.items()
            for name in (names if value is None else ())
        }

    @property
    def fixed_env_workers(self) -> int:
        """Those that hold all the copies from the start. With "auto", the run's own process builds and has them."""
        return 0 if self.env_workers == "auto" else self.env_workers

    @property
    def dataset(self) -> Dataset | None:
        return None if self.data is None or not self.data_share else Dataset.of(self.data, self.columns)

    @property
    def limits(self) -> dict[str, float]:
        return by_cost(self.cost_limit)

    @property
    def env_options(self) -> EnvOptions:
        return EnvOptions(**{name: getattr(self, name) for name in OPTION_SETTINGS})

    @property
    def eval_period(self) -> int:
        return max(self.steps // 10, 5_000) if self.eval_every_steps is None else self.eval_every_steps

    def eval_period_at(self, step: int) -> int:
        """With `stop_at_return` the budget is only a limit, so the default period starts short and keeps doubling."""
        if self.stop_at_return is None or self.eval_every_steps is not None:
            return self.eval_period
        return min(self.eval_period, 5_000 << (step // 50_000).bit_length())


def _as_data(data: Any) -> str | Dataset | None:
    """A path is stored with the run. Anything else has to be given again, as code has."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None if data is None else Dataset.of(data)


def _as_teacher(teacher: Any) -> Any:
    if isinstance(teacher, str) and ":" in teacher and not os.path.exists(teacher):
        return load_object(teacher)
    if teacher is None or callable(teacher) or hasattr(teacher, "predict"):
        return teacher
    if not isinstance(teacher, str | os.PathLike):
        raise SettingError(
            f"teacher={teacher!r:.60} cannot act. Give a function from an observation to an action, a policy, a run's "
            "folder, or a model with `predict`. Logged actions go in `data`."
        )
    return os.fspath(teacher)


def _check_call(name: str, function: Code | None, *arguments: str) -> None:
    """The first real call comes only after the warm-up."""
    if function is None:
        return
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Written in C, so it may take anything.
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise SettingError(
            f"{name} is called as {name}({', '.join(arguments)}), but yours takes {signature}. Change its parameters."
        ) from None


NOT_STORED = frozenset({"out", "restart", "allow_code_change", "stop_after_seconds", "updates"})
"""These describe one command, not the run."""

DATA = "data"
"""What stands for the environment of a run that has none."""

WARM_START_SETTINGS = ("cloning_updates", "critic_warmup_share", "imitation_weight", "imitation_noise")

NAMES_OR_CODE = ("eval_env", "teacher")
"""These hold a plain name; or with a colon that of code, which is never imported because a stored file says so."""

TEAM_SETTINGS = ("groups", "share_policy", "identity", "team_reward", "discount_per")
"""These apply only to an environment with several agents."""

BUDGET = frozenset({"steps", "stop_at_return"})
"""These say when a run is finished."""

CHANGEABLE = frozenset(
    {
        *BUDGET,
        "preset",  # Only the values that it gave matter.
        "progress",
        "track",
        "device",
        "env_workers",
        "reward_workers",
        "log_every_steps",
        "log_gradients",
        "eval_every_steps",
        "eval_max_steps",
        "checkpoint_every_steps",
        "checkpoint_every_seconds",
        "keep_policy_every_steps",
    }
)
"""These may differ when a run is continued."""

INCIDENTAL = (CHANGEABLE - BUDGET) | {"threads"}
"""These have no bearing on what a run learns, beyond rounding."""


def names_code(name: str, value: Any, known: Mapping[str, Setting]) -> bool:
    """Whether taking this stored value as the setting would import something."""
    if name in NAMES_OR_CODE:
        return ":" in str(value)
    return name in known and known[name].takes_code and value not in ("none", [])
