"""A policy as a file that runs without Canter: ONNX, or C."""
