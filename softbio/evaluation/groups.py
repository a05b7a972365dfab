"""A face model's accuracy by demographic group. Groups come from labels, never from a model."""

import numpy as np

from softbio.data.dataset import Dataset
from softbio.models.report import GroupScores

OVERALL_GROUP = "Everyone"


def score_groups(
    faces: Dataset, is_gender_correct: np.ndarray, in_band: np.ndarray | None = None
) -> dict[str, dict[str, GroupScores]]:
    """Average the per-face outcomes over each group of ``faces.groups``, and over all of them."""

    def score_rows(row_mask: np.ndarray) -> GroupScores:
        return GroupScores(
            faces=row_mask.sum(),
            gender_accuracy=is_gender_correct[row_mask].mean(),
            band_accuracy=None if in_band is None else in_band[row_mask].mean(),
        )

    return {
        column: {OVERALL_GROUP: score_rows(values != "")}
        | {name: score_rows(values == name) for name in names}
        for column, values in faces.groups.items()
        if (names := sorted(set(values.tolist()) - {""}))
    }
