"""Builds the C, checks it against PyTorch, and runs it on a module's own tensors.

A `machine.Plan` is a lowered graph with its built kernels. A `machine.Machine` gives a plan memory, and a
`program.Program` points that at one module's tensors. The C that is written by hand is in the headers: what loops call
(`prelude.h`), the one kernel for products and convolutions (`products.h`), and the pool of threads (`threads.h`).

A program is used only after four checks, none of which leaves the module or any generator changed:

1. Every tensor still has the checksum that its last recorded write gave it (`trace/recorder.py`).
2. All that the trace reached in Python is unchanged (`guards/observer.py`).
3. A second trace, with other noise and the updated weights, gives the same graph (`program.py`).
4. Each value that the build stores agrees with what PyTorch computes (`checking.py`).
"""
