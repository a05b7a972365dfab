"""Run a network about twice as fast on a CPU, through a fused copy.

Batch norm is fused into the convolutions, whose weights are then laid out for oneDNN once, and not
on every call. oneDNN's operators are private to torch, and are called only here.
"""

import copy
import operator
import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from softbio.models.network import PooledNetwork

_TOLERANCE = 1e-4
# Up to this batch size, it is faster to run images singly, at the shape the weights are packed for.
_MAX_UNBATCHED_SIZE = 4


class Runner[Network: PooledNetwork]:
    """Runs a network without gradients, through a fused copy while the two are equivalent.

    After ``expose_network``, a caller can register hooks or modify weights. Every batch then checks
    for that, and runs the original network for as long as it differs.
    """

    def __init__(self, network: Network | Callable[[], Network]) -> None:
        """``network`` is a network, or a factory that is called on first use."""
        self._network = network
        self._can_fuse = True
        self._fused: PooledNetwork | None = None
        self._snapshot: _Snapshot | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.network,)  # Neither a lock nor oneDNN's layout can be copied.

    @property
    def network(self) -> Network:
        """The network, for internal read-only use. Users get it from ``expose_network``."""
        with self._lock:
            if not isinstance(self._network, nn.Module):
                self._network = self._network()
            return cast(Network, self._network)

    def expose_network(self) -> Network:
        """Return the network for the caller to modify, and start checking it for changes."""
        with self._lock:
            if self._snapshot is None and self.network.has_batch_norm_to_fuse:
                self._snapshot = _Snapshot(self.network)
        return self.network

    def __call__(self, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits and the last feature map."""
        network = self.network
        with torch.no_grad():
            if not network.has_pooled_head:
                return network(batch), batch.new_empty(0)
            if batch.is_cpu and (fused := self._get_fused_network(batch.shape[1:])):
                chunks = batch.split(1) if len(batch) <= _MAX_UNBATCHED_SIZE else [batch]
                features = torch.cat([fused.forward_features(chunk) for chunk in chunks])
                return network.forward_head(features.mean((2, 3))), features
            feature_maps: list[torch.Tensor] = []
            return network(batch, feature_maps=feature_maps), feature_maps[0]

    def _get_fused_network(self, shape: torch.Size) -> PooledNetwork | None:
        with self._lock:
            if self._snapshot and not self._snapshot.matches(self.network):
                return None
            if self._can_fuse and self.network.has_batch_norm_to_fuse:
                sample = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
                sample = sample.contiguous(memory_format=torch.channels_last)
                self._can_fuse = False
                self._fused = fuse_conv_bn(
                    self.network, lambda clone: clone.forward_features(sample), pack=True
                )
            return self._fused


class _Snapshot:
    """A network's modules, settings and hooks, and a checksum of its weights."""

    def __init__(self, network: nn.Module) -> None:
        self._objects, self._checksum = _list_objects(network), _compute_checksum(network)

    def matches(self, network: nn.Module) -> bool:
        objects = _list_objects(network)
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and torch.equal(_compute_checksum(network), self._checksum)
        )


def _list_objects(network: nn.Module) -> list[object]:
    objects: list[object] = []
    for module in network.modules():
        objects += [module, *module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        objects += [value for name, value in vars(module).items() if not name.startswith("_")]
    return objects


@torch.no_grad()
def _compute_checksum(network: nn.Module) -> torch.Tensor:
    """Project each filter on a fixed vector. Edits through ``.data`` bypass version counters."""
    parts = []
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.ndim == 4:  # In channels-last layout, this is a view.
            tensor = tensor.permute(0, 2, 3, 1).flatten(1)
            tensor = tensor @ torch.arange(1, tensor.shape[1] + 1).sin().to(tensor)
        parts.append(tensor.flatten().to("cpu", torch.float32))
    return torch.cat(parts)


def fuse_conv_bn(network: nn.Module, run: Callable[[Any], torch.Tensor], pack: bool = False) -> Any:
    """Return a fused copy of ``network``, or None if ``run``'s outputs for the two differ.

    Fusion follows the layers' registration order, which may differ from their execution order. With
    ``pack``, the weights are packed for the input shape that ``run`` uses.
    """
    clone = copy.deepcopy(network)
    with torch.no_grad():
        expected = run(clone)
        try:
            for module in list(clone.modules()):
                _fuse_children(module)
                for name, child in module.named_children():
                    if pack and type(child) is nn.Conv2d and child.padding_mode == "zeros":
                        setattr(module, name, _PackedConvolution(child))
            error = (run(clone) - expected).abs().max()
        except (AttributeError, RuntimeError):  # Not every build of torch has oneDNN's operators.
            return None
    return clone if error <= _TOLERANCE * expected.abs().max() else None


def _fuse_children(module: nn.Module) -> None:
    for (_, convolution), (name, norm) in pairwise(list(module.named_children())):
        if type(convolution) is nn.Conv2d and getattr(norm, "running_var", None) is not None:
            fields: Any = norm
            statistics = fields.running_mean, fields.running_var, getattr(norm, "eps", 1e-5)
            convolution.weight, convolution.bias = fuse_conv_bn_weights(
                convolution.weight, convolution.bias, *statistics, fields.weight, fields.bias
            )
            setattr(module, name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())


class _PackedConvolution(nn.Module):
    """Packs its filters for the first input's shape. Another shape works, but can be far slower."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self.filters = layer.weight.detach()
        self.offsets = None if layer.bias is None else layer.bias.detach()

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        if not self.filters.is_mkldnn:
            self.filters = torch.ops.mkldnn._reorder_convolution_weight(
                self.filters, *self.geometry, batch.shape
            )
        return torch.ops.mkldnn._convolution_pointwise(
            batch, self.filters, self.offsets, *self.geometry, "none", [], ""
        )
