"""One module for each command. Its docstring is the description in its help."""
