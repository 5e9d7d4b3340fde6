"""`against`, `score`, the verdicts on each environment, and methods with identical scores."""

import json
from pathlib import Path

import pytest
from made_runs import make_member, make_study
from small_study import SETTINGS, Paid, launch

import canter
from canter.analysis.comparisons import p_value_floor
from canter.cli import main
from canter.runs.folder import RunFolder
from canter.runs.logs import Finding, write_findings
from canter.studies.compare import Launch
from canter.studies.folder import Member, Score, StudyQuestion, tracked_as, write_member, write_question, write_score


def around(level, seeds=5):
    return [level + seed for seed in range(seeds)]


def pairs(table, *more):
    return table[["method", "against", *more, "verdict"]].to_numpy().tolist()


def test_a_win_that_fifteen_pairs_hide_is_found_among_five():
    scores = {"solved": around(496, 4), "idle": around(18, 4)} | {f"m{n}": [10, 90, 30 + n, 70] for n in range(4)}
    every, chosen = canter.Study(make_study("s", scores)), canter.Study("s", against="idle")
    assert (len(every.comparisons), set(every.comparisons["verdict"])) == (15, {"inconclusive"})
    assert chosen.comparisons["against"].tolist() == ["idle"] * 5
    assert chosen.comparisons["p_holm"][0] == pytest.approx(5 * 2 / 4**4)
    assert chosen.verdict == "solved is better than idle. For m3, m2, m1 and m0 against idle it is inconclusive."


def test_a_method_behind_its_reference_is_worse():
    make_study("s", {"low": around(0), "ppo": around(50), "high": around(100), "top": around(200)})
    study = canter.Study("s", against="ppo")
    assert pairs(study.comparisons, "difference", "probability") == [
        ["top", "ppo", 150, 1, "better"],
        ["high", "ppo", 50, 1, "better"],
        ["low", "ppo", -50, 0, "worse"],
    ]
    assert study.verdict == "top and high are better than ppo. low is worse than ppo."
    assert study.select(method=["low", "ppo"]).verdict == "low is worse than ppo (p = 0.002)."
    assert study.without(method="ppo").verdict == "There is no verdict, since ppo has no score to test against."
    assert len(canter.Study("s", against=["ppo", "low"]).comparisons) == 4


@pytest.fixture
def grid():
    for lr, level in ((0.1, 10), (0.2, 20), (0.3, 30)):
        make_study("s", {"dqn": around(level, 6)}, grid={"lr": lr, "gamma": 0.5})
        make_study("s", {"mine": around(level + 100, 6)}, grid={"lr": lr})


@pytest.mark.usefixtures("grid")
def test_a_label_stands_for_its_grid_and_a_pick_is_corrected_for_every_such_pair():
    study = canter.Study("s", against="dqn")
    assert len(study.comparisons) == 9
    (row,) = study.best().comparisons.itertuples()
    assert row.p_holm == pytest.approx(9 * p_value_floor(6, 6))


@pytest.mark.usefixtures("grid")
def test_one_point_of_a_grid_can_be_the_reference_and_outlasts_a_pick():
    name = "dqn (lr=0.1, gamma=0.5)"
    assert canter.Study("s", against=name).best().comparisons["against"].tolist() == [name] * 2
    assert set(canter.Study("s", against=f"{name},mine (lr=0.1)").comparisons["against"]) == {name, "mine (lr=0.1)"}


def test_every_method_of_a_large_study_meets_the_reference():
    for level in range(12):
        make_member("s", f"m{level}", level, episodes=[])
    assert canter.Study("s", against="m3").comparisons["against"].tolist() == ["m3"] * 11


def test_each_environment_has_its_verdict_under_one_correction():
    make_study("s", {"a": around(100), "b": around(0)}, env="Maze")
    make_study("s", {"a": around(0), "b": around(100)}, env="Cliff")
    make_study("s", {"a": around(1), "b": around(0)}, env="Flat")
    study = canter.Study("s")
    assert study.comparisons["verdict"].tolist() == ["inconclusive"]
    assert study.verdicts == {
        "Cliff": "b is better than a (p = 0.006).",
        "Flat": "The comparison is inconclusive: these seeds do not tell a and b apart.",
        "Maze": "a is better than b (p = 0.006).",
    }
    assert study.comparisons_by_env["p_holm"][0] == pytest.approx(3 * 2 / 4**5)
    assert "Cliff        b is better than a" in str(study)
    assert pairs(canter.Study("s", against="b").comparisons_by_env, "env")[0] == ["a", "b", "Cliff", "worse"]


@pytest.fixture
def curves():
    """Both end alike. A run's `loss` is minus half its score in the middle, and minus its score at the end."""
    for seed in range(5):
        make_member("s", "early", 100 + seed, seed=seed, episodes=[(0, 80 + seed), (1000, 80 + seed)])
        make_member("s", "late", 100.5 + seed, seed=seed, episodes=[(0, 0), (950, 90), (1000, 100 + seed)])
        make_member("s", "random", 10 + seed, seed=seed, baseline=True)


