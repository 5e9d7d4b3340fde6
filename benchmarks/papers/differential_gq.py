"""Differential GQ (Zhang, Wan, Sutton and Whiteson 2021): the reward rate, where the semi-gradient method diverges."""

import numpy as np
from claims import claim, main

from canter import linear

LEARNERS = linear.DiffSGQ, linear.DiffGQ1, linear.DiffGQ2


def reproduce(seed):
    task = linear.tasks.two_state()
    two_state = [linear.run(learner, task, steps=20_000, seed=seed, lr=2**-8) for learner in LEARNERS]
    claim("DiffSGQ, two states, after 2,000 steps", np.median(two_state[0].errors[10]), above=1e6)
    claim("DiffGQ1, two states", two_state[1].table.error[0], below=1e-3)
    claim("DiffGQ2, two states", two_state[2].table.error[0], below=1e-3)

    task = linear.tasks.boyan(target=0.1, behaviour=0.9, features="concatenated")
    plan = {"steps": 5000, "seed": seed, "measure_every_steps": 1}
    boyan = [linear.run(learner, task, **plan) for learner in (*LEARNERS, linear.DiffDICE)]
    *errors, baseline = (np.median(abs(result.estimates[-100:].mean(0) - result.truth)) for result in boyan)
    for learner, error in zip(LEARNERS, errors, strict=True):
        claim(f"{learner.__name__}, Boyan's chain, over the last 100 steps", error, below=0.1)
    claim("DiffDICE, Boyan's chain, over the last 100 steps", baseline, above=0.3)
    return linear.plot({"Two states": two_state, "Boyan's chain": boyan})


if __name__ == "__main__":
    main(reproduce)
