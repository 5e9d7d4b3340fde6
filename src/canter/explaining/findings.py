"""The checks of a run's learning. Each gives a finding, or None if it has no clear evidence."""

import math
from typing import Any

import numpy as np

from canter.analysis.intervals import mean_interval, welch_terms
from canter.core.arrays import Array
from canter.core.limits import column_of
from canter.core.schedule import Schedule
from canter.evaluation.evaluate import Evaluation, show_return
from canter.explaining.evidence import LEAST_EPISODES, AgentEvidence, Evidence
from canter.runs.log_tables import EXCESS
from canter.runs.logs import Finding

_CLEAR = 3.0  # Standard errors. The episodes of a run are not independent, so two would be too few.
_NEARLY_ALWAYS = 0.95
_WILD_KL, _WILD_GAIN = 1.0, 10.0
_LEEWAY = 0.05  # Of a limit.
_AT_ONCE = 3  # Steps.


def find(run: Evidence) -> list[Finding]:
    """Causes come before their symptoms."""
    if run.is_offline:  # The other findings are of exploring, and of training's episodes.
        return list(filter(None, (_diverging(run, each, is_failing=False) for each in run.agents)))
    collapsed, no_better = _collapsed(run), _no_better_than_random(run)
    is_failing = bool(collapsed or no_better)
    faults = [
        *(_over_its_limit(run, name, limit) for name, limit in run.limits.items()),
        _never_rewarded(run),
        *(_diverging(run, each, is_failing) for each in run.agents),
        ends_early := _ends_early(run),
        *(_stuck_at_bounds(run, each, is_failing) for each in run.agents),
        collapsed,
        _greedy_is_worse(run) or _poor_on_held_out(run),
        no_better,
        _below_teacher(run),
    ]
    return list(filter(None, [*faults, None if collapsed or ends_early else _still_improving(run)]))


def _over_its_limit(run: Evidence, name: str, limit: float) -> Finding | None:
    column, final = column_of(name), run.final
    if not len(run.episodes["step"]):
        return Finding(
            "limit never measured",
            f"no episode ended in training, so {name} was never charged for",
            "Give the environment a time limit, and set the limit for an episode of that length.",
        )
    steps, costs = run.episodes["step"], run.episodes[column]
    late = costs[steps >= min(0.8 * run.step, steps[-1])]
    if _is_clearly_over(late, limit) and final and final.costs[name] <= limit:
        return Finding(
            "exploring uses up the limit",
            f"the last episodes of training have a {name} of {show_return(late.mean())}, and the greedy policy only "
            f"{show_return(final.costs[name])}, where the limit is {limit:,g}",
            "The price follows training, so the greedy policy may be more careful than it need be. Let exploration end "
            "lower, with `epsilon`, `noise_std` or `entropy_weight`.",
        )
    if _is_clearly_over(late, limit):
        prices = run.logged(f"price/{column}", 0.5)[1]
        rising = f", while its price went from {prices[0]:.3g} to {prices[-1]:.3g}" if len(prices) > 1 else ""
        return Finding(
            "limit looks unreachable",
            f"the last episodes of training have a {name} of {show_return(late.mean())}, and the limit is "
            f"{limit:,g}{rising}",
            f"The cheapest episode had {show_return(costs.min())}. Raise the limit, see that the agent's actions can "
            "lower this cost, or give it more `steps`.",
        )
    if not (final and final.sampled and _is_clearly_over(final.totals[name], limit)):
        return None
    is_sampling_within = not _is_clearly_over(final.sampled.totals[name], limit)
    return Finding(
        "greedy over its limit" if is_sampling_within else "over its limit in evaluation",
        f"the greedy policy has a {name} of {show_return(final.costs[name])}, and sampling has "
        f"{show_return(final.sampled.costs[name])}, where the limit is {limit:,g}",
        "Under a limit the best policy may be a random one: act with canter.load(folder, sample=True) (--sample). "
        * is_sampling_within
        + "canter.load(folder, best=True) gives the best greedy policy that kept the limit, if one did.",
    )


def _is_clearly_over(costs: Array, limit: float) -> bool:
    return _beats(costs, np.full(len(costs), (1 + _LEEWAY) * limit), 0.9)


