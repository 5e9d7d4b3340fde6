"""What `canter eval` and `canter record` share: who plays, and in which environment."""

from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

from canter.cli.stored import PolicyOptions, code_among, env_as_code
from canter.core.coercion import Code
from canter.core.errors import SettingError
from canter.core.settings import Count, CountOrZero, settings_of
from canter.envs.curriculum import split_tasks
from canter.envs.episodes import MAX_EPISODE_STEPS, Players
from canter.envs.families import known_specs
from canter.runs.settings import RunSettings

if TYPE_CHECKING:
    from canter.runs.policy import Policy
    from canter.runs.policy_file import PolicyFile


class PlayOptions(PolicyOptions):
    seed: CountOrZero = 0  # Policies that are given the same seed meet the same episodes.
    max_steps: Count = MAX_EPISODE_STEPS  # An episode that has not ended by then is stopped.
    env: str | None = None  # Another environment; or the run's again, if it is your own code.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Arguments for building it, on top of the run's.
    wrappers: tuple[Code, ...] = ()  # The run's wrappers again, or others; "" for none.
    seats: dict[str, str] = field(default_factory=dict)  # By agent: another run that plays it, or random.


def players(policy: "Policy", options: PlayOptions) -> Players:
    """The policy, with others in the seats that were given away."""
    from canter.runs.loading import load
    from canter.runs.team_policy import TeamPolicy
    from canter.training.evaluating.seating import RANDOM

    if not options.seats:
        return policy
    if not isinstance(policy, TeamPolicy):
        raise SettingError("--seats is for a policy of several agents, and this one plays alone. Leave it out.")
    others = {
        agent: RANDOM if name == RANDOM else load(name, sample=options.sample) for agent, name in options.seats.items()
    }
    return {**policy, **others}


def choose_env(
    path: str, stored: "PolicyFile", options: PlayOptions, typed: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The environment's name and arguments. Raises unless any code of the user's that it needs was named again."""
    from canter.runs.record import require_code, restore_settings

    tasks = split_tasks(stored.env)
    env = options.env or tasks[-1]
    if options.env and ":" not in env and (spec := known_specs(env).get(env)):
        env = spec.id  # PettingZoo's ids have several spellings.
    # The run's env_kwargs apply only to the run's environment, though its file may have moved.
    is_the_runs = env.rpartition(":")[2] in [task.rpartition(":")[2] for task in tasks]

    known = settings_of(RunSettings)
    code = stored.code | code_among(stored.settings, known)
    used = ("wrappers", "env_kwargs") if is_the_runs else ("wrappers",)
    needed = env_as_code(stored.env, stored.env_is_id) | {name: code[name] for name in used if name in code}
    named = {name: value for name, value in typed.items() if name != "env" or options.env}  # `--env none` names none.
    require_code(needed, named, path)

    kwargs = known["env_kwargs"].read(restore_settings(stored.settings).get("env_kwargs", {})) if is_the_runs else {}
    return env, kwargs | options.env_kwargs
