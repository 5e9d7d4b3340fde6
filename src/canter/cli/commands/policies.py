"""`canter eval`, `canter record` and `canter export`."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import canter
from canter.cli import print_json, print_rows
from canter.cli.parser import Parser, flag_of
from canter.cli.stored import PATH_HELP, ChosenEnv, PlayOptions, PolicyOptions, choose_env, open_policy, players
from canter.core.errors import SettingError
from canter.core.settings import Code, Count, Positive, Share, settings_of
from canter.envs.late_reward import with_late_reward
from canter.runs.settings import RunSettings

if TYPE_CHECKING:
    from canter.evaluation.evaluate import Evaluation
    from canter.policies.policy import Policy
    from canter.runs.policy_file import PolicyFile


class EvalOptions(PlayOptions):
    episodes: Count = 100  # How many to play.
    render: bool = False  # Show the episodes in a window, at the environment's own speed.
    json: bool = False  # Print JSON, with every episode's return.
    late_reward: Code | None = None  # The run's own again, to add to each return; none to leave it out.
    csv: str | None = None  # Also write a table to this file, with a row for each step and agent.
    dataset: str | None = None  # Also write the episodes to this new folder, as a Minari dataset.
    epsilon: Share = 0.0  # With --dataset: the share of actions that are replaced by random ones.

    def __post_init__(self) -> None:
        if self.epsilon and self.dataset is None:
            raise SettingError("--epsilon adds noise to a dataset: name its folder with --dataset.")
        for name in ("render", "csv", "seats", "late_reward"):
            if getattr(self, name) and self.dataset is not None:
                raise SettingError(f"{flag_of(name)} and --dataset cannot be combined. Leave one out.")


def run_eval(words: Sequence[str]) -> int:
    """Plays whole episodes with a trained policy, by default in the run's held-out environment, or else its own."""
    parser = Parser("eval", run_eval.__doc__, path=PATH_HELP)
    parser.offer("Flags", EvalOptions)
    arguments, typed = parser.read(words)

    policy, stored, options = open_policy(arguments.path, typed, EvalOptions)
    env = choose_env(arguments.path, stored, options, typed)
    if "late_reward" in stored.code and "late_reward" not in typed and options.dataset is None:
        raise SettingError(
            f"The run's returns include your own late reward ({stored.code['late_reward']}). Name it again with "
            "--late-reward, or score the environment's own rewards alone with --late-reward none."
        )
    result = _play(policy, stored, env, options)
    if options.json:
        by_agent = {str(agent): returns.tolist() for agent, returns in result.agent_returns.items()}
        print_json(
            {
                "algorithm": stored.algorithm,
                "env": env.name,
                "env_role": env.role,
                "env_arguments": list(env.kwargs),
                "step": stored.step,
                "episodes": len(result.returns),
                "mean": result.mean,
                "interval": result.interval,
                "success_rate": result.success_rate,
                "capped": result.capped,
                "returns": result.returns.tolist(),
                "lengths": result.lengths.tolist(),
            }
            | ({"agent_returns": by_agent} if by_agent else {})
            | ({"totals": {name: each.tolist() for name, each in result.totals.items()}} if result.totals else {})
            | ({"limits": result.limits} if result.limits else {})
        )
    else:
        without = ", without the late reward" * ("late_reward" in stored.code and options.late_reward is None)
        rows = [("return", result.describe_return() + without), *result.rows_by_agent(), *result.rows_by_total()]
        rows += [("length", f"{result.lengths.mean():,.1f} steps on average")]
        rows += [(label, path) for label, path in (("table", options.csv), ("dataset", options.dataset)) if path]
        print_rows(f"{stored.algorithm} after {stored.step:,} steps, on {env}", rows)
    return 0


