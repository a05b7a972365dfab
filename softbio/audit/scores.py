"""One model's accumulated audit results: probabilities and heatmap sums."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from typing import Self, override

import cv2
import numpy as np

from softbio.audit.crops import MEASURES, read_crop
from softbio.audit.labels import Labels
from softbio.evaluation.evaluator import Evaluator
from softbio.explain.methods import compute_heatmaps
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.inference.results import AGE, Result
from softbio.models.gradcam import Heatmap
from softbio.progress import show_progress

#: Confusion matrix cell -> (label, prediction).
OUTCOMES = {
    "found": (True, True),
    "missed": (True, False),
    "false alarm": (False, True),
    "rightly absent": (False, False),
}


class HeatmapAccumulator:
    """Sums one attribute's heatmaps by label and probability bin, in constant memory.

    The mean heatmap of any outcome is exact at ``threshold`` and at every integer percentage.
    """

    def __init__(self, threshold: float, shape: tuple[int, ...]) -> None:
        self._edges = np.union1d(np.arange(101) / 100, [threshold])
        #: Label x bin x (against, for) x h x w.
        self._sums = np.zeros((2, len(self._edges), 2, *shape), np.float32)

    @property
    def nbytes(self) -> int:
        return self._sums.nbytes

    def add_heatmap(self, label: bool, probability: float, cam: Heatmap, weight: int = 1) -> None:
        """Add ``cam`` to its bin, or with a ``weight`` of -1 remove it."""
        evidence = np.maximum(0, np.stack([-cam, cam]))
        bin_index = np.searchsorted(self._edges, probability, "right") - 1
        peaks = evidence.max((1, 2), keepdims=True).clip(1e-12)
        self._sums[int(label), bin_index] += weight * evidence / peaks

    def compute_mean(self, outcome: str, threshold: float) -> Heatmap:
        """Return the mean evidence for the predicted class of ``outcome``, with a peak of 1."""
        label, prediction = OUTCOMES[outcome]
        total = self._sums[
            int(label), (self._edges >= threshold) == prediction, int(prediction)
        ].sum(0)
        # Removed heatmaps leave rounding errors.
        return np.asarray(total / total.max() if total.max() > 1e-3 else np.zeros_like(total))


class ModelScores(Evaluator):
    """An ``Evaluator`` that is indexed by label column, with ages and the sums of heatmaps."""

    def __init__(self, model: Model, labels: Labels, method: str) -> None:
        #: Label column -> attribute name.
        self.attributes = labels.matches[model.name]
        dataset = labels.dataset.select_attributes(list(self.attributes))
        super().__init__(model, replace(dataset, attributes=list(self.attributes.values())))
        #: One of ``SIGNED_METHODS``, or "" for stored predictions, which have no heatmaps.
        self.method = method
        #: Rows x ``MEASURES``.
        self.measures = np.full((len(dataset), len(MEASURES)), np.nan)
        #: Rows x the estimate in years and the bounds of its interval.
        self.ages = np.full((len(dataset), 3), np.nan)
        self.heatmap_sums: dict[str, HeatmapAccumulator] = {}
        #: Row index -> error message, for unusable images.
        self.failures: dict[int, str] = {}
        #: The sum of the input canvases of the ``image_count`` images in ``heatmap_sums``.
        self.canvas_sum: np.ndarray | float = 0.0
        self.image_count = 0
        self._labels, self._label_mask = labels, dataset.label_mask

    def get_label(self, column: str) -> str:
        return self.model.config.specs[self.attributes[column]].label

    def read_crop(self, row: int) -> tuple[Pixels, int]:
        """Return the model's input crop for ``row``, and the subject's height in source pixels."""
        dataset, face_frame = self.dataset, self.model.config.face_frame
        if self._labels.is_cropped and face_frame in (None, dataset.face_frame):
            return (pixels := dataset.read_image(row)), len(pixels)
        return read_crop(dataset.paths[row], self._labels.boxes[row], self.model)

    def get_threshold(self, column: str, threshold: float | None = None) -> float:
        """Return ``threshold``, or the model's threshold for ``column`` if that is None."""
        index = list(self.attributes).index(column)
        return self.get_thresholds()[index] if threshold is None else threshold

    def get_probabilities(self, column: str) -> np.ndarray:
        return self.probabilities[:, list(self.attributes).index(column)]

    def iter_results(self, rows: Iterable[int]) -> Iterator[Result]:
        """Rerun the model on ``rows``, and yield each result with the heatmaps of ``method``."""
        for result in self.model.iter_predictions(self.read_crop(row)[0] for row in rows):
            if self.method == self.model.heatmap_method:
                yield result
            else:
                heatmaps = compute_heatmaps(self.model, result.crop, self.method)
                yield replace(result, heatmaps=heatmaps)

    @override
    def add_result(self, row: int, result: Result) -> None:
        """Record the predictions. Heatmaps that cost further passes wait for ``sum_heatmaps``."""
        if result.age:
            self.ages[row] = astuple(result.age)
        else:
            self.ages[row, 0] = result.regression.get(AGE, np.nan)
        if self.method == self.model.heatmap_method and not self.model.has_lazy_heatmaps:
            super().add_result(row, result)
            self._add_heatmaps(row, result)
        else:
            names = self.dataset.attributes
            self.probabilities[row] = [result.attributes[name].probability for name in names]

    def sum_heatmaps(self) -> None:
        """Fill ``heatmap_sums`` in a second pass, if ``add_result`` has not."""
        if self.image_count or not self.method:
            return
        rows = [row for row in range(len(self.dataset)) if row not in self.failures]
        results = self.iter_results(show_progress(rows, self.method, unit="picture"))
        for row, result in zip(rows, results, strict=True):
            self._add_heatmaps(row, result)

    def compute_mean_heatmap(
        self, column: str, outcome: str, threshold: float | None = None
    ) -> Heatmap:
        self.sum_heatmaps()
        heatmap: Heatmap = np.zeros((1, 1), np.float32)
        if sums := self.heatmap_sums.get(column):
            heatmap = sums.compute_mean(outcome, self.get_threshold(column, threshold))
        size = self.model.config.preprocessing.width, self.model.config.preprocessing.height
        heatmap = np.asarray(cv2.resize(heatmap, size), np.float32)
        heatmap = heatmap - heatmap.min()  # As in ``Heatmaps``: an offset shows no location.
        return heatmap / (heatmap.max() or np.float32(1))

    def correct_label(self, row: int, column: str, label: bool, result: Result | None) -> Self:
        """Return a copy with another label, to which the heatmap of ``result`` has moved."""
        self.sum_heatmaps()
        scores, index = copy.copy(self), list(self.attributes).index(column)
        scores.dataset = replace(self.dataset, labels=self.dataset.labels.copy())
        scores.dataset.labels[row, index] = label
        if result:
            sums = copy.deepcopy(self.heatmap_sums[column])
            cam = result.heatmaps.get_raw(self.attributes[column])
            sums.add_heatmap(not label, self.probabilities[row, index], cam, -1)
            sums.add_heatmap(label, self.probabilities[row, index], cam)
            scores.heatmap_sums = self.heatmap_sums | {column: sums}
        return scores

    def _add_heatmaps(self, row: int, result: Result) -> None:
        for index, (column, name) in enumerate(self.attributes.items()):
            if self._label_mask[row, index]:
                cam = result.heatmaps.get_raw(name)
                if column not in self.heatmap_sums:
                    threshold = self.get_threshold(column)
                    self.heatmap_sums[column] = HeatmapAccumulator(threshold, cam.shape)
                self.heatmap_sums[column].add_heatmap(
                    self.dataset.labels[row, index], self.probabilities[row, index], cam
                )
        canvas = self.model.config.preprocessing.to_canvas(result.crop)
        self.canvas_sum = self.canvas_sum + canvas.astype(np.float32)
        self.image_count += 1
