"""A study's verdict, selections and figures."""

import numpy as np
import pytest
from made_runs import make_member, make_run, make_study

import canter
from canter.studies.folder import Score, write_score

LOW, MIDDLE, HIGH = ([level + offset for offset in (0, 1, 2, 3, 4)] for level in (10, 12, 100))


def methods(study):
    return study.runs["method"].unique().tolist()


def caption(figure):
    return " ".join(figure.get_supxlabel().split())


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ({"a": LOW, "b": HIGH}, "b is better than a (p = 0.002)."),
        ({"a": LOW, "b": MIDDLE}, "The comparison is inconclusive: these seeds do not tell b and a apart."),
        ({"a": [1], "b": [500]}, "The comparison is inconclusive: there are too few seeds for a test. Give 3 or more."),
        ({"a": LOW, "b": MIDDLE, "c": HIGH}, "c is best: it is better than b and a."),
        (
            {"a": LOW, "b": HIGH, "c": [*HIGH[:4], 105]},
            "There is no single winner. c is better than a. Against b it is inconclusive.",
        ),
        ({"a": LOW}, "There is no verdict, since only a has a score."),
        ({"a": [None], "b": [None]}, "There is no verdict, since no run has finished with a score."),
    ],
)
@pytest.mark.filterwarnings("error")
def test_verdicts(scores, verdict):
    study = canter.Study(make_study("s", scores))
    assert study.verdict == verdict
    assert str(study).endswith(verdict)


def test_the_printed_tables():
    text = str(canter.Study(make_study("s", {"a": [10, 10, 10], "b": [11, 12, 13]})))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0] == "s: 2 methods on 1 environment, 6 runs"
    assert lines[4:6] == [
        "b 3 12.0 [11.0, 13.0] 12.0 [11.0, 13.0] 12.0 [11.0, 13.0]",
        "a 3 10.0 [10.0, 10.0] 10.0 [10.0, 10.0] 10.0 [10.0, 10.0]",
    ]
    assert "b a 2.00 [-0.48, 4.48] 1.00 [1.00, 1.00] 0.075 inconclusive" in lines  # As worked for Welch's test.
    assert "can be luck" in text


@pytest.mark.parametrize("envs", [["Maze"], ["Maze", "Cliff"]])
@pytest.mark.parametrize(("lead", "verdict"), [(0.1, "inconclusive"), (30, "better")])
def test_the_seeds_of_two_baselines_that_repeat_themselves_are_no_evidence(envs, lead, verdict):
    returns = np.array([0.0, 10, 20, 10])
    for env in envs:
        for seed in range(5):
            for method, each in {"a": returns, "b": returns[::-1] + lead}.items():
                path = make_member("s", method, None, env=env, seed=seed, baseline=True)
                write_score(path, Score(each.tolist(), 0))
    (row,) = canter.Study("s").comparisons.itertuples()
    assert (row.method, row.verdict) == ("b", verdict)
    # Two samples of four with a variance of 200 / 3, and t = 2.447 at six degrees of freedom.
    margin = 2.447 * (100 / 3) ** 0.5 / (lead if len(envs) > 1 else 1)
    assert row.difference_high - row.difference == pytest.approx(margin, rel=1e-3)


def test_no_environment_outweighs_another_by_its_units():
    make_study("s", {"a": [1000, 3000], "b": [0, 2000]}, env="Large")
    make_study("s", {"a": [0, 1], "b": [9, 10]}, env="Small")
    study = canter.Study("s")
    assert study.overall["mean"].tolist() == pytest.approx([(2 / 3 + 0.05) / 2, (1 / 3 + 0.95) / 2])
    assert study.comparisons[["method", "envs"]].to_numpy().tolist() == [["b", 2]]
    assert study.select(method="a").overall["mean"][0] == study.overall["mean"][0]
    by_reference = canter.Study("s", normalize={"Large": (0, 100), "Other": (0, 1)})
    assert by_reference.overall["mean"].tolist() == pytest.approx([(20 + 0.05) / 2, (10 + 0.95) / 2])


