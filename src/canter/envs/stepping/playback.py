"""Bringing new environments to where a history left off."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from canter.envs.stepping.history import History
from canter.envs.stepping.stepper import Stepper


class Playback:
    """Repeats the calls, seeded resets and steps in their order. Each call is made once, whatever else fails."""

    def __init__(self, stepper: Stepper, history: History, steps: int, reseed_every_steps: int) -> None:
        self._stepper = stepper
        self._history = history
        self._steps = steps
        self._reseed_every_steps = reseed_every_steps
        self._calls = deque(history.calls)
        self.rewards = np.zeros(stepper.count)
        self.failure: str | None = None

    def replay_episodes(self, seeds: Mapping[int, int]) -> None:
        """Replay what each stream has played since it was reset with its entry of `seeds`."""
        try:
            self._run(seeds)
        except Exception as error:  # An environment that has gone another way may refuse a logged action.
            self.failure = f"the environment raised {error!r:.200} while its episode was replayed"

    def repeat_remaining_calls(self) -> None:
        while self._calls:
            self._next_call()

    def _run(self, seeds: Mapping[int, int]) -> None:
        stepper, history = self._stepper, self._history
        waiting = deque(sorted(seeds, key=history.starts.__getitem__))
        running: set[int] = set()
        for round_ in range(history.first_needed, history.round + 1):
            while waiting and (start := history.starts[waiting[0]]).round == round_:
                while len(history.calls) - len(self._calls) < start.calls:
                    self._next_call()
                together = {index: seeds[index] for index in waiting if history.starts[index] == start}
                (stepper.reset if len(together) == stepper.count else stepper.restart)(together, self._steps)
                self.rewards[list(together)] = 0
                running.update(waiting.popleft() for _ in together)
            while self._calls and self._calls[0].round <= round_:
                self._next_call()
            if round_ == history.round:
                return
            history.restore_actions(round_)
            ended = stepper.step(self._steps, running if waiting else None)
            self.rewards += stepper.arrival.reward
            reseeded = history.seeded_long_ago(ended, round_ + 1, self._reseed_every_steps)
            if stepper.seeds_each_episode and running.intersection(reseeded):
                self.failure = "an episode ended early when it was replayed"
                return
            if ended:
                stepper.restart(dict.fromkeys(ended), self._steps)

    def _next_call(self) -> None:
        call = self._calls.popleft()
        try:
            self._stepper.call(call.name, *call.unpack())
        except Exception as error:
            self.failure = f"{call.name} raised {error!r:.200} when it was called again"
