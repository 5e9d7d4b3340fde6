"""Runs a method once, and records its ATen operations as a graph, with the backward pass and the optimiser's step.

Views become strides, writes become new buffers, and a repeated operation is recorded once. So is the step of a scan.
"""
