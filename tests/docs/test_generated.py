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
    page, settings = (DOCS / name).read_text("utf-8"), generator("settings")
    sections = (generator("reference").PAGES | {"settings.md": settings.sections})[name]
    assert page == settings.refreshed(page, sections()), "Run `make docs`."


def test_the_reference_for_writing_algorithms_is_up_to_date(generator):
    page = (DOCS / "building-blocks.md").read_text("utf-8")
    assert page == generator("settings").refreshed(page, generator("building_blocks").sections()), "Run `make docs`."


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
