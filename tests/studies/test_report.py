"""The page, and the files that go with it."""

import csv
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from made_runs import make_member, make_run, make_study
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import canter
from canter.analysis.style import COLOURS
from canter.cli import main
from canter.studies.folder import write_failure

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "--></td><script>document.body.remove()</script><img src=planted>"
FORMULA = r"=SUM(A1) $\bad{$ ../../up"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A study on two environments in which every text that a user can choose is an awkward one."""
    folder = tmp_path_factory.mktemp("awkward") / "<b>study"
    for env in ("Maze", f"{FORMULA} env"):
        make_study(folder, {MARKUP: [90, 95, 99], FORMULA: [10, 20, 30]}, env=env, env_kwargs={"-key": f"@{env}"})
    write_failure(make_member(folder, "line\nbreak\x1b\ud800", None, position=2), f"+{MARKUP}")
    (folder / "=<i>foreign").mkdir()
    return canter.Study(folder)


@pytest.fixture(scope="module")
def page(awkward):
    return canter.report(awkward)


def check_page(text):
    page = Page(text)
    assert not {"script", "b", "i", "iframe", "object"} & set(page.tags)
    assert page.tags.count("img") == 5
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert f"{MARKUP} is better than {FORMULA} (p = 0.005)." in page.texts
    assert {"<b>study", f"+{MARKUP}", "=<i>foreign", "env_kwargs.-key", "@Maze"} <= set(page.texts)
    assert r"line\nbreak\x1b\ud800" in page.texts


def test_the_page_is_self_contained_and_names_stay_text(page, awkward):
    assert page == awkward.path / "report.html"
    check_page(text := page.read_text(encoding="utf-8"))
    assert "url(" not in text
    assert "@import" not in text


def test_the_page_leads_with_the_verdict_and_its_figures_and_has_one_for_each_environment(page, awkward):
    text = page.read_text(encoding="utf-8")
    marks = ['id="verdict"', 'alt="In training"', 'alt="Averages over all environments"', "<table", 'alt="Every run"']
    assert sorted(marks, key=text.index) == marks
    assert set(awkward.verdicts.values()) <= set(Page(text).texts)


def test_a_notebook_shows_the_report_with_styles_that_touch_nothing_else(page):
    check_page(shown := page._repr_html_())
    assert shown in page.read_text(encoding="utf-8")
    rules = shown.partition("<style>")[2].partition("</style>")[0].strip().splitlines()
    assert all(rule.startswith(("div.canter", "@media print { div.canter")) for rule in rules)
    assert page.parent._repr_html_() is None


@pytest.mark.long
def test_a_notebook_shows_a_study_with_the_figure_of_what_was_scored(awkward):
    shown = Page(text := canter.Study(awkward.path, score="-loss")._repr_html_())
    assert shown.tags.count("img") == 2
    assert 'alt="What was scored"' in text
    assert not {"script", "b", "i"} & set(shown.tags)
    assert f"{MARKUP} is better than {FORMULA} (p = 0.005). The score is minus loss." in shown.texts


@pytest.mark.skipif(BROWSER is None, reason="No Chromium or Chrome is installed.")
def test_a_browser_shows_the_page(page, tmp_path):
    # No name resolves, so the browser's own requests for updates go nowhere either.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-background-networking"]
    alone = ["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    outputs = [
        "--dump-dom",
        f"--screenshot={tmp_path / 'page.png'}",
        "--window-size=1000,1400",
        "--enable-logging=stderr",
    ]
    done = subprocess.run(
        [BROWSER, *offline, *alone, *outputs, page.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=True,
    )
    check_page(done.stdout)
    assert "Content Security Policy" not in done.stderr  # It would have blocked a request, and said so.
    pixels = imread(tmp_path / "page.png")[..., :3]
    # Only a figure has the second method's colour.
    assert (np.abs(pixels - to_rgb(COLOURS[1])).max(-1) < 0.02).sum() > 200


def test_names_stay_text_in_the_saved_files(awkward, tmp_path):
    awkward.save("out", "svg")
    figures = {"training", "evaluation", "scores", "overall", "profiles"}
    assert {path.stem for path in Path("out").glob("*.svg")} == figures
    for path in Path("out").glob("*.svg"):
        assert not any(element.tag.endswith(("script", "img")) for element in ElementTree.parse(path).iter())
    cells = set()
    for path in Path("out").glob("*.csv"):
        with path.open(encoding="utf-8", newline="") as file:
            cells.update(*csv.reader(file))
    assert {f"'{FORMULA}", f"'+{MARKUP}", "'@Maze", f"'{MARKUP}"} <= cells
    assert not any(cell.startswith(("=", "+", "@")) for cell in cells)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_terminal_gets_no_control_characters(awkward):
    assert all(line.isprintable() for line in str(awkward).split("\n"))


def test_a_study_that_has_not_started():
    page = Page(canter.report(make_study("s", {"a": [None], "b": [None]})).read_text(encoding="utf-8"))
    assert "img" not in page.tags
    assert page.texts.count("waiting") == 2


def test_a_page_of_the_users_own_is_not_overwritten():
    own = make_study("s", {"a": [None]}) / Path("report.html")
    own.write_text("<p>Mine</p>")
    with pytest.raises(canter.CanterError, match="Canter did not write it"):
        canter.report("s")
    with pytest.raises(canter.CanterError, match=r"End it in \.html"):
        canter.report("s", "s/config.toml")
    assert own.read_text() == "<p>Mine</p>"
    own.unlink()
    assert canter.report("s") == canter.report("s") == own


@pytest.mark.filterwarnings("error")
def test_figures_show_only_the_leaders_of_a_large_grid():
    for size in range(16):
        make_run(f"runs/{size}", size, batch_size=size, episodes=[])
    page = Page(canter.report("runs").read_text(encoding="utf-8"))
    assert "The figures show the 14 leading methods. The tables have all." in page.texts
    assert "ppo (batch_size=0)" in page.texts


def test_the_command(capsys):
    for size, seed in np.ndindex(4, 2):
        make_run(f"runs/{size}-{seed}", size + seed, seed=seed, batch_size=size, episodes=[])
    line = "report runs --select method=ppo --without batch_size=3 --best 2 --normalize Maze=0,10"
    assert main([*line.split(), "--out", "pages/p.html", "--save", "paper", "--format", "svg"]) == 0
    out = capsys.readouterr().out
    assert "do not tell ppo (batch_size=2) and ppo (batch_size=1) apart" in " ".join(out.split())
    assert out.endswith("Wrote pages/p.html and paper\n")
    assert Path("paper/scores.svg").exists()
    assert "ppo (batch_size=2),2,0.25," in Path("paper/overall.csv").read_text()
    assert main(["report", "absent"]) == 1
    assert capsys.readouterr().err.startswith("error: absent is not a folder")
