"""A race by successive halving (Jamieson and Talwalkar 2016): its scores, who goes on, and how its steps are shared.

There are up to three rounds. After each, the candidates pause and are judged: their greedy policies play the same new
episodes. They are ranked by those returns and by their latest returns in training, and the better half goes on to twice
as many steps. The winner then trains alone, and ends with about half of the budget. What a stop
costs, in replayed episodes and a further evaluation, is not counted in that budget.

Every choice is a function of the stored scores, so neither the number of cores nor an interruption can change one.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.agents.registry import ALGORITHMS
from canter.core.errors import FormatError
from canter.evaluation.evaluate import show_return
from canter.runs.config import Config
from canter.runs.files import fields_from, load_tree, save_tree

_KIND = "race"

MOST_CANDIDATES = 8
_TRAINING_SHARES = 0.5, 0.5, 0.65  # Of the budget, for all candidates' training in a race of one, two or three rounds.
_JUDGING_SHARE = 0.07  # Of the budget, for judging them.
_MOST_RACING_SHARE = 0.8  # No round starts that would bring the steps spent past this share of the budget.
_TREND_WEIGHT = 0.5  # The share of its latest gain that a candidate is expected to gain again.
_LONG_EPISODE_STEPS = 400  # Several times the horizon of gamma=0.99.
_FIRST_ROUND_STEPS = 1_250  # A first round takes at least this times candidates ** 2, since more of them lie closer.
LEAST_STEPS = round(2 * 2**2 * _FIRST_ROUND_STEPS / _TRAINING_SHARES[0])  # For two candidates in one round.

MOST_FINAL_EPISODES = 100
_FINAL_EVALUATIONS = 3  # Of the greedy policy, a random one, and perhaps the sampled one.


@dataclass(frozen=True)
class RoundScore:
    """How one candidate did, at the end of a round."""

    step: int
    returns: list[float]  # Of the greedy policy. Episode k of a round is the same for all candidates.
    training: list[float]  # The mean return of training, in each quarter of its steps so far. NaN without an episode.
    judging_steps: int
    replay_steps: int  # What it takes to bring its environments back to mid-episode, if it goes on.
    longest_episode: int
    excess: float = 0.0  # How far the greedy policy's costs are over their limits, with some leeway.

    @property
    def mean(self) -> float:
        return sum(self.returns) / len(self.returns)

    def __str__(self) -> str:
        return show_return(self.mean) + " (over a limit)" * bool(self.excess)


@dataclass(eq=False)
class Candidate:
    name: str  # Also that of its folder.
    algorithm: str
    settings: dict[str, Any]
    scores: list[RoundScore] = field(default_factory=list)  # One for each round that it has finished.
    problem: str = ""  # Why it was dropped, if it failed.
    failed_at: int = 0

    @property
    def step(self) -> int:
        return max([self.failed_at, *(score.step for score in self.scores)])

    @property
    def spent(self) -> int:
        """Every step that its environments have taken."""
        resumed_from = self.scores if self.problem else self.scores[:-1]
        judging = sum(score.judging_steps for score in self.scores)
        return self.step + judging + sum(score.replay_steps for score in resumed_from)


@dataclass(eq=False)
class Race:
    """All that is known of a race: who runs in it, its rounds, and the scores so far."""

    env: str
    env_is_id: bool
    settings: dict[str, Any]  # Those that the user gave, as config.toml would hold them.
    code: dict[str, str]  # Those that hold the user's code, by what it was called.
    candidates: list[Candidate]
    rounds: list[list[int]]  # For each: how many take part, and the step to which they train. Empty for a lone one.
    planned_steps: int  # What the candidates' schedules span, until the winner's true share is known.
    why_alone: str = ""
    winner: str = ""  # Whose run is in the folder itself.
    jobs: int = 0  # The last that was given, since a simulator may allow no more. 0 if none was.

    def named(self, name: str) -> Candidate:
        return next(each for each in self.candidates if each.name == name)

    def write(self, path: Path) -> None:
        save_tree(path, asdict(self), _KIND)

    @classmethod
    def read(cls, path: Path) -> "Race":
        try:
            race = cls(**fields_from(load_tree(path, _KIND), cls))
            race.candidates = [Candidate(**fields_from(each, Candidate)) for each in race.candidates]
            for each in race.candidates:
                each.scores = [RoundScore(**fields_from(score, RoundScore)) for score in each.scores]
                # Neither may lead out of the folder, or to code.
                if each.algorithm not in ALGORITHMS or not each.name.replace("-", "").isalnum():
                    raise KeyError(each.name)
            if race.winner not in ("", *(each.name for each in race.candidates)):
                raise KeyError(race.winner)
        except KeyError:
            raise FormatError(
                f"{path} is not a race. Restore it from a copy, or start again with restart=True (--restart)."
            ) from None
        return race


class Round(NamedTuple):
    number: int
    step: int
    waiting: list[Candidate]  # Those that have yet to finish it.
    judging_steps: int  # For each.


def plan_rounds(steps: int, candidates: int) -> list[list[int]]:
    """Each round's number of candidates and last step, or no rounds if the budget is too small for a race.

    The first has as many candidates as it can tell apart. Each later one has half of them, and twice the steps.
    """
    for count in range(min(candidates, MOST_CANDIDATES), 1, -1):
        counts = [count]
        while counts[-1] > 2:
            counts.append(-(-counts[-1] // 2))
        rounds = [[each, 2**number] for number, each in enumerate(counts)]
        first = int(_TRAINING_SHARES[len(rounds) - 1] * steps / _training_steps(rounds))
        if first >= _FIRST_ROUND_STEPS * count**2:
            return [[each, factor * (first // 1000 * 1000)] for each, factor in rounds]
    return []


def planned_steps(steps: int, rounds: list[list[int]]) -> int:
    """About how far the winner will get."""
    return int(steps * (1 - _JUDGING_SHARE)) - _training_steps(rounds) + rounds[-1][1] if rounds else steps


def _training_steps(rounds: list[list[int]]) -> int:
    return sum(count * (step - before) for (_, before), (count, step) in itertools.pairwise([[0, 0], *rounds]))


def next_round(race: Race, steps: int, stop_at_return: float | None) -> Round | None:
    """None once the race is decided."""
    field, spent = race.candidates, 0
    for number, (count, step) in enumerate(race.rounds):
        field = _after_first_round(field, count, race.candidates[0]) if number == 1 and count > 2 else field[:count]
        judging_steps = int(_JUDGING_SHARE * steps / len(race.rounds) / count)
        if number:
            latest = [each.scores[number - 1] for each in field]
            spent += sum(step - score.step + score.replay_steps for score in latest)
            judging = sum(allowance_for(judging_steps, score.longest_episode, step) for score in latest)
            has_reached = stop_at_return is not None and any(x.mean >= stop_at_return and not x.excess for x in latest)
            if len(field) < 2 or has_reached or spent + judging > _MOST_RACING_SHARE * steps:
                return None
        else:
            spent = step * len(field)
        if waiting := [each for each in field if len(each.scores) == number and not each.problem]:
            return Round(number, step, waiting, judging_steps)
        field = _ranked([each for each in field if len(each.scores) > number], number)
        spent += sum(each.scores[number].judging_steps for each in field)
    return None


def _after_first_round(ranked: list[Candidate], count: int, favourite: Candidate) -> list[Candidate]:
    """The `count` candidates that go on from the first of three rounds.

    So early a score is weak evidence. Beside the leader, the portfolio's first choice therefore keeps its place, and
    where episodes are long so does a candidate with a long horizon, which starts slowly.
    """
    long_ones = (each for each in ranked if each.scores[0].longest_episode >= _LONG_EPISODE_STEPS)
    far_sighted = next((each for each in long_ones if each.name.endswith("-far")), None)
    places = [*ranked[:1], *(each for each in ranked if each in (favourite, far_sighted)), *ranked]
    kept = list(dict.fromkeys(places))[:count]
    return [each for each in ranked if each in kept]


def allowance_for(judging_steps: int, longest_episode: int, step: int) -> int:
    """The steps for judging a candidate: enough for one whole episode, up to a quarter of its steps of training."""
    return max(judging_steps, min(longest_episode, step // 4))


def standings(race: Race) -> list[Candidate]:
    """The best first: by the rounds that each has finished, and by its last score. Those that failed come last."""
    order = list(race.candidates)
    for number in range(len(race.rounds)):
        scored = _ranked([each for each in order if len(each.scores) > number], number)
        order = scored + [each for each in order if each not in scored]
    return sorted(order, key=lambda each: bool(each.problem))


def _ranked(field: Sequence[Candidate], number: int) -> list[Candidate]:
    """Those within their limits come first. A tie keeps the order."""
    scores = [each.scores[number] for each in field]
    leads = {each: sum(_lead(each.scores[number], other) for other in scores) for each in field}
    return sorted(field, key=lambda each: (each.scores[number].excess, -leads[each]))


def _lead(one: RoundScore, other: RoundScore) -> float:
    """How far `one` is ahead: the mean of its leads as judged and in training.

    Neither is enough alone, since a greedy policy is erratic as it learns, and training includes exploration.
    """
    common = min(len(one.returns), len(other.returns))  # On the episodes that both played, luck cancels.
    judged = float(np.mean(one.returns[:common]) - np.mean(other.returns[:common]))
    trained = _forecast(one) - _forecast(other)
    return judged if math.isnan(trained) else (judged + trained) / 2


def _forecast(score: RoundScore) -> float:
    """The return in training a little further on, since one that is still rising is worth more than its level."""
    _, second, _, last = score.training
    return last + _TREND_WEIGHT * max(0.0, last - second)


def winner_budget(race: Race, shared: Config, copies: int, time_limit: int | None) -> dict[str, Any]:
    """The winner's `steps`, `eval_every_steps` and `eval_max_steps`, which share what is left of the budget."""
    run, winner = shared.run, race.named(race.winner)
    left = run.steps - sum(each.spent for each in race.candidates) - sum(s.replay_steps for s in winner.scores[-1:])
    if shared.eval_source is None or run.eval_every_steps == 0:
        return {"steps": _after(winner.step, left, copies), "eval_every_steps": 0}

    seen = max((score.longest_episode for each in race.candidates for score in each.scores), default=0)
    each = _evaluation_steps(shared, time_limit or seen)
    left -= _FINAL_EVALUATIONS * each
    period = run.eval_every_steps or (None if run.stop_at_return is None else 10 * each)
    if period:  # One more is due as it takes over.
        left = (left - each) * period // (period + each)
    steps = _after(winner.step, left, copies)
    return {"steps": steps, "eval_every_steps": period or steps, "eval_max_steps": each}


def _after(step: int, more: int, copies: int) -> int:
    """`step` and up to `more` steps, in whole steps of all `copies`, since any other budget would be overrun."""
    return step + max(1, more // copies) * copies


def _evaluation_steps(shared: Config, episode_steps: int) -> int:
    """The steps that one evaluation of the winner may take: about 1% of the budget, and never over a tenth.

    `episode_steps` is 0 if nothing is known of how long an episode is.
    """
    run = shared.run
    most = min(max(1, run.steps // 10), run.eval_max_steps or run.steps)
    if run.eval_max_steps or "eval_episodes" in shared.given:
        episodes = run.eval_episodes if "eval_episodes" in shared.given else MOST_FINAL_EPISODES
        return min(most, 2 * episodes * episode_steps or most)
    if episode_steps:
        wanted = max(run.steps // 100, min(5 * episode_steps, run.steps // 25), episode_steps)
        wanted = min(wanted, 2 * MOST_FINAL_EPISODES * episode_steps)
    else:
        wanted = max(run.steps // 25, 1000)
    if run.eval_every_steps:
        wanted = min(wanted, max(run.eval_every_steps // 5, episode_steps or 1000))
    return min(most, wanted)
