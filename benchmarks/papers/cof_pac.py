"""GEM and COF-PAC (Zhang, Liu, Yao and Whiteson 2020): a learned emphasis against the trace, on Baird's task."""

import numpy as np
from claims import claim, main

from canter import linear

STEP_SIZES = {"original": 0.025, "one-hot": 0.2, "zero-hot": 0.0125, "aliased": 0.05}


class GEM(linear.GEM):
    """Takes its features as a setting, so that all four sets share one batch. `lr` multiplies the set's step size."""

    class Settings(linear.GEM.Settings):
        features: str = "original"

    def start(self):
        super().start()
        self.settings.lr *= [STEP_SIZES[name] for name in self.settings.features]
        tables = [linear.tasks.baird(features=name).features for name in self.settings.features]
        self.table = np.stack([np.pad(each, [(0, 0), (0, 8 - each.shape[1])]).T for each in tables], -1)  # [F, S, B]

    def x(self, state):
        return self.table[:, state, self.streams]

    def estimate(self):
        return linear.dot(self.table, self.gem.w[:, None])


def late_errors(result):
    """For each variant, the median of the runs' mean errors over the last 1,000 steps."""
    return np.median(result.errors[result.steps > result.steps[-1] - 1000].mean(0), 1)


def emphasis_figure(gamma, steps, lr, seed):
    task, plan = linear.tasks.baird(gamma, target=0.9), {"steps": steps, "seed": seed, "measure_every_steps": 200}
    gem = linear.run(GEM, task, features=list(STEP_SIZES), lr=lr, **plan)
    trace = linear.run(linear.FollowOn, task, **plan)
    for features, error in zip(STEP_SIZES, late_errors(gem), strict=True):
        claim(f"GEM, {features} features, against half the trace's error", error, below=late_errors(trace)[0] / 2)
    return linear.plot({f"Baird's emphasis, gamma {gamma}": [gem, trace]})


def reproduce(seed):
    figure = emphasis_figure(gamma=0.9, steps=50_000, lr=0.5, seed=seed)

    plan = {"steps": 100_000, "seed": seed}
    task = linear.tasks.baird(target=0.95, dashed_reward=1).replace(weights=0)
    gem_etd, etd = linear.run(linear.GEMETD, task, **plan), linear.run(linear.EmphaticTD, task, window=None, **plan)
    claim("GEMETD, root mean square error", gem_etd.table.error[0] / 7**0.5, below=1)
    claim("Full emphatic TD, root mean square error", etd.table.error[0] / 7**0.5, above=1e3)

    policies = linear.run(linear.COFPAC, linear.tasks.baird(0.9, features="one-hot", dashed_reward=1), **plan).estimates
    claim("COFPAC, probability of the rewarded action", np.median(policies[-1, 0, :, :, 0].mean(1)), above=0.95)
    return figure


if __name__ == "__main__":
    main(reproduce)
