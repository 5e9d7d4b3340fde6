"""Small environments in tensors, and stand-ins for the simulators that return tensors."""

import types

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import canter


class Corridor(canter.TensorEnv):
    """Has a nested state, noise, a mask, info and both kinds of ending."""

    observation_space = spaces.Dict(place=spaces.Discrete(7), wind=spaces.Box(-9, 9, (2,)))
    action_space, max_episode_steps = spaces.Discrete(3), 9

    def __init__(self, prize=1.0):
        self.prize = prize

    def set_prize(self, prize):
        self.prize = prize

    def reset(self, count, random):
        return {"place": (3 * random.uniform((count,))).long() + 1, "weather": (random.normal((count, 2)),)}

    def step(self, state, action, random):
        place, wind = state["place"] + self.move(action), 0.5 * state["weather"][0] + random.normal((len(action), 2))
        won = place == 6
        info = {"cost": wind[:, 0].abs(), "is_success": won}
        return {"place": place, "weather": (wind,)}, self.prize * won + 0.01 * wind[:, 1], won, info

    def move(self, action):
        return action - 1

    def observe(self, state):
        return {"place": state["place"], "wind": state["weather"][0]}

    def mask(self, state):
        return torch.stack([state["place"] > 0, state["place"] >= 0, state["place"] < 6], -1)


class Slider(Corridor):
    """The same with a continuous action."""

    action_space = spaces.Box(-2, 4, (1,))

    def step(self, state, action, random):
        return super().step(state, (action[:, 0] > 0.5).long() + 1, random)

    def mask(self, state):
        return None


class Counters:
    """Copy k counts to k + 2, where its time is up. As in the real ones, every buffer is reused."""

    num_envs, device = 3, "cpu"
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)), critic=spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self):
        self.count, self.reward, self.info, self.is_closed = torch.zeros(3, 1), torch.zeros(3), {"log": {}}, False
        self.obs = {"policy": self.count, "critic": self.count}

    def reset(self, *, seed=None, options=None):
        self.count.zero_()
        return self.obs, self.info

    def step(self, action):
        assert (type(action), action.shape) == (torch.Tensor, (3, 2))
        self.reward.copy_(self.count.add_(1)[:, 0])
        truncated = self.count[:, 0] == torch.arange(2, 5)
        if truncated.any():
            self.end(truncated)
        return self.obs, self.reward, torch.zeros(3, dtype=torch.bool), truncated, self.info

    def last_obs(self):
        return {key: each.clone() for key, each in self.obs.items()}

    def close(self):
        self.is_closed = True


class LikeIsaacLab(Counters, gymnasium.Env):
    def __init__(self):
        super().__init__()
        self.cfg = types.SimpleNamespace(compute_final_obs=False)

    def end(self, ended):
        if getattr(self.cfg, "compute_final_obs", False):
            self.info["final_obs"] = self.last_obs()  # It then goes stale.
        self.count[ended] = 0


class LikeMjlab(Counters):
    single_observation_space = types.SimpleNamespace(
        spaces={
            key: types.SimpleNamespace(shape=(1,), dtype="float32", low=-np.inf, high=np.inf)
            for key in ("actor", "critic")
        }
    )

    def __init__(self):
        super().__init__()
        self.cfg, self.obs = types.SimpleNamespace(auto_reset=True), {"actor": self.count, "critic": self.count}

    def reset(self, *, seed=None, env_ids=slice(None), options=None):
        self.count[env_ids] = 0
        return self.obs, self.info

    def end(self, ended):
        if self.cfg.auto_reset:
            self.count[ended] = 0


class LikeManiSkill(Counters, gymnasium.vector.VectorEnv):
    auto_reset = True

    def step(self, action):
        self.info = {"success": torch.zeros(3, dtype=torch.bool)}
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        self.info = {"success": torch.zeros(3, dtype=torch.bool)}
        return super().reset()

    def end(self, ended):
        self.info |= {
            "final_observation": self.last_obs(),
            "_final_observation": ended,
            "final_info": {"success": ended},
        }
        self.count[ended] = 0
