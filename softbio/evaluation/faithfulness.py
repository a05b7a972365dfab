"""The deletion and insertion tests of heatmaps (Petsiuk et al., 2018)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import cv2
import numpy as np

from softbio.errors import SoftbioError
from softbio.evaluation import uncertainty
from softbio.explain.heatmap_metrics import select_top_pixels
from softbio.explain.methods import CamOptions, compute_heatmaps
from softbio.imaging.read import ImageLike, Pixels
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.occlusion import create_baseline
from softbio.inference.results import Result
from softbio.models.gradcam import Heatmap

if TYPE_CHECKING:
    import pandas as pd

#: Returns, by attribute name, a map of the crop's height x width.
type HeatmapFunction = Callable[[Model, Pixels], Mapping[str, Heatmap]]

#: The fractions of a crop that are deleted or inserted, highest heatmap values first.
FRACTIONS = (0.1, 0.3, 0.5)
METRICS = ("deletion", "insertion")
RANDOM = "Random"
BLOB = "Centred blob"

# Random heatmaps are as smooth as real ones: occluding scattered pixels alone degrades a network.
_NOISE_GRID_SHAPE = (12, 6)


def evaluate_faithfulness(
    model: ModelLike,
    crops: Iterable[ImageLike],
    methods: Sequence[str] | str | Mapping[str, HeatmapFunction] = ("Grad-CAM", "Occlusion"),
    *,
    attributes: Sequence[str] | str = (),
    metrics: Sequence[str] | str = METRICS,
    per_case: bool = False,
    seed: int = 0,
) -> "pd.DataFrame":
    """Measure how much the predictions of ``model`` depend on the pixels that each method marks.

    Deletion is the mean drop in probability when a map's top 10%, 30% and 50% of pixels are set to
    the mean colour. Insertion is the mean rise when they are restored to a blurred crop. Higher is
    better for both.

    Args:
        model: A loaded model, or a source that ``load`` accepts.
        crops: Images of one person, or one aligned face, each.
        methods: Names that ``compute_heatmaps`` accepts, or by name a function of the model and
            the crop's pixels that returns a crop-sized map per attribute.
        attributes: The names or labels to test on every crop. Defaults to those that are
            predicted as present in each.
        metrics: "deletion", "insertion" or both.
        per_case: Whether to return a row per crop index, attribute and method, without intervals.
        seed: Seeds the first crop's random maps. Each later crop adds 1.

    Returns:
        A row per method, then for a random map and a centred blob: each metric, its ``_low`` and
        ``_high`` bounds (95%, resampling crops), and ``case_count``.

    Raises:
        SoftbioError: A method or metric is unknown, or there is no attribute to test.
        UnknownAttributeError: The model has no probability for one of ``attributes``.
        PictureError: A crop is unreadable or outside the size limits.

    Example::

        print(softbio.evaluate_faithfulness("people-resnet18", ["person.jpg"]))
    """
    import pandas as pd

    (loaded_model,) = load_models([model])
    metrics, functions = _to_list(metrics), _resolve_methods(methods)
    if not metrics or not set(metrics) <= set(METRICS):
        raise SoftbioError(f"metrics is {metrics}, expected one or both of: {', '.join(METRICS)}.")
    rows = []
    for index, result in enumerate(loaded_model.iter_predictions(crops)):
        names = [result.attributes[name].name for name in _to_list(attributes)] or [
            name for name, prediction in result.attributes.items() if prediction.present
        ]
        if names:
            cases = _measure_crop(loaded_model, result, names, functions, metrics, seed + index)
            rows += [(index, *case) for case in cases]
    if not rows:
        raise SoftbioError(
            f"{loaded_model.name} predicts no attribute as present in crops. "
            "Pass more crops, or name those to test in attributes."
        )
    table = pd.DataFrame(rows, columns=["crop", "attribute", "method", *metrics])
    return table if per_case else summarise_cases(table)


def summarise_cases(cases: "pd.DataFrame") -> "pd.DataFrame":
    """Return each method's mean and interval of each metric in the per-case table ``cases``."""
    import pandas as pd

    rows = {}
    for method, group in cases.groupby("method", sort=False):
        weights = uncertainty.resample_weights(group["crop"].to_numpy())
        row: dict[str, float | None] = {}
        for metric in (name for name in METRICS if name in group):
            means = uncertainty.compute_weighted_means(weights, group[metric].to_numpy())
            columns = metric, f"{metric}_low", f"{metric}_high"
            row |= dict(zip(columns, uncertainty.compute_interval(means), strict=True))
        rows[method] = row | {"case_count": len(group)}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def build_rankings(
    heatmaps: Mapping[str, Heatmap], shape: tuple[int, ...], seed: list[int]
) -> dict[str, np.ndarray]:
    """Return pixel scores of ``shape`` from ``heatmaps``, a random map from ``seed`` and a blob."""
    height, width = shape
    noise = cv2.resize(np.random.default_rng(seed).random(_NOISE_GRID_SHAPE), (width, height))
    blob = -np.hypot(np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width))
    rankings = {}
    for method, heatmap in heatmaps.items():
        if heatmap.shape != shape:
            raise SoftbioError(
                f"The map from {method} has shape {heatmap.shape}, expected the crop's {shape}."
            )
        # The noise also breaks ties between pixels where the heatmap is zero.
        rankings[method] = heatmap / (np.abs(heatmap).max() or 1) + 1e-6 * noise
    return rankings | {RANDOM: noise, BLOB: blob}