@pytest.mark.usefixtures("curves")
@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("return", [100, 100.5, 10]),
        ("-return", [-100, -100.5, -10]),
        ("area", [80, 0.95 * 45 + 0.05 * 95, 10]),
        ("area:eval_return", [75, 75.375, 10]),
        ("eval_return", [100, 100.5, 10]),
        ("loss", [-100, -100.5]),
        ("-loss", [100, 100.5]),
        ("length", [1, 1]),
    ],
)
def test_scores(score, expected):
    runs = canter.Study("s", score=score).select(seed=0).runs
    assert runs["score"].dropna().tolist() == pytest.approx(expected, abs=0.01)


def test_a_logged_number_is_averaged_over_the_last_tenth_and_an_evaluation_is_not():
    path = make_member("s", "a", 1)
    (path / "metrics.csv").write_text("step,eval_length,kl\n800,1,1\n950,2,2\n1000,4,4\n")
    assert [canter.Study("s", score=name).runs["score"][0] for name in ("kl", "eval_length")] == [3, 4]


@pytest.mark.usefixtures("curves")
def test_the_area_tells_apart_what_the_final_score_does_not():
    assert "inconclusive" in canter.Study("s").without(method="random").verdict
    study = canter.Study("s", score="area", against="late")
    assert study.verdict == (
        "early is better than late. random is worse than late. The score is the area under the learning curve."
    )


@pytest.mark.usefixtures("curves")
def test_another_score_leaves_the_curves_of_returns_and_says_who_lacks_it():
    study = canter.Study("s", score="-loss")
    assert study.plot().axes[0].lines[-1].get_ydata() == pytest.approx([12, 12])
    assert "leave out 5 runs of random with no loss" in " ".join(str(study).split())


def test_a_baseline_has_its_rate_of_success():
    for seed in range(5):
        for method, rate in (("a", 0.5), ("b", 0.25)):
            path = make_member("s", method, None, seed=seed, baseline=True)
            write_score(path, Score([0.0] * 4, 0, success_rate=rate))
    study = canter.Study("s", score="eval_success_rate")
    assert study.table["mean"].tolist() == [0.5, 0.25]
    assert study.comparisons["verdict"].tolist() == ["inconclusive"]  # Five seeds repeat the same four episodes.


