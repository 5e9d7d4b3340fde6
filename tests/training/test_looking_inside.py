"""Gradients by layer, and vectors and histograms as metrics."""

import functools
import math

import numpy as np
import pandas as pd
import pytest
import quick
import torch
from outcomes import StopAt, assert_same_run, differing, final_state, no_stray_warnings
from subjects import WhollyCompiled
from torch import nn

import canter
from canter.core.errors import DivergedError, SettingError
from canter.explaining.gradients import measure_gradients, take_gradient_norms
from canter.nets.optimizers import Adam
from canter.nets.torch_optimizers import TorchOptimizer
from canter.training.execution.rounds import CapturedRound

TINY = {"steps": 256, "warmup_steps": 40, "hidden": (8,), "batch_size": 8, "log_every_steps": 64, "progress": False}
TINY |= {"eval_every_steps": 0, "log_gradients": True, "compile": "on", "threads": 1}


@pytest.mark.parametrize("in_torch", [False, True])
def test_a_layers_gradient_is_the_root_mean_square_of_its_lengths_before_clipping(in_torch):
    net = nn.ModuleDict({"layer": nn.Linear(1, 1)})
    net.spare = nn.Parameter(torch.zeros(2))
    weights = list(net.parameters())
    net["optimizer"] = (
        TorchOptimizer(torch.optim.SGD(weights), 0.1) if in_torch else Adam(weights, 1, max_grad_norm=0.1)
    )
    measure_gradients(net)
    for factor in (1, 7):  # Their root mean square is 5.
        net.optimizer.step(factor * (3 * net.layer.weight.sum() + 4 * net.layer.bias.sum() + net.spare.sum()))
    assert take_gradient_norms(net) == pytest.approx({"grad_norm/layer": 25, "grad_norm/spare": 5 * 2**0.5})
    assert take_gradient_norms(net) == {}


def test_gradients_change_nothing_and_may_be_switched_as_a_run_goes_on():
    quick.train("switched", callbacks=[StopAt(80)])
    quick.train("switched", callbacks=[StopAt(170)], log_gradients=True)
    run = quick.train("switched", log_gradients=False)
    columns = run.metrics.set_index("step").filter(like="grad_norm/").dropna()
    assert list(columns.index) == [100, 150]
    assert list(columns) == [f"grad_norm/{a}.{b}" for a in ("actor", "critic") for b in ("body.hidden.0", "head")]
    assert run.agent.optimizer.gradient_sums is None
    assert differing(final_state(run.path), final_state(quick.train("plain").path)) == []


def test_a_table_has_no_gradients():
    with pytest.raises(SettingError, match="log_gradients cannot apply to q-learning"):
        canter.train("q-learning", "FrozenLake-v1", log_gradients=True)


def giving(metrics_of):
    class Giving(canter.agents.PPO):
        def learn(self, experience):
            yield metrics_of(experience.updates)

    return Giving


def test_vectors_are_averaged_by_column_and_a_histogram_is_of_the_last_update_that_gave_it():
    def metrics_of(update):
        rare = {"histogram/rare": [1, 2]} if update == 0 else {}
        values = torch.tensor([0, 1, 2, 3, 30, math.nan]) + update
        return {"v": torch.tensor([update, 10]), "m": np.eye(2)[:1], "one": np.ones(1), "histogram/h": values} | rare

    run = quick.train(algorithm=giving(metrics_of), steps=128, log_every_steps=64)  # Two updates for each row.
    rows = run.metrics.to_dict("list")
    assert [rows[name] for name in ("v/0", "v/1", "m/0/0", "m/0/1", "one")] == [
        [0.5, 2.5],
        *([x, x] for x in (10, 1, 0, 1)),
    ]
    assert [rows[f"histogram/h/{name}"][1] for name in ("min", "q25", "median", "q75", "max")] == [3, 4, 5, 6, 33]
    assert run.metrics["histogram/rare/median"].fillna(-1).tolist() == [1.5, -1]
    bins = run.histograms.query("name == 'histogram/h' and step == 64 and count > 0")
    assert bins[["low", "high", "count"]].to_numpy().tolist() == [[low, low + 1, 1] for low in (1, 2, 3, 4, 30)]
    assert run.histograms.query("name == 'weights/actor.head.weight'")["count"].sum() == 16


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        ({"errors": torch.zeros(65)}, SettingError, r"shape \(65,\).*batch.mean.*'histogram/errors'"),
        ({"errors": torch.zeros(0)}, SettingError, r"shape \(0,\)"),
        ({"note": "high"}, SettingError, "'note' is 'high'"),
        ({"histogram/note": None}, SettingError, "'histogram/note' is None"),
        ({"q": torch.tensor([0, math.inf])}, DivergedError, "q/1 became inf"),
    ],
)
def test_a_bad_metric_is_named(metrics, error, message):
    with pytest.raises(error, match=message):
        quick.train(algorithm=giving(lambda update: metrics))


