import pytest


@pytest.fixture(autouse=True)
def _no_pictures_of_single_runs(monkeypatch):
    """Drawing one takes longer than training it."""
    monkeypatch.setattr("canter.training.wrap_up.draw_curve", lambda path, *_, **__: path.touch())