def compute_probabilities(model: Model, crops: Iterable[Pixels]) -> np.ndarray:
    """Return the crops x outputs calibrated probabilities, without computing heatmaps."""
    logits = model.compute_logits(crops)[:, : len(model.config.outputs)]
    return model.config.calibration.to_probabilities(logits)


def _measure_crop(
    model: Model,
    result: Result,
    names: Sequence[str],
    functions: Mapping[str, HeatmapFunction],
    metrics: Sequence[str],
    seed: int,
) -> list[tuple[str | float, ...]]:
    """Return (attribute, method, *metrics) for each of ``names`` and each ranking."""
    crop, preprocessing = result.crop, model.config.preprocessing
    heatmaps = {method: function(model, crop) for method, function in functions.items()}
    blurred = create_baseline(crop, "blur", preprocessing)
    # Each metric copies the top pixels from its source into its target.
    transitions = {
        "deletion": (create_baseline(crop, "mean", preprocessing), crop, -1),
        "insertion": (crop, blurred, 1),
    }
    targets = compute_probabilities(model, [transitions[metric][1] for metric in metrics])
    cases: list[tuple[str | float, ...]] = []
    for name in names:
        column = model.config.attributes.index(name)
        maps = {method: np.asarray(by_name[name]) for method, by_name in heatmaps.items()}
        for method, ranking in build_rankings(maps, crop.shape[:2], [seed, column]).items():
            masks = [select_top_pixels(ranking, fraction)[..., None] for fraction in FRACTIONS]
            images = (
                np.where(mask, *transitions[metric][:2]) for metric, mask in product(metrics, masks)
            )
            probabilities = compute_probabilities(model, images)[:, column]
            changes = probabilities.reshape(len(metrics), -1).mean(1) - targets[:, column]
            cases.append((name, method, *changes * [transitions[metric][2] for metric in metrics]))
    return cases


def _resolve_methods(
    methods: Sequence[str] | str | Mapping[str, HeatmapFunction],
) -> Mapping[str, HeatmapFunction]:
    if not isinstance(methods, Mapping):
        names = [CamOptions(method).method for method in _to_list(methods)]
        return {name: partial(compute_heatmaps, method=name) for name in names}
    if reserved_names := sorted({RANDOM, BLOB} & set(methods)):
        raise SoftbioError(f"methods has the reserved name {reserved_names[0]!r}. Rename it.")
    return methods


def _to_list(names: Sequence[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))
