"""The clock, and all that happens by it: learning, logging, evaluation, checkpoints and callbacks."""

import math
import time
from typing import Any

import torch

from canter.agents.agent import Agent
from canter.runs.config import Config
from canter.runs.logs import RunLog
from canter.runs.policy import Policy
from canter.runs.weights import load_arrays, whole_state
from canter.training.archive import Archive
from canter.training.callbacks import Callbacks
from canter.training.collector import Collector
from canter.training.engine import Engine
from canter.training.evaluation import Evaluation
from canter.training.evaluator import Evaluator
from canter.training.progress import Progress
from canter.training.tally import Tally
from canter.training.updater import Updater
from canter.training.world import World

_GLANCE_EVERY_SECONDS = 0.25
_RECHECK_EVERY_STEPS, _RETRACE_EVERY_STEPS = 5_000, 250_000


class Loop:
    """Whoever steps the world calls `collector.act`, `arrive` and `advance` in turn. Callbacks see this object."""

    logs: RunLog  # Opened once it is known where the run goes on from.

    def __init__(
        self, config: Config, world: World, agent: Agent, engine: Engine, archive: Archive, callbacks: Callbacks
    ) -> None:
        self.settings, self.world, self.agent, self.engine = config.run, world, agent, engine
        self.archive, self.callbacks = archive, callbacks
        self.collector = Collector(agent, world.arrival, config, engine.choices.device)
        self.updater = Updater(
            agent, self.collector.journal, self.collector.count, config.run.seed, engine.choices.device
        )
        self.policy = Policy(agent, world.codec)
        self.progress = Progress(config.run.steps, config.run.progress, engine.compiling_seconds)
        self.tally = Tally()
        self.evaluator: Evaluator | None = None
        self.evaluation: Evaluation | None = None  # The latest, if this process made one.
        self.best_return: float | None = None
        self.step, self.stopped = 0, False
        self.done_at = dict.fromkeys(("log", "evaluate", "keep", "recheck", "retrace", "checkpoint"), 0)
        self._next_chore = 0.0
        self._next_glance, self._saved_at = 0.0, time.monotonic()
        moving = {name: schedule for name, schedule in agent.schedules.items() if not schedule.constant}
        # Set at every step, and an array is filled ten times as fast as a tensor.
        values = (getattr(agent.settings, name) for name in moving)
        fills = (value.numpy().fill if value.is_cpu else value.fill_ for value in values)
        self._moving = list(zip(fills, moving.values(), strict=True))

    def log(self, name: str, value: float) -> None:
        self.tally.add({name: float(value)})

    def stop(self) -> None:
        self.stopped = True

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.world.call(method, *args, **kwargs)

    @property
    def running(self) -> bool:
        return self.step < self.settings.steps and not self.stopped

    def arrive(self, steps_taken: int, ended: dict[int, dict[str, float]]) -> None:
        """Takes in one step of the world. `ended` has the logged info of each stream whose episode ended."""
        self.step += steps_taken
        self.collector.record(steps_taken)
        for stream, info in ended.items():
            episode = self.collector.episode(stream, self.step, info)
            self.logs.episode(self.step, episode.return_, episode.length)
            self.tally.add_episode(episode)
            for hook in self.callbacks.on_episode:
                hook(self, episode)
        for hook in self.callbacks.on_step:
            hook(self)

    def advance(self) -> None:
        """Does all that is due. Afterwards, and if an evaluation is abandoned, the run is safe to save."""
        step = self.step
        self.set_schedules()
        if step >= self.updater.due:
            for metrics in self.updater.learn(step):
                self.tally.add(metrics)
                for hook in self.callbacks.on_update:
                    hook(self, metrics)
        if step >= self._next_chore:
            self._do_chores()
        if (now := time.monotonic()) >= self._next_glance:
            self._next_glance = now + _GLANCE_EVERY_SECONDS
            self.progress.update(step, self.tally.recent_return)
            self.logs.flush()
            if now - self._saved_at >= (self.settings.checkpoint_every_seconds or math.inf):
                self.checkpoint()

    def set_schedules(self) -> None:
        for fill, schedule in self._moving:
            fill(schedule.at(self.step, self.settings.steps))

    def _do_chores(self) -> None:
        settings = self.settings
        chores = {
            "log": (settings.log_every_steps, self.write_metrics),
            "evaluate": (settings.eval_period if self.evaluator else 0, self.evaluate),
            "keep": (settings.keep_policy_every_steps, lambda: self.save_policy(kept=True)),
            "recheck": (_RECHECK_EVERY_STEPS, self.engine.recheck),
            "retrace": (_RETRACE_EVERY_STEPS, lambda: self.engine.recheck(retrace=True)),
            "checkpoint": (settings.checkpoint_every_steps, self.checkpoint),
        }
        for name, (period, chore) in chores.items():
            if period and self.step // period > self.done_at[name] // period:
                chore()
                self.done_at[name] = self.step
        self._next_chore = min((self.step // period + 1) * period for period, _ in chores.values() if period)

    def write_metrics(self) -> None:
        if means := self.tally.take_means():
            schedules = {name: each.at(self.step, self.settings.steps) for name, each in self.agent.schedules.items()}
            self.logs.metrics(self.step, {"updates": self.updater.updates} | schedules | means)

    def evaluate(self, may_be_best: bool = True) -> None:
        assert self.evaluator is not None
        self.evaluation = evaluation = self.evaluator.score(self.tally.longest_episode)
        self.done_at["evaluate"] = self.step
        row = {"eval_return": evaluation.mean, "eval_length": evaluation.lengths.mean()}
        success = {} if evaluation.success_rate is None else {"eval_success_rate": evaluation.success_rate}
        self.logs.metrics(self.step, row | success)
        # A tie goes to the later policy, which has had more training.
        if self.best_return is None or (may_be_best and evaluation.mean >= self.best_return):
            self.best_return = evaluation.mean
            self.save_policy(best=True)
        for hook in self.callbacks.on_evaluation:
            hook(self, evaluation)

    def save_policy(self, *, best: bool = False, kept: bool = False) -> None:
        folder = self.archive.folder
        path = folder.best_policy_path if best else folder.kept_policy_path(self.step) if kept else folder.policy_path
        self.archive.save_policy(path, self.step, self.collector.journal)

    def checkpoint(self) -> None:
        """Saves the run and, unless it is about to be wrapped up, its policy: a final policy marks a finished run."""
        self.done_at["checkpoint"] = self.step
        self.archive.save_checkpoint(self.step, self.state_dict(), self.collector.journal)
        if self.step < self.settings.steps:
            self.save_policy()
        self._saved_at = time.monotonic()

    def _parts(self) -> dict[str, Any]:
        return {"collector": self.collector, "updater": self.updater, "tally": self.tally, "callbacks": self.callbacks}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "step": self.step,
            "done_at": self.done_at,
            "best_return": self.best_return,
            "agent": whole_state(self.agent),
            "torch_generator": self.engine.generator_state.numpy(),
            "world": self.world.state_dict(),
            "logs": self.logs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The world and the logs are their owners' to restore."""
        self.step, self.done_at, self.best_return = state["step"], state["done_at"], state["best_return"]
        load_arrays(self.agent, state["agent"])
        self.engine.generator_state = torch.from_numpy(state["torch_generator"])
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
