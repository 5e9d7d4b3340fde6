"""How a run ends: the last evaluation and checkpoint, the findings, the curve, the policy and the summary."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from canter.agents.agent import Agent
from canter.analysis.curves import draw_curve
from canter.core.console import AbandonedError
from canter.core.errors import warn
from canter.evaluation.evaluate import Evaluation
from canter.explaining.diagnostics import NEWEST_ROWS
from canter.explaining.evidence import AgentEvidence, Evidence
from canter.explaining.findings import find
from canter.explaining.summary import summarize, summary_rows
from canter.policies.policy import Policy, policy_of
from canter.policies.recorded import recent_observations
from canter.policies.sharing import origin_of
from canter.policies.verification import check_policy_file, undisturbed
from canter.policies.weights import copy_for_acting
from canter.runs.config import Config
from canter.runs.config_file import are_equal, comparable
from canter.runs.events import histogram_columns
from canter.runs.files import replacing
from canter.runs.folder import RunFolder
from canter.runs.log_tables import Columns, as_table, episode_columns, filled, metric_columns
from canter.runs.logs import Finding, read_findings, write_findings
from canter.training.agent_group import AgentGroup, only_agent
from canter.training.checkpointer import RunParts
from canter.training.evaluator import Evaluator, FinalScores
from canter.training.messages import warn_of_no_update
from canter.training.recorder import Recorder
from canter.training.view import RunView, curve_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Run:
    """What `canter.train` returns: the trained policy, the logs as tables, and the summary."""

    path: Path  # Its folder.
    steps: int  # Taken so far. With auto, those of the winner's training.
    finished: bool  # False if `stop_after_seconds` or a callback stopped it, so that the same call would go on.
    policy: Policy = field(repr=False)  # The final policy.
    agents: dict[str, Agent] = field(repr=False)  # By group.
    _episodes: Columns = field(repr=False)  # Tables are made when asked for: pandas is slow to import.
    _metrics: Columns = field(repr=False)
    summary: str = field(repr=False)  # The lines that are printed at its end.
    findings: list[Finding] = field(repr=False)  # What it noticed about its own learning. A healthy run has none.
    compilation: str = field(repr=False)  # What this call compiled, left to PyTorch or ran eagerly, a line for each.
    _view: RunView = field(repr=False)

    @property
    def agent(self) -> Agent:
        """The trained agent, where there is only one group."""
        return only_agent(self.agents)

    @cached_property
    def episodes(self) -> "pd.DataFrame":
        """step, return, length, each cost and part of the reward, and with several agents each one's return."""
        return as_table(self._episodes)

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """The rows of metrics.csv: losses, schedules and evaluations, by step."""
        return as_table(self._metrics)

    @cached_property
    def histograms(self) -> "pd.DataFrame":
        """A row for each bin of the histograms that TensorBoard gets: name, step, low, high and count."""
        return as_table(histogram_columns(self.path, self.steps))

    @cached_property
    def replay(self) -> "pd.DataFrame":
        """The transitions in its last checkpoint's replay, oldest first and in the environment's own units."""
        from canter.data.replays import replay_table  # pandas is slow to import.

        return replay_table(RunFolder(self.path))

    def plot(self, path: str | Path | None = None, metrics: str | Sequence[str] | None = None) -> "Figure":
        """Draws the learning curve, with these columns of `metrics` below it. `path` saves it as .png, .svg or .pdf."""
        return self._view.plot(path, metrics, self._metrics)

    def _repr_html_(self) -> str:
        return self._view.html(self.findings)