def _never_rewarded(run: Evidence) -> Finding | None:
    """A cost of each step that nothing ever relieves is no reward either."""
    rewards = _rewards(run)[0]
    returns = [column for name, column in run.episodes.items() if name.startswith("return") and len(column)]
    if not (seen := list(filter(len, [rewards, *returns]))) or any(each.max() > 0 or np.ptp(each) for each in seen):
        return None
    count = len(run.episodes["step"])
    earned = f"all {count:,} episodes of training" if count else f"each of the last {len(rewards):,} steps"
    return Finding(
        "never rewarded",
        f"{earned} earned exactly {show_return(returns[0][0] if count else rewards[0])}, so nothing told one "
        "action from another",
        "No episode ended, so give the environment a time limit. " * (not count)
        + "Reward progress with reward_shaping, or start from easier tasks in a curriculum."
        + ' To explore further, try curiosity="icm".' * _may_turn_on(run, "curiosity", "icm")
        + ' With goals, try hindsight="future".' * _may_turn_on(run, "hindsight", "future"),
    )


def _diverging(run: Evidence, agent: AgentEvidence, is_failing: bool) -> Finding | None:
    """A blow-up may be over by the end, having wrecked the policy. So a run that fails is judged by its worst rows."""

    def size_of(name: str) -> float:
        values = np.abs(run.logged(agent.prefix + name, 0 if is_failing else 0.75)[1])
        return 0.0 if not len(values) else float(values.max() if is_failing else np.median(values[-3:]))

    evidence = ""
    if (divisor := agent.reward_divisor) is not None:
        low, high = _possible_values(run, agent, divisor)
        slack = max(-low, high) + 5 * divisor  # New networks have values of about one divisor.
        if not low - slack <= agent.mean_value <= high + slack:
            evidence = f"mean_value is {agent.mean_value:.3g}, and the rewards allow about {low:.3g} to {high:.3g}"
        elif (loss := size_of("critic_loss")) > ((high - low + slack) / divisor) ** 2:
            evidence = f"critic_loss reached {loss:.3g}, which means errors larger than any return"
    if not evidence and (kl := size_of("kl")) > _WILD_KL:
        evidence = f"kl reached {kl:.3g}, so that one rollout replaced the policy; about 0.01 is usual"
    if not evidence and is_failing and agent.largest_gain > _WILD_GAIN / (2.5 if size_of("dead_units") > 0.4 else 1):
        evidence = f"weights have grown until a layer magnifies its input {agent.largest_gain:,.0f} times"
        evidence += f", and {size_of('dead_units'):.0%} of the units died" * (size_of("dead_units") > 0.1)
    if not evidence:
        return None
    wanted = {"normalize_reward": True, "layer_norm": True, "target_kl": 0.02, "max_grad_norm": 10}
    others = [f"{name}={value}" for name, value in wanted.items() if _may_turn_on(run, name, value)]
    others += ["gamma=0.99"] * (run.settings["gamma"] == 1 and run.may_try("gamma", 0.99))
    return Finding("diverging", agent.prefix + evidence, f"Try {', or '.join(['a tenth of the lr', *others])}.")


def _possible_values(run: Evidence, agent: AgentEvidence, divisor: float) -> tuple[float, float]:
    gamma, lengths = run.settings["gamma"], run.episodes["length"]
    horizon = 1 / (1 - gamma) if gamma < 1 else lengths.max() if len(lengths) else run.step
    rewards = np.array([-1, 1]) if run.settings["clip_reward"] else agent.reward
    # A soft value counts entropy as a reward, and an early high temperature lingers in it.
    bonus = divisor * np.nanmax(np.abs(_column(run, agent, "alpha") * _column(run, agent, "entropy")), initial=0)
    returns = np.concatenate([run.episodes["return"], horizon * (rewards - bonus), horizon * (rewards + bonus)])
    return float(returns.min(initial=0)), float(returns.max(initial=0))


def _ends_early(run: Evidence) -> Finding | None:
    final, random = run.final, run.random
    lengths, returns, after = run.untrained("length"), run.untrained(), run.trained("length")
    if final and random and not run.is_self_play:
        kept = 0 if run.is_held_out else len(lengths)
        lengths, returns = np.append(lengths[:kept], random.lengths), np.append(returns[:kept], random.returns)
        after = final.lengths
    rewards, terminated = _rewards(run)
    if not (len(lengths) and len(after) and terminated.any()) or after.mean() > 0.6 * lengths.mean():
        return None
    usual = returns.sum() / lengths.sum() if terminated.all() else rewards[~terminated].mean()
    if usual >= 0 or run.trained().sum() > 0 or not _lead(lengths, after) > 2 or _may_be_the_goal(run, after, usual):
        return None
    return Finding(
        "learned to end episodes early",
        f"they last {show_return(after.mean())} steps, against {show_return(lengths.mean())} untrained, and a step "
        f"earns {show_return(usual)}, so ending saves costs",
        "Charge more for failing than the remaining steps would cost, or pay for each step survived, as with "
        'reward_shaping. If ending is the goal, say so in info["is_success"].',
    )


