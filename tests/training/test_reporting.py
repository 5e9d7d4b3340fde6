"""What a run tells besides its tables: histograms, the text log, and rows for other trackers."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from outcomes import StopAt
from quick import At, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import canter


def histograms(folder):
    events = EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()
    return {tag: {e.step: e.histogram_value for e in events.Histograms(tag)} for tag in events.Tags()["histograms"]}


def entries(folder="run"):
    return re.split(r"(?m)^\d{4}-\S+ ", Path(folder, "canter.log").read_text())[1:]


def test_weights_and_returns_get_histograms_every_ten_rows_and_at_the_end():
    run = train(log_every_steps=10)
    found = histograms(run.path)
    weights = dict(run.agent.named_parameters())
    assert found.keys() == {"recent_returns", *(f"weights/{name}" for name in weights if weights[name].requires_grad)}
    name = "actor.body.hidden.0.weight"
    assert list(found[f"weights/{name}"]) == [100, 200, 240]
    last, weight = found[f"weights/{name}"][240], weights[name].detach()
    assert (last.min, last.max, sum(last.bucket)) == (weight.min().item(), weight.max().item(), weight.numel())
    assert found["recent_returns"][240].sum == run.episodes["return"].tail(20).sum()


def test_a_callback_logs_histograms_of_whatever_is_finite():
    def log(training):
        training.log_histogram("spread", torch.tensor([[0.0, 0.5], [30.0, np.nan]], requires_grad=True))
        training.log_histogram("constant", [7, 7])
        training.log_histogram("nothing", [np.inf])

    found = histograms(train(callbacks=[At(20, log)]).path)
    spread, constant = found["spread"][20], found["constant"][20]
    assert (spread.bucket, spread.bucket_limit) == ([2, *[0] * 28, 1], list(range(1, 31)))
    assert (spread.num, spread.sum, spread.sum_squares) == (3, 30.5, 900.25)
    assert (constant.bucket, constant.bucket_limit) == ([2], [7])
    assert "nothing" not in found


def test_the_text_log_tells_the_whole_story_although_nothing_is_shown(capsys):
    show, settings = warnings.showwarning, {"eval_every_steps": 100, "eval_episodes": 1}
    with pytest.warns(UserWarning, match="wobbly"):
        train(callbacks=[At(20, lambda _: warnings.warn("wobbly\npole", stacklevel=1)), StopAt(110)], **settings)
    with pytest.warns(canter.CanterWarning, match="budget changes"):
        train(steps=180, **settings)
    story = [
        "Training ppo on CartPole-v1",
        "UserWarning: wobbly\n  pole",
        "Evaluated at step 100",
        "110/240 steps",
        "ppo on CartPole-v1: 110 steps",
        "Continuing ppo on CartPole-v1 from step 110",
        "CanterWarning: The budget changes",
        "180/180 steps",
        "Evaluated at step 180",
        "ppo on CartPole-v1: 180 steps",
    ]
    remaining = iter(entries())
    assert [start for start in story if not any(entry.startswith(start) for entry in remaining)] == []
    assert warnings.showwarning is show
    assert capsys.readouterr() == ("", "")


def test_the_text_log_keeps_a_failure():
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[At(20, lambda _: 1 / 0)])
    assert re.match(r"(?s)Failed at step 20\..*test_reporting.py.*ZeroDivisionError", entries()[-1])
