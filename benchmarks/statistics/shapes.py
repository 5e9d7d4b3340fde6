"""How the scores of a method's seeds may be spread."""

import numpy as np

SEEDS = (3, 5, 10, 30)

SHAPES = {
    "normal": lambda random, seeds: random.normal(0.5, 0.25, seeds),
    # Most seeds come near the highest score, and a few fall far short.
    "skewed": lambda random, seeds: 1 - random.exponential(0.25, seeds),
    # Three seeds in five solve the task, and the others fail.
    "solve or fail": lambda random, seeds: (random.random(seeds) < 0.6) + random.normal(0, 0.05, seeds),
}


def print_table(title, rows, columns=SEEDS):
    print(f"\n{title}\n{'seeds:':>44}{''.join(f'{column:>8}' for column in columns)}")
    for name, shares in rows.items():
        print(f"{name:<44}{''.join(f'{share:>8.1%}' for share in np.ravel(shares))}", flush=True)
