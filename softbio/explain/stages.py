"""Grad-CAM and the effective receptive field at each of a network's last stages."""

import copy
from contextlib import suppress

import numpy as np
import torch

from softbio.errors import ModelError
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.models.autocast import disable_autocast
from softbio.models.gradcam import Heatmap

#: A ResNet's stage count. Earlier feature maps of other backbones are omitted.
MAX_STAGE_COUNT = 4
#: The fraction of the input gradient's magnitude that a receptive field spans along each axis.
RECEPTIVE_FIELD_FRACTION = 0.95


class StageProbe:
    """One forward pass of ``model`` on ``crop`` that retains each stage's output, earliest first.

    A network without separable stages, such as a wrapped one, has none.
    """

    @disable_autocast()
    def __init__(self, model: Model, crop: Pixels) -> None:
        self._names = model.heatmap_names
        self.activations: list[torch.Tensor] = []
        if not model.runner.network.has_pooled_head:
            return

        def capture_output(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
            self.activations.append(output)
            return output.clone()  # Later layers may operate in place.

        with torch.inference_mode(False), torch.enable_grad():
            # The hooks go on a copy, since other threads use the original network.
            network = copy.deepcopy(model.runner.network).requires_grad_(False)
            layers = dict.fromkeys([network.get_cam_target(0)])
            with suppress(ModelError):
                for stages_back in range(1, MAX_STAGE_COUNT):
                    layers[network.get_cam_target(stages_back)] = None
            for layer in layers:
                layer.register_forward_hook(capture_output)
            self._batch = model.to_input([crop]).clone().requires_grad_()
            self._scores = network(self._batch)[0].unbind()

    def compute_cams(self, name: str) -> list[Heatmap]:
        """Return each stage's Grad-CAM map of the attribute ``name``, before the ReLU."""
        if not self.activations:
            return []
        score = self._scores[self._names.index(name)]
        gradients = torch.autograd.grad(score, self.activations, retain_graph=True)
        return [
            (gradient.mean((2, 3), keepdim=True) * activation.detach()).sum((0, 1)).cpu().numpy()
            for gradient, activation in zip(gradients, self.activations, strict=True)
        ]

    def measure_receptive_fields(self) -> list[tuple[int, int]]:
        """Return the effective receptive field (Luo et al., 2016) of each stage's centre cell.

        Each is a height and a width in input pixels, and is (0, 0) if the cell is inactive.
        """
        fields = []
        for activation in self.activations:
            centre_mask = torch.zeros_like(activation)
            centre_mask[..., activation.shape[2] // 2, activation.shape[3] // 2] = 1
            (gradient,) = torch.autograd.grad(
                activation, self._batch, centre_mask, retain_graph=True
            )
            magnitude = gradient.abs().sum((0, 1)).cpu().numpy()
            fields.append((_compute_span(magnitude.sum(1)), _compute_span(magnitude.sum(0))))
        return fields


def _compute_span(weights: np.ndarray) -> int:
    """Return the length of the central ``RECEPTIVE_FIELD_FRACTION`` of the sum of ``weights``.

    >>> _compute_span(np.array([0, 1, 1, 1, 0]))
    3
    """
    if not weights.any():
        return 0
    tail = (1 - RECEPTIVE_FIELD_FRACTION) / 2
    first, last = np.searchsorted(weights.cumsum() / weights.sum(), [tail, 1 - tail])
    return int(last - first + 1)
