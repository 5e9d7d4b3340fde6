"""The folder of a run of `auto`. In the end it is the winner's run with these beside it:

race.safetensors     the candidates, the rounds and the scores
candidates/NAME/     the runs of the others
candidates.csv       the race as a table, and candidates.png as a figure
winner.toml          the winner's settings
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from canter.core.console import say
from canter.runs.files import replacing, write_error
from canter.runs.folder import RunFolder
from canter.studies.auto.race import Candidate, Race, standings


class RaceFolder:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.path = run, run.path
        self.table_path, self.figure_path = run.path / "candidates.csv", run.path / "candidates.png"
        self.winner_path = run.path / "winner.toml"

    def of(self, name: str) -> RunFolder:
        return RunFolder(self.run.candidates_path / name)

    @property
    def runs(self) -> list[RunFolder]:
        inner = sorted(self.run.candidates_path.iterdir()) if self.run.candidates_path.is_dir() else []
        return [self.run, *map(RunFolder, inner)]

    def say_how_to_continue(self) -> None:
        say(f"The race is saved. To continue, run the same again with out={str(self.path)!r} (--out).")

    def publish_leader(self, race: Race) -> Candidate | None:
        """Publishes the best candidate that has been saved, if any has, and returns it."""
        if leader := next((each for each in standings(race) if self.of(each.name).policy_path.exists()), None):
            self.publish(leader.name)
        return leader

    def publish(self, name: str) -> None:
        """Copies a candidate's policy into the folder itself, so that one can be loaded while the race is undecided."""
        leader = self.of(name)
        for source in (leader.config_path, leader.recorded_path, leader.policy_path):
            with replacing(self.path / source.name) as temporary:
                shutil.copyfile(source, temporary)

    def promote(self, name: str) -> None:
        """Moves a candidate's run into the folder itself. After a kill, the same call completes that."""
        if (own := self.of(name)).path.is_dir():
            self._move(own, self.run)
            with suppress(OSError):  # The user has put something there.
                own.lock_path.unlink(missing_ok=True)
                own.path.rmdir()

    def demote(self, name: str) -> None:
        self._move(self.run, self.of(name))

    def forget(self) -> None:
        """Deletes what is left of a race in which nothing was saved, and so nothing is lost."""
        if not self.run.race_path.exists():
            return
        with self._writing():
            for each in reversed(self.runs[1:]):
                for path in (*each.run_files(), each.ledger_path, each.lock_path):
                    with suppress(OSError):
                        path.rmdir() if path.is_dir() else path.unlink()
                with suppress(OSError):
                    each.path.rmdir()
            with suppress(OSError):
                self.run.candidates_path.rmdir()
            for path in (self.table_path, self.figure_path, self.winner_path, self.run.race_path):
                path.unlink(missing_ok=True)

    def _move(self, source: RunFolder, target: RunFolder) -> None:
        with self._writing():
            target.path.mkdir(exist_ok=True)
            if source.run_files() and source.ledger_path.exists():  # The folder itself keeps its mark.
                shutil.copyfile(source.ledger_path, target.ledger_path)
            for path in source.run_files():
                path.replace(target.path / path.name)
            if source is not self.run:
                source.ledger_path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(self.path, error) from error
