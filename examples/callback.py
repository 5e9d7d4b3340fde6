"""A callback that makes the task harder each time it is solved, and stops the run after the last level.

python examples/callback.py [STEPS]
"""

import sys

import gymnasium as gym

import canter

POLE_LENGTHS = (0.5, 0.3, 0.15)


class AdjustablePole(gym.Wrapper):
    def set_pole_length(self, length):
        self.unwrapped.length = length
        self.unwrapped.polemass_length = self.unwrapped.masspole * length


class Curriculum(canter.Callback):
    def __init__(self):
        self.state = {"level": 0, "streak": 0}  # Saved with each checkpoint.

    def on_episode(self, training, episode):
        state = self.state
        state["streak"] = state["streak"] + 1 if episode.length >= 200 else 0
        training.log("level", state["level"])
        if state["streak"] < 10:
            return
        if state["level"] + 1 == len(POLE_LENGTHS):
            training.stop()
        else:
            state.update(level=state["level"] + 1, streak=0)
            training.call_envs("set_pole_length", POLE_LENGTHS[state["level"]])

    def on_end(self, training):
        print(f"Reached level {self.state['level']} by step {training.step:,}.")


if __name__ == "__main__":
    steps = sys.argv[1] if sys.argv[1:] else "100k"
    canter.train("ppo", "CartPole-v1", steps=steps, wrappers=[AdjustablePole], callbacks=[Curriculum()])
