import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from outcomes import assert_same_run, checkpoint_steps, no_stray_warnings
from quick import SETTINGS, At

import canter
from canter.cli import main
from canter.envs.probes import Recall

pytestmark = no_stray_warnings


class Driver:
    """A user's own loop, whose environment raises on an illegal action and outlives any Learner."""

    def __init__(self):
        self.env = Recall(delay=1)
        self.obs, self.info = self.env.reset(seed=0)

    def learner(self, out="run", **settings):
        settings = SETTINGS | {"num_envs": 1, "masks": True, "frame_stack": 2} | settings
        return canter.Learner("ppo", self.env.observation_space, self.env.action_space, out=out, **settings)

    def drive(self, learner, steps):
        total = 0
        for _ in range(steps):
            action = learner.act(self.obs, self.info["action_mask"])
            self.obs, reward, terminated, truncated, self.info = self.env.step(action)
            learner.observe(reward, self.obs, terminated, truncated, self.info)
            total += reward
            if terminated:
                self.obs, self.info = self.env.reset()
        return total


def test_learns_with_masks_and_then_acts_with_its_final_policy():
    driver = Driver()
    with driver.learner(steps=600, lr=0.01, rollout_steps=32, epochs=6, checkpoint_every_steps=0) as learner:
        driver.drive(learner, 600)
        assert learner.finished
        assert driver.drive(learner, 40) == 20
    assert learner.step == learner.run.steps == 600
    assert canter.evaluate(canter.load("run"), driver.env, episodes=10).mean == 1


def test_resumes_exactly_in_mid_episode():
    for out, stretches in {"run": [101, 139], "unbroken": [240]}.items():
        driver = Driver()
        for steps in stretches:
            with driver.learner(out) as learner:
                driver.drive(learner, steps)
    assert_same_run("run", "unbroken")
    assert driver.learner().finished


def test_a_resume_in_a_new_episode_says_that_it_is_not_exact():
    with (driver := Driver()).learner() as learner:
        driver.drive(learner, 11)
    with (driver := Driver()).learner() as learner, pytest.warns(canter.CanterWarning, match="not exact"):
        driver.drive(learner, 1)
    assert learner.step == 12


def test_misuse_is_explained():
    driver = Driver()
    with pytest.raises(canter.CanterError, match="num_envs cannot apply"):
        driver.learner(num_envs=2)
    with driver.learner() as learner:
        with pytest.raises(canter.CanterError, match=r"call act\(\) before"):
            learner.observe(0.0, driver.obs, False)
        with pytest.raises(canter.CanterError, match="mask"):
            learner.act(driver.obs)
        learner.act(driver.obs, driver.info["action_mask"])
        with pytest.raises(canter.CanterError, match="reward"):
            learner.observe(float("nan"), driver.obs, False, info=driver.info)
    with pytest.raises(canter.CanterError, match="is closed"):
        driver.drive(learner, 1)
    unmasked = canter.Learner("dqn", driver.env.observation_space, driver.env.action_space, progress=False)
    with unmasked, pytest.raises(canter.CanterError, match="masks=True"):
        driver.drive(unmasked, 1)


def test_ctrl_c_inside_a_call_waits_for_its_end_and_the_run_is_saved(capsys):
    interrupt, driver = At(11, lambda _: signal.raise_signal(signal.SIGINT)), Driver()
    with pytest.raises(KeyboardInterrupt), driver.learner(callbacks=[interrupt]) as learner:
        driver.drive(learner, 20)
    assert checkpoint_steps("run") == [11]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert main(["resume", "run"]) == 1
    assert "only your own loop" in capsys.readouterr().err


@pytest.mark.parametrize("masked", [False, True])
def test_a_runs_own_config_says_whether_it_had_masks(masked):
    env, settings = Driver().env, {"masks": True} if masked else {}
    with canter.Learner("dqn", env.observation_space, env.action_space, out="first", progress=False, **settings):
        config = shutil.copy("first/config.toml", "copy.toml")
    with canter.Learner("dqn", env.observation_space, env.action_space, config=config, progress=False) as learner:
        assert learner.policy.masked == masked


def test_masks_that_are_missing_unexpected_or_at_odds_are_explained():
    driver = Driver()
    mask = driver.info["action_mask"]
    Path("masks.toml").write_text("masks = true")
    spaces = driver.env.observation_space, driver.env.action_space
    with canter.Learner("dqn", *spaces, config="masks.toml", progress=False) as learner:
        learner.act(driver.obs, mask)
        with pytest.raises(canter.CanterError, match=r"observe\(\) needs the mask"):
            learner.observe(0.0, driver.obs, False)
        learner.observe(0.0, driver.obs, False, mask=np.eye(len(mask))[0])
        with pytest.raises(canter.CanterError, match="another mask"):
            learner.act(driver.obs, np.eye(len(mask))[1])
    with canter.Learner("dqn", *spaces, progress=False) as learner:
        learner.act(driver.obs)
        with pytest.raises(canter.CanterError, match="masks=True"):
            learner.observe(0.0, driver.obs, False, info=driver.info)


def test_wrappers_that_would_wrap_nothing_are_refused():
    with pytest.raises(canter.CanterError, match="only to a Learner's eval_env"):
        Driver().learner(wrappers=[lambda env: env])
