"""The source of a run that has no environment. Its steps are updates."""

from dataclasses import replace
from typing import Any

from canter.agents.registry import OFFLINE, registered_name
from canter.core.errors import warn
from canter.envs.factory import opened, spaces_of
from canter.envs.stepping.time_step import new_time_step
from canter.envs.teams.groups import GroupSpec
from canter.envs.teams.team import Team
from canter.runs.config import Config
from canter.training.examples.logged import refuse_for_teams
from canter.training.sources.collector import Collected
from canter.training.sources.source import Source, env_options
from canter.training.sources.teams import AnyCollector


class DataSource(Source):
    def __init__(self, config: Config) -> None:
        from canter.data.reading import read_log  # pandas is slow to import.
        from canter.data.spaces import codec_of

        if registered_name(config.agent_class) not in (None, *OFFLINE):
            warn(
                f"{config.algorithm} trusts the values of actions that the data never take, and no environment will "
                f"correct them. Unless it is meant as a baseline, train one of {', '.join(OFFLINE)}."
            )
        of_env = None
        if config.eval_source is not None:
            with opened(config.eval_source, seed=config.run.seed, options=config.run.env_options) as env:
                if isinstance(env, Team):
                    refuse_for_teams(config)
                else:
                    of_env = spaces_of(env)
        log = read_log(config.run.dataset)
        codec, notes = codec_of(log, env_options(config), of_env)
        self.log = replace(log, notes=(*notes, *log.notes))
        super().__init__([GroupSpec(codec)], new_time_step(codec.spaces, 1, dict.fromkeys(config.run.info_keys, ())))

    def collect(self, collector: AnyCollector, step: int) -> Collected:
        return 1, ()

    def start(self, collector: AnyCollector, state: dict[str, Any] | None) -> None:
        """There is nothing to begin."""

    def state_dict(self) -> dict[str, Any]:
        return {}
