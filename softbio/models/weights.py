"""Weights as safetensors bytes, optionally with convolutions as int8."""

from typing import Literal

import safetensors.torch
import torch

from softbio.models.network import AUXILIARY_HEAD

Storage = Literal["float32", "int8"]

_SCALE_SUFFIX = ".int8_scale"


def pack_weights(state: dict[str, torch.Tensor], storage: Storage) -> bytes:
    """Serialise ``state``. With ``storage="int8"``, each convolution filter has its own scale."""
    tensors = {}
    for name, tensor in state.items():
        if name.startswith(AUXILIARY_HEAD):
            continue
        tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        if storage == "int8" and tensor.ndim == 4:
            scale = tensor.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12) / 127
            tensors[name + _SCALE_SUFFIX] = scale
            tensor = (tensor / scale).round().to(torch.int8)
        tensors[name] = tensor
    return safetensors.torch.save(tensors)


def unpack_weights(data: bytes) -> dict[str, torch.Tensor]:
    """Deserialise the state dict in ``data``, dequantising int8 tensors to float."""
    tensors = safetensors.torch.load(data)
    return {
        name: tensor * tensors[name + _SCALE_SUFFIX] if name + _SCALE_SUFFIX in tensors else tensor
        for name, tensor in tensors.items()
        if not name.endswith(_SCALE_SUFFIX)
    }
