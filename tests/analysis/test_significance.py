import itertools
import math

import numpy as np
import pytest
from scipy import stats

from canter.analysis.comparisons import (
    LEVEL,
    Baselines,
    FamilySize,
    guarded_welch_test,
    holm,
    judge,
    judge_by_env,
    p_value_floor,
    permutation_test,
    table_of_pairs,
    welch_test,
)
from canter.analysis.intervals import difference_interval, welch_terms


def samples(**methods):
    """Each method has a list of scores for each environment, or None."""
    return {
        name: {f"env-{env}": np.array(seeds, dtype=float) for env, seeds in enumerate(envs) if seeds is not None}
        for name, envs in methods.items()
    }


def test_welch_against_a_worked_example():
    # The means' variances are 1/3 and 16/3, so the degrees of freedom are 17^2 / (1/2 + 16^2/2).
    assert welch_terms([1, 2, 3], [4, 8, 12]) == pytest.approx((-6, math.sqrt(17 / 3), 578 / 257))
    # Against a constant there are two degrees of freedom, for which p is 1 - t / sqrt(t^2 + 2). Here t^2 is 12.
    assert welch_test([1, 2, 3], [0, 0]) == pytest.approx(1 - math.sqrt(12 / 14))
    assert difference_interval([1, 2, 3], [0, 0]) == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)


def test_welch_agrees_with_scipy():
    random = np.random.default_rng(0)
    first, second = random.normal(1, 3, 4), random.normal(0, 1, 9)
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert welch_test(first, second) == pytest.approx(expected.pvalue)
    assert difference_interval(first, second) == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.filterwarnings("error")
def test_scores_that_never_vary():
    assert welch_test([0.1] * 3, [0.1] * 7) == 1  # Their plain means differ in the last bit.
    assert welch_test([500] * 3, [200] * 3) == 0
    assert guarded_welch_test([500] * 3, [200] * 3) == 2 / 2**6
    assert math.isnan(guarded_welch_test([500], [200, 201]))


def test_two_seeds_each_never_give_a_winner():
    assert guarded_welch_test([500, 499], [9, 10]) == p_value_floor(2, 2) == 1 / 8
    assert guarded_welch_test([1, 2, 3], [2, 3, 5]) == welch_test([1, 2, 3], [2, 3, 5])


def test_a_few_seeds_that_agree_do_not_beat_many_that_vary():
    few, many = [1, 1, 1], [1] * 5 + [0] * 5
    assert welch_test(few, many) < LEVEL
    # Of the 286 ways to pick three of these runs, 56 hold only 1s and 10 only 0s.
    assert guarded_welch_test(few, many) == pytest.approx(66 / 286)


def test_the_permutation_test_against_a_worked_example():
    # Each environment has 6 splits, with differences of 2, 1, 0, 0, -1 and -2. Of the 36 sums, 2 are as far out as 4.
    ahead, behind = [np.array([2.0, 3.0])] * 2, [np.array([0.0, 1.0])] * 2
    assert permutation_test(ahead, behind) == 2 / 36
    # A level that an environment gives to all its runs changes nothing, since no run moves to another.
    assert permutation_test([ahead[0], ahead[1] + 1e3], [behind[0], behind[1] + 1e3]) == 2 / 36
    assert permutation_test([np.full(3, 0.1)] * 2, [np.full(4, 0.1)] * 2) == 1


@pytest.mark.parametrize("seeds", [(4, 4), (9, 7)])
def test_drawn_permutations_agree_with_all_of_them(seeds):
    random = np.random.default_rng(1)
    first, second = (
        [random.normal(mean, 1, n) for n in (count, 3, 3)] for mean, count in zip((0.5, 0), seeds, strict=True)
    )
    every = []
    for a, b in zip(first, second, strict=True):
        pooled = np.concatenate([a, b])
        sums = np.array([sum(chosen) for chosen in itertools.combinations(pooled, len(a))])
        every.append(sums / len(a) - (pooled.sum() - sums) / len(b))
    totals = np.abs(every[0][:, None, None] + every[1][:, None] + every[2])
    assert permutation_test(first, second) == pytest.approx(np.mean(totals >= totals[0, 0, 0] - 1e-9), abs=0.015)


