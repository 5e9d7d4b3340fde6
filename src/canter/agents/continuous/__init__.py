"""Off-policy actor-critics for continuous actions."""
