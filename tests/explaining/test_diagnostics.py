"""The metrics that show how learning goes, and what the summary and the curve show beside the return."""

import gymnasium
import numpy as np
import pytest
import torch
from outcomes import StopAt, assert_same_run, differing, final_state
from quick import At, train
from subjects import without_curve

import canter
from canter.analysis.curves import curve_figure
from canter.envs.stepping.episode_info import logged_numbers
from canter.explaining.diagnostics import is_due
from canter.maths.losses import is_clipped
from canter.nets.optimizers import SGD, Adam

DIAGNOSTICS = ["explained_variance", "mean_value", "dead_units", "grad_norm", "clip_fraction"]


@pytest.fixture(autouse=True)
def _no_curve():
    with without_curve():
        yield


class Countdown(gymnasium.Env):
    """Shows how many steps are left, each of which pays 10."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, length=50):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return np.array([self.left], np.float32), {}

    def step(self, action):
        self.left -= 1
        info = {"success": self.length > 10, "fuel": self.length / 2}
        return np.array([self.left], np.float32), 10.0, self.left == 0, False, info


@pytest.mark.parametrize(("share", "explained"), [(1.0, 1.0), (0.5, 0.75), (0.0, 0.0)])
def test_explained_variance_of_values_that_are_a_share_of_the_true_ones(share, explained):
    class Knowing(canter.agents.PPO):
        def value(self, obs):
            return share * 100 * (1 - 0.9 ** obs.leaves["obs"][:, 0, 0]) / self.reward_scale.divisor

    # Only an exact value can stand for the rest of an episode, so the others get episodes that fit in a window.
    length = 50 if share == 1 else 5
    last = train(env=lambda: Countdown(length), algorithm=Knowing, gamma=0.9).metrics.iloc[-1]
    assert last["explained_variance"] == pytest.approx(explained, abs=1e-5)
    assert last["mean_value"] == pytest.approx(share * np.mean(100 * (1 - 0.9 ** np.arange(1, length + 1))), rel=0.1)


@pytest.mark.parametrize(("activation", "bias"), [("relu", -1e3), ("tanh", 1e3)])
def test_dead_units_counts_those_of_all_networks(activation, bias):
    def kill(training):
        for network in (training.agent.actor, training.agent.critic):
            network.body.hidden[0].bias.data.zero_()
        training.agent.actor.body.hidden[0].bias.data[:4] = bias

    assert train(activation=activation, callbacks=[At(200, kill)]).metrics["dead_units"].iloc[-1] == 4 / 16


def test_the_gradient_is_measured_before_it_is_clipped():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = SGD([weight], lr=1.0, max_grad_norm=0.5)
    optimizer.step(weight @ torch.tensor([3.0, 4.0]))
    assert (optimizer.recent_grad_norm(), weight.norm().item()) == pytest.approx((5.0, 0.5), rel=1e-5)


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_without_clipping_a_steady_gradient_gives_its_norm(kind):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = kind([weight], lr=1.0)
    for _ in range(3):
        optimizer.step(weight @ torch.tensor([3.0, 4.0]))
    assert optimizer.recent_grad_norm() == pytest.approx(5.0, rel=1e-4)


def test_ratios_are_clipped_on_both_sides():
    assert is_clipped(torch.tensor([0.79, 0.81, 1.19, 1.21]).log(), 0.2).tolist() == [1, 0, 0, 1]


def test_the_rows_at_which_networks_are_measured():
    def thousands(steps_per_update, stop):
        steps = range(2000, stop, 2000)
        return [step // 1000 for step in steps if is_due(step - 2000, step, step // steps_per_update)]

    assert thousands(25, 250_000) == [2, 4, 6, 8, 10, 14, 18, 26, 34, 50, 66, 100, 160, 200, 240]
    assert thousands(1, 42_000) == [2, 4, 6, 8, 10, 14, 20, 26, 30, 36, 40]


def test_a_resume_between_an_update_and_its_row_logs_the_same():
    train(callbacks=[StopAt(98)])
    assert train().metrics[DIAGNOSTICS].notna().any().all()
    train("unbroken")
    assert_same_run("run", "unbroken")


def test_measuring_changes_no_agent_and_fails_no_run():
    class Restless(canter.agents.PPO):
        def value(self, obs):
            self.critic.head.bias.data += torch.rand(())
            raise RuntimeError("It takes no batches.")

    assert "mean_value" not in train(algorithm=Restless).metrics
    train("plain")
    assert differing(final_state("run"), final_state("plain")) == []


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"success": np.True_}, 1.0),
        ({"success": True, "is_success": False}, 0.0),
        ({"success": "at last"}, None),
        ({"success": 12}, None),
        ({"success": [True, False]}, None),
    ],
)
def test_success_stands_for_is_success_if_it_is_a_flag(info, expected):
    assert logged_numbers(info, ()).get("is_success") == expected


@pytest.mark.filterwarnings("ignore:All .* episodes were identical")
def test_the_summary_and_the_curve_keep_training_and_held_out_scores_apart(monkeypatch):
    figures = []
    monkeypatch.setattr(
        "canter.training.wrap_up.draw_curve",
        lambda path, *data, **parts: (path.touch(), figures.append(curve_figure(*data, **parts))),
    )
    run = train(env=Countdown, eval_env_kwargs={"length": 6}, log_info=["fuel"], eval_every_steps=120)
    assert [" ".join(line.split()) for line in run.summary.splitlines()[1:7]] == [
        "held-out return 60.0 (95% interval 60.0 to 60.0; 10 episodes; 0% successes)",
        "random policy 60.0 (95% interval 60.0 to 60.0; 10 episodes; 0% successes), held out",
        "in training 500.0 (the last 4 episodes)",
        "length 6 held out, 6 at random, 50.0 in training",
        "success rate 0% held out, 0% at random, 100% in training",
        "fuel 3 held out, 3 at random, 25.0 in training",
    ]
    assert run.metrics["eval_info/fuel"].dropna().tolist() == [3, 3]
    panels = figures[0].axes
    assert [axes.get_ylabel() for axes in panels[::2]] == ["Episode return", "Length", "Success rate", "fuel"]
    assert [set(axes.lines[0].get_ydata()) for axes in panels] == [{500}, {60}, {50}, {6}, {1}, {0}, {25}, {3}]