def _may_be_the_goal(run: Evidence, lengths: Array, usual: float) -> bool:
    """Reaching a goal also ends the costs. Where the environment does not say which it is, its rewards must."""
    for name in ("eval_success_rate", "success_rate"):
        if len(rates := run.logged(name, 0.9)[1]):
            return bool(rates[-3:].mean() > 0.25)
    rewards, terminated = _rewards(run)
    last, costs = rewards[terminated].mean(), rewards[~terminated]
    if last > 0:
        return True
    if last < 1.25 * usual or np.quantile(lengths, 0.9) <= _AT_ONCE:  # A penalty, or an end that takes no skill.
        return False
    if len(costs) and last < 1.001 * np.quantile(costs, 0.1) < 0:  # Costs that rise to the end warn of it.
        return False
    # A steady cost asks only for haste, and one that falls to the end leads there.
    return bool(last > usual / 2 or not len(costs) or np.ptp(np.quantile(costs, [0.1, 0.9])) < -usual / 2)


def _stuck_at_bounds(run: Evidence, agent: AgentEvidence, is_failing: bool) -> Finding | None:
    """Bounds are often the best control. So they count only in a run that fails, or if the action never changes."""
    if not (numbers := agent.greedy_numbers).size:
        return None
    near = 0.9 if is_failing else 0.98
    upper, lower = (numbers >= near).mean(0), (numbers <= -near).mean(0)
    if not is_failing and (agent.has_choices or np.maximum(upper, lower).min() < 0.99):
        return None
    for where, share in {"its upper bound": upper, "its lower bound": lower, "a bound": upper + lower}.items():
        if share.max() >= _NEARLY_ALWAYS:
            return Finding(
                "actions stuck at their bounds",
                f"element {share.argmax()} of the {agent.prefix}action is at {where} for {share.max():.0%} of "
                "recent observations",
                "If the best action may lie beyond, widen the action space. If it lies inside, try a lower lr"
                + " or initial_log_std=-1" * (run.uses("initial_log_std") and run.settings["initial_log_std"] > -1)
                + ", and see that the reward charges for too much.",
            )
    return None


def _collapsed(run: Evidence) -> Finding | None:
    """It has lost much of what it had gained, by its evaluations or by its training."""
    evidence, final, random = "", run.final, run.random
    steps, scores = run.logged("eval_return")
    if run.limits:  # What was earned over a limit had to be given up.
        steps, scores = (each[run.logged(EXCESS)[1] == 0] for each in (steps, scores))
    if final and random and len(scores) and min(len(final.returns), len(random.returns)) > 1:
        spread = max(final.returns.std(ddof=1), random.returns.std(ddof=1))
        spread = spread or np.append(run.training(0, 1), final.mean).std()  # All of those may miss a rare reward.
        error = spread / math.sqrt(min(len(final.returns), run.settings["eval_episodes"]))
        gain, loss = scores.max() - random.mean, scores.max() - final.mean
        if min(gain, loss) > 5 * error and loss > 0.4 * gain:  # The best of many is also a lucky one.
            evidence = _fall("its evaluation", scores.max(), steps[scores.argmax()], final.mean)
    remedy = "canter.load(folder, best=True) gives the best policy. " * bool(evidence)
    parts = {end: part for end in np.arange(1, 19) / 20 if len(part := run.training(end - 0.05, end)) >= 5}
    is_alike = not run.is_held_out
    start = random.returns if random and is_alike else run.untrained()
    if not (evidence or run.limits) and parts and len(start) and len(last := run.trained()):
        end = max(parts, key=lambda end: parts[end].mean())
        best, now = parts[end], max(last.mean(), final.mean if final and is_alike else -math.inf)
        is_clear = min(_lead(best, last), _lead(best, start)) > _CLEAR + 1
        if is_clear and now < (best.mean() + start.mean()) / 2:
            evidence = _fall("its return in training", best.mean(), run.since + end * (run.step - run.since), now)
    if not evidence:
        return None
    lower = f', as in lr="{lr.level / 3:.1g}:0"' if isinstance(lr := run.settings["lr"], Schedule) else ""
    return Finding("collapsed from its best", evidence, f"{remedy}Try a lower lr that falls{lower}.")


