"""Makes PyTorch's attention layers act as they learn."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def avoid_fused_attention(module: nn.Module) -> None:
    """Keeps its layers from the fused kernels that PyTorch uses only in evaluation mode.

    Unlike learning and compiled code, those zero padded rows, give NaN for a step that may see nothing, and take a bias
    for a mask.
    """
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
        if isinstance(layer, nn.MultiheadAttention):
            layer.register_forward_pre_hook(_with_additive_masks, with_kwargs=True)


def _with_additive_masks(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def additive(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.bool):
            return value
        return torch.zeros_like(value, dtype=(args[0] if args else kwargs["query"]).dtype).masked_fill(value, -math.inf)

    return tuple(map(additive, args)), {name: additive(value) for name, value in kwargs.items()}
