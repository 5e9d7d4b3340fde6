"""What a run tells its user as it starts, and if it is already finished, is saved halfway or ends untrained."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from canter.core.console import command_line, say
from canter.core.errors import warn
from canter.envs.codec.spaces import describe_leaf
from canter.envs.teams.team import name_some
from canter.envs.watches import stacking_advice
from canter.runs.config import Config
from canter.runs.folder import RunFolder
from canter.training.checkpointer import RunParts

_LARGE_PICTURE = 4096  # Values. With more, it is memory that limits a replay.
_advising = ContextVar("advising", default=True)


@contextmanager
def without_advice() -> Iterator[None]:
    """For the runs of a study, which says itself how to go on with them all."""
    token = _advising.set(False)
    try:
        yield
    finally:
        _advising.reset(token)


def advise(text: str) -> None:
    if _advising.get():
        say(text)


def describe_start(parts: RunParts, folder: RunFolder, faster_gpu: str | None) -> str:
    """`faster_gpu` is one that the run leaves idle, although the user has chosen no device."""
    config, choices, step, groups = parts.config, parts.engine.choices, parts.clock.step, parts.source.groups
    ranks, needs = parts.execution.rank_count, config.agent.needs()
    count = parts.execution.collector.count * ranks
    facts = [
        f"preset {config.run.preset}" if config.run.preset else "default settings",
        "no environment" if config.is_offline else f"{count} environment{'s' * (count > 1)}",
        "compiled" if parts.engine.is_compiling else "eager, as no C compiler works" if choices.compiled else "eager",
        f"{choices.threads} thread{'s' * (choices.threads > 1)}" if choices.device == "cpu" else choices.device,
        *[f"{ranks} ranks, whose updates are eager"] * (ranks > 1),
        *["asynchronous"] * config.run.asynchronous,
        *["action masks"] * any(group.codec.masked for group in groups),
        *[f"tracked with {config.run.track}"] * bool(config.run.track),
    ]
    verb = f"Continuing {config.title} from step {step:,}" if step else f"Training {config.title}"
    lines = [f"The old run is now in {folder.moved_to}."] if folder.moved_to else []
    lines.append(f"{verb} in {folder.path} ({', '.join(facts)})")
    lines += [f"  policy {group.name}: {name_some(group.agents)}" for group in groups if group.agents]
    lines += [f"  {note}" for group in parts.groups if group.data for note in group.data.notes]
    images = [leaf for group in groups for leaf in group.codec.spaces.leaves if leaf.kind == "image"]
    lines += [f"  {leaf.name}: {describe_leaf(leaf)}; `layouts` overrides this guess" for leaf in images]
    if needs.replay and needs.frames == 1:
        large = [leaf.shape for group in groups for leaf in group.codec.spaces.leaves if leaf.size >= _LARGE_PICTURE]
        lines += [f" {advice}"] if (advice := stacking_advice(large)) else []
    lines += _kept_settings(config)
    if faster_gpu:
        lines.append(f'  this machine has a GPU, which should be faster: add device="{faster_gpu}"')
    return "\n".join(lines)


def describe_finished(parts: RunParts, folder: RunFolder) -> str:
    config, clock = parts.config, parts.clock
    more = "a higher stop_at_return" if clock.has_reached_return else f"more {config.unit}"
    advice = (
        f"{folder.path} is already finished, at {clock.step:,} {config.unit}. Give it {more} to extend it, "
        "or restart=True (--restart) to start again."
    )
    return "\n".join([advice, *_kept_settings(config)])


def describe_pause(parts: RunParts, folder: RunFolder) -> str:
    return f"Saved at step {parts.clock.step:,}. To continue: {_resume_command(parts, str(folder.path))}"


def warn_of_no_update(whose: str, config: Config, step: int, due: int) -> None:
    """`due` is the step of the next round of learning."""
    wait = f"learning was next due at step {due:,}" if due > step + 1 else "gathered too little to learn from"
    replay, remedy = config.agent.needs().replay, "a shorter rollout_steps"
    if replay:
        remedy = "a shorter warmup_steps"
        if (config.run.late_reward or replay.episodes or replay.every_episodes) and step > replay.warmup_steps:
            wait, remedy = "too few episodes ended, which these settings wait for", "a time limit"
    warn(
        f"The run ended without a single update, so {whose} is untrained: it took {step:,} steps, and {wait}. "
        f"Give it more steps, or {remedy}."
    )


def _kept_settings(config: Config) -> list[str]:
    return [f"  as stored, since none were given: {kept}"] if (kept := config.describe_kept()) else []


def _resume_command(parts: RunParts, out: str) -> str:
    """`canter resume` will do only if flags can name all the user's code."""
    if parts.execution.rank_count > 1:
        return f"run the same torchrun command again, with out={out!r} (--out)"
    config = parts.config
    code = config.split().code | ({"algorithm": config.algorithm} if ":" in config.algorithm else {})
    code |= {} if config.env_is_id or config.is_offline else {"env": config.env_name}
    has_objects = parts.callbacks.named or config.own_source or config.own_transforms
    if has_objects or not all(".py:" in reference for reference in code.values()):
        return f"run the same code again with out={out!r}"
    flags = [word for name, each in code.items() for word in (f"--{name.replace('_', '-')}", each)]
    return command_line(["canter", "resume", out, *flags])
