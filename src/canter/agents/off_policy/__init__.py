"""Actor-critics that learn from uniformly random behaviour, and differ in how they weight its states."""
