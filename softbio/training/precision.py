"""Mixed-precision settings for training."""

from functools import partial

import torch
from torch import nn

from softbio.models.device import has_fast_bfloat16
from softbio.training.recipe import BaseRecipe


def select_mixed_precision(recipe: BaseRecipe) -> str:
    """Return Accelerate's ``mixed_precision`` value for ``recipe`` on this hardware."""
    if recipe.precision == "float32":
        return "no"
    return "bf16" if has_fast_bfloat16() else "fp16" if torch.cuda.is_available() else "no"


def train_depthwise_in_float32(network: nn.Module) -> None:
    """Exempt depthwise convolutions of ``network`` from CPU autocast.

    On a CPU, their gradients are ten times slower in bfloat16.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
            layer.forward = partial(_forward_in_float32, layer)  # type: ignore[method-assign]


def _forward_in_float32(layer: nn.Conv2d, batch: torch.Tensor) -> torch.Tensor:
    forward = type(layer).forward
    if not (batch.is_cpu and layer.weight.requires_grad):
        return forward(layer, batch)
    with torch.autocast("cpu", enabled=False):
        return forward(layer, batch.float()).to(batch.dtype)
