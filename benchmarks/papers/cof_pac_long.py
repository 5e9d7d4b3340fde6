"""GEM against the trace at the paper's discount of 0.99, where it needs a million steps."""

from claims import main
from cof_pac import emphasis_figure


def reproduce(seed):
    return emphasis_figure(gamma=0.99, steps=1_000_000, lr=1, seed=seed)


if __name__ == "__main__":
    main(reproduce)
