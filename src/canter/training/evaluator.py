"""Evaluation during a run, on an environment and episodes of its own.

The environment's own steps are a tenth of a default run or more, so batching the episodes would not be enough, and a
batch rounds differently. Instead a worker plays them with a frozen copy of the compiled policy, while training goes on.
The run can play any of those episodes itself, to the same bits, so it never waits for the worker.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from gymnasium import Env, Space

from canter.accel import Accelerator
from canter.accel.devices import own_gpu_generator
from canter.accel.engine import Engine
from canter.analysis.intervals import mean_interval
from canter.core.console import StopRequest
from canter.core.errors import EnvError
from canter.core.ranks import launched_ranks
from canter.core.seeds import derive_seed
from canter.envs.codec.codec import Codec
from canter.envs.codec.leaves import leaf_names
from canter.envs.codec.observations import MASK_KEY, is_one_number
from canter.envs.codec.spaces import walk
from canter.envs.factory import AnyEnv, EnvFactory, opened, spaces_of
from canter.envs.late_reward import with_late_reward
from canter.envs.stepping.persistent_state import PersistentState
from canter.envs.teams.team import Team
from canter.envs.wrappers import layers, time_limit_of
from canter.evaluation.episodes import PlayedEpisode, Players, play, random_policy
from canter.evaluation.evaluate import Evaluation
from canter.evaluation.seating import seat, with_room
from canter.evaluation.self_play import TELLING_EPISODES, is_contest, over_seats, play_each_seat
from canter.evaluation.worker import EpisodeSet, EvaluationWorker, SharedEvaluation
from canter.policies.policy import Policy, freeze
from canter.policies.verification import undisturbed
from canter.runs.config import Config
from canter.runs.log_tables import Columns, agent_returns
from canter.runs.settings import RunSettings
from canter.state.tracked import device_of, tracked
from canter.training.examples.teacher import open_teacher
from canter.workers.process import usable_cores

_LEAST_CAP = 10_000
# A closer look at a run's end takes at most this many episodes, this many steps, and this share of the run's steps.
_MOST_EPISODES, _MOST_STEPS, _MOST_SHARE = 1_000, 20_000, 0.1
# These two count each episode as if it ran to its time limit.
_LEAST_STEPS_FOR_A_WORKER = 20_000  # In all of a run's evaluations.
_MOST_STEPS_BEHIND = 30_000  # A checkpoint, and so Ctrl-C, may have to play them first.


class Evaluator:
    """Scores a policy, a teacher or random play, always on the same episodes."""

    def __init__(self, env: AnyEnv, policy: Policy, settings: RunSettings, request: StopRequest) -> None:
        self.env, self.policy, self.settings, self.request = env, policy, settings, request
        self.seed = derive_seed(settings.seed, "evaluation")
        self.against_random = isinstance(env, Team) and settings.eval_opponent == "random"
        self._may_be_contest = isinstance(env, Team) and settings.eval_opponent == "auto" and not settings.team_reward
        self.steps_taken = 0
        self._taught: Evaluation | None = None
        players: Any = seat(policy, env, self.seed)[0]
        if isinstance(env, Team):
            for agent in env.agents:
                _check_observations(env.spaces(agent)[0], players[agent])
        else:
            _check_observations(spaces_of(env)[0], players)

    @functools.cached_property
    def persistent_state(self) -> PersistentState:
        """What its environment keeps from one episode to the next."""
        return PersistentState({"evaluation": list(layers(self.env))})

    def choose_opponent(self, read_episodes: Callable[[], Columns]) -> None:
        """By the first episodes of training, so that a resumed run chooses alike."""
        if self._may_be_contest:
            episodes = read_episodes()
            self.against_random = is_contest(agent_returns(episodes))
            self._may_be_contest = len(episodes["step"]) < TELLING_EPISODES

    def score(self, longest_episode: int, policy: Policy | None = None) -> Evaluation:
        def play_as(players: Players) -> Evaluation:
            seated, _ = seat(players, self.env, self.seed)  # Restarts its noise, which no checkpoint has.
            return self._play(seated, longest_episode, len(seats) or 1)

        seats = self.env.agents if self.against_random and isinstance(self.env, Team) else ()
        policy = self.policy if policy is None else policy
        return play_each_seat(policy, seats, play_as) if seats else play_as(policy)

    def score_sampled(self, longest_episode: int) -> Evaluation:
        """On copies, since an agent may count the steps at which it explores."""
        with undisturbed(), ExitStack() as copies:
            for agent in self.policy.networks:
                copies.enter_context(tracked(agent).code.on_copies())
            return self.score(longest_episode, self.policy.sampling_clone())

    def score_both_ways(self, longest_episode: int) -> Evaluation:
        """Under a limit the best policy may be a random one, so its samples are scored too."""
        greedy = self.score(longest_episode)
        return replace(greedy, sampled=self.score_sampled(longest_episode)) if greedy.limits else greedy

    def score_random(self, longest_episode: int) -> Evaluation:
        played = self._play(random_policy(self.env, self.seed), longest_episode)
        return over_seats(dict.fromkeys(played.agent_returns, played)) if self.against_random else played

    def look_closer(self, final: Evaluation, random: Evaluation, steps: int, longest_episode: int) -> "FinalScores":
        """Plays more episodes, if these leave the lead over random play in doubt, and more cost little."""
        settings, scores = self.settings, FinalScores(self, final, random)
        is_limited = settings.eval_max_steps or settings.eval_episodes != RunSettings().eval_episodes
        if is_limited or settings.late_reward or settings.limits or settings.teacher is not None:
            return scores
        count = min(len(final.returns), len(random.returns))
        low, high = mean_interval(final.returns[:count] - random.returns[:count])
        each = int(min(_MOST_STEPS, _MOST_SHARE * steps) / 2)
        seats = len(final.agent_returns) if self.against_random else 1
        episodes = min(_MOST_EPISODES, int(each / max(seats * final.lengths.mean(), random.lengths.mean())))
        if high < 2 * low or episodes < 2 * settings.eval_episodes:
            return scores
        closer = copy.copy(self)
        closer.settings = replace(settings, eval_episodes=episodes, eval_max_steps=each)
        # Either may run out of steps first, and both must be scored on the same episodes.
        final = closer.score(longest_episode)
        closer.settings = replace(closer.settings, eval_episodes=len(final.returns))
        random = closer.score_random(longest_episode)
        if len(random.returns) < len(final.returns):
            closer.settings = replace(closer.settings, eval_episodes=len(random.returns))
            final = closer.score(longest_episode)
        return FinalScores(closer, final, random) if len(final.returns) > count else scores

    def score_teacher(self) -> Evaluation | None:
        """Once, on the same episodes. None without a teacher."""
        if self.settings.teacher is not None and self._taught is None:
            try:
                self._taught = self._play(seat(open_teacher(self.settings), self.env, self.seed)[0], _LEAST_CAP // 2)
            except Exception as error:
                error.add_note("That was the teacher, which was playing the episodes of an evaluation.")
                raise
        return self._taught

    def _play(self, policy: Players, longest_episode: int, plays: int = 1) -> Evaluation:
        """Episodes are capped at twice training's longest, or the time limit. If none has ended, one capped will do."""
        cap = max(_LEAST_CAP, 2 * longest_episode, time_limit_of(self.env))
        with own_gpu_generator(device_of(self.policy.networks[0]), self.seed):
            played = play(
                self.env,
                policy,
                episodes=self.settings.eval_episodes,
                seed=self.seed,
                max_steps=cap,
                total_steps=self.settings.eval_max_steps and max(1, self.settings.eval_max_steps // plays),
                stop_when_capped=not longest_episode,
                give_way=self.request.give_way,
                on_episode=self._count_steps,
                options=self.settings.env_options,
                during_training=True,
            )
        evaluation = Evaluation.of(played, limits=self.settings.limits)
        evaluation.require_costs(self.settings.limits)
        return evaluation

    def _count_steps(self, episode: PlayedEpisode) -> None:
        self.steps_taken += episode.length


class FinalScores(NamedTuple):
    """Of the final policy and of random play, on the evaluator's episodes."""

    evaluator: Evaluator
    final: Evaluation
    random: Evaluation


class Evaluations:
    """A run's evaluator, if it has one, and the best and the latest that it has found.

    An evaluation may be played while training goes on. What is logged meanwhile waits behind it, to keep its place.
    """

    def __init__(
        self, config: Config, policy: Policy, codec: Codec, index: int, request: StopRequest, engine: Engine
    ) -> None:
        """`index` is that of the copy of the environment to make."""
        self._run, self._policy, self._codec, self._index, self._request = config.run, policy, codec, index, request
        on_cpu = engine.accelerator if isinstance(engine.accelerator, Accelerator) else None
        self._accelerator = on_cpu if engine.is_compiling else None
        self._resources = ExitStack()
        self.close = self._resources.close
        self.latest: Evaluation | None = None  # If this process made one.
        self.best_return: float | None = None
        self.best_excess = 0.0  # Of that policy, over the limits on its costs.
        self._worker: EvaluationWorker | None = None
        self._waiting: deque[tuple[SharedEvaluation | None, Callable[[], None]]] = deque()
        factory = config.eval_source if config.run.eval_period else None
        self.evaluator = None if factory is None else self._open(factory)

    def is_best(self, evaluation: Evaluation) -> bool:
        """Limits come before the return. A tie goes to the later policy, which has had more training."""
        return (-evaluation.excess, evaluation.mean) >= (-self.best_excess, self.best_return)

    def begin(self, longest_episode: int, may_lag: bool) -> Evaluation | SharedEvaluation:
        """Of the present weights. Only with `may_lag` can it be unfinished."""
        assert self.evaluator is not None
        worker, accelerator = self._worker, self._accelerator
        if not (worker and accelerator and (policy := freeze(self._policy, accelerator))):
            self.catch_up()
            return self.evaluator.score_both_ways(longest_episode)
        begun, room = worker.add(policy), _MOST_STEPS_BEHIND // (worker.episodes.count * worker.episodes.time_limit)
        if may_lag and room:
            self.catch_up(but_for=room - 1)
            return begun
        worker.finish([*self._unreported(), begun], self._request.give_way)
        self.catch_up()
        return Evaluation.of(worker.result(begun))

    def when_played(self, begun: Evaluation | SharedEvaluation, report: Callable[[Evaluation], None]) -> None:
        if isinstance(begun, Evaluation):
            report(begun)
        elif worker := self._worker:
            self._waiting.append((begun, lambda: report(Evaluation.of(worker.result(begun)))))
            self._report()

    def in_turn(self, write: Callable[[], None]) -> None:
        """Calls it now, or once the evaluations that have begun are reported."""
        self._waiting.append((None, write))
        self._report()

    def catch_up(self, but_for: int = 0) -> None:
        """Finishes and reports the evaluations that have begun, but for this many of the newest."""
        if self._worker and len(begun := self._unreported()) > but_for:
            self._worker.finish(begun[: len(begun) - but_for])
        self._report()

    def _unreported(self) -> list[SharedEvaluation]:
        return [begun for begun, _ in self._waiting if begun]

    def _report(self) -> None:
        if self._worker and self._unreported():
            self._worker.poll()
        while self._waiting and not ((begun := self._waiting[0][0]) and begun.missing):
            self._waiting.popleft()[1]()

    def follow_task(self, factory: EnvFactory, begins: bool) -> None:
        """Without an `eval_env`, a curriculum is judged on its current task, where earlier scores mean nothing."""
        if self.evaluator is not None and self._run.eval_env is None:
            self.catch_up()
            self.close()
            self.evaluator = self._open(factory)
            if begins:
                self.best_return = None

    def _open(self, factory: EnvFactory) -> Evaluator:
        run = self._run
        with ExitStack() as resources:
            env = resources.enter_context(opened(factory, index=self._index, seed=run.seed, options=run.env_options))
            env = with_late_reward(env, run.late_reward, self._codec, run.info_keys)
            evaluator = Evaluator(env, copy.copy(self._policy), run, self._request)
            self._worker = self._worker_for(evaluator, factory) if self._accelerator else None
            if self._worker:
                resources.callback(self._worker.close)
            self._resources.push(resources.pop_all())
        return evaluator

    def _worker_for(self, evaluator: Evaluator, factory: EnvFactory) -> EvaluationWorker | None:
        """Only for short episodes that are known to be the same in another copy, and in any order."""
        run, env, policy = self._run, evaluator.env, self._policy
        if run.threads or launched_ranks() > 1 or usable_cores() < 2:  # The runs of a study are given `threads`.
            return None
        if not (factory.is_stock and isinstance(env, Env)) or env.render_mode or run.late_reward or run.eval_max_steps:
            return None
        if run.limits or with_room(policy, *spaces_of(env)) is not policy:  # Its greedy call is not all they need.
            return None
        time_limit = getattr(env.spec, "max_episode_steps", None) or 0
        if run.steps // run.eval_period * run.eval_episodes * time_limit < _LEAST_STEPS_FOR_A_WORKER:
            return None
        if any(leaf.kind == "image" for leaf in self._codec.spaces.leaves):
            return None
        if not (policy.masked or policy.ignores_masks) and MASK_KEY in env.reset(seed=0)[1]:
            return None  # The policy would be given masks that it was not trained with.
        episodes = EpisodeSet(run.eval_episodes, evaluator.seed, time_limit, run.env_options)
        return EvaluationWorker(episodes, env, factory, self._index, run.seed)


def _check_observations(space: Space[Any], policy: Policy) -> None:
    names, shapes = leaf_names(space), {path: end.shape for path, end in walk(space)}
    for field in policy.observed:
        leaf, shape = field.leaf, shapes.get(field.path)
        fits = field.form or shape == leaf.shape or (field.path and is_one_number(shape, leaf.shape))
        if leaf.name not in names or not fits:
            raise EnvError(
                f"eval_env observes {space}, but the policy needs {leaf.name!r} with shape {leaf.shape}. "
                "Give it the observation space of the environment in training."
            )
