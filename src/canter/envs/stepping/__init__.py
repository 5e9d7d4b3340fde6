"""Stepping many copies of an environment as streams of true transitions, and resuming them in mid-episode.

A *stream* is one copy, or in a team one agent of one copy. `Envs` keeps the seeds, the clock and the log of actions.
Its `Stepper` calls the environments, and a `StepWriter` checks what they return and puts it into the `TimeStep`.
"""
