"""A wrapper that study files can name."""

from canter.envs.probes import Rescaled


def other_units(env):
    return Rescaled(env, shift=5000, reward_scale=1000)