def _fall(what: str, best: float, step: float, last: float) -> str:
    return f"{what} was {show_return(best)} at step {step:,.0f}, and {show_return(last)} at the end"


def _greedy_is_worse(run: Evidence) -> Finding | None:
    """The returns of training raise the suspicion, and sampling on the evaluation's own episodes settles it."""
    final, random, trained = run.final, run.random, run.trained()
    if not (final and random and run.play_sampled and _lead(trained, final.returns) > 2):
        return None
    if not _falls_short(final.mean, trained.mean(), random.mean):
        return None
    sampled = run.play_sampled()
    if not (_falls_short(final.mean, sampled.mean, random.mean) and _beats(sampled.returns, final.returns, 0.9)):
        return None
    explorers = [name for name in ("entropy_weight", "epsilon", "target_entropy") if run.uses(name)]
    return Finding(
        "greedy much worse than sampled",
        f"the greedy policy earns {show_return(final.mean)}, and sampling earns {show_return(sampled.mean)} on the "
        "same episodes",
        "Act with canter.load(folder, sample=True) (--sample), or train with "
        f"{f'a lower {explorers[0]}' if explorers else 'more steps'}.{_advice_on_memory(run)}",
    )


def _falls_short(score: float, other: float, random: float) -> bool:
    return other - score > abs(other - random) / 3


def _below_teacher(run: Evidence) -> Finding | None:
    final, random, teacher = run.final, run.random, run.teacher
    if not (final and random and teacher and _falls_short(final.mean, teacher.mean, random.mean)):
        return None
    if teacher.excess or not _beats(teacher.returns, final.returns):
        return None
    return Finding(
        "below its teacher",
        f"it earns {show_return(final.mean)} and its teacher {show_return(teacher.mean)}, on the same episodes",
        f"Try more `steps`, so that it sees more of the teacher.{_advice_on_memory(run)}",
    )


def _poor_on_held_out(run: Evidence) -> Finding | None:
    """Each gain is over its own random play, since other data may be harder for any policy."""
    final, random, trained, untrained = run.final, run.random, run.trained(), run.untrained()
    if not (run.is_held_out and final and random and _lead(trained, untrained) > _CLEAR):
        return None
    is_at_time_limit = final.lengths.min() == max(final.lengths.max(), random.lengths.max())  # It may be another.
    scale = min(1.0, final.lengths[0] / run.training(0, 1, "length").max()) if is_at_time_limit else 1.0
    gain = scale * (trained.mean() - untrained.mean())
    if final.mean - random.mean > gain / 2 or not _beats(random.returns + gain, final.returns, 0.9):
        return None
    return Finding(
        "good in training and poor on held-out data",
        f"training rose from {show_return(untrained.mean())} to {show_return(trained.mean())}, but held out it earns "
        f"{show_return(final.mean)}, where random play earns {show_return(random.mean)}",
        "Train on more varied data, or remove what identifies an episode with drop_keys."
        + " A smaller `hidden` also memorises less." * run.uses("hidden"),
    )


def _no_better_than_random(run: Evidence) -> Finding | None:
    """A few evaluated episodes may not show a gain that the many of training do."""
    final, random, trained, untrained = run.final, run.random, run.trained(), run.untrained()
    if run.limits and (random is None or random.excess):  # Keeping a limit may well earn less than ignoring it.
        return None
    has_gained = _lead(trained, untrained) > _CLEAR
    if final and random:
        is_alike = len(trained) and not run.is_held_out
        has_gained &= max(final.mean, trained.mean() if is_alike else -math.inf) > random.mean
        has_gained |= bool(is_alike) and _lead(trained, random.returns) > _CLEAR
        is_worse = len(final.returns) > 1 and _beats(random.returns, final.returns)
        if _beats(final.returns, random.returns) or _always_beats(final, random) or (has_gained and not is_worse):
            return None
        evidence = f"it earns {show_return(final.mean)} and random play {show_return(random.mean)}, on the same "
        evidence += f"{len(final.returns):,} episodes" + ", which is within their noise" * (final.mean > random.mean)
    elif has_gained or len(untrained) < LEAST_EPISODES:
        return None
    else:
        evidence = f"its last {len(trained):,} episodes earned {show_return(trained.mean())}"
        evidence += f", and its first {len(untrained):,} earned {show_return(untrained.mean())}"
    horizons = {0.9: "noisy and prompt", 0.999: "delayed"}
    tries = [f"gamma={gamma} if rewards are {kind}" for gamma, kind in horizons.items() if run.may_try("gamma", gamma)]
    remedy = f"Try {', or '.join(['four times the `steps`', *tries])}.{_advice_on_memory(run)}"
    is_in_doubt = bool(final and random and final.mean > random.mean and len(final.returns) <= LEAST_EPISODES)
    return Finding("no better than random", evidence, "`canter eval` plays more episodes. " * is_in_doubt + remedy)