def _play(policy: "Policy", stored: "PolicyFile", env: ChosenEnv, options: EvalOptions) -> "Evaluation":
    from canter.core.serialization import write_csv
    from canter.evaluation.evaluate import evaluate
    from canter.evaluation.recording import play_on, window_screen
    from canter.runs.files import replacing

    given: dict[str, Any] = {name: getattr(options, name) for name in ("episodes", "seed", "max_steps")}
    given |= {"env_kwargs": env.kwargs, "wrappers": env.wrappers}
    if options.dataset is not None:
        from canter.offline import collect

        return collect(policy, env.name, options.dataset, epsilon=options.epsilon, **given)
    if (late_reward := options.late_reward) is not None:
        info_keys = settings_of(RunSettings)["info_keys"].read(stored.settings.get("info_keys"))
        given["wrappers"] = (
            *options.wrappers,
            lambda made: with_late_reward(made, late_reward, policy.codec, info_keys),
        )
    elif "late_reward" in stored.code:
        given["wrappers"] = options.wrappers
    path = None if options.csv is None else _table_path(options.csv)
    play = functools.partial(play_on, window_screen(env.name)) if options.render else evaluate
    result = play(players(policy, options), env.name, table=path is not None, **given)
    if path is not None and result.table is not None:
        with replacing(path) as temporary:
            write_csv(result.table, temporary)
    return result


def _table_path(name: str) -> Path:
    """Refuses a file that must not or cannot be written, before any episode is played."""
    from canter.runs.files import write_error
    from canter.runs.folder import RunFolder

    path = Path(name).expanduser()
    folder = RunFolder(path.parent)
    if path.is_dir() or (path.exists() and path.suffix.lower() != ".csv"):
        raise SettingError(f"{path} exists and is not a .csv file, so it is not replaced. Name a .csv file to write.")
    if path.suffix.lower() not in ("", ".csv"):
        raise SettingError(
            f"{path} does not end in .csv, which is the only format of --csv. Name a .csv file to write."
        )
    if folder.config_path.exists() and path in (folder.episodes_path, folder.metrics_path):
        raise SettingError(f"{path} is the log of a run, so it is not replaced. Name another .csv file to write.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise write_error(path, error) from error
    return path


class RecordOptions(PlayOptions):
    episodes: Count = 1  # How many to film.
    fps: Positive | None = None  # Frames a second. None: the environment's own rate.


def run_record(words: Sequence[str]) -> int:
    """Films a trained policy, by default where its run was evaluated. It needs no display."""
    parser = Parser("record", run_record.__doc__, path=PATH_HELP)
    parser.optional("out", "an .mp4 or .gif file; for PNG frames, a folder or a pattern such as frames/%%04d.png")
    parser.epilog = "Without OUT, it writes video.mp4 in the run's folder."
    parser.offer("Flags", RecordOptions)
    arguments, typed = parser.read(words)

    policy, stored, options = open_policy(arguments.path, typed, RecordOptions)
    env = choose_env(arguments.path, stored, options, typed)
    path = Path(arguments.path).expanduser()
    out = arguments.out or (path if path.is_dir() else path.parent) / "video.mp4"
    result = canter.record(
        players(policy, options),
        env.name,
        out,
        episodes=options.episodes,
        seed=options.seed,
        env_kwargs=env.kwargs,
        wrappers=env.wrappers,
        max_steps=options.max_steps,
        fps=options.fps,
    )
    frames = result.lengths.sum() + len(result.lengths)
    without = ", without the late reward" if "late_reward" in stored.code else ""
    print_rows(f"Wrote {out}", [("env", str(env)), ("return", f"{result}{without}"), ("frames", f"{frames:,}")])
    return 0


class ExportOptions(PolicyOptions):
    agent: str | None = None  # With several agents: the one whose policy to write.
    opset: int | None = None  # Of an ONNX file. None: 20.


def run_export(words: Sequence[str]) -> int:
    """Writes a policy as ONNX or as C, from raw observation to action, and checks the file against the policy."""
    parser = Parser("export", run_export.__doc__, path=PATH_HELP, out="the .onnx or .c file to write")
    parser.offer("Flags", ExportOptions)
    arguments, typed = parser.read(words)
    policy, _, options = open_policy(arguments.path, typed, ExportOptions)
    seat = policy if options.agent is None else policy[options.agent]
    exported = canter.export(seat, arguments.out, opset=options.opset)
    rows = [
        (label, f"{name} [{', '.join(map(str, shape))}] {exported.dtypes[name]}")
        for label, shapes in (("input", exported.inputs), ("output", exported.outputs))
        for name, shape in shapes.items()
    ]
    title = f"Wrote {exported.path}" + (f" and {exported.header}" if exported.header else "")
    print_rows(title, [*rows, ("checked", f"acts as the policy on {exported.checked} observations")])
    return 0
