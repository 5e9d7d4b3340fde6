"""A tensor environment that is given as an instance is as safe as one that is given as a class."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.cli import main

QUICK = {"num_envs": 2, "hidden": (4,), "progress": False, "eval_episodes": 1}


class Level(canter.TensorEnv):
    observation_space, action_space, max_episode_steps = spaces.Box(0, 1, (1,)), spaces.Discrete(2), np.int64(10)

    def __init__(self, level=1.0):
        self.level = level

    def set_level(self, level):
        self.level = level

    def reset(self, count, random):
        return random.uniform((count, 1))

    def step(self, state, action, random):
        return state, np.float32(self.level), False


def test_another_instance_is_another_run():
    canter.train("a2c", Level(100.0), out="run", steps=20, **QUICK)
    with pytest.raises(canter.CanterError, match="level"):
        canter.train("a2c", Level(2.0), out="run", steps=40, **QUICK)


def test_its_gymnasium_form_trains_as_an_instance():
    run = canter.train("a2c", Level(3.0).as_gymnasium(), steps=20, eval_every_steps=0, compile="off", **QUICK)
    assert run.episodes["return"].tolist() == [30, 30]


def test_and_another_study():
    settings = QUICK | {"out": "study", "steps": 20, "seeds": 1, "jobs": 1, "score_episodes": 2}
    canter.compare(["a2c"], {"task": Level(2.0)}, **settings)
    with pytest.raises(canter.CanterError, match="level"):
        canter.compare(["a2c"], {"task": Level(7.0)}, **settings)


def test_a_call_reaches_neither_evaluation_nor_the_users_own():
    class Raising(canter.Callback):
        def on_step(self, training):
            training.call_envs("set_level", 5.0)

    run = canter.train("a2c", env := Level(), steps=40, eval_every_steps=40, callbacks=[Raising()], **QUICK)
    assert (run.episodes["return"].max(), run.metrics["eval_return"].max(), env.level) == (50, 10, 1)


def test_a_policy_asks_for_the_arguments_that_were_given_and_no_others(capsys):
    for level, status in ((1.0, 0), (3.0, 1)):
        run = canter.train("a2c", Level(level), steps=20, eval_every_steps=0, **QUICK)
        assert bool(main(["eval", str(run.path), "--env", f"{__file__}:Level", "--episodes", "1"])) == status
    assert "level" in capsys.readouterr().err


class Reaching(canter.TensorEnv):
    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-9, 9, (2,))))
    action_space, max_episode_steps = spaces.Box(-1, 1, (2,)), 4

    def reset(self, count, random):
        return {"achieved_goal": torch.zeros(count, 2), "desired_goal": 9 + random.uniform((count, 2))}

    def step(self, state, action, random):
        state = state | {"achieved_goal": state["achieved_goal"] + action}
        return state, self.compute_reward(state["achieved_goal"], state["desired_goal"], {}), False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return ((achieved_goal - desired_goal).norm(dim=-1) < 0.1).float()


def test_hindsight_finds_the_reward_of_a_goal():
    rewards = []

    class Watching(canter.agents.SAC):
        def sample(self, experience):
            rewards.append((batch := super().sample(experience)).reward.max())
            return batch

    run = canter.train(Watching, Reaching, hindsight="future", steps=44, warmup_steps=40, eval_every_steps=0, **QUICK)
    assert run.episodes["return"].max() == 0 < min(rewards)
