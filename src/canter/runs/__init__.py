"""What is on disk: settings files, checkpoints, logs and the policy."""
