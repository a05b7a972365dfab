"""Pool one model's results over the frames of a track."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from softbio.inference.predictions import Attributes, HiddenReason
from softbio.inference.results import Age, AgeResult, Result

# An attribute is predicted if its body part is visible in this many frames, or in half of them.
_MIN_VISIBLE_FRAMES = 3
_MAX_CROP_SIDE = 320
# A step is a larger difference than this between the mean probabilities before and after a frame.
_MIN_STEP = 0.6
# A mean of log odds is underconfident. This factor brings its maximum-likelihood scale close to a
# single frame's, as ``benchmarks/mot.py --pooling`` measures it.
_POOLING_GAIN = 1.5
_EPSILON = 1e-12


def pool_probabilities(
    probabilities: np.ndarray, weights: np.ndarray, thresholds: ArrayLike = 0.5
) -> np.ndarray:
    """Pool ``probabilities`` (frames x attributes) by their weighted mean in log odds.

    NaN entries are ignored. Errors in adjacent frames are correlated, so log odds are averaged and
    not summed. The mean's margin over ``thresholds`` is then scaled by ``_POOLING_GAIN``, within
    the frames' range: a track is never more confident than its most confident frame.
    """
    masked_weights = weights[:, None] * np.isfinite(probabilities)
    log_odds, origins = (
        logit(np.clip(values, _EPSILON, 1 - _EPSILON)) for values in (probabilities, thresholds)
    )
    with np.errstate(invalid="ignore"):
        means = np.nansum(log_odds * masked_weights, 0) / masked_weights.sum(0)
    pooled = expit(origins + _POOLING_GAIN * (means - origins))
    return np.asarray(pooled.clip(np.fmin.reduce(probabilities), np.fmax.reduce(probabilities)))


def _normalise_class_groups(attributes: Attributes, groups: Iterable[list[str]]) -> None:
    """Rescale each softmax group in place, since pooling in log odds does not preserve its sum."""
    for names in groups:
        if all(name in attributes and attributes[name].visible for name in names):
            total = sum(attributes[name].probability for name in names)
            for name in names:
                attributes[name] = replace(
                    attributes[name], probability=attributes[name].probability / total
                )


class Timeline:
    """One model's per-frame predictions for one person, and the full result of the best frame."""

    def __init__(self, first_result: Result) -> None:
        self._best_result, self._best_quality = first_result, -1.0
        self._names = list(first_result.attributes)
        self._hidden_counts: dict[str, Counter[HiddenReason]] = {}
        self._weights: list[float] = []
        self._probability_rows: list[np.ndarray] = []
        self._regression_rows: list[list[float]] = []
        self._distribution_sum: np.ndarray | float = 0.0
        self._category_sums: Counter[tuple[str, str]] = Counter()
        self.times: list[float] = []
        #: The time of the frame in which the person is largest, most visible and least occluded.
        self.best_time = 0.0
        #: For an age model, per frame: (face height, years, low, high, distance_m).
        self.ages: list[tuple[float, ...]] = []

    def add_frame(self, time: float, result: Result, weight: float, height: int) -> None:
        """Record ``result`` at ``time``. ``height`` is the body or face box height in pixels."""
        attributes = [result.attributes[name] for name in self._names]
        for attribute in attributes:
            if attribute.hidden:
                self._hidden_counts.setdefault(attribute.name, Counter())[attribute.hidden] += 1
        probabilities = [
            attribute.probability if attribute.visible else np.nan for attribute in attributes
        ]
        if isinstance(result, AgeResult):
            # Weight by the inverse squared width of the age interval.
            weight /= max(result.age.high - result.age.low, 1) ** 2
            self.ages.append((height, *astuple(result.age), result.distance_m))
            if result.age_distribution is not None:
                self._distribution_sum = self._distribution_sum + weight * result.age_distribution
            for head, classes in result.categories.items():
                for name, probability in classes.items():
                    self._category_sums[head, name] += weight * probability  # type: ignore[assignment]
        self.times.append(time)
        self._probability_rows.append(np.array(probabilities))
        self._regression_rows.append(list(result.regression.values()))
        self._weights.append(weight)
        visible_fraction = np.isfinite(probabilities).mean() if probabilities else 1
        if (quality := weight * height * (visible_fraction + 0.01)) > self._best_quality:
            self._best_result = result.downscale_crop(_MAX_CROP_SIDE)
            self._best_quality, self.best_time = quality, time

    def probabilities(self, name: str) -> np.ndarray:
        """Return the probability of attribute ``name`` at each time, or NaN where it is hidden."""
        return np.array(self._probability_rows)[:, self._names.index(name)]

    def find_step_time(self) -> float | None:
        """Return the time of the largest step in any attribute's probability, or None."""
        rows = np.array(self._probability_rows)
        sums, counts = np.nancumsum(rows, 0), np.isfinite(rows).cumsum(0)
        later_sums, later_counts = sums[-1] - sums, counts[-1] - counts
        differences = np.abs(sums / counts.clip(1) - later_sums / later_counts.clip(1))
        valid_mask = np.minimum(counts, later_counts) >= _MIN_VISIBLE_FRAMES
        steps = (differences * valid_mask).max(1, initial=0)
        return self.times[steps.argmax() + 1] if steps.max() > _MIN_STEP else None

    def pool_results(self) -> Result:
        """Return the pooled predictions, with the crop and heatmaps of the best frame."""
        rows, weights = np.array(self._probability_rows), np.array(self._weights)
        visible_counts, attributes = np.isfinite(rows).sum(0), Attributes()
        thresholds = [self._best_result.attributes[name].threshold for name in self._names]
        for name, probability, visible_count in zip(
            self._names, pool_probabilities(rows, weights, thresholds), visible_counts, strict=True
        ):
            attribute = self._best_result.attributes[name]
            if visible_count >= min(_MIN_VISIBLE_FRAMES, len(rows) / 2):
                attributes[name] = replace(attribute, probability=float(probability), hidden=None)
            else:
                reason, _ = self._hidden_counts[name].most_common(1)[0]
                attributes[name] = replace(attribute, hidden=reason)
        if model := self._best_result.source_model:
            _normalise_class_groups(attributes, model.output_layout.classes.values())
        means = (weights @ np.array(self._regression_rows) / weights.sum()).tolist()
        regression = dict(zip(self._best_result.regression, means, strict=True))
        result = replace(self._best_result, attributes=attributes, regression=regression)
        if not isinstance(result, AgeResult):
            return result
        _, years, low, high, distance_m = np.average(self.ages, 0, weights).tolist()
        total_weight = weights.sum()
        return replace(
            result,
            age=Age(years, low, high),
            distance_m=distance_m,
            age_distribution=np.asarray(self._distribution_sum / total_weight)
            if np.ndim(self._distribution_sum)
            else None,
            categories={
                head: {name: self._category_sums[head, name] / total_weight for name in classes}
                for head, classes in result.categories.items()
            },
        )
