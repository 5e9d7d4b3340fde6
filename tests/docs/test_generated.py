"""The generated pages are up to date, and nothing public has disappeared."""

import importlib
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(DOCS)
    return lambda name: importlib.import_module(f"generate_{name}")


@pytest.mark.parametrize("name", ["settings.md", "algorithms.md", "api.md"])
def test_a_generated_page_is_up_to_date(name, generator):
    page, settings = (DOCS / "reference" / name).read_text("utf-8"), generator("settings")
    sections = (generator("reference").PAGES | {"settings.md": settings.sections})[name]
    assert page == settings.refreshed(page, sections()), "Run `make docs`."


def test_the_reference_for_writing_algorithms_is_up_to_date(generator):
    page = (DOCS / "reference/building-blocks.md").read_text("utf-8")
    assert page == generator("settings").refreshed(page, generator("building_blocks").sections()), "Run `make docs`."


def test_the_figures_are_those_that_the_benchmarks_keep(generator):
    figures = generator("figures")
    for path in figures.PAGES:
        page = path.read_text("utf-8")
        assert figures.BLOCK.search(page)
        assert page == figures.refreshed(page), "Run `make docs`."


def test_a_ratio_of_speed_is_the_median_of_each_runs_ratio_to_its_own_fastest_peer(generator, monkeypatch):
    figures, runs = generator("figures"), {"a": (100, 10, 20), "b": (90, 30, 10), "c": (400, 50, 40)}
    sides = ("canter", "sb3", "sbx")
    rows = [f"{time},dqn-cartpole,{side},{rate}" for time in runs for side, rate in zip(sides, runs[time], strict=True)]
    Path("results.csv").write_text("\n".join(["time,workload,side,rate", *rows]))
    monkeypatch.setattr(figures, "SPEED", Path())
    assert figures.show_ratio(figures.rates_of("dqn-cartpole")["ratio"]) == "**5.0** (3.0 to 8.0)"


def test_the_keywords_that_editors_see_are_up_to_date(generator):
    keywords = generator("keywords")
    is_current = keywords.STUB.read_text("utf-8") == keywords.stub()  # Apart, since pytest's diff would take minutes.
    assert is_current, "Run `make docs`."


def test_no_public_name_flag_or_setting_has_disappeared_or_is_unlisted(generator):
    promised, present = generator("names").promised(), generator("names").present()
    assert "--steps" in promised["canter train"]
    lost = {owner: gone for owner, names in promised.items() if (gone := names - present.get(owner, set()))}
    assert not lost, "Users rely on these. To drop one all the same, take it out of public_names.txt."
    unlisted = {owner: new for owner, names in present.items() if (new := names - promised.get(owner, set()))}
    assert not unlisted, "Run `make docs`."
