"""Training targets: dataset labels blended with the teacher's pseudo-labels."""

from collections.abc import Sequence

import numpy as np
import torch

from softbio.attributes import VISIBILITY_OUTPUTS, AttributeSpec, Part
from softbio.data.dataset import Dataset
from softbio.data.sources import Source


def blend_targets(
    dataset: Dataset, sources: Sequence[Source], pseudo_labels: np.ndarray | None
) -> np.ndarray:
    """Blend the labels of ``dataset`` with ``pseudo_labels``, by each source's ``teacher_share``.

    Return images x outputs from 0 to 1, with NaN where neither has a label.
    """
    targets = dataset.targets
    if pseudo_labels is not None:
        teacher_weights = np.array([source.teacher_share for source in sources], np.float32)[
            dataset.source_indices, None
        ]
        targets = mix_targets(
            *map(torch.as_tensor, (targets, pseudo_labels, teacher_weights))
        ).numpy()
    if sources:
        is_upright = np.array([source.upright for source in sources])[dataset.source_indices]
        targets[np.ix_(is_upright, np.isin(dataset.attributes, VISIBILITY_OUTPUTS))] = 1
    return targets.astype(np.float32)


def compute_repeat_factors(targets: np.ndarray, rare_rate: float) -> np.ndarray:
    """Return how often to draw each row of ``targets``, by LVIS's repeat factor sampling.

    An attribute whose rate is below ``rare_rate`` repeats its positives sqrt(rare_rate / rate)
    times, and a row takes the largest factor of its attributes.
    """
    positives = np.nan_to_num(targets) >= 0.5
    rates = np.maximum(positives.mean(0), 1e-9)
    return (positives * np.sqrt(rare_rate / rates)).max(1, initial=1)


def mix_targets(
    targets: torch.Tensor, teacher: torch.Tensor, teacher_weight: torch.Tensor
) -> torch.Tensor:
    """Interpolate from ``targets`` to ``teacher``. Where one of them is NaN, take the other."""
    mixed = torch.where(targets.isnan(), teacher, targets + teacher_weight * (teacher - targets))
    return torch.where(teacher.isnan(), targets, mixed)


def update_truncated_targets(
    targets: torch.Tensor, in_view: torch.Tensor, names: list[str], specs: list[AttributeSpec]
) -> torch.Tensor:
    """Update ``targets`` for truncated images.

    ``in_view`` is N x parts of 1, 0 or NaN. An attribute that is fully out of view becomes 0. If it
    is partly out of view, a negative label is kept and a positive one becomes NaN, unless the
    attribute describes the entire person.
    """
    columns = []
    for name, spec, target in zip(names, specs, targets.T, strict=True):
        parts = in_view[:, list(spec.parts)]
        if name in VISIBILITY_OUTPUTS:
            column = target * parts[:, 0] if len(spec.parts) == 1 else target
        else:
            is_person_level = Part.HEAD in spec.parts and Part.LEGS in spec.parts
            is_still_valid = (in_view[:, spec.required_part] == 1) & (
                (target < 0.5) | is_person_level
            )
            column = torch.where((parts == 1).all(1) | is_still_valid, target, torch.nan)
            column = torch.where((parts == 0).all(1), 0, column)
        columns.append(column)
    return torch.stack(columns, 1)