@pytest.mark.parametrize(
    ("normalize", "message"),
    [({"maze": (0, 1)}, "Did you mean 'Maze'"), ({"Maze": (1, 1)}, "a higher one"), ({"Maze": 5}, "a higher one")],
)
def test_bad_references(normalize, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.Study(make_run("run"), normalize=normalize)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Each run's score is its number."""
    folder = tmp_path_factory.mktemp("varied")
    make_run(folder / "1", 1, lr=0.001, hidden=[64], env_kwargs={"size": 1})
    make_run(folder / "2", 2, lr="0.0003:0.0", hidden=[64, 64], env_kwargs={"size": 10}, steps=100_000, shared=True)
    make_run(folder / "3", 3, lr=0.01, hidden=[8], algorithm="a2c", seed=7, memory="none")
    return canter.Study(folder)


@pytest.mark.parametrize(
    ("wanted", "numbers"),
    [
        ({"lr": "1e-3"}, [1]),
        ({"lr": "3e-4:0"}, [2]),
        ({"lr": [1e-3, 1e-2]}, [1, 3]),
        ({"steps": "100k"}, [2]),
        ({"steps": lambda steps: steps < 5000, "method": "ppo"}, [1]),
        ({"hidden": (64, 64)}, [2]),
        ({"hidden": "64,64"}, [2]),
        ({"hidden": 64}, [1]),
        ({"hidden": [[8], [64]]}, [1, 3]),
        ({"env_kwargs": {"size": 1}}, [1]),
        ({"memory": None}, [3]),
        ({"shared": True}, [2]),
        ({"seed": range(5)}, [1, 2]),
        ({"method": "a2c,sac"}, [3]),
    ],
)
def test_selecting_by_settings_however_they_are_written(varied, wanted, numbers):
    assert sorted(varied.select(**wanted).runs["score"]) == numbers
    assert sorted(varied.without(**wanted).runs["score"]) == sorted({1, 2, 3} - set(numbers))


def test_no_condition_leaves_every_run(varied):
    assert len(varied.select().runs) == len(varied.without().runs) == 3


def test_a_selection_that_finds_nothing_says_what_there_is(varied):
    with pytest.raises(canter.CanterError, match=r"No run has lr=5.*0\.01"):
        varied.select(lr=5)
    with pytest.raises(canter.CanterError, match="Did you mean 'hidden'"):
        varied.select(hiden=8)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Of dqn's settings, 1 is steady, 2 has a lucky seed, and 3 learns early and is best on Cliff."""
    folder = tmp_path_factory.mktemp("grid")
    early = {"episodes": [(1, 90), (1000, 90)]}
    for size, maze, cliff, more in ((1, [20, 21, 22], 1, {}), (2, [10, 11, 90], 1, {}), (3, [1, 2, 3], 1.1, early)):
        for seed in range(3):
            make_member(folder, "dqn", maze[seed], seed=seed, grid={"size": size}, **more)
            make_member(folder, "dqn", cliff + seed, seed=seed, grid={"size": size}, env="Cliff", **more)
    for env in ("Maze", "Cliff"):
        for seed in range(3):
            make_member(folder, "random", seed / 10, seed=seed, env=env, baseline=True, position=1)
    return canter.Study(folder)


@pytest.mark.parametrize(
    ("count", "by", "sizes"),
    [
        (1, "mean", [2]),
        (1, "median", [1]),
        (1, "area", [3]),
        (2, "mean", [1, 2]),
        (1, lambda e: -e["return"].max(), [1]),
    ],
)
def test_the_best_settings(grid, count, by, sizes):
    assert methods(grid.select(env="Maze").best(count, by=by)) == [*(f"dqn (size={size})" for size in sizes), "random"]


def test_the_best_on_each_environment(grid):
    table = grid.best(per_env=True).without(method="random").table
    assert table[["env", "method"]].to_numpy().tolist() == [["Cliff", "dqn (size=3)"], ["Maze", "dqn (size=2)"]]


def test_picking_the_best_does_not_make_a_verdict_easier(grid):
    (row,) = grid.best().comparisons.itertuples()
    assert row.p_holm == pytest.approx(6 * row.p)


def test_curves_have_a_panel_for_each_environment_and_colours_that_outlast_a_selection(grid):
    figure, part = grid.plot(), grid.select(size=3, env="Maze").plot()
    assert [axes.get_title("left") for axes in figure.axes] == ["Cliff", "Maze"]
    *curves, level = figure.axes[1].lines
    assert len({line.get_color() for line in figure.axes[1].lines}) == 4
    assert part.axes[0].lines[0].get_color() == curves[2].get_color()
    assert curves[1].get_xydata()[-1].tolist() == [1000, 37]
    assert level.get_ydata() == pytest.approx([0.1, 0.1])
    assert caption(figure) == (
        "Mean of 3 seeds for each method, with one standard error. Each run is averaged over the last 50 steps. "
        "Dashed levels are baselines."
    )


@pytest.mark.parametrize(
    ("options", "ends", "words"),
    [
        ({"show": "runs"}, [10, 11, 90], "Each of 3 seeds"),
        ({"show": "median"}, [11], "Median of 3 seeds for each method, with the quartiles"),
        (
            {"top_seeds": 2, "band": "interval"},
            [50.5],
            "Mean of the best 2 seeds for each method, with its 95% t-interval",
        ),
        ({"smooth": "1k"}, [37 * 0.55], "the last 1,000 steps"),
        ({"metric": "loss", "smooth": 0}, [-37], "standard error."),
    ],
)
def test_options_of_curves(grid, options, ends, words):
    figure = grid.select(size=2, env="Maze").plot(**options)
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == pytest.approx(ends)
    assert words in caption(figure)


def test_an_unfinished_run_counts_as_far_as_it_got():
    make_run("runs/a", 10)
    make_run("runs/b", 30, seed=1, reached=500)
    whole, cut = (canter.Study("runs").plot(cut=cut) for cut in (False, True))
    assert whole.axes[0].lines[0].get_xydata()[-1].tolist() == [1000, 10]
    assert cut.axes[0].lines[0].get_xydata()[-1].tolist() == [500, 10]
    assert "as far as it got" in caption(whole)


def test_figures_of_scores_show_the_tables(grid):
    maze = grid.plot(kind="scores").axes[1]
    assert [label.get_text() for label in grid.plot(kind="overall").axes[0].get_yticklabels()] == methods(grid)
    assert [line.get_xdata().tolist() for line in maze.lines[2:4]] == [[37, 37], [10, 11, 90]]
    shares = np.concatenate([line.get_ydata() for line in grid.plot(kind="profiles").axes[0].lines])
    assert shares.tolist() == grid.profiles["share"].tolist()


def test_baselines_have_no_curves_so_their_scores_are_drawn(grid):
    assert caption(grid.select(method="random").plot()).startswith("Dots are the scores of 3 seeds")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "figure.jpg"}, r"\.png, \.svg or \.pdf"),
        ({"kind": "curve"}, "Choose from curves, scores"),
        ({"smoth": 5}, "Did you mean 'smooth'"),
        ({"smooth": 0.9}, "whole number"),
        ({"kind": "scores", "smooth": 5}, "Only curves take smooth"),
        ({"metric": "absent"}, "has logged 'absent'"),
    ],
)
def test_bad_figures(varied, tmp_path, arguments, message):
    with pytest.raises(canter.CanterError, match=message):
        varied.plot(**arguments)
    assert not list(tmp_path.iterdir())


def test_a_figure_is_saved_in_a_new_folder(varied, tmp_path):
    varied.plot("new/Figure.PDF")
    assert (tmp_path / "new" / "Figure.PDF").read_bytes().startswith(b"%PDF")
