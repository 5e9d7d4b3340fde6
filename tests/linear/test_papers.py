"""What the papers are known for, where it takes only seconds. The scripts in benchmarks/papers check the rest."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from canter import linear
from canter.linear import tasks


def test_on_bairds_counterexample_td_diverges_and_a_short_trace_converges():
    result = linear.run(linear.EmphaticTD, tasks.baird(target=0.1), steps=100_000, window=[0, 4, None])
    none, four, full = result.table.error
    assert none > 1e4
    assert four < min(0.02, full)
    assert result.table.diverged[:2].tolist() == [10, 0]


def test_on_bairds_counterexample_control_diverges_with_no_trace_and_with_a_full_one():
    none, two, full = linear.run(linear.EmphaticSarsa, tasks.baird(), steps=10_000, window=[0, 2, None]).table.error
    assert two < 1e4 < min(none, full)


@pytest.mark.long
def test_on_bairds_counterexample_a_slow_target_converges_unless_the_ridge_is_unlucky():
    result = linear.run(linear.TargetTD, tasks.baird(), steps=100_000, runs=5, tau=[1, 0.01], ridge=[0, 0.1])
    assert result.table.error[0] > 1e10
    assert result.table.error[2] < 1e-3
    assert result.table.diverged.tolist() == [5, 5, 0, 5]


def test_on_bairds_counterexample_q_learning_diverges_without_a_slow_target():
    """With four times the default lr and tau, which shows the same in a quarter of the steps."""
    result = linear.run(linear.TargetQ, tasks.baird(), steps=15_000, runs=5, lr=0.04, tau=[1, 0.004], ridge=0)
    ordinary, slow = result.table.error
    assert ordinary > 1e10
    assert slow < 1e3


def test_an_actor_critic_is_judged_by_the_exact_return_of_its_policy():
    task = tasks.baird(0.9, features="one-hot", dashed_reward=1)
    result = linear.run(linear.COFPAC, task, steps=3000, runs=3, actor_lr=0.02, measure_every_steps=3000)
    assert np.allclose(result.estimates[0], 0.5)
    assert np.allclose(result.errors[0], 5)  # A reward at half of the steps, and not at each.
    assert result.table["max"][0] < 1


@pytest.mark.long
def test_the_script_of_differential_gq_holds_its_claims_and_draws_a_figure(monkeypatch, capsys):
    script = Path(__file__).parents[2] / "benchmarks/papers/differential_gq.py"
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script)])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count("ok   ") == 7
    assert Path("runs/papers/differential_gq.png").read_bytes().startswith(b"\x89PNG")
