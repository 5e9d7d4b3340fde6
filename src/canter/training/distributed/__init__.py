"""One run that several processes share under torchrun."""
