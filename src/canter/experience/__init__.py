"""Where transitions are stored, and how they become batches."""
