"""The usual source: environments that one run has to itself."""

from collections.abc import Sequence
from typing import Any

from canter.core.errors import SettingError
from canter.envs.contract import Env
from canter.envs.curriculum import Curriculum
from canter.envs.factory import EnvFactory
from canter.envs.stepping.envs import Envs, open_envs
from canter.runs.config import Config
from canter.training.choices import env_workers, usable_threads
from canter.training.evaluator import Evaluations
from canter.training.sources.collector import Collected
from canter.training.sources.source import Source, env_options
from canter.training.sources.teams import AnyCollector

SEED_BATCH_KEY = "cohort"  # In the state of a source that the runs of a seed batch share.


class EnvSource(Source):
    def __init__(self, config: Config, count_was_given: bool = False) -> None:
        self._config = config
        self._evaluations: Evaluations | None = None
        self.envs = envs = self._open()
        super().__init__(envs.groups, envs.time_step)
        self.fingerprint = envs.fingerprint
        self.is_in_tensors = isinstance(envs, Envs) and not envs.stepper.needs_replay
        if self.is_in_tensors and config.run.asynchronous and envs.stepper.get_state():  # type: ignore[union-attr]
            envs.close()
            raise SettingError(
                "asynchronous cannot apply to a TensorEnv: its steps and updates are compiled together, and leave "
                "nothing to wait for. Leave it out."
            )
        if count_was_given and envs.count != config.agent.num_envs:
            envs.close()
            raise wrong_count(config, envs.count)

    def begin(self, collector: AnyCollector) -> None:
        collector.begin(self.envs.reset(), range(self.envs.count))

    def collect(self, collector: AnyCollector, step: int) -> Collected:
        envs = self.envs
        actions = collector.act(step)
        time_step = envs.step(actions)
        self.restarts_due = ended = {stream: envs.episode_info(stream) for stream in envs.ended} if envs.ended else {}
        return collector.record(time_step, step, ended, envs.taken)

    def restart(self, collector: AnyCollector) -> None:
        collector.begin(self.time_step, self.envs.restart())

    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> str | None:
        if state is None or SEED_BATCH_KEY in state:
            self.begin(collector)
            why = "its environment was shared with other runs, which only their study's vectorize brings back"
            return None if state is None else why
        if not self.envs.load_state_dict(state):  # It has then started new episodes.
            collector.begin(self.time_step, range(self.envs.count))
        return self.envs.inexact_reason

    def state_dict(self) -> dict[str, Any]:
        return self.envs.state_dict()

    def close(self) -> None:
        self.envs.close()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.envs.call(name, *args, **kwargs)

    def move_to(self, device: str) -> None:
        if isinstance(self.envs, Envs):
            self.envs.stepper.move_to(device)

    def keep_whole_info(self) -> None:
        self.envs.keep_whole_info()

    def attach_evaluations(self, evaluations: Evaluations) -> None:
        self._evaluations, evaluator, factory = evaluations, evaluations.evaluator, self._config.eval_source
        if evaluator and isinstance(self.envs, Envs) and self.envs.holds(evaluator.env):
            raise SettingError("eval_env is the very environment that is trained on. Give it an instance of its own.")
        if evaluator and factory and not (factory.is_stock or factory.is_instance):
            self.envs.save_also(evaluator.persistent_state)

    def fresh_fingerprint(self) -> str | None:
        try:
            with self._open() as others:
                return others.fingerprint
        except Exception:  # It was opened a moment ago, so it allows no second copy, and that one has to do.
            return self.fingerprint

    @property
    def swaps_generators(self) -> bool:
        return self.envs.swaps_generators

    @property
    def own_copies(self) -> Sequence[Env]:
        return self.envs.own_copies if isinstance(self.envs, Envs) else ()

    def _open(self) -> Envs | Curriculum:
        config, run = self._config, self._config.run
        threads = run.threads or usable_threads()
        copies: dict[str, Any] = {"count": config.agent.num_envs, "seed": run.seed, "threads": threads}
        copies["workers"] = env_workers(run)
        if len(config.tasks) == 1:
            return open_envs(config.tasks[0], env_options(config), **copies)
        return Curriculum(config.tasks, env_options(config), budget=run.steps, on_task=self._follow_task, **copies)

    def _follow_task(self, factory: EnvFactory, begins: bool) -> None:
        if self._evaluations is not None:
            self._evaluations.follow_task(factory, begins)
            self.attach_evaluations(self._evaluations)


def wrong_count(config: Config, count: int) -> SettingError:
    return SettingError(
        f"num_envs={config.agent.num_envs} cannot apply: what you handed over has {count}, and is not copied. "
        "Leave num_envs out, or pass a class or function that makes one environment."
    )
