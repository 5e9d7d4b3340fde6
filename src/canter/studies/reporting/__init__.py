"""Reads a folder of runs into tables, a verdict, figures and a page. It needs no PyTorch.

`results.py` reads the runs, `methods.py` groups them, and `statistics.py` hands their scores to `canter.analysis`,
which has the tests and intervals. `text.py`, `figures.py` and `page.py` show the outcome, and `study.py` is what users
call.
"""
