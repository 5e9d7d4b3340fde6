"""Each finding fires on a task that is built to show it, and a healthy run says nothing."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from subjects import without_curve

import canter
from canter.evaluation.evaluate import Evaluation
from canter.evaluation.self_play import is_contest
from canter.explaining.evidence import Evidence
from canter.explaining.findings import find
from canter.runs.config import resolve_config

pytestmark = pytest.mark.filterwarnings("error:The run's findings", "ignore:All .* episodes were identical")

SETTINGS = {"steps": 1600, "num_envs": 16, "hidden": (16,), "batch_size": 64, "rollout_steps": 4, "epochs": 2}
SETTINGS |= {"lr": 0.03, "compile": "off", "progress": False, "log_every_steps": 160, "eval_every_steps": 1600}
SETTINGS |= {"preset": "none", "gamma": 0.9, "activation": "tanh"}


def train(env, algorithm="ppo", **settings):
    with without_curve():
        return canter.train(algorithm, env, **SETTINGS | settings)


def names(run):
    return [finding.name for finding in run.findings]


class Cue(gymnasium.Env):
    """Pays for repeating the cue that it shows."""

    observation_space, action_space, length = spaces.Box(0, 1, (1,)), spaces.Discrete(2), 4

    def __init__(self, reverse=False):
        self.reverse = reverse

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def show(self):
        self.cue = int(self.np_random.integers(2))
        return np.array([self.cue], np.float32)

    def step(self, action):
        self.time += 1
        reward, terminated = self.pay(action), self.ends(action)
        return self.show(), reward, terminated, self.time == self.length, self.tell(terminated)

    def pay(self, action):
        return float((action == self.cue) != self.reverse)

    def ends(self, action):
        return False

    def tell(self, terminated):
        return {}


def test_a_healthy_run_says_nothing():
    run = train(Cue)
    assert run.findings == []
    assert "Findings" not in run.summary


@pytest.mark.parametrize("evaluated", [True, False])
def test_no_better_than_random(evaluated):
    class Noise(Cue):
        def pay(self, action):
            return self.np_random.normal()

    assert names(train(Noise, steps=640, eval_every_steps=640 * evaluated)) == ["no better than random"]


class Gamble(Cue):
    """The cue is worth 1, in noise that ten episodes cannot see through."""

    length = 1

    def pay(self, action):
        return super().pay(action) + self.np_random.normal(0, 2) * (2 * action - 1)


def test_more_episodes_are_played_where_ten_leave_the_lead_over_random_play_in_doubt():
    run = train(Gamble, steps=9_600, eval_every_steps=9_600, num_envs=64, lr=0.01, batch_size=256)
    scores = re.findall(r"(?:return|random policy) +(\S+) \(.*; 480 episodes", run.summary)  # A tenth of its steps.
    assert list(map(float, scores)) == pytest.approx([1, 0.5], abs=0.25)
    assert "no better than random" not in names(run)
    assert train(Gamble, steps=640, eval_max_steps=100).summary.count("; 10 episodes") == 2


@pytest.mark.parametrize("trap", ["never ends", "raises"])
def test_a_trap_in_one_of_the_further_episodes_costs_neither_time_nor_the_policy(trap, recwarn):
    steps = []

    class Trapped(Gamble):
        def __init__(self, is_evaluated=False):
            self.reverse, self.is_evaluated, self.starts = False, is_evaluated, 0

        def reset(self, **given):
            self.starts += self.is_evaluated
            self.length = 10**9 if self.starts == 35 else 1
            assert trap != "raises" or self.length == 1
            return super().reset(**given)

        def step(self, action):
            steps.extend([1] * self.is_evaluated)
            return super().step(action)

    run = train(Trapped, steps=640, eval_every_steps=640, lr=0, eval_env_kwargs={"is_evaluated": True})
    assert (run.path / "policy.safetensors").exists()
    assert 30 < len(steps) <= 20 + 64
    assert any("a further one failed" in str(each.message) for each in recwarn) == (trap == "raises")


def judged(final, random, evaluations, training):
    """The findings of a short run that ended with these returns."""
    config, steps = resolve_config("ppo", Cue, {"steps": len(training)}), np.arange(1, len(training) + 1)
    scores = [Evaluation(np.array(each, float), np.ones(len(each)), None, 0) for each in (final, random)]
    episodes = {"step": steps, "return": np.array(training, float), "length": np.ones(len(steps))}
    metrics = {"step": np.linspace(1, len(steps), len(evaluations)), "eval_return": np.array(evaluations, float)}
    evidence = Evidence(config.values(), config.agent, len(steps), episodes, metrics, *scores)
    return [finding.name for finding in find(evidence)]


def test_one_disaster_of_random_play_does_not_speak_for_it():
    random = [-110, -120, -115, -105, -112, -900]
    assert "no better than random" not in judged([-90] * 6, random, [-90], [-90] * 40)
    assert "no better than random" in judged([-90] * 5 + [-950], random, [-233], [-233] * 40)


def test_one_lucky_episode_where_rewards_are_rare_is_no_best_to_collapse_from():
    rare = [1] + [0] * 39
    assert "collapsed from its best" not in judged([0] * 10, [0] * 10, [0.1, 0], rare)
    assert "collapsed from its best" in judged([0] * 10, [0] * 10, [1, 0], rare)


def test_progress_is_judged_on_the_episodes_that_earlier_evaluations_had():
    unlucky, flat = [0.0, 0.5] * 5, [0.25] * 5
    assert "still improving" not in judged(unlucky + [1.0] * 90, [0] * 100, flat, [1] * 40)
    assert "still improving" not in judged([1] + [0] * 9, [0] * 10, [0, 0, 0, 0, 0.1], [0] * 39 + [1])
    assert "still improving" in judged([1.0] * 100, [0] * 100, [*flat[1:], 1], [1] * 40)


def test_still_improving():
    run = train(Cue, lr=0.003, eval_every_steps=0)
    assert names(run) == ["still improving"]
    assert "twice the `steps`" in run.findings[0].remedy  # A number of steps would be wrong for auto's winner.


@pytest.mark.parametrize("each_step", [0.0, -1.0])
def test_never_rewarded_is_printed_and_found_again_in_the_logs(each_step):
    class Barren(Cue):
        def pay(self, action):
            return each_step

    run = train(Barren, steps=128, out="run")
    assert names(run) == ["never rewarded", "no better than random"]
    assert f"Never rewarded: all 32 episodes of training earned exactly {4 * each_step:g}," in run.summary
    assert "reward_shaping" in run.summary
    for damage in ("", "[]", '{"step": 128, "findings": [3]}'):  # The logs then have to do.
        Path("run/findings.json").write_text(damage)
        assert train(Barren, steps=128, out="run").findings[0] == run.findings[0]


@pytest.mark.parametrize(
    ("presses", "last_reward", "flag", "is_found"),
    [
        (1, -1.0, None, True),  # At once.
        (1, -1.0, True, False),
        (1, 5.0, None, False),
        (4, -1.0, None, False),  # A shortest path.
        (4, -3.0, None, True),
        (4, -1.0, False, True),
    ],
)
def test_learned_to_end_episodes_early_unless_that_is_the_goal(presses, last_reward, flag, is_found):
    class Fuse(Cue):
        action_space, length, count = spaces.Discrete(4), 30, 0

        def pay(self, action):
            self.count = self.count * (self.time > 1) + int(action == 3)
            return last_reward if self.count == presses else -1.0

        def ends(self, action):
            return self.count == presses

        def show(self):
            return np.array([self.count * (self.time > 0) / 4], np.float32)

        def tell(self, terminated):
            return {"success": flag}

    run = train(Fuse, lr=0.02)
    assert run.metrics["eval_length"].dropna().iloc[-1] == presses
    assert ("learned to end episodes early" in names(run)) == is_found


def test_a_limit_is_no_goal_where_a_nearly_steady_cost_rises_towards_it():
    class Boiler(Cue):
        action_space, length, heat = spaces.Discrete(3), 40, 0

        def pay(self, action):
            self.heat = self.heat * (self.time > 1) + int(action == 2)
            return -1 - 0.01 * self.heat

        def ends(self, action):
            return self.heat == 6

    assert names(train(Boiler)) == ["learned to end episodes early"]


def test_a_remedy_names_only_settings_that_the_run_could_take_and_lacks():
    class Barren(Cue):
        observation_space = spaces.Discrete(2)

        def show(self):
            return 0

        def pay(self, action):
            return 0.0

    def advised(algorithm, **settings):
        with without_curve():
            run = canter.train(algorithm, Barren, steps=96, compile="off", progress=False, **settings)
        return re.findall(r'\w+=[\w"]+(?:\.\d+)?', " ".join(each.remedy for each in run.findings))

    assert advised("q-learning") == ['curiosity="icm"', "gamma=0.9", "gamma=0.999", "frame_stack=4"]
    assert advised("ppo", rollout_steps=8, epochs=1, memory="lstm", curiosity="icm", gamma=0.9) == ["gamma=0.999"]


class Alternate(Cue):
    """Pays for a change of action, and does not show the last."""

    length, last, steps_taken = 16, 0, 0

    def show(self):
        return np.zeros(1, np.float32)

    def pay(self, action):
        changed, self.last, self.steps_taken = action != self.last and self.time > 1, action, self.steps_taken + 1
        return float(changed)


def test_an_instance_takes_no_step_for_a_finding():
    trained_on, evaluated_on = Alternate(), Alternate()
    train(trained_on, num_envs=1, rollout_steps=64, steps=320, lr=0.003, eval_env=evaluated_on)
    assert (trained_on.steps_taken, evaluated_on.steps_taken) == (320, 2 * 10 * 16)  # The policy's, and a random one's.


def test_greedy_much_worse_than_sampled():
    run = train(Alternate, steps=640, lr=0.003, out="run")
    assert train(Alternate, steps=640, lr=0.003, out="run").findings == run.findings  # Without playing again.
    assert names(run)[0] == "greedy much worse than sampled"
    assert "the greedy policy earns 0," in run.findings[0].evidence


@pytest.mark.parametrize("evaluated", [True, False])
def test_collapsed_from_its_best(evaluated):
    class Forget(canter.Callback):
        def on_step(self, training):
            if training.step > 1280:
                for weight in training.agent.actor.parameters():
                    weight.data.zero_()

    run = train(Cue, callbacks=[Forget()], eval_every_steps=640 * evaluated, eval_episodes=30)
    assert names(run)[0] == "collapsed from its best"
    assert ("best=True" in run.findings[0].remedy) == evaluated
    assert 'lr="0.01:0"' in run.findings[0].remedy


@pytest.mark.parametrize(
    ("algorithm", "settings", "sign"),
    [
        (
            "pqn",
            {"lr": 5.0, "optimizer": "adam", "layer_norm": False, "gamma": 1.0, "activation": "relu"},
            "mean_value is|critic_loss",
        ),
        ("ppo", {"lr": 3.0, "target_kl": None}, "kl reached"),
    ],
)
def test_diverging(algorithm, settings, sign):
    found = train("CartPole-v1", algorithm, steps=640, **settings).findings[0]
    assert found.name == "diverging"
    assert re.match(sign, found.evidence)
    assert "a tenth of the lr" in found.remedy


@pytest.mark.parametrize("follows_cue", [False, True])
def test_actions_stuck_at_their_bounds_unless_they_switch_to_good_effect(follows_cue):
    class Lever(Cue):
        action_space = spaces.Box(10, 20, (1,))

        def pay(self, action):
            return float(15 - action[0]) * (-1 if follows_cue and self.cue else 1)

    run = train(Lever)
    assert names(run) == ["actions stuck at their bounds"] * (not follows_cue)
    assert follows_cue or "element 0 of the action is at its lower bound" in run.findings[0].evidence


def test_good_in_training_and_poor_on_held_out_data():
    run = train(Cue, eval_env_kwargs={"reverse": True})
    assert names(run)[0] == "good in training and poor on held-out data"


def test_shorter_held_out_episodes_are_no_fault():
    class Short(Cue):
        length = 1

    assert train(Cue, eval_env=Short, eval_episodes=30).findings == []


class Duel(ParallelEnv):
    """The higher of two numbers wins."""

    metadata, possible_agents = {}, ("left", "right")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        lead, everyone, self.agents = float(np.sign(actions["left"] - actions["right"])), self.agents, []
        obs, terminated, truncated, infos = (dict.fromkeys(everyone, each) for each in (1, True, False, {}))
        return obs, {"left": lead, "right": -lead}, terminated, truncated, infos


def test_self_play_is_scored_in_each_seat_against_a_random_opponent():
    run = train(Duel, steps=320, eval_episodes=40)
    last = run.metrics.dropna(subset="eval_return").iloc[-1]
    assert run.episodes["return"].eq(0).all()
    assert 0.6 < last["eval_return/left"] < 1  # It draws a fifth of its games, and would draw all against itself.
    assert 0.6 < last["eval_return/right"] < 1
    assert last["eval_return"] == pytest.approx((last["eval_return/left"] + last["eval_return/right"]) / 2)
    assert "against random opponents" in run.summary
    assert run.findings == []


def test_self_play_can_be_scored_against_itself():
    assert train(Duel, steps=64, eval_opponent="self").metrics["eval_return"].dropna().tolist() == [0]
    with pytest.raises(canter.CanterError, match="eval_opponent cannot apply"):
        train(Cue, eval_opponent="random")


def test_a_study_scores_a_contest_against_random_opponents():
    methods = {"highest": lambda obs: 4, "lowest": lambda obs: 0}
    runs = canter.compare(methods, Duel, seeds=1, jobs=1, score_episodes=50, progress=False).runs
    assert runs["score"].tolist() == pytest.approx([0.8, -0.8], abs=0.12)


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([[1, -1, 0], [-1, 1, 0]], True),
        ([[2, -1], [-1, -1], [-1, 2]], True),
        ([[1, 0] * 5, [0, 1] * 5], True),
        ([[1, 0, 0, 0, 0] * 4, [0, 1, 0, 0, 0] * 4], False),
        ([[0, 0, 0], [0, 0, 0]], False),
        ([[1, 1, 1, 1, 1], [1, 1, 1, 1, 1]], False),
        ([[1, 2, 3], [1, 2, 3]], False),
    ],
)
def test_what_counts_as_a_contest(shares, expected):
    assert is_contest(np.array(shares, float)) == expected
