"""The equations, as pure tensor functions."""
