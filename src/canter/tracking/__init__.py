"""Sends a run's settings, metrics and policy to Weights & Biases or MLflow."""
