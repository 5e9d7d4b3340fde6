"""Many runs: grids, tuning, clusters and the report."""