def _still_improving(run: Evidence) -> Finding | None:
    """By a twentieth of its whole gain. Training also improves as exploration fades, so evaluations must agree."""
    evidence, final, random = "", run.final, run.random
    start, before, after = run.training(0, 0.25), run.training(0.5, 0.75), run.training(0.75, 1)
    start, earlier = start[: len(run.untrained()) or None], run.logged("eval_return", 0.4, 0.8)[1]
    same = final.returns[: run.settings["eval_episodes"]] if final else np.zeros(1)  # It may have played more.
    if run.has_reached_return or (final and len(earlier) and same.mean() <= earlier.mean()):
        return None
    if len(start) and _lead(after, before) > 2.5 and _is_a_good_part(start.mean(), before.mean(), after.mean()):
        evidence = f"training earned {show_return(before.mean())} in its third quarter"
        evidence += f", and {show_return(after.mean())} in its last"
    elif final and random and len(earlier):
        best = run.logged("eval_return", 0, 0.8)[1].max()
        if _is_a_good_part(random.mean, best, mean_interval(same)[0]):
            evidence = f"it earns {show_return(same.mean())}, and at most {show_return(best)} before its last fifth"
    # No number, since the `steps` that were given to auto are more than its winner's.
    remedy = "Go on, with " + "twice the `steps` and " * (run.step >= run.settings["steps"]) + "the same `out`."
    return Finding("still improving", evidence, remedy) if evidence else None


def _is_a_good_part(start: float, before: float, after: float) -> bool:
    return 0 < after - start < 20 * (after - before)


def _advice_on_memory(run: Evidence) -> str:
    if run.settings["memory"] or run.settings["frame_stack"] > 1:
        return ""
    setting = 'memory="gru"' if run.may_try("memory", "gru") else "frame_stack=4"
    return f" If the observation lacks what a good action depends on, try {setting}."


def _may_turn_on(run: Evidence, setting: str, value: Any) -> bool:
    return not run.settings.get(setting) and run.may_try(setting, value)


def _column(run: Evidence, agent: AgentEvidence, name: str) -> Array:
    return run.metrics.get(agent.prefix + name, np.zeros(len(run.metrics["step"])))


def _rewards(run: Evidence) -> tuple[Array, Array]:
    """The newest rewards of all groups, and which of them ended a task."""
    reward = np.concatenate([np.zeros(0), *(each.reward for each in run.agents)])
    return reward, np.concatenate([np.zeros(0, bool), *(each.terminated for each in run.agents)])


def _lead(first: Array, second: Array) -> float:
    """By how many standard errors the first mean is higher. Zero if there are too few episodes to tell."""
    difference, error, _ = welch_terms(first, second)
    if math.isnan(difference) or not difference:
        return 0.0
    return difference / error if error else math.copysign(math.inf, difference)


def _always_beats(first: Evaluation, second: Evaluation) -> bool:
    """The sign test. One disaster of the second's widens the t-interval, and so would speak for it."""
    wins = [one > other for one, other in zip(first.returns, second.returns, strict=False)]
    return all(wins) and 0.5 ** len(wins) < 0.025


def _beats(first: Array, second: Array, level: float = 0.95) -> bool:
    """Of returns on the same episodes. With one episode, it alone decides."""
    count = min(len(first), len(second))  # A cap may have ended either early.
    differences = first[:count] - second[:count]
    return bool((mean_interval(differences, level)[0] if count > 1 else differences[0]) > 0)
