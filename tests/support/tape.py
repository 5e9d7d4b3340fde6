"""What stands in for CUDA's graphs on a CPU, so that all of the engine but its calls to CUDA can be run."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from canter.accel.devices import own_gpu_generator


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    """As with a CUDA graph, capturing changes nothing, and a replay runs no Python and uses the same memory."""

    def __init__(self):
        super().__init__()
        self.steps, self.before = [], {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        storages = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        self.before |= {storage: storage.clone() for storage in storages - self.before.keys()}
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view not in op.tags:
            made = [None if each.untyped_storage() in storages else each.detach() for each in tensors_in(result)]
            self.steps.append((op, *given, made))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, made in self.steps:
            for place, value in zip(made, tensors_in(op(*args, **kwargs)), strict=True):
                if place is not None:
                    place.copy_(value)


class TapeCuda:
    side_stream = contextlib.nullcontext

    def __init__(self, device="cpu"):
        self.device = torch.device(device)

    def capture(self, work):
        with torch.random.fork_rng(devices=[]), own_gpu_generator(self.device, 0), Tape() as tape:
            work()
        for storage, contents in tape.before.items():
            storage.copy_(contents)
        return tape.replay