def _gather_evidence(parts: RunParts, folder: RunFolder, random: Evaluation | None) -> Evidence:
    """`random` is the score of random play, if this process has evaluated the run."""
    config, step, evaluator = parts.config, parts.clock.step, parts.evaluations.evaluator
    run, tasks = config.run, max(1, len(config.tasks))
    # An instance may be a real machine, which takes no steps for the sake of a finding.
    may_play = random is not None and config.eval_source is not None and not config.eval_source.is_instance
    final, longest = parts.evaluations.latest, parts.means.longest_episode
    if may_play and parts.clock.is_complete and evaluator and final and random:
        evaluator, final, random = _look_closer(FinalScores(evaluator, final, random), step, longest)
    return Evidence(
        config.values(),
        config.agent,
        step,
        episode_columns(folder.episodes_path),
        metric_columns(folder.metrics_path),
        final=final,
        random=random,
        play_sampled=functools.partial(_play_sampled, evaluator, final, longest) if may_play and evaluator else None,
        look_at_agents=lambda: list(map(_look_at, parts.groups)),
        since=min(max(0, step - 1) * tasks // run.steps, tasks - 1) * run.steps // tasks,
        is_held_out=_is_held_out(config),
        against_random=evaluator is not None and evaluator.against_random,
        has_reached_return=parts.clock.has_reached_return,
        teacher=evaluator.score_teacher() if evaluator and random else None,
        logged_returns=data.returns if (data := parts.groups[0].data) else None,
        is_offline=config.is_offline,
    )


def _look_closer(scores: FinalScores, steps: int, longest_episode: int) -> FinalScores:
    try:
        return scores.evaluator.look_closer(scores.final, scores.random, steps, longest_episode)
    except AbandonedError:
        raise
    except Exception as error:  # No score is worth the policy.
        warn(f"The run is judged on {len(scores.final.returns)} episodes, since a further one failed: {error!r}")
        return scores


def _is_held_out(config: Config) -> bool:
    run = config.run
    if config.is_offline:
        return False
    if isinstance(run.eval_env, str | type) and run.eval_env == config.env:
        return not are_equal(*(comparable({"kwargs": each}) for each in (run.eval_env_kwargs, run.env_kwargs)))
    return run.eval_env is not None or bool(run.eval_env_kwargs)


def _look_at(group: AgentGroup) -> AgentEvidence:
    storage, diagnostics = group.storage, group.diagnostics
    rows = storage.arrivals(storage.stop - NEWEST_ROWS)
    return AgentEvidence(
        group.prefix,
        storage.take("reward", rows).astype(float),
        storage.take("terminated", rows),
        float(group.agent.reward_scale.divisor) if diagnostics.learns_stored_rewards else None,
        diagnostics.of_networks().get("mean_value", 0.0),
        diagnostics.largest_gain(),
        diagnostics.greedy_numbers(),
        bool(group.agent.spaces.choices),
    )


def _play_sampled(evaluator: Evaluator, final: Evaluation | None, longest_episode: int) -> Evaluation:
    return (final and final.sampled) or evaluator.score_sampled(longest_episode)


def wrap_up(parts: RunParts, folder: RunFolder, recorder: Recorder | None, seconds: float) -> Run:
    """A run that had finished before has no `recorder`, and nothing is written."""
    config, clock = parts.config, parts.clock
    estimates = config.is_offline and config.run.eval_period
    if recorder and (estimates or not clock.is_complete):
        # Saved first, so that going on after a stop leaves no trace of it, and a failed estimate loses no training.
        recorder.checkpointer.save()
    doubts = _assess(recorder, folder) if recorder and estimates else []
    evidence = _gather_evidence(parts, folder, _evaluate_and_save(recorder) if recorder else None)
    findings = None if recorder else read_findings(folder, clock.step)
    findings = doubts + _find(evidence) if findings is None else findings
    seen = [recent_observations(group.agent, group.storage) for group in parts.groups]
    if recorder:
        write_findings(folder, clock.step, findings)
        try:
            _draw(folder.curve_path, config.title, evidence)
        except Exception as error:  # No picture is worth the policy.
            warn(f"The learning curve could not be drawn: {error}")
        recorder.checkpointer.save_policy()
        check_policy_file(folder, [each.agent for each in parts.groups], seen)
        for group in parts.groups:
            if clock.step >= clock.budget and not (group.updater.has_learned or clock.stopped):
                whose = f"the policy of {group.spec.name}" if group.prefix else "its policy"
                warn_of_no_update(whose, config, clock.step, group.updater.due)
    agents = parts.agents
    policy = policy_of(parts.source.groups, list(map(copy_for_acting, agents.values())), seen, origin=origin_of(config))
    rows = [*summary_rows(evidence), ("curve", str(folder.curve_path)), ("policy", str(folder.policy_path))]
    view = RunView(_heading(parts, seconds), rows, curve_of(config.title, evidence))
    summary = summarize(view.heading, rows, findings)
    logs, report = (evidence.episodes, evidence.metrics), parts.engine.report()
    return Run(folder.path, clock.step, clock.is_complete, policy, agents, *logs, summary, findings, report, view)


def _find(evidence: Evidence) -> list[Finding]:
    try:
        return find(evidence)
    except AbandonedError:
        raise
    except Exception as error:  # No finding is worth the policy.
        warn(f"The run's findings could not be made: {error!r}")
        return []


def _draw(path: Path, title: str, run: Evidence) -> None:
    with replacing(path) as temporary:
        draw_curve(temporary, **curve_of(title, run))


def _assess(recorder: Recorder, folder: RunFolder) -> list[Finding]:
    """Logs what an offline run's data say of its policy."""
    from canter.offline.assessment import assess  # pandas is slow to import.

    parts = recorder.parts
    group, needs = parts.groups[0], parts.config.needs()
    assert group.data is not None
    recorder.progress.say("Estimating the policy's return from the data.")
    with undisturbed():
        policy = policy_of(parts.source.groups, [copy_for_acting(group.agent)])
        measures, doubt = assess(policy, group.data.log, group.data.episode, needs.gamma, parts.config.run.seed)
        measures |= group.data.held_out_measures(policy.agent)
    if (returns := group.data.returns) is not None:
        measures["logged_return"] = float(returns.mean())
    logged = metric_columns(folder.metrics_path)  # A process that died while it wrapped up may have written the row.
    if measures and not any(parts.clock.step in filled(logged, name)[0] for name in measures):
        recorder.write_row(measures)
    if doubt is None:
        return []
    remedy = "Try it with care, or keep it nearer the data: train bc, or lower advantage_weight or q_weight."
    return [Finding("strays from the data", doubt, remedy)]


def _evaluate_and_save(recorder: Recorder) -> Evaluation | None:
    """The last metrics, evaluation and checkpoint. Gives a random policy's score, if the run is evaluated."""
    parts, checkpointer = recorder.parts, recorder.checkpointer
    clock, evaluations, longest = parts.clock, parts.evaluations, parts.means.longest_episode
    early = not clock.is_complete
    random_score = None
    if (evaluator := evaluations.evaluator) is not None:
        evaluator.choose_opponent(recorder.logs.read_episodes)
        with checkpointer.saving_if_scoring_fails():
            random_score = evaluator.score_random(longest)
        if clock.done_at["evaluate"] < clock.step:
            recorder.evaluate(counts=not early)
        elif evaluations.latest is None:  # An earlier process logged it.
            evaluations.latest = evaluator.score_both_ways(longest)
    if parts.callbacks.on_end and clock.done_at["end"] < clock.step:
        if not early:
            checkpointer.save()
        try:
            for hook in parts.callbacks.on_end:
                hook(recorder.training)
        except Exception:
            checkpointer.save_policy()
            raise
    clock.done_at["end"] = clock.step
    recorder.write_metrics(last=True)
    if clock.done_at["histograms"] < clock.step:
        recorder.write_histograms()
    if not early:
        checkpointer.save()
    recorder.logs.flush()
    return random_score


def _heading(parts: RunParts, seconds: float) -> str:
    config, clock = parts.config, parts.clock
    reached = f"; reached stop_at_return={config.run.stop_at_return:g}" if clock.has_reached_return else ""
    steps = "" if config.is_offline else f"{clock.step:,} steps and "
    return f"{config.title}: {steps}{parts.updates:,} updates, {seconds:.0f} s{reached}"
