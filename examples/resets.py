"""Periodic resets: Nikishin, Schwarzer, D'Oro, Bacon and Courville 2022, "The Primacy Bias in Deep RL".

The replay is kept while networks start again, with their targets and their optimisers' moments: the last layers of a
Q-network, or all of SAC, its temperature included.
"""

import canter


class Resets:
    """A mixin for any agent. `forgotten` gives the parts to reset, and none stands for all."""

    def forgotten(self):
        return []

    def learn(self, experience):
        if experience.crossed(self.settings.reset_every_steps) and not experience.is_last:
            self.reset_weights(*self.forgotten(), random=experience.random)
        yield from super().learn(experience)


class ResetRainbow(Resets, canter.agents.Rainbow):
    class Settings(canter.agents.Rainbow.Settings):
        reset_every_steps: int = 20_000  # Steps between two resets.
        reset_layers: int = 1  # How many of the last layers are reset, the head included.

    def forgotten(self):
        hidden = [layer for layer in self.q.body.hidden if list(layer.parameters())]
        return [*hidden, self.q.head][-self.settings.reset_layers :]


class ResetSAC(Resets, canter.agents.SAC):
    class Settings(canter.agents.SAC.Settings):
        reset_every_steps: int = 200_000  # Steps between two resets.


if __name__ == "__main__":
    canter.train(ResetRainbow, "CartPole-v1", steps=70_000, lr=1e-3)
    canter.train(ResetSAC, "Pendulum-v1", steps=20_000, reset_every_steps=6_000, updates_per_round=4)
