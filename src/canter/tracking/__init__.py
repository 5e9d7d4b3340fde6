"""Sends a run's settings, metrics and policy to Weights & Biases or MLflow.

The libraries run in a worker process, since their threads, imports and waits must not reach the run.
"""
