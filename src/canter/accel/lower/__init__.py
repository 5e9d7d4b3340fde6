"""Turns a graph into C. `lowering.lower` calls the stages, up to the last:

1. The rules in `operations` write each operation as small `loops` or a matrix product.
2. `fusion` drops the dead ones, inlines values into their readers, and merges loops of one shape into one pass.
3. `branches` finds independent networks that two threads can run side by side.
4. `layout` computes new state on top of the old, and packs the temporaries into one arena.
5. `emit` writes each distinct loop as a C function.

To add an operation, see `operations`.
"""
