"""The search for an algorithm's settings, and the test of its winner against the default.

Optuna draws the first ten trials at random and the rest by TPE, and prunes by the median. The best of many noisy scores
is too high even if no setting matters, so the verdict comes only from a study on fresh seeds and fresh episodes.
"""
