"""The losses of attribute models."""

import torch
from torch.nn import functional

from softbio.errors import RecipeError
from softbio.imaging.preprocess import to_device
from softbio.training.recipe_sections import Loss

_TEMPERATURE = 8.0


class AttributeLoss:
    """Binary cross-entropy, weighted per attribute and, optionally, per label as in DeepMAR."""

    def __init__(self, settings: Loss, attributes: list[str], positive_rate: torch.Tensor) -> None:
        if unknown_names := settings.attribute_weights.keys() - attributes:
            raise RecipeError(
                f"loss.attribute_weights names {min(unknown_names)!r}, which the data set lacks. "
                f"Use any of: {', '.join(attributes)}."
            )
        weights = torch.tensor([settings.attribute_weights.get(name, 1.0) for name in attributes])
        self._smoothing = settings.label_smoothing
        self._positive_weights = self._negative_weights = weights / weights.sum()
        if settings.sample_weights == "deepmar":
            self._positive_weights = (
                self._positive_weights * ((1 - positive_rate) / settings.sigma**2).exp()
            )
            self._negative_weights = (
                self._negative_weights * (positive_rate / settings.sigma**2).exp()
            )

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the loss for ``targets`` from 0 to 1. NaN targets are ignored."""
        positive_weights = to_device(logits.device, self._positive_weights)
        negative_weights = to_device(logits.device, self._negative_weights)
        total = functional.binary_cross_entropy_with_logits(
            logits.float(),
            targets.nan_to_num() * (1 - self._smoothing) + self._smoothing / 2,
            negative_weights * ~targets.isnan(),
            reduction="sum",
            pos_weight=positive_weights / negative_weights,
        )
        return total / len(logits)


def compute_outside_part_loss(
    cams: torch.Tensor, part_masks: torch.Tensor, part_matrix: torch.Tensor
) -> torch.Tensor:
    """Return the mean absolute value of N x K x h x w ``cams`` outside their outputs' body parts.

    ``part_masks`` are N x parts x H x W bands from 0 to 1, and ``part_matrix`` is K x parts. An
    output none of whose parts is in view adds nothing. Inside its parts a map is free.
    """
    cells = functional.adaptive_avg_pool2d(part_masks, (cams.shape[2], cams.shape[3]))
    inside = torch.einsum("kp,nphw->nkhw", part_matrix, cells).clamp(max=1)
    is_in_view = inside.amax((2, 3), keepdim=True) > 0.5
    return (cams.abs() * (1 - inside) * is_in_view).mean()


def compute_localisation_loss(
    cams: torch.Tensor, zones: torch.Tensor, targets: torch.Tensor, should_spread: bool = False
) -> torch.Tensor:
    """Return -log of the fraction of each present attribute's heatmap that lies in its zone.

    ``cams`` are N x K x h x w maps whose mean is the logit, and ``zones`` are N x K x H x W masks
    from 0 to 1. The fraction is that of a softmax over the cells. It affects training only:
    heatmaps are never masked at inference.

    That loss alone collapses a heatmap to a single cell. With ``should_spread``, the loss is
    instead the KL divergence from the zone, which is minimal when the heatmap covers all of it.
    """
    cells = functional.adaptive_avg_pool2d(zones, (cams.shape[2], cams.shape[3])).flatten(2)
    cells = cells / cells.amax(2, keepdim=True).clamp_min(1e-4)
    log_heatmap = (cams.flatten(2) / _TEMPERATURE).log_softmax(2)
    losses = -(log_heatmap + (cells**2 + 1e-4).log()).logsumexp(2)
    if should_spread:
        target_distribution = cells**2 / (cells**2).sum(2, keepdim=True).clamp_min(1e-8)
        losses = (
            target_distribution.xlogy(target_distribution) - target_distribution * log_heatmap
        ).sum(2)
    presence = (2 * targets.nan_to_num() - 0.6).clamp(0, 1) * (cells.amax(2) > 0)
    # Weight rare attributes nearly as much as those that are present in every batch.
    weights = presence / presence.sum(0).clamp_min(1).sqrt()
    return (weights * losses).sum() / weights.sum().clamp_min(1)
