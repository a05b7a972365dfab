"""Test whether two models differ on a crop by more than their noise, and describe the result.

A model's noise is the variation of its outputs over views of the crop: small shifts, with and
without mirroring. All attributes share the same forward passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from softbio.explain.comparison import Comparison
from softbio.explain.context import REGION_BASELINE, downscale_for_model, occlude_region
from softbio.explain.regions import GRID_SHAPE, Region, create_band_regions, create_item_regions
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.inference.occlusion import Baseline
from softbio.inference.predictions import UNSURE_MARGIN, Attribute, format_probability
from softbio.inference.results import Result

# A gap between the models must be this many standard deviations over the views.
_MIN_EFFECT_SIZE = 3.0
# Heatmap distances are 1 minus the correlation. The pair's must reach both of these.
_MIN_HEATMAP_DISTANCE = 0.2
_MIN_HEATMAP_NOISE_RATIO = 2.0
# A band is named if it holds this much more of one heatmap's sum than of the other's.
_MIN_BAND_EXCESS = 0.1
# A model depends on a region if occluding it lowers the probability by at least the first value,
# and is independent of it below the second.
_MIN_DEPENDENT_DROP = 0.2
_MAX_INDEPENDENT_DROP = 0.1


class _View(NamedTuple):
    """A shift, in fractions of the crop's width and height, and then an optional mirroring."""

    shift_x: float
    shift_y: float
    is_mirrored: bool

    def transform_image(self, image: np.ndarray, inverse: bool = False) -> np.ndarray:
        height, width = image.shape[:2]
        offset_x, offset_y = round(self.shift_x * width), round(self.shift_y * height)
        row_x = (-1, 0, width - 1 - offset_x) if self.is_mirrored else (1, 0, offset_x)
        return cv2.warpAffine(
            image,
            np.array([row_x, (0, 1, offset_y)], np.float32),
            (width, height),
            flags=cv2.INTER_NEAREST | (cv2.WARP_INVERSE_MAP if inverse else 0),
            borderMode=cv2.BORDER_REPLICATE,
        )


_VIEWS = (
    _View(1 / 32, 1 / 64, False),
    _View(-1 / 32, -1 / 64, False),
    _View(1 / 32, -1 / 64, True),
    _View(-1 / 32, 1 / 64, True),
)


class Dependence(NamedTuple):
    """A region that one model needs for an attribute, and that the other does not."""

    model_index: int
    region: Region
    #: Both models' probabilities with the region occluded.
    occluded_probabilities: tuple[float, ...]

    @property
    def occluded_probability(self) -> float:
        return self.occluded_probabilities[self.model_index]


@dataclass(frozen=True, eq=False)
class Difference:
    """How two models differ on one attribute of one crop, beyond their noise."""

    predictions: Sequence[Attribute]
    #: Whether only one model detects the attribute, consistently over the views.
    in_decision: bool = False
    #: Whether both detect it, with Grad-CAM maps further apart than either is from itself.
    in_heatmap: bool = False
    #: With ``in_heatmap``, the band where each model's map most exceeds the other's, if any does.
    heatmap_bands: tuple[str, ...] = ()
    #: If both detect it, a region that only one of them needs.
    dependence: Dependence | None = None
    #: The sort key, from 0 to 1, and 0 unless ``is_significant``: the largest of the probability
    #: gap, the probability drop of ``dependence`` and half of the heatmap distance.
    size: float = 0.0

    @property
    def is_significant(self) -> bool:
        return self.in_decision or self.in_heatmap or self.dependence is not None


def measure_differences(
    models: Sequence[Model],
    results: Sequence[Result],
    on_progress: Callable[[float], object] = lambda fraction: None,
    baseline: Baseline = REGION_BASELINE,
) -> dict[str, Difference]:
    """Return a ``Difference`` per shared attribute of two ``results``, by descending size.

    ``results`` are the predictions of ``models``, with their Grad-CAM maps. Each model runs on four
    views, on up to seven occluded regions, and on four more views per region that needs
    confirmation. ``on_progress`` receives the completed fraction, and may raise to cancel.
    ``baseline`` replaces an occluded region.
    """
    comparison = Comparison(results)
    differences = {name: Difference(comparison.get_predictions(name)) for name in comparison.names}
    names = [name for name, difference in differences.items() if any(difference.predictions)]
    if not names:
        return differences
    samplers = [_Sampler(*pair, baseline) for pair in zip(models, results, strict=True)]
    bands = create_band_regions(models, results)
    shared_names = [name for name in names if all(differences[name].predictions)]
    regions = [*create_item_regions(comparison), *bands] if shared_names else []
    dependences: dict[str, list[Dependence]] = {name: [] for name in names}
    for index, region in enumerate(regions):
        on_progress((index + 1) / (len(regions) + 1))
        for name, dependence in _find_dependences(samplers, region, shared_names).items():
            dependences[name].append(dependence)
    # Faces that are aligned to different frames have no common coordinates.
    has_common_frame = models[0].config.face_frame == models[1].config.face_frame
    for name in names:
        if name not in shared_names:
            differences[name] = _compare_decisions(samplers, name)
        else:
            differences[name] = _compare_evidence(
                samplers, name, dependences[name], bands if has_common_frame else []
            )
    on_progress(1.0)
    return dict(sorted(differences.items(), key=lambda item: -item[1].size))


