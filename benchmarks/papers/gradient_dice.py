"""GradientDICE (Zhang, Liu and Whiteson 2020): three ways to learn a density ratio on Boyan's chain."""

from claims import claim, main

from canter import linear

SETTINGS = [("tabular", 0.5, 0.06), ("tabular", 1, 0.15), ("per-action", 1, 0.3)]  # The last is GradientDICE's mark.


def reproduce(seed):
    panels = {}
    for features, gamma, mark in SETTINGS:
        task, title = linear.tasks.boyan(gamma, features=features), f"{features}, gamma {gamma}"
        learners = linear.GradientDICE, linear.GenDICE, linear.DualDICE
        panels[title] = [linear.run(learner, task, steps=30_000, seed=seed) for learner in learners]
        gradient, gen, dual = (result.table.error[0] for result in panels[title])
        claim(f"GradientDICE, {title}", gradient, below=mark)
        if gamma == 1:
            claim(f"DualDICE, {title}", dual, above=2)
        else:
            claim(f"The better of GenDICE and DualDICE, {title}", min(gen, dual), above=gradient)
    return linear.plot(panels)


if __name__ == "__main__":
    main(reproduce)
