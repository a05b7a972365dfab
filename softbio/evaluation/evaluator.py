"""Score an attribute model on labelled images, for reports, audits and studies alike."""

import numpy as np

from softbio.data.dataset import Dataset
from softbio.evaluation.metrics import score_attributes
from softbio.explain.heatmap_metrics import is_peak_in_zone
from softbio.inference.model import Model
from softbio.inference.results import Result
from softbio.models.report import Scores


class Evaluator:
    """Collects the predictions of ``model`` for ``dataset``, whose attributes are among its own."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self.model, self.dataset = model, dataset
        #: Images x attributes. NaN in the rows without a result.
        self.probabilities = np.full(dataset.labels.shape, np.nan)
        #: For each attribute with a zone, a mask of the positives whose heatmap peaks in it.
        self._in_zone: dict[str, np.ndarray] = {}

    def add_result(self, row: int, result: Result) -> None:
        for column, name in enumerate(self.dataset.attributes):
            prediction = result.attributes[name]
            self.probabilities[row, column] = prediction.probability
            if zone := prediction.spec.zone:
                if name not in self._in_zone:
                    self._in_zone[name] = np.zeros(len(self.dataset), bool)
                if self.dataset.labels[row, column]:
                    self._in_zone[name][row] = is_peak_in_zone(result.heatmaps[name], zone)

    def get_thresholds(self, rule: str | None = None) -> list[float]:
        """Return each attribute's threshold under ``rule``, or under the model's active rule."""
        config = self.model.config
        thresholds = config.calibration.thresholds[rule or self.model.rule]
        return [thresholds[config.attributes.index(name)] for name in self.dataset.attributes]

    def score_rows(self, row_mask: np.ndarray | bool = True, rule: str | None = None) -> Scores:
        """Score the rows in ``row_mask`` that have a result."""
        has_result = np.isfinite(self.probabilities)
        rows = row_mask & has_result.any(1)
        return score_attributes(
            self.dataset.attributes,
            self.dataset.labels[rows],
            self.probabilities[rows],
            self.get_thresholds(rule),
            {name: hits[rows] for name, hits in self._in_zone.items()},
            (self.dataset.label_mask & has_result)[rows],
        )