def test_holm_against_a_worked_example():
    assert holm([0.04, 0.01, math.nan, 0.03, 0.9]) == pytest.approx([0.09, 0.04, math.nan, 0.09, 0.9], nan_ok=True)
    assert holm([0.01, 0.2], tests=10) == pytest.approx([0.1, 1])
    assert holm([]).size == 0


def test_pairs_are_compared_on_the_environments_that_they_share():
    raw = samples(
        a=[[10, 11, 12], [300, 310, 320], None],
        b=[[0, 1, 2], [0, 10, 20], None],
        c=[[20, 21, 22], None, None],
        d=[None, None, [1, 2, 3]],
    )
    normalized = {name: {env: each / 1000 for env, each in by_env.items()} for name, by_env in raw.items()}
    table = table_of_pairs(judge(raw, normalized))
    assert table[["method", "against", "envs"]].to_numpy().tolist() == [["a", "b", 2], ["c", "a", 1], ["c", "b", 1]]
    assert table["difference"].tolist() == pytest.approx([0.155, 10, 20])
    assert table["p"].tolist() == pytest.approx([2 / 400, 1 / 32, 1 / 32])
    assert table["p_holm"].tolist() == pytest.approx([6 / 400, 2 / 32, 2 / 32])
    assert table["verdict"].tolist() == ["better", "inconclusive", "inconclusive"]


def test_eight_solved_against_two_is_no_rarer_than_by_shuffling():
    """Of the 184,756 ways to deal ten solved seeds, 2 (1 + 100 + 2,025) are as uneven. Welch's test says 0.005."""
    assert guarded_welch_test([1] * 8 + [0] * 2, [1] * 2 + [0] * 8) == pytest.approx(4_252 / 184_756, abs=0.004)


def test_a_baseline_has_no_luck_in_training():
    raw = samples(trained=[[499, 500]], fixed=[[20, 21]])
    assert not judge(raw, raw)[0].is_conclusive
    assert judge(raw, raw, Baselines({"fixed": raw["fixed"]}, {}))[0].is_conclusive


def test_a_pick_by_results_is_corrected_for_every_pair():
    raw = samples(**{f"m{level}": [np.arange(8) + 100 * level] for level in range(12)})
    pairs = judge(raw, raw)
    assert [(pair.method, pair.against) for pair in pairs] == [("m11", f"m{level}") for level in range(10, -1, -1)]
    assert pairs[0].p_holm == pytest.approx(66 * p_value_floor(8, 8))
    two = {name: raw[name] for name in ("m0", "m1")}
    assert judge(two, two, picked_from=FamilySize(10, 10))[0].p_holm == pytest.approx(10 * p_value_floor(8, 8))


def solve_or_fail(random, seeds):
    return (random.random(seeds) < 0.5) + random.normal(0, 0.02, seeds)


def share_with_a_winner(shape, methods, envs, seeds, trials, advantage=0.0, test=judge, against=None):
    random, count = np.random.default_rng(0), 0
    for _ in range(trials):
        raw = samples(**{f"m{m}": [shape(random, seeds) + advantage * m for _ in range(envs)] for m in range(methods)})
        count += any(pair.is_conclusive for pair in test(raw, raw, against=against))
    return count / trials


@pytest.mark.parametrize("shape", [lambda random, seeds: random.normal(size=seeds), solve_or_fail])
@pytest.mark.parametrize(
    ("methods", "envs", "seeds"), [(2, 1, 2), (2, 1, 5), (4, 1, 3), (4, 1, 5), (2, 3, 3), (3, 2, 4)]
)
def test_identical_methods_seldom_get_a_winner(shape, methods, envs, seeds):
    trials = 600
    assert share_with_a_winner(shape, methods, envs, seeds, trials) <= stats.binom.ppf(0.995, trials, LEVEL) / trials


@pytest.mark.parametrize(("test", "envs"), [(judge, 1), (judge_by_env, 3)])
def test_neither_a_reference_nor_many_environments_make_winners_of_identical_methods(test, envs):
    trials, normal = 200, lambda random, seeds: random.normal(size=seeds)
    share = share_with_a_winner(normal, 4, envs, 8, trials, test=test, against=["m0"])
    assert 0 < share <= stats.binom.ppf(0.995, trials, LEVEL) / trials


@pytest.mark.parametrize("envs", [1, 3])
def test_a_real_difference_is_found(envs):
    assert share_with_a_winner(lambda random, seeds: random.normal(size=seeds), 2, envs, 5, 50, advantage=3) > 0.9
