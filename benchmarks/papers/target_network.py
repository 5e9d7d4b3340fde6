"""Target networks (Zhang, Yao and Whiteson 2021): a slow target and a ridge on Baird's counterexample."""

from claims import claim, main

from canter import linear

PANELS = [  # The last is the mark of the slow target without a ridge.
    ("Evaluation", linear.TargetTD, {"tau": [1, 0.01]}, 1e-3),
    ("Q-learning", linear.TargetQ, {"tau": [1, 0.001]}, 150),
    ("Q-learning that acts", linear.TargetQ, {"tau": [1, 0.001], "behaviour_mix": 0.1}, 150),
]


def reproduce(seed):
    panels = {}
    for title, learner, settings, mark in PANELS:
        plan = {"steps": 100_000, "seed": seed, **settings, "ridge": [0, 0.01, 0.1]}
        panels[title] = linear.run(learner, linear.tasks.baird(), **plan)
        fast, slow = panels[title].table.query("ridge == 0").error
        claim(f"{title}, no target and no ridge", fast, above=1e10)
        claim(f"{title}, slow target and no ridge", slow, below=mark)
    return linear.plot(panels)


if __name__ == "__main__":
    main(reproduce)
