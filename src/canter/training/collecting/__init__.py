"""Acts in the environments, and turns their steps into rows of the journal."""
