import pytest
from outcomes import assert_same_run, no_stray_warnings
from quick import SETTINGS

import canter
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