def describe_difference(difference: Difference, roles: Sequence[str] = ("shallow", "deep")) -> str:
    """Return ``difference`` as plain text for the page. Each of ``roles`` precedes "network"."""
    first, second = predictions = difference.predictions
    label = first.label.lower()
    if hidden := first.hidden or second.hidden:
        return f"The two cannot be compared on {label} here: {hidden}."
    if not any(predictions):
        opposite = first.spec.opposite.lower()
        return f"Both say {opposite}." if opposite else f"Neither says {label}."
    if not all(predictions):
        index = int(second.present)
        present, absent = (
            format_probability(predictions[i].probability) for i in (index, 1 - index)
        )
        text = f"Only the {roles[index]} network says {label} ({present} against {absent})"
        if difference.in_decision:
            return f"{text}, and moving the picture a little does not change that."
        return f"{text}, but the gap is too small or too unsteady to count."
    if difference.dependence:
        index, region, probabilities = difference.dependence
        is_context = region.parts and set(region.parts).isdisjoint(first.spec.parts)
        subject = (
            f"The {roles[index]} network also" if is_context else f"Only the {roles[index]} network"
        )
        is_plural = region.label == "feet" or " and " in region.label
        is_plural |= region.label.endswith("s") and not region.label.endswith("ss")
        return (
            f"Both say {label}. {subject} needs the {region.label}: without "
            f"{'them' if is_plural else 'it'}, {format_probability(predictions[index].probability)}"
            f" falls to {format_probability(probabilities[index])}."
        )
    if not difference.in_heatmap:
        return f"Both say {label}, and the two agree: no clear difference in what they use."
    return (
        f"Both say {label}. The {roles[0]} network looks more at the {difference.heatmap_bands[0]},"
        f" and the {roles[1]} one at the {difference.heatmap_bands[1]}."
        if difference.heatmap_bands
        else f"Both say {label}, but they look at different spots."
    )


class _Sampler:
    """One model's outputs on the views of its crop. Index 0 is the crop itself."""

    def __init__(self, model: Model, result: Result, baseline: Baseline) -> None:
        self.result = result
        self._model = model
        self._baseline = baseline
        self._image = downscale_for_model(result.crop, model)
        self._view_results = self.predict_views(self._image)

    def predict_views(self, image: Pixels) -> list[Result]:
        return list(self._model.predict_pixels(view.transform_image(image) for view in _VIEWS))

    def occlude_region(self, region: Region) -> Pixels:
        return occlude_region(self._image, region.mask, self._model, self._baseline)

    def predict_image(self, image: Pixels) -> Result:
        return next(self._model.predict_pixels([image]))

    def get_predictions(self, name: str) -> list[Attribute]:
        return [result.attributes[name] for result in (self.result, *self._view_results)]

    def compute_drops(self, name: str, occluded_results: Sequence[Result]) -> np.ndarray:
        """Return the probability drop on each of the leading views in ``occluded_results``."""
        pairs = zip(self.get_predictions(name), occluded_results, strict=False)
        return np.array(
            [full.probability - rest.attributes[name].probability for full, rest in pairs]
        )

    def align_heatmaps(self, name: str) -> np.ndarray:
        """Return each view's heatmap of ``name``, in the crop's coordinates."""
        heatmaps = [
            view.transform_image(result.heatmaps.resize_to(name, *GRID_SHAPE), inverse=True)
            for view, result in zip(_VIEWS, self._view_results, strict=True)
        ]
        return np.stack([self.result.heatmaps.resize_to(name, *GRID_SHAPE), *heatmaps])


def _is_above_noise(higher: np.ndarray, lower: np.ndarray) -> bool:
    """Return whether the mean of ``higher`` is above that of ``lower`` by the minimum effect."""
    pooled_deviation = np.sqrt((higher.var(ddof=1) + lower.var(ddof=1)) / 2)
    return bool(higher.mean() - lower.mean() > _MIN_EFFECT_SIZE * pooled_deviation)


