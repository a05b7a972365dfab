"""The interface between the training loop and a model type, and shared task utilities."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from softbio.batching import map_batches
from softbio.data.dataset import Dataset
from softbio.data.sources import Source
from softbio.models.config import Config
from softbio.training.recipe import BaseRecipe

VALIDATION_LOSS = "validation loss"


class TrainingTask(Protocol):
    """Supplies the network, the batches and the loss for one kind of model."""

    @property
    def config(self) -> Config:
        """The model's config, without its calibration and checksum."""

    @property
    def network(self) -> nn.Module: ...

    def get_frozen_layers(self, epoch: int) -> list[nn.Module]:
        """Return the layers whose weights and statistics are frozen in ``epoch``."""

    def sample_rows(self, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sample indices for ``epoch``, in order. Their count is constant."""

    def build_batch(
        self, rows: np.ndarray, epoch: int, device: torch.device
    ) -> tuple[torch.Tensor, Any]:
        """Return augmented inputs and targets for ``rows``, using torch's global generator."""

    def compute_loss(self, outputs: torch.Tensor, targets: Any) -> torch.Tensor: ...

    def run_validation(self, epoch: int, device: torch.device) -> dict[str, float]:
        """Return the metrics to log after ``epoch``, including ``VALIDATION_LOSS``."""


def get_common_config_fields(recipe: BaseRecipe, dataset: Dataset) -> dict[str, Any]:
    """Return the fields that every config has."""
    return {
        "preprocessing": recipe.preprocessing,
        "data": dataset.source,
        "origin": dataset.origin,
        "recipe": recipe.model_dump(mode="json"),
        "seed": recipe.seed,
        "weights_sha256": "",
    }


def sample_systematically(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample ``count`` rows, each in proportion to ``weights`` to within one occurrence.

    A ``count`` of 0 means ``len(weights)``.
    """
    count = count or len(weights)
    order = rng.permutation(len(weights))
    positions = (np.arange(count) + rng.uniform(0.001, 0.999)) / count
    return rng.permutation(
        order[np.searchsorted(weights[order].cumsum() / weights.sum(), positions)]
    )


def compute_balancing_weights(classes: np.ndarray, power: float) -> np.ndarray:
    """Return a weight per row of ``classes``: its class size raised to ``-power``."""
    _, index, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    return sizes[index].astype(float) ** -power


def scale_weights_by_source(
    weights: np.ndarray, dataset: Dataset, sources: Sequence[Source]
) -> np.ndarray:
    """Scale ``weights`` so that each of ``sources`` sums to its image count per epoch."""
    weights = weights * (1 if dataset.sampling_weights is None else dataset.sampling_weights)
    for index, source in enumerate(sources):
        rows = dataset.source_indices == index
        weights[rows] *= (source.epoch_pictures or rows.sum()) / (weights[rows].sum() or 1)
    return weights


class OutputRecorder:
    """Records a layer's output in the latest forward pass, for heatmap losses."""

    def __init__(self, layer: nn.Module) -> None:
        self.value = torch.empty(0)
        layer.register_forward_hook(self._record_output)

    def _record_output(self, _: nn.Module, __: object, output: torch.Tensor) -> None:
        self.value = output


def run_in_batches(
    forward: Callable[[list[int]], torch.Tensor], count: int, batch_size: int
) -> torch.Tensor:
    """Call ``forward`` on batches of ``batch_size`` row indices, and stack ``count`` outputs."""
    return torch.stack(list(map_batches(forward, range(count), batch_size)))
