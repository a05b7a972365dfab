"""The distance paper's weighted multi-task loss, and its per-cell CutMix extension."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from softbio.models.age_network import AgeNetwork, AgeOutputs
from softbio.training.recipe_sections import AgeLoss

UNKNOWN = -1
# The soft age target is a Gaussian with sigma = _AGE_SIGMA_BASE + _AGE_SIGMA_SLOPE * age.
_AGE_SIGMA_BASE = 0.5
_AGE_SIGMA_SLOPE = 0.04


class AgeTargets(NamedTuple):
    #: In years, and NaN where unknown.
    ages: torch.Tensor
    distances: torch.Tensor
    #: From 0 to 1.
    male: torch.Tensor
    #: Faces x category heads: the class index, or UNKNOWN.
    categories: torch.Tensor
    #: Faces x heads, gender first: the loss weight, which is 0 where the label is unknown.
    weights: torch.Tensor
    #: Faces x 2: the first and last possible year, which are 0 and infinity if unbounded.
    age_bounds: torch.Tensor

    def select_rows(self, rows: torch.Tensor) -> "AgeTargets":
        return AgeTargets(*(values[rows] for values in self))


def compute_class_weights(classes: np.ndarray, sampling_weights: np.ndarray) -> np.ndarray:
    """Return per-row loss weights that balance ``classes`` under ``sampling_weights``."""
    label_mask = classes != UNKNOWN
    totals = np.bincount(classes[label_mask], sampling_weights[label_mask])
    weights = np.zeros(len(classes))
    weights[label_mask] = totals.sum() / np.count_nonzero(totals) / totals[classes[label_mask]]
    return weights


def compute_age_loss(
    network: AgeNetwork, outputs: torch.Tensor, targets: AgeTargets, settings: AgeLoss
) -> torch.Tensor:
    heads = network.split(outputs)
    has_age, ages = targets.ages.isfinite(), targets.ages.nan_to_num()
    error = (heads.age - network.standardise_age(ages)) * has_age
    age_loss = (error.square() if settings.age_error == "squared" else error.abs()).mean()
    gender_loss = functional.binary_cross_entropy_with_logits(
        heads.male, targets.male, targets.weights[:, 0]
    )
    category_losses = [
        (functional.cross_entropy(logits, classes.clamp_min(0), reduction="none") * weights).mean()
        for logits, classes, weights in zip(
            heads.categories, targets.categories.T, targets.weights.T[1:], strict=True
        )
    ]
    return (
        settings.gender * gender_loss
        + settings.age * age_loss
        + settings.distribution * (_compute_distribution_loss(heads, ages) * has_age).mean()
        + settings.band * _compute_band_loss(heads, targets.age_bounds).mean()
        + settings.distance * functional.cross_entropy(heads.distance, targets.distances)
        + settings.categories * sum(category_losses) / max(1, len(category_losses))
    )


def compute_cutmix_loss(
    network: AgeNetwork,
    features: torch.Tensor,
    patch_masks: torch.Tensor,
    targets: AgeTargets,
    settings: AgeLoss,
) -> torch.Tensor:
    """Return the age loss per pasted region, plus a gender loss per cell of ``features``.

    ``patch_masks`` is N x 1 x H x W and marks the pixels pasted from the previous row. The patch
    and the remainder are pooled separately, each with the ``targets`` of its source face. Each cell
    of the gender Grad-CAM is a logit for the gender of the pixels that it covers.
    """
    pasted_fractions = functional.adaptive_avg_pool2d(
        patch_masks, (features.shape[2], features.shape[3])
    )
    rows = torch.arange(len(features), device=features.device)
    is_mixed, donor_rows = pasted_fractions.flatten(1).any(1), rows.roll(1)
    region_weights = torch.cat([1 - pasted_fractions, pasted_fractions[is_mixed]])
    region_features = features[torch.cat([rows, rows[is_mixed]])]
    pooled = (region_features * region_weights).sum((2, 3)) / region_weights.sum((2, 3))
    outputs = network.forward_head(pooled)
    loss = compute_age_loss(
        network, outputs, targets.select_rows(torch.cat([rows, donor_rows[is_mixed]])), settings
    )

    (gradient,) = torch.autograd.grad(network.split(outputs).male.sum(), pooled, create_graph=True)
    cell_logits = torch.einsum("nc,nchw->nhw", gradient[rows], features)
    male, weights = (
        values[:, None, None].lerp(values[donor_rows, None, None], pasted_fractions[:, 0])
        for values in (targets.male, targets.weights[:, 0])
    )
    return loss + settings.cells * functional.binary_cross_entropy_with_logits(
        cell_logits, male, weights
    )


def _compute_distribution_loss(heads: AgeOutputs, ages: torch.Tensor) -> torch.Tensor:
    """Return the per-face cross-entropy against ``ages``, or 0 without a distribution head."""
    years = torch.arange(heads.years.shape[1], device=ages.device)
    sigma = _AGE_SIGMA_BASE + _AGE_SIGMA_SLOPE * ages[:, None]
    target_distribution = (-(((years - ages[:, None]) / sigma) ** 2) / 2).softmax(1)
    return -(target_distribution * heads.years.log_softmax(1)).sum(1)


def _compute_band_loss(heads: AgeOutputs, bounds: torch.Tensor) -> torch.Tensor:
    """Return -log of each age distribution's probability mass within its row of ``bounds``."""
    if not heads.years.shape[1]:
        return torch.zeros_like(heads.age)
    years = torch.arange(heads.years.shape[1], device=bounds.device)
    is_outside = (years < bounds[:, :1]) | (years > bounds[:, 1:])
    return -heads.years.log_softmax(1).masked_fill(is_outside, -torch.inf).logsumexp(1)