def _compare_decisions(samplers: Sequence[_Sampler], name: str) -> Difference:
    samples = [sampler.get_predictions(name) for sampler in samplers]
    first, second = predictions = [sample[0] for sample in samples]
    absent, present = (
        np.array([prediction.margin for prediction in sample])
        for sample in sorted(samples, key=lambda sample: sample[0].present)
    )
    if not (
        first.visible
        and second.visible
        and present.min() >= 0 > absent.max()
        and present.mean() - absent.mean() >= UNSURE_MARGIN
        and _is_above_noise(present, absent)
    ):
        return Difference(predictions)
    return Difference(
        predictions, in_decision=True, size=abs(first.probability - second.probability)
    )


def _find_dependences(
    samplers: Sequence[_Sampler], region: Region, names: Sequence[str]
) -> dict[str, Dependence]:
    """Screen ``region`` on the crop, and confirm each candidate among ``names`` on the views."""
    images = [sampler.occlude_region(region) for sampler in samplers]
    occluded = [[s.predict_image(image)] for s, image in zip(samplers, images, strict=True)]

    def compute_drops(name: str) -> np.ndarray:
        return np.stack([s.compute_drops(name, r) for s, r in zip(samplers, occluded, strict=True)])

    def is_one_sided(drops: np.ndarray, index: int) -> bool:
        return bool(
            drops[index] >= _MIN_DEPENDENT_DROP and drops[1 - index] < _MAX_INDEPENDENT_DROP
        )

    candidates = [
        (name, index)
        for name in names
        for index in range(2)
        if is_one_sided(compute_drops(name)[:, 0], index)
    ]
    if not candidates:
        return {}
    for sampler, image, results in zip(samplers, images, occluded, strict=True):
        results += sampler.predict_views(image)
    dependences = {}
    for name, index in candidates:
        drops = compute_drops(name)
        # The crop itself selected the candidate, so its drop is biased and only the views count.
        if is_one_sided(drops[:, 1:].mean(1), index) and _is_above_noise(
            drops[index], drops[1 - index]
        ):
            probabilities = tuple(results[0].attributes[name].probability for results in occluded)
            dependences[name] = Dependence(index, region, probabilities)
    return dependences


def _compare_evidence(
    samplers: Sequence[_Sampler],
    name: str,
    dependences: Sequence[Dependence],
    bands: Sequence[Region],
) -> Difference:
    """Compare an attribute that both models detect. Empty ``bands`` skips the heatmaps."""
    predictions = [sampler.result.attributes[name] for sampler in samplers]

    def compute_drop(dependence: Dependence) -> float:
        return predictions[dependence.model_index].probability - dependence.occluded_probability

    # An item is a more specific statement than a band.
    dependence = max(
        dependences, key=lambda item: (item.region.is_item, compute_drop(item)), default=None
    )
    size = compute_drop(dependence) if dependence else 0.0
    first, second = (sampler.align_heatmaps(name) for sampler in samplers)
    distance = _compute_heatmap_distance(first, second) if bands else 0.0
    if not distance:
        return Difference(predictions, dependence=dependence, size=size)
    excess = first[0] / first[0].sum() - second[0] / second[0].sum()
    band_excess = np.array([excess[band.mask].sum() for band in bands])
    has_band_shift = min(band_excess.max(), -band_excess.min()) >= _MIN_BAND_EXCESS
    labels = (bands[int(band_excess.argmax())].label, bands[int(band_excess.argmin())].label)
    return Difference(
        predictions,
        in_heatmap=True,
        heatmap_bands=labels if has_band_shift else (),
        dependence=dependence,
        size=max(size, distance / 2),
    )


def _compute_heatmap_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the distance between two models' per-view heatmaps, or 0 if it is within noise."""
    heatmaps = np.concatenate([first, second]).reshape(2 * len(first), -1)
    if not np.ptp(heatmaps, axis=1).all():  # A constant map has no correlation.
        return 0.0
    distances, count = 1 - np.corrcoef(heatmaps), len(first)
    blocks = distances[:count, :count], distances[count:, count:]
    noise = max(block.sum() for block in blocks) / (count * (count - 1))
    between = distances[:count, count:]
    # Both the displayed maps and the average pair of views must differ.
    distance = float(min(between[0, 0], between.mean()))
    return (
        distance
        if distance >= max(_MIN_HEATMAP_DISTANCE, _MIN_HEATMAP_NOISE_RATIO * noise)
        else 0.0
    )
