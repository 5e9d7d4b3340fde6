"""A run that takes a fraction of a second, and ways to interfere with it."""

import canter

SETTINGS = {
    "steps": 240,
    "num_envs": 2,
    "hidden": (8,),
    "batch_size": 32,
    "rollout_steps": 16,
    "epochs": 1,
    "preset": "none",
    "compile": "off",
    "progress": False,
    "log_every_steps": 50,
    "eval_every_steps": 0,
    "checkpoint_every_steps": 70,
}


def train(out="run", env="CartPole-v1", algorithm="ppo", **settings):
    return canter.train(algorithm, env, out=out, **SETTINGS | settings)


class At(canter.Callback):
    """Calls `action(training)` at one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, training):
        if training.step == self.step:
            self.action(training)
