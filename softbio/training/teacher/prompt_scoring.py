"""Zero-shot scores: the similarity of an image to an attribute's prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch.nn import functional

from softbio.training.teacher.siglip import Siglip

#: Log odds per standard deviation of the scores. It fits two classes with an AUC of about 0.95.
LOGIT_SCALE = 3.0

# Score statistics over 13 attributes on CCP's and VOC's training images: the mean of negatives, its
# standard deviation across attributes, the positives' mean minus the negatives', and the standard
# deviation within each class.
_NEGATIVE_MEAN = -0.028
_OFFSET_STD = 0.011
_CLASS_SEPARATION = 0.036
_WITHIN_CLASS_STD = 0.014
# Scores are only approximately normal, so more images than this do not constrain the offset.
_MAX_EFFECTIVE_SAMPLES = 40


def compute_prompt_direction(
    siglip: Siglip, prompts: Sequence[str], negative_prompts: Sequence[str]
) -> torch.Tensor:
    """Return the mean embedding of ``prompts`` minus that of ``negative_prompts``."""
    return siglip.embed_prompts(prompts).mean(0) - siglip.embed_prompts(negative_prompts).mean(0)


def compute_prompt_scores(pooled: torch.Tensor, directions: torch.Tensor) -> np.ndarray:
    """Return images x directions: normalised ``pooled`` projected onto ``directions``."""
    return (functional.normalize(pooled.float(), dim=-1) @ directions.T).numpy()


def fit_offset(logits: np.ndarray, rate: float, weights: np.ndarray | None = None) -> float:
    """Return the number to add to all ``logits`` that makes their mean probability ``rate``."""
    bound = float(np.abs(logits).max()) + 30

    def compute_rate_error(shift: float) -> float:
        return np.average(expit(logits + shift), weights=weights) - np.clip(rate, 1e-6, 1 - 1e-6)

    return float(brentq(compute_rate_error, -bound, bound))


def estimate_probabilities(scores: np.ndarray) -> np.ndarray:
    """Convert one attribute's ``scores`` to probabilities, without a known positive rate.

    The model is a mixture of two Gaussians with a fixed separation. The rate and a shared offset
    are fitted, the offset under a prior, so a set without positives gets no positive labels.
    """
    quantiles = np.quantile(
        scores, np.linspace(0, 1, 2 * min(len(scores), _MAX_EFFECTIVE_SAMPLES) + 1)[1::2]
    )
    offsets, rates = np.linspace(-4, 4, 81)[:, None, None], np.linspace(0.01, 0.99, 50)[:, None]

    def compute_log_likelihoods(values: np.ndarray, offset: Any, rate: Any) -> tuple[Any, Any]:
        centred = values - _NEGATIVE_MEAN - offset * _OFFSET_STD
        return (
            np.log(rate) - ((centred - _CLASS_SEPARATION) / _WITHIN_CLASS_STD) ** 2 / 2,
            np.log(1 - rate) - (centred / _WITHIN_CLASS_STD) ** 2 / 2,
        )

    log_posterior = (
        np.logaddexp(*compute_log_likelihoods(quantiles, offsets, rates)).sum(2)
        - offsets[..., 0] ** 2 / 2
    )
    row, column = np.unravel_index(log_posterior.argmax(), log_posterior.shape)
    return expit(
        np.subtract(*compute_log_likelihoods(scores, offsets.flat[row], rates.flat[column]))
    )
