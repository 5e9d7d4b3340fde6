import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_settings_page_is_up_to_date():
    page = (DOCS / "settings.md").read_text("utf-8")
    assert page == runpy.run_path(DOCS / "generate_settings.py")["refreshed"](page), "Run `make docs`."
