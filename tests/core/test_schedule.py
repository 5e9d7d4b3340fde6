"""Schedules of several pieces, wherever a schedule goes."""

from pathlib import Path

import numpy as np
import pytest
import quick

import canter
from canter.agents import DQN, SAC
from canter.cli import main
from canter.core.errors import SettingError
from canter.core.schedule import Schedule
from canter.core.settings import settings_of
from canter.studies.tuning.search_space import _default_dimension

WORKED = {  # In a run of 1,000 steps.
    "4:0 cos": {0: 4, 250: 2 + 2**0.5, 500: 2, 1000: 0, 1500: 0},
    "0:4@100:0 cos": {0: 0, 25: 1, 100: 4, 400: 3, 700: 1, 1000: 0},
    "0:4@20% cos:1@600 exp:2": {100: 2, 200: 4, 400: 2, 600: 1, 800: 1.5, 2000: 2},
    "3:3@50%:1@50%": {499: 3, 500: 1, 900: 1},
    "0:2@400:1@10%:0": {100: 0.5, 399: 1.995, 400: 1, 700: 0.5},  # The second piece is overdue, and so a jump.
    "0:4@2k:0": {1000: 2},
    "1:2@100%:3@200%": {500: 1.5, 1500: 2.5},
    "0:1@500:0": {500: 1},  # It ends where it starts, and is no constant.
}


@pytest.mark.parametrize("text", WORKED)
def test_values_worked_by_hand_survive_being_written_down(text):
    for schedule in (Schedule(text), Schedule(str(Schedule(text)))):
        assert {step: schedule.at(step, 1000) for step in WORKED[text]} == pytest.approx(WORKED[text])
        assert list(schedule.at_each(np.arange(1200), 1000)) == [schedule.at(step, 1000) for step in range(1200)]
        assert not schedule.constant


@pytest.mark.parametrize("text", ["0.001", "0.001:0.0", "1.0:0.05@100000", "1.0:0.01@50% exp"])
def test_the_text_that_runs_have_stored_is_written_as_it_was(text):
    assert str(Schedule(text)) == text


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("lr", "0:1e-3:0", "when each end but the last"),
        ("lr", "0:1@10k:0@5k", "never fall"),
        ("lr", "0:1@50%:1@3:0@20%", "never fall"),
        ("lr", "0:1@150%:0", "never fall"),
        ("lr", "0:1@5k exp:0.1", "above zero"),
        ("lr", "1:0 cosine", "0 cos"),
        ("lr", "1 cos", "0 cos"),
        ("lr", "1:0 cos@5k", "0 cos"),
        ("lr", "0:1@5k:", "0 cos"),
        ("lr", "1" + ":1@5" * 101, "100 pieces"),
        ("lr", "1:-1@5k:1", "at least 0"),
        ("epsilon", "0:2@5k:0", "at most 1"),
        ("n_step", "5:2.5@1k:1", "whole number"),
    ],
)
def test_a_bad_one_is_refused_with_the_reason(name, text, expected):
    with pytest.raises(SettingError, match=f"{name}=.*{expected}"):
        DQN.Settings(**{name: text})


def test_the_replay_keeps_the_longest_window_of_any_piece():
    assert SAC.Settings(n_step="1:7@1k:2").needs().replay.window == 7


def test_tuning_scales_the_peak_and_keeps_the_warm_up():
    around = _default_dimension(settings_of(DQN.Settings)["lr"], DQN.Settings(lr="0:1e-3@5k:1e-4 cos"))
    assert (around.low, around.high, around.value(0.005)) == (1e-4, 1e-2, "0.0:0.005@5000:0.0005 cos")


def test_keywords_flags_and_files_give_one_run_which_follows_it():
    text = "0:0.004@100:0 cos"
    run = quick.train("keyword", lr=text, steps=400)
    rates = run.metrics.set_index("step")["lr"]
    assert [rates[50], rates[100], rates[200], rates[300]] == pytest.approx([0.002, 0.004, 0.003, 0.001])
    assert f'lr = "{Schedule(text)}"' in Path("keyword/config.toml").read_text()
    main(["train", "ppo", "CartPole-v1", "--config", "keyword/config.toml", "--out", "file"])
    main(["train", "ppo", "CartPole-v1", "--config", "keyword/config.toml", "--out", "flag", "--lr", text])
    assert len({Path(out, "metrics.csv").read_text() for out in ("keyword", "file", "flag")}) == 1
    assert canter.load("flag").agent.schedules["lr"] == Schedule(text)
