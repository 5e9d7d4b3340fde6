"""GEM against the trace at the paper's discount of 0.99, where it needs a million steps."""

from claims import main
from cof_pac import emphasis_panels

from canter import linear


def reproduce(seed):
    return linear.plot(emphasis_panels(gamma=0.99, steps=1_000_000, lr_factor=1, seed=seed))


if __name__ == "__main__":
    main(reproduce)
