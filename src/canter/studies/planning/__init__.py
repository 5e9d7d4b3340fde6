"""Turns a study's description into its runs, and checks them before any starts."""
