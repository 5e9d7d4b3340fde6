"""Stepping the copies of an environment in worker processes. The results have the same bits wherever a copy steps.

With a number of `env_workers`, every copy lives in a worker (`stepper.py`).

With `env_workers="auto"`, the run builds every copy itself, *at home*. While that is quicker it *lends* some to workers
(`lending.py`), each of which steps a *twin* of the copy (`loan.py`). No analysis of code can prove an environment
self-contained, so a twin's step is provisional. It counts if nothing was printed, written or raised, and nothing
changed that the copies share (`surroundings.py`). Otherwise the copy at home catches up from a log, and takes the step
itself. The clock may therefore decide who steps.
"""
