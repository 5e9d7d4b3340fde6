"""Where many runs are trained: in this process, in local processes, or on a Dask cluster."""
