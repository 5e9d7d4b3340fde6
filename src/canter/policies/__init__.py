"""Trained policies: calling, saving, loading, fine-tuning and exporting them.

- `policy` is what users call. `batches` splits its input, `steps` runs its networks, and `inspection` looks into them.
- `weights` and `sharing` choose what a policy file holds, `verification` checks that file, and `loading` reads it.
- `fine_tuning` starts a new run from a policy, and `sensors` adapts its weights to changed observations.
- `frozen` is a policy for a process without PyTorch, and `exporting` writes one as ONNX or C.
"""
