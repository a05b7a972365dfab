"""Evaluate a segmenter at each image's original resolution."""

from collections import defaultdict

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.masks import SOURCE_GROUP, read_image_and_mask
from softbio.inference.segmenter import Segmenter
from softbio.models.report import MaskScores, SegmenterReport
from softbio.progress import show_progress


def compute_iou(predicted: np.ndarray, target: np.ndarray) -> float:
    """Return the intersection over union. It is 1 for two empty masks."""
    union = (predicted | target).sum()
    return float((predicted & target).sum() / union) if union else 1.0


def evaluate(model: Segmenter, dataset: Dataset, split: str = "test") -> SegmenterReport:
    subset, ious_by_source = dataset.get_split(split), defaultdict(list)
    for row in show_progress(range(len(subset)), f"Evaluating on {split}", unit="image"):
        pixels, mask = read_image_and_mask(subset, row)
        ious_by_source[str(subset.groups[SOURCE_GROUP][row])].append(
            compute_iou(model.predict(pixels) > 0.5, mask)
        )
    by_source = {
        source: MaskScores(pictures=len(ious), iou=float(np.mean(ious)))
        for source, ious in sorted(ious_by_source.items())
    }
    return SegmenterReport(data=dataset.source.title, split=split, by_source=by_source)
