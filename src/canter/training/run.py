"""How a run begins and ends for its user: the banner, the summary, the curve and the result."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from canter.agents.agent import Agent
from canter.agents.settings import ReplaySettings
from canter.analysis.curves import draw_curve
from canter.core.errors import warn
from canter.envs.descriptions import describe_leaf
from canter.envs.teams.team import name_some
from canter.runs.config import Config
from canter.runs.files import replacing
from canter.runs.folder import RunFolder
from canter.runs.logs import Columns, as_table, episode_columns, metric_columns
from canter.runs.policy import Policy
from canter.runs.team_policy import policy_of
from canter.training.archive import recorded
from canter.training.evaluating.evaluation import Evaluation, show_return
from canter.training.loop import Loop
from canter.training.trainee import Trainee, only_agent

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    steps: int  # Taken so far.
    policy: Policy = field(repr=False)
    agents: dict[str, Agent] = field(repr=False)  # By group.
    _episodes: Columns = field(repr=False)  # Tables are made when asked for: pandas is slow to import.
    _metrics: Columns = field(repr=False)
    summary: str = field(repr=False)

    @property
    def agent(self) -> Agent:
        return only_agent(self.agents)

    @cached_property
    def episodes(self) -> "pd.DataFrame":
        """step, return, length, and with several agents each one's return."""
        return as_table(self._episodes)

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        return as_table(self._metrics)


def describe_start(config: Config, loop: Loop, folder: RunFolder) -> str:
    choices, count = loop.engine.choices, loop.collector.count * loop.rank_count
    groups = loop.world.groups
    facts = [
        f"preset {config.run.preset}" if config.run.preset else "default settings",
        f"{count} environment{'s' * (count > 1)}",
        "compiled" if loop.engine.is_compiling else "eager",
        f"{choices.threads} thread{'s' * (choices.threads > 1)}" if choices.device == "cpu" else choices.device,
        *[f"{loop.rank_count} ranks, whose updates are eager"] * (loop.rank_count > 1),
        *["asynchronous"] * config.run.asynchronous,
        *["action masks"] * any(group.codec.masked for group in groups),
    ]
    verb = f"Continuing {config.title} from step {loop.step:,}" if loop.step else f"Training {config.title}"
    lines = [f"The old run is now in {folder.moved_to}."] if folder.moved_to else []
    lines.append(f"{verb} in {folder.path} ({', '.join(facts)})")
    lines += [f"  policy {group.name}: {name_some(group.agents)}" for group in groups if group.agents]
    images = [leaf for group in groups for leaf in group.codec.spaces.leaves if leaf.kind == "image"]
    lines += [f"  {leaf.name}: {describe_leaf(leaf)}; `layouts` overrides this guess" for leaf in images]
    return "\n".join(lines)


def wrap_up(config: Config, loop: Loop, folder: RunFolder, already_finished: bool, seconds: float) -> Run:
    chance = None if already_finished else _close_the_books(loop)
    episodes, metrics = episode_columns(folder.episodes_path), metric_columns(folder.metrics_path)
    if not already_finished:
        try:
            _draw(folder.curve_path, config.title, episodes, metrics, chance)
        except Exception as error:  # No picture is worth the policy.
            warn(f"The learning curve could not be drawn: {error}")
        loop.save_policy()
        for trainee in loop.trainees:
            if not (trainee.updater.updates or loop.stopped):
                _warn_of_no_update(trainee, loop.step)
    agents = loop.agents
    seen = [recorded(trainee.agent, trainee.journal) for trainee in loop.trainees]
    policy = policy_of(loop.world.groups, [agent.clone().cpu().eval() for agent in agents.values()], seen)
    summary = _summary(config, loop, folder, chance, seconds)
    return Run(folder.path, loop.step, policy, agents, episodes, metrics, summary)


def _warn_of_no_update(trainee: Trainee, step: int) -> None:
    whose = f"the policy of {trainee.group.name}" if trainee.prefix else "its policy"
    due = trainee.updater.due
    wait = f"learning was next due at step {due:,}" if due > step + 1 else "gathered too little to learn from"
    settings, remedy = trainee.agent.given_settings, "a shorter rollout_steps"
    if isinstance(settings, ReplaySettings):
        remedy = "a shorter warmup_steps"
        needs_episodes = trainee.collector.late or settings.replay_episodes or settings.update_every_episodes
        if needs_episodes and step > settings.warmup_steps:
            wait, remedy = "too few episodes ended, which these settings wait for", "a time limit"
    warn(
        f"The run ended without a single update, so {whose} is untrained: it took {step:,} steps, and {wait}. "
        f"Give it more steps, or {remedy}."
    )


def _draw(path: Path, title: str, episodes: Columns, metrics: Columns, chance: Evaluation | None) -> None:
    scores = metrics.get("eval_return", np.full(len(metrics["step"]), np.nan))
    evaluated = ~np.isnan(scores)
    with replacing(path) as temporary:
        draw_curve(
            temporary,
            episodes["step"],
            episodes["return"],
            title=title,
            evaluations=(metrics["step"][evaluated], scores[evaluated]),
            random_return=chance.mean if chance else None,
        )


def _close_the_books(loop: Loop) -> Evaluation | None:
    """The last metrics, evaluation and checkpoint. Gives a random policy's score, if the run is evaluated."""
    early = loop.step < loop.settings.steps
    if early:  # Saved first, so that going on from here leaves no trace of the stop.
        loop.checkpoint()
    chance = None
    if loop.evaluator is not None:
        with loop.scoring():
            chance = loop.evaluator.score_random(loop.tally.longest_episode)
        if loop.done_at["evaluate"] < loop.step:
            loop.evaluate(may_be_best=not early)
        elif loop.evaluation is None:  # An earlier process logged it.
            loop.evaluation = loop.evaluator.score(loop.tally.longest_episode)
    if loop.callbacks.on_end and loop.done_at["end"] < loop.step:
        if not early:
            loop.checkpoint()
        try:
            for hook in loop.callbacks.on_end:
                hook(loop)
        except Exception:
            loop.save_policy()
            raise
    loop.done_at["end"] = loop.step
    loop.write_metrics()
    if loop.done_at["histograms"] < loop.step:
        loop.write_histograms()
    if not early:
        loop.checkpoint()
    loop.logs.flush()
    return chance


def _summary(config: Config, loop: Loop, folder: RunFolder, chance: Evaluation | None, seconds: float) -> str:
    rows = {}
    if loop.evaluation is not None and chance is not None:
        rows = {"return": str(loop.evaluation), **dict(loop.evaluation.rows_by_agent()), "random policy": str(chance)}
    elif (recent := loop.tally.recent_return) is not None:
        rows = {"return": f"{show_return(recent)} (the last {len(loop.tally.recent_returns)} episodes of training)"}
    rows |= {"curve": str(folder.curve_path), "policy": str(folder.policy_path)}
    heading = f"{config.title}: {loop.step:,} steps and {loop.updates:,} updates, {seconds:.0f} s"
    return "\n".join([heading, *(f"  {name:<13} {text}" for name, text in rows.items())])
