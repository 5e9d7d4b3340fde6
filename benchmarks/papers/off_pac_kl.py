"""Off-PAC-KL (Zhang, Tachet des Combes and Laroche 2022): near the optimum with no correction for states."""

from claims import claim, main

from canter import linear


def reproduce(seed):
    task, decays = linear.tasks.exit_chain(6), [1 / 32, 1 / 8, 1 / 2, 2]
    best = linear.exact.discounted_return(task.mdp, linear.exact.optimal_policy(task.mdp))
    panels, returns = {}, {}
    for learner in linear.OffPACKL, linear.ExpectedSAC:
        name = learner.__name__
        panels[name] = linear.run(learner, task, steps=200_000, seed=seed, regularization_decay=decays)
        returns[name] = dict(zip(decays, best - panels[name].table.error, strict=True))
        claim(f"{name}, return at a decay of 1/2", returns[name][1 / 2], above=0.9)
    claim("OffPACKL, return at a decay of 1/32", returns["OffPACKL"][1 / 32], below=returns["OffPACKL"][1 / 2] - 0.02)
    return linear.plot(panels)


if __name__ == "__main__":
    main(reproduce)
