"""Other processes: the one way to start, watch and stop them, and pools of them, here or on a Dask cluster.

Environment workers, evaluations, scorers, trackers and a study's runs each live in a `process.Worker`, whose
`service.Service` answers calls from a pipe. A message stops it, and so does the end of the pipe, so one mechanism
serves Ctrl-C, a kill and a lost Dask worker.
"""
