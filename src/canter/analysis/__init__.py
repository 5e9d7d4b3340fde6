"""Statistics and figures, from tables.

`scores.py` has the averages and their bootstrap intervals, `intervals.py` Student's and Welch's intervals, and
`comparisons.py` the tests behind every verdict. `alignment.py` averages learning curves. The rest draws and formats.
"""
