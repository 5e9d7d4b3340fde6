"""What a notebook shows: the shipped one in a real kernel, and the cases that it does not meet."""

import base64
import io
import os
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import quick
from PIL import Image

import canter
from canter.evaluation import view

NOTEBOOK = Path(__file__).parents[1] / "examples/tour.ipynb"
MARKUP = "<script>alert(1)<\\script>"
TINY = {
    'steps="50k"': 'steps=256, rollout_steps=16, epochs=1, eval_episodes=2, compile="off"',
    'seeds=5, steps="30k"': 'seeds=2, steps=200, warmup_steps=190, jobs=1, score_episodes=2, compile="off"',
    "max_steps=100": "max_steps=3",
}


class Lamp(gymnasium.Env):
    """Two steps, in which its picture grows brighter."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, pay=1.0):
        self.render_mode, self.pay = render_mode, pay

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, self.pay, self.steps == 2, False, {MARKUP: 3.0}

    def render(self):
        return np.full((8, 8, 3), 100 * self.steps, np.uint8)


def embedded(html):
    return [(kind, base64.b64decode(data)) for kind, data in re.findall(r'src="data:([^;]+);base64,([^"]+)"', html)]


def cells(html):
    return dict(re.findall(r'<th scope="row">(.*?)</th>\s*<td class="words">(.*?)</td>', html))


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="The kernel is reached through a Unix socket.")
def test_the_shipped_notebook_runs_in_a_fresh_kernel(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    text = NOTEBOOK.read_text("utf-8")
    notebook = nbformat.reads(text, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for large, tiny in TINY.items():
        (cell,) = (cell for cell in code if large in cell.source)
        cell.source = cell.source.replace(large, tiny)
    notebook.cells.append(nbformat.v4.new_code_cell('import sys; assert "matplotlib.pyplot" not in sys.modules'))
    # With no folders of kernels it is this interpreter's own. A relative path fits a socket's short name.
    manager = AsyncKernelManager(transport="ipc", ip="kernel", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    nbclient.NotebookClient(notebook, km=manager, timeout=600).execute(cleanup_kc=True, cwd=os.getcwd())

    run, plot, evaluation, film, refusal, _, study, report = (
        cell.outputs[-1] if cell.outputs else None for cell in code
    )
    assert {"return", "random policy"} <= cells(run.data["text/html"]).keys()
    assert [kind for kind, _ in embedded(run.data["text/html"])] == ["image/png"]
    assert Image.open(io.BytesIO(base64.b64decode(plot.data["image/png"]))).width > 1000
    assert "95% interval" in cells(evaluation.data["text/html"])
    assert embedded(film.data["text/html"]) == [("image/gif", Path("runs/tour/ppo.gif").read_bytes())]
    assert refusal.traceback[0] == 'Cell, line 1: canter.train("ppo", "CartPole-v1", gama=0.9)'
    assert len(refusal.traceback) == 2
    assert "Did you mean 'gamma'?" in refusal.traceback[1]
    assert "area under the learning curve" in study.data["text/html"]
    assert len(embedded(study.data["text/html"])) == 2
    assert report.data["text/html"] in Path("runs/tour/study/report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return quick.train(out=tmp_path_factory.mktemp("notebook") / "<b>run", steps=64)


def test_a_run_shows_its_summary_as_a_table_with_its_curve(run):
    html = run._repr_html_()
    assert all(
        f"{label} {text}" in " ".join(run.summary.split()) for label, text in cells(html).items() if "&" not in text
    )
    assert "&lt;b&gt;run" in cells(html)["policy"]
    assert "<b>" not in html
    assert embedded(html)[0][1].startswith(b"\x89PNG")


def test_a_run_draws_its_curve_and_any_metric(run):
    assert run.plot().axes[0].lines[0].get_ydata().tolist() == run.episodes["return"].tolist()
    _, below = run.plot("figures/entropy.svg", metrics="entropy").axes
    assert below.lines[0].get_ydata().tolist() == run.metrics["entropy"].dropna().tolist()
    assert "entropy" in Path("figures/entropy.svg").read_text("utf-8")
    with pytest.raises(canter.CanterError, match="Did you mean 'entropy'"):
        run.plot(metrics=["entropi"])


@pytest.mark.long
def test_the_run_of_auto_shows_what_was_chosen():
    html = canter.train("auto", "CartPole-v1", steps=600, jobs=1, progress=False, compile="off")._repr_html_()
    assert re.search(r"<pre>auto on CartPole-v1 chose", html)
    assert "policy" in cells(html)


@pytest.mark.filterwarnings("ignore:All 3 episodes", "error::RuntimeWarning", "error:Attempting")
@pytest.mark.parametrize(("pay", "shown"), [(1.0, "2"), pytest.param(1e18, f"{2e18:,.1f}", marks=pytest.mark.long)])
def test_an_evaluation_whose_episodes_are_all_alike(pay, shown):
    html = canter.evaluate(lambda obs: 0, Lamp, env_kwargs={"pay": pay}, episodes=3, log_info=[MARKUP])._repr_html_()
    assert cells(html)["mean return"] == shown
    assert "&lt;script&gt;" in html
    assert "<script" not in html
    assert [kind for kind, _ in embedded(html)] == ["image/svg+xml"]


@pytest.mark.parametrize(
    ("path", "kind", "file"),
    [("a.GIF", "image/gif", "a.GIF"), ("a.mp4", "video/mp4", "a.mp4"), ("frames", "image/png", "frames/000000.png")],
)
def test_a_recording_is_shown_in_any_form(path, kind, file):
    if kind == "video/mp4":
        pytest.importorskip("av")
    html = canter.record(lambda obs: 0, Lamp, path)._repr_html_()
    assert embedded(html) == [(kind, Path(file).read_bytes())]
    assert ("<video" in html) == (kind == "video/mp4")


def test_a_recording_that_is_too_large_or_gone_is_named(monkeypatch):
    result = canter.record(lambda obs: 0, Lamp, "a.gif")
    monkeypatch.setattr(view, "_MOST_BYTES", 10)
    monkeypatch.setattr(view.Picture, "of", lambda figure: view.Picture("", 1))
    assert "a.gif is too large to show" in result._repr_html_()
    Path("a.gif").unlink()
    assert "a.gif cannot be read" in result._repr_html_()


def test_a_refusal_keeps_only_the_users_lines_and_those_of_its_cause():
    def broken(render_mode=None):
        if render_mode:
            raise ValueError("no screen")
        return Lamp()

    with pytest.raises(canter.CanterError) as caught:
        canter.record(lambda obs: 0, broken, "a.gif")
    caught.value.add_note("A note.")
    call, cause, its_message, message, note = caught.value._render_traceback_()
    assert re.fullmatch(r".*test_notebook\.py, line \d+: canter\.record\(.*", call)
    assert cause.endswith('raise ValueError("no screen")')
    assert (its_message, message, note) == ("ValueError: no screen", f"EnvError: {caught.value}", "A note.")