@pytest.mark.usefixtures("curves")
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"against": "lat"}, "Did you mean 'late'.* They are early, late and random"),
        ({"against": 3}, "against=3 is not valid"),
        ({"score": "los"}, "Did you mean 'loss'.* The logs have eval_return, loss, return and length"),
        ({"score": "aera"}, "Did you mean 'area'"),
        ({"score": "area:"}, "names no number"),
    ],
)
def test_bad_questions(given, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.Study("s", **given)


def test_identical_scores_are_pointed_out():
    make_study("s", {"old": around(1), "new": around(1, 3), "other": around(1)[::-1]})
    assert canter.Study("s").verdict.endswith(
        "apart. old and new have identical scores on every seed, and played the same episodes: "
        "what differs between them did nothing."
    )
    make_study("s", {"old": around(1), "new": [1, 2, 4]}, env="Cliff")
    study = canter.Study("s")
    assert "identical scores on every seed of Maze, and" in study.verdict
    assert ["identical" in study.verdicts[env] for env in ("Cliff", "Maze")] == [False, True]


def test_methods_that_all_reach_the_highest_score_are_not_said_to_be_the_same():
    make_study("s", {"slow": [500] * 3})
    make_study("s", {"quick": [500] * 3}, episodes=[(10, 500), (1000, 500)])
    assert canter.Study("s").verdict.endswith("though they played differently: this score cannot tell them apart.")


def test_a_tie_on_the_only_shared_seed_is_not_called_identical():
    make_member("s", "alone", -500, episodes=[(10, -500), (1000, -100)])
    assert "identical" not in canter.Study(make_study("s", {"thrice": [-500, -206, -129]})).verdict


def test_a_finding_that_most_of_a_methods_runs_share_is_a_caution():
    found = {"ppo": [["never rewarded", "still improving"], ["never rewarded"], []], "a2c": [["diverging"], [], []]}
    for method, of_seeds in found.items():
        for seed, names in enumerate(of_seeds):
            folder = RunFolder(make_member("s", method, seed + len(names), seed=seed))
            write_findings(folder, 1000, [Finding(name, "evidence", "remedy") for name in names])
    assert 'environment ended with a finding: "never rewarded" in ppo. Each' in " ".join(str(canter.Study("s")).split())


@pytest.mark.parametrize("episodes", [[(200, 0), (400, 0)], []], ids=["no reward", "offline"])
def test_methods_whose_returns_never_vary_are_not_said_to_be_the_same(episodes):
    make_study("s", {"dqn": [0] * 3, "ppo": [0] * 3}, episodes=episodes)
    assert canter.Study("s").verdict.endswith("their returns never varied: this score cannot tell them apart.")


def test_methods_that_train_on_the_same_episodes_differ_by_their_evaluations():
    make_member("s", "slow", 8)
    (make_member("s", "quick", 8) / "metrics.csv").write_text("step,eval_return\n500,8\n1000,8\n")
    assert "though they played differently" in canter.Study("s").verdict


@pytest.mark.long
def test_a_study_keeps_its_question_and_finds_a_change_that_does_nothing():
    class Same(canter.agents.PPO):
        pass

    study = canter.compare(["ppo", Same, "random"], "CartPole-v1", against="ppo", score="area", **SETTINGS)
    assert "ppo and Same have identical scores on every seed, and played the same" in study.verdict
    assert study.comparisons["against"].tolist() == ["ppo"] * 2
    assert canter.Study("study").comparisons.equals(study.comparisons)
    usual = canter.Study("study", against=[], score="return")
    assert len(usual.comparisons) == 3
    assert not usual.runs["score"].equals(study.runs["score"])
    assert canter.compare(["ppo", Same, "random"], "CartPole-v1", **SETTINGS).comparisons.equals(usual.comparisons)


def test_a_file_and_the_commands_ask_the_question(capsys):
    Path("rules.py").write_text("def left(obs):\n    return 0\n\ndef right(obs):\n    return 1\n")
    Path("s.toml").write_text(
        'algorithms = ["random", "rules.py:left", "rules.py:right"]\nenvs = "CartPole-v1"\nagainst = ["random"]\n'
        "seeds = 2\njobs = 1\nscore_episodes = 2\n"
    )

    def printed(line):
        assert main(line.split(" ")) == 0
        return " ".join(capsys.readouterr().out.split())

    assert "only against random." in printed("study s.toml")
    assert "only against left. " in (text := printed("study s.toml --against left --score -return"))
    assert "The score is minus return." in text
    assert "only against right and random." in printed("report runs/s --against right,random")
    assert "only against" not in (text := printed("report runs/s --against= --score return"))
    assert "minus" not in text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"against": "pop"}, "not one of the methods"),
        ({"against": ["ppo", "random"]}, "leaves no other method"),
        ({"score": "-"}, "names no number"),
    ],
)
def test_a_bad_question_is_refused_before_anything_is_trained(given, message):
    with pytest.raises(canter.CanterError, match=message):
        Launch(["ppo", "random"], Paid, SETTINGS | given)
    assert not Path("study").exists()


def test_a_score_that_is_not_logged_is_named_after_the_first_run():
    with pytest.warns(canter.CanterWarning, match="seed 0 has logged nothing for score='entropi'.*'entropy'") as caught:
        started = launch(envs=Paid, score="entropi", against="ppo (lr=0.001)", grid={"lr": [1e-3, 1e-2]}, seeds=1)
    assert sum("entropi" in str(each.message) for each in caught) == 1
    with pytest.raises(canter.CanterError, match="The runs are kept"):
        started.study()
    assert canter.Study("study", score="entropy").comparisons["against"].tolist() == ["ppo (lr=0.001)"]


def test_a_study_of_the_first_release_takes_a_question():
    Path("s").mkdir()
    for position, (method, level) in enumerate({"a": 1, "b": 50, "c": 99}.items()):
        member = {"method": method, "env": "Maze", "grid": {}, "seed": 0, "steps": 0, "baseline": True}
        score = {"returns": around(level), "step": 0, "policy": "final", "episode_seed": 0, "success_rate": None}
        Path(f"s/{method}.member.json").write_text(json.dumps({"format": 1, "position": position} | member))
        Path(f"s/{method}.score.json").write_text(json.dumps({"format": 1, "capped": 0, "fingerprint": ""} | score))
    assert canter.Study("s").verdict == "c is best: it is better than b and a."
    assert canter.Study("s", against="b").verdict == "c is better than b. a is worse than b."


def test_a_stored_reference_that_has_not_started_and_a_damaged_question():
    write_question(Path(make_study("s", {"a": [1], "b": [2]})), StudyQuestion(["ppo"]))
    assert "ppo has no score to test against" in canter.Study("s").verdict
    Path("s/canter-question.json").write_text('{"format": 1, "against": [3]}')
    with pytest.raises(canter.CanterError, match=r"canter-question\.json is damaged"):
        canter.Study("s")


def test_a_tracker_groups_a_trial_under_its_tuning_at_any_depth():
    write_member(run := Path("runs/search/trials/deeper/3/seed-1000"), Member("trial 3", "Maze", {}, 1000, 10))
    assert tracked_as(run, Path("runs/search")) == ("trial 3 on Maze, seed 1000", "runs/search: trial 3 on Maze")
