"""Networks and optimisers, built from a description of the spaces."""
