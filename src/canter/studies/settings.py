"""The settings that a study has beyond those of its runs."""

from typing import Annotated, Any

from canter.core.errors import SettingError
from canter.core.settings import Count, CountOrZero, Settings, Within

Jobs = Annotated[int, Within(1, 1024)]


class StudySettings(Settings):
    out: str | None = None  # The study's folder; what is there is continued.
    jobs: Jobs | None = None  # Runs at once. None: all that the cores or the GPUs hold.
    vectorize: bool = False  # Train runs that differ only in seed or schedules side by side, in one process.
    scheduler: Any | None = None  # The address of a Dask scheduler to run on.
    index: CountOrZero | None = None  # Only the run with this number, for job arrays.
    dry_run: bool = False  # Check the runs and list them with their numbers, but start none.
    progress: bool = True  # Show the study's progress.


class MethodSettings(Settings):
    """These may differ between methods and between environments."""

    seeds: Annotated[int | tuple[int, ...], Within(0)] = 5  # How many seeds, from 0; or a list of them.
    best: bool = False  # Score each run's best-evaluated policy, in place of its final one.
    score_episodes: Count = 100  # Episodes on which each run is scored.
    score_seed: CountOrZero = 0  # Chooses those episodes, which are the same for all runs.
    score_sampled: bool = False  # In those episodes a trained policy draws its actions, as in training.
    restart: bool = False  # Move the earlier runs aside, and start again.

    def __post_init__(self) -> None:
        if not self.seeds or (isinstance(self.seeds, tuple) and len(set(self.seeds)) < len(self.seeds)):
            raise SettingError(f"seeds={self.seeds!r:.80} is not valid: it must give at least one seed, and each once.")
