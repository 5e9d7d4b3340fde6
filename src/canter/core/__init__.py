"""What every other package shares: errors, settings, randomness and descriptions of data."""
