"""Model randomisation test: a faithful heatmap changes when the weights are reinitialised."""

from dataclasses import replace

import cv2
import numpy as np
import torch
from scipy.stats import rankdata

from softbio.data.dataset import Dataset
from softbio.evaluation import uncertainty
from softbio.inference.model import Model
from softbio.models.fusion import Runner
from softbio.reporting.evidence.records import Randomisation

#: Maps each reset scope to the number of leading backbone stages that keep their weights.
RETAINED_STAGES = {"Head": 5, "Head and last stage": 4, "Everything": 0}

_MAX_IMAGE_COUNT = 128
_HEATMAP_SIZE = (16, 32)
# Resets are repeated, since one random head decides whether all an attribute's heatmaps are empty.
_RESET_COUNT = 3


def run_randomisation_test(
    model: Model, dataset: Dataset, cases: np.ndarray
) -> dict[str, Randomisation | None]:
    """Correlate heatmaps of a sample of ``cases`` before and after each reset, with a control."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(cases.any(1)))[:_MAX_IMAGE_COUNT]
    image_indices, columns = cases[rows].nonzero()
    crops = [dataset.read_image(row) for row in rows.tolist()]

    def compute_heatmaps(variant: Model) -> np.ndarray:
        results = list(variant.iter_predictions(crops))
        heatmaps = (
            results[image_index].heatmaps[dataset.attributes[column]]
            for image_index, column in zip(image_indices, columns, strict=True)
        )
        return np.stack([cv2.resize(heatmap, _HEATMAP_SIZE).ravel() for heatmap in heatmaps])

    original = compute_heatmaps(model)
    unrelated = (image_indices[:, None] != image_indices) & (columns[:, None] != columns)
    control_indices = (rng.random(unrelated.shape) + unrelated).argmax(1)
    control = compute_abs_correlations(original, original[control_indices])
    people = dataset.people[rows][image_indices]
    summaries = {}
    for name, retained_stages in RETAINED_STAGES.items():
        variants = (reset_model(model, retained_stages, seed) for seed in range(_RESET_COUNT))
        correlations = [
            compute_abs_correlations(original, compute_heatmaps(variant)) for variant in variants
        ]
        summaries[name] = summarise_correlations(np.stack(correlations), control, people)
    return summaries


def reset_model(model: Model, retained_stages: int, seed: int) -> Model:
    """Return a copy of ``model`` that is reinitialised after its first ``retained_stages``.

    This covers weights, biases and batch norm statistics.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = model.config.build(False)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # timm initialises some scale parameters to zero, which disables their blocks.
            module.reset_parameters()
    trained = model.runner.network.get_early_layers(retained_stages)
    for layer, trained_layer in zip(
        network.get_early_layers(retained_stages), trained, strict=True
    ):
        layer.load_state_dict(trained_layer.state_dict())
    return replace(model, runner=Runner(network.eval().to(model.device)))


def compute_abs_correlations(heatmaps: np.ndarray, other_heatmaps: np.ndarray) -> np.ndarray:
    """Return the absolute rank correlation of each pair of rows, or NaN if either is constant."""
    a, b = (rankdata(rows, axis=1) - (rows.shape[1] + 1) / 2 for rows in (heatmaps, other_heatmaps))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs((a * b).sum(1)) / np.sqrt((a * a).sum(1) * (b * b).sum(1)))


def summarise_correlations(
    correlations: np.ndarray, control: np.ndarray, people: np.ndarray
) -> Randomisation | None:
    """Summarise ``correlations`` (resets x cases). NaN counts as an empty heatmap, not as 0."""
    values = np.column_stack([correlations.ravel(), np.tile(control, len(correlations))])
    values = np.column_stack([values, values[:, 0] - values[:, 1]])
    if not np.isfinite(values[:, 2]).any():
        return None
    means = uncertainty.resample_means(np.tile(people, len(correlations)), values)
    correlation, control_estimate, excess = map(uncertainty.compute_estimate, means.T)
    return Randomisation(
        empty=round(np.isnan(correlations).mean(), 4),
        correlation=correlation,
        control=control_estimate,
        excess=excess,
    )
