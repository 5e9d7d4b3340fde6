"""Plays whole episodes with a trained policy, by default in the environment that it was trained in."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any

from canter.cli.output import print_json, print_rows
from canter.cli.parser import Parser
from canter.cli.stored import PolicyOptions, code_among, env_as_code, open_policy
from canter.core.coercion import Code
from canter.core.settings import Count, CountOrZero, settings_of
from canter.envs.curriculum import split_tasks
from canter.envs.episodes import MAX_EPISODE_STEPS
from canter.envs.source import EnvSource
from canter.runs.settings import RunSettings

if TYPE_CHECKING:
    from canter.runs.policy import Policy
    from canter.runs.policy_file import PolicyFile
    from canter.training.evaluation import Evaluation


class PlayOptions(PolicyOptions):
    seed: CountOrZero = 0  # Policies that are given the same seed meet the same episodes.
    max_steps: Count = MAX_EPISODE_STEPS  # An episode that has not ended by then is stopped.
    env: str | None = None  # Another environment; or the run's again, if it is your own code.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # Arguments for building it, on top of the run's.
    wrappers: tuple[Code, ...] = ()  # The run's wrappers again, or others; "" for none.


class Options(PlayOptions):
    episodes: Count = 100  # How many to play.
    render: bool = False  # Show the episodes in a window, at the environment's own speed.
    json: bool = False  # Print JSON, with every episode's return.


def run(words: Sequence[str]) -> int:
    parser = Parser("eval", __doc__, path="a run's folder, or a policy.safetensors file")
    parser.offer("Flags", Options)
    arguments, typed = parser.read(words)

    policy, stored, options = open_policy(arguments.path, typed, Options)
    env, env_kwargs = environment(arguments.path, stored, options, typed)
    result = _play(policy, EnvSource(env, env_kwargs, options.wrappers), options)
    if options.json:
        print_json(
            {
                "algorithm": stored.algorithm,
                "env": env,
                "step": stored.step,
                "episodes": len(result.returns),
                "mean": result.mean,
                "interval": result.interval,
                "success_rate": result.success_rate,
                "capped": result.capped,
                "returns": result.returns.tolist(),
                "lengths": result.lengths.tolist(),
            }
        )
    else:
        rows = [("return", str(result)), ("length", f"{result.lengths.mean():,.1f} steps on average")]
        print_rows(f"{stored.algorithm} after {stored.step:,} steps, on {env}", rows)
    return 0


def _play(policy: "Policy", source: EnvSource, options: Options) -> "Evaluation":
    from canter.training.evaluation import evaluate_on, opened
    from canter.training.recording import play_on
    from canter.training.screens import window_screen

    counts = {"episodes": options.episodes, "seed": options.seed, "max_steps": options.max_steps}
    if options.render:
        return play_on(window_screen(source.name), policy, source, **counts)
    with opened(source) as env:
        return evaluate_on(policy, env, **counts)


def environment(
    path: str, stored: "PolicyFile", options: PlayOptions, typed: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    from canter.runs.record import require_code, restore_settings

    known = settings_of(RunSettings)
    code = stored.code | code_among(stored.settings, known)
    tasks = split_tasks(stored.env)
    env = options.env or tasks[-1]
    # The run's arguments are for the run's environment, from whichever file that now comes.
    same = env.rpartition(":")[2] in [task.rpartition(":")[2] for task in tasks]
    needed = {name: code[name] for name in ("wrappers", *["env_kwargs"] * same) if name in code}
    named = {name: value for name, value in typed.items() if name != "env" or options.env}
    require_code(env_as_code(stored.env, stored.env_is_id) | needed, named, path)
    kwargs = known["env_kwargs"].read(restore_settings(stored.settings).get("env_kwargs", {})) if same else {}
    return env, kwargs | options.env_kwargs