class Watched(canter.agents.DQN):
    def update(self, batch, random):
        metrics, q = super().update(batch, random), self.q(batch.obs)
        return metrics | {"q": q.mean(0), "histogram/error": metrics["priority"], "histogram/q": q.T}


def assert_same_logs(first, second):
    assert_same_run(first.path, second.path)
    pd.testing.assert_frame_equal(first.histograms, second.histograms)
    assert first.metrics.filter(regex="^(q/|histogram/|grad_norm/)").dropna(how="all").shape[1] == 14
    assert first.histograms.query("name == 'histogram/q'").groupby("step")["count"].sum().tolist()[-3:] == [16] * 3


@pytest.mark.long
@no_stray_warnings
@pytest.mark.parametrize("more", [{}, {"asynchronous": True}], ids=str)
def test_they_are_compiled_and_captured_and_agree_with_eager_and_resumed_runs(more, monkeypatch):
    def train(out, **settings):
        return canter.train(Watched, "CartPole-v1", out=out, **TINY | more | settings)

    captured, run = [], CapturedRound.run
    monkeypatch.setattr(CapturedRound, "run", lambda self: captured.append(1) or run(self))
    whole = train("whole")
    assert len(captured) > 30
    pd.testing.assert_frame_equal(train("eager", compile="off").metrics, whole.metrics, rtol=1e-3, atol=1e-5)
    for step in (100, 191):  # No update comes between the second and the next row.
        train("resumed", callbacks=[StopAt(step), *[WhollyCompiled()] * (not more)])
    assert_same_logs(train("resumed"), whole)


@pytest.mark.long
def test_bursts_log_what_single_steps_do():
    train = functools.partial(canter.train, Watched, "tensor/CartPole-v1", lr="0:1e-2@100:0 cos", **TINY)
    assert_same_logs(train(), train(callbacks=[quick.At(0, print)]))


class Replacing(Watched):
    def learn(self, experience):
        if experience.crossed(50):
            self.optimizer = self.make_optimizer(self.q.parameters(), self.settings.lr)
        if experience.crossed(70):
            self.reset_weights(self.q.head, random=experience.random)
        yield from super().learn(experience)


def assert_it_resumes(**settings):
    train = functools.partial(canter.train, Replacing, "CartPole-v1", **TINY | settings)
    for step in (100, 145):
        train(out="resumed", callbacks=[StopAt(step)])
    assert_same_logs(train(out="resumed"), whole := train(callbacks=[WhollyCompiled()]))
    assert whole.metrics["grad_norm/q.head"].count() == 4


@pytest.mark.long
@no_stray_warnings
def test_an_optimiser_that_learn_makes_is_measured_too():
    assert_it_resumes()


@pytest.mark.gpu
@no_stray_warnings
def test_on_a_gpu_too(gpu):
    assert_it_resumes(device=gpu)


@pytest.mark.long
def test_each_group_of_a_team_has_its_own():
    metrics = {"v": torch.ones(2), "histogram/h": torch.ones(3)}

    class Both(canter.agents.PPO):
        def update(self, batch, random):
            return super().update(batch, random) | metrics

    run = quick.train(env="mpe/simple_spread_v4", algorithm=Both, share_policy=False, log_gradients=True, steps=64)
    for group in run.agents:
        assert {f"{group}/{name}" for name in ("v/1", "histogram/h/max", "grad_norm/actor.head")} <= set(run.metrics)
        assert f"{group}/histogram/h" in set(run.histograms["name"])


@pytest.mark.long
def test_each_member_of_a_seed_batch_logs_what_it_would_alone():
    settings = {name: value for name, value in TINY.items() if name != "threads"}
    study = canter.compare([Watched], "CartPole-v1", seeds=2, vectorize=True, jobs=1, score_episodes=1, **settings)
    for seed, path in enumerate(sorted(each.parent for each in study.path.rglob("metrics.csv"))):
        member, alone = (canter.train(Watched, "CartPole-v1", out=out, seed=seed, **TINY) for out in (path, f"{seed}"))
        assert_same_logs(member, alone)
    assert seed == 1
