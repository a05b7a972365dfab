"""Measure the extent, context use and faithfulness of one network's heatmaps."""

from collections import defaultdict
from collections.abc import Iterator

import cv2
import numpy as np

from softbio.data.dataset import Dataset
from softbio.evaluation.faithfulness import (
    BLOB,
    RANDOM,
    compute_probabilities,
    evaluate_faithfulness,
)
from softbio.explain import heatmap_metrics
from softbio.inference.model import Model
from softbio.inference.occlusion import compute_occlusion_maps
from softbio.inference.results import Result
from softbio.progress import show_progress
from softbio.reporting.evidence.records import OCCLUSION_OUTSIDE

#: The stored measure of each of ``evaluate_faithfulness``'s rankings.
DELETION_MEASURES = {"Grad-CAM": "deletion", RANDOM: "deletion, random", BLOB: "deletion, blob"}


def measure_heatmaps(model: Model, dataset: Dataset, cases: np.ndarray) -> dict[str, np.ndarray]:
    """Return each measure as an images x attributes array, NaN outside the mask ``cases``."""
    values: dict[str, np.ndarray] = defaultdict(lambda: np.full(cases.shape, np.nan))
    rows = np.flatnonzero(cases.any(1))
    results = model.iter_predictions(
        show_progress(dataset.select_rows(rows).paths, f"Probing {model.name}")
    )
    for row, result in zip(rows.tolist(), results, strict=True):
        columns = {dataset.attributes[column]: column for column in np.flatnonzero(cases[row])}
        for name, column in columns.items():
            for measure, value in _iter_zone_measures(model, result, name):
                values[measure][row, column] = value
        deletions = evaluate_faithfulness(
            model,
            [result.crop],
            "Grad-CAM",
            attributes=list(columns),
            metrics="deletion",
            per_case=True,
            seed=row,
        )
        for _, name, method, drop in deletions.itertuples(index=False):
            values[DELETION_MEASURES[method]][row, columns[name]] = drop
    for baseline in ("random", "blob"):
        values[f"lead over {baseline}"] = values["deletion"] - values[f"deletion, {baseline}"]
    values[OCCLUSION_OUTSIDE] = measure_occlusion_outside(model, dataset, cases)
    return dict(values)


def measure_occlusion_outside(model: Model, dataset: Dataset, cases: np.ndarray) -> np.ndarray:
    """Return the fraction of occlusion's logit drop that is outside the attribute's body parts.

    The array is images x attributes. It is NaN outside the mask ``cases``, for attributes without
    body parts, and where no window lowers the logit.
    """
    specs, preprocessing = model.config.specs, model.config.preprocessing
    zones = [heatmap_metrics.get_part_zone(specs[name]) for name in dataset.attributes]
    cases = cases & np.array([zone is not None and not model.config.face_frame for zone in zones])
    fractions = np.full(cases.shape, np.nan)
    for row in show_progress(np.flatnonzero(cases.any(1)).tolist(), f"Occluding {model.name}"):
        crop = dataset.read_image(row)
        maps = dict(zip(model.heatmap_names, compute_occlusion_maps(model, crop), strict=False))
        for column in np.flatnonzero(cases[row]):
            drops = cv2.resize(
                np.maximum(maps[dataset.attributes[column]], 0),
                (preprocessing.width, preprocessing.height),
            )
            drops = preprocessing.map_to_crop(np.asarray(drops, np.float32), *crop.shape[:2])
            if drops.any() and (zone := zones[int(column)]):
                fractions[row, column] = heatmap_metrics.compute_outside_fraction(drops, zone)
    return fractions


def _iter_zone_measures(model: Model, result: Result, name: str) -> Iterator[tuple[str, float]]:
    prediction, heatmap = result.attributes[name], result.heatmaps[name]
    yield "coverage", heatmap_metrics.compute_active_area(heatmap)
    if not (zone := prediction.spec.zone):
        return
    yield "outside", heatmap_metrics.compute_outside_fraction(heatmap, zone)
    yield "peak in zone", heatmap_metrics.is_peak_in_zone(heatmap, zone)
    mask = ~heatmap_metrics.create_zone_mask(zone, *heatmap.shape)
    crop = heatmap_metrics.apply_occlusion(result.crop, mask, model.config.preprocessing)
    probability = compute_probabilities(model, [crop])[0, model.config.attributes.index(name)]
    yield "context shift", abs(prediction.probability - probability)
