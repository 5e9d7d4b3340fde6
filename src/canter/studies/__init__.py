"""Many runs: studies, tunings, `auto`, and the report on them.

`compare.py` shows the course of a study. `planning/` turns its description into runs and checks them, each run goes to
a pool as a `Job`, and `reporting/` reads the folder afterwards. `tuning/` and `auto/` send the same jobs to the same
pools.

A job calls the ordinary `train`, so resuming a run is sending its job again. A run's folder follows from its labels,
its grid values and its seed alone, which is why a larger study reuses the runs of a smaller one.
"""
