"""`canter.train`. It is here because `auto` is many runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from canter.agents.agent import Agent
from canter.agents.registry import is_auto
from canter.training.callbacks import Callback
from canter.training.train import train_algorithm
from canter.training.wrap_up import Run


def train(
    algorithm: str | type[Agent],
    env: Any = None,
    *,
    config: str | Path | None = None,
    callbacks: Iterable[Callback] | None = (),
    **settings: Any,
) -> Run:
    """Trains an algorithm on an environment, or continues the run that is in `out`.

    `algorithm` is a name, an agent class, or "auto", which chooses the algorithm and its settings by a race.
    `env` is an id, a class or function that makes environments,
    `file.py:name`, or an instance; a list is a curriculum, which gives each member an equal part of the steps.
    Without one, it learns from `data` alone.
    Settings come from the environment's preset over the algorithm's defaults, then the TOML file `config`, then the
    keywords. A run that is continued keeps its own values where none are given. `canter train ALGORITHM --help` lists
    them. Under torchrun, all ranks share the one run.
    """
    if is_auto(algorithm):
        from canter.studies.auto.auto import train_auto

        return train_auto(env, settings, config, callbacks)
    return train_algorithm(algorithm, env, settings, config, callbacks)
