"""GEM and COF-PAC (Zhang, Liu, Yao and Whiteson 2020): a learned emphasis against the trace, on Baird's task."""

import numpy as np
from claims import claim, main

from canter import linear

STEP_SIZES = {"original": 0.025, "one-hot": 0.2, "zero-hot": 0.0125, "aliased": 0.05}


def late_error(result):
    """The median of the runs' mean errors over the last 1,000 steps."""
    return np.median(result.errors[result.steps > result.steps[-1] - 1000].mean(0))


def emphasis_panels(gamma, steps, lr_factor, seed):
    panels, plan = {}, {"steps": steps, "seed": seed, "measure_every_steps": 200}
    trace = linear.run(linear.FollowOn, linear.tasks.baird(gamma, target=0.9), **plan)
    for features, lr in STEP_SIZES.items():
        gem = linear.run(
            linear.GEM, linear.tasks.baird(gamma, target=0.9, features=features), lr=lr * lr_factor, **plan
        )
        claim(f"GEM, {features} features, against half the trace's error", late_error(gem), below=late_error(trace) / 2)
        panels[f"{features.capitalize()} features"] = [gem, trace]
    return panels


def reproduce(seed):
    panels = emphasis_panels(gamma=0.9, steps=50_000, lr_factor=0.5, seed=seed)

    plan = {"steps": 100_000, "seed": seed}
    task = linear.tasks.baird(target=0.95, dashed_reward=1).replace(weights=0)
    gem_etd, etd = linear.run(linear.GEMETD, task, **plan), linear.run(linear.EmphaticTD, task, window=None, **plan)
    claim("GEMETD, root mean square error", gem_etd.table.error[0] / 7**0.5, below=1)
    claim("Full emphatic TD, root mean square error", etd.table.error[0] / 7**0.5, above=1e3)

    policies = linear.run(linear.COFPAC, linear.tasks.baird(0.9, features="one-hot", dashed_reward=1), **plan).estimates
    claim("COFPAC, probability of the rewarded action", np.median(policies[-1, 0, :, :, 0].mean(1)), above=0.95)
    return linear.plot(panels)


if __name__ == "__main__":
    main(reproduce)
