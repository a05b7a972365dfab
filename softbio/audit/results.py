"""The ``Audit`` class: predictions on labelled images, with their metrics and slices."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from softbio.audit import report, tables
from softbio.audit.ages import assign_age_bands, iter_age_rows
from softbio.audit.corrections import Corrections
from softbio.audit.crops import MEASURES
from softbio.audit.differences import COLUMNS, PairedScores, compute_differences
from softbio.audit.labels import Labels
from softbio.audit.predictions import StoredPredictions
from softbio.audit.scores import OUTCOMES, ModelScores
from softbio.audit.statistics import (
    ERROR_RATES,
    METRICS,
    Cases,
    assign_terciles,
    list_slices,
    to_columns,
)
from softbio.audit.summary import summarize_audit
from softbio.detection.face_hiding import HIDDEN_FACES_NOTE, cover_faces
from softbio.errors import SoftbioError
from softbio.evaluation.uncertainty import compute_rate_interval
from softbio.files import write_atomically
from softbio.imaging.overlay import draw_heatmap
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels
from softbio.inference.results import AGE, Result
from softbio.known_attributes import find_name, resolve_name
from softbio.models.gradcam import Heatmap
from softbio.models.report import Scores

_BENCHMARK_METRICS = {"mean_accuracy", "accuracy", "precision", "recall", "f1", "average"}
_EMPTY_SLICES: dict[str, list[str]] = {"model": [], "by": [], "slice": [], "verdict": []}
_MAX_CACHED_RESULTS = 96
_MAX_CACHED_SIDE = 256


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """Predictions of one or more models on labelled images. Renders as HTML in a notebook.

    Attributes:
        summary: The findings in three plain sentences.
        overall: A data frame of each model's mA, accuracy, precision, recall and F1.
        differences: A data frame of each later model minus the first, with regressions first.
        ages: A data frame of the age error, bias and coverage, overall and by slice.
        gaps: A data frame of the widest gaps in missed and false-alarm rates between slices.
        pictures: A data frame with a row per image, model and attribute.
        attributes: A data frame of each attribute's metrics, with 95% intervals.
        slices: A data frame of each slice's balanced accuracy, with significantly worse ones first.
        unmatched: The label file's columns that match no attribute.
        notes: Messages on the excluded rows and columns, with the reasons.

    Example::

        audit = softbio.evaluate("people-resnet34", "labels.csv")
        print(audit.pictures.query("attribute == 'hat' and outcome == 'missed'"))
        audit.save("audit.html")
    """

    labels: Labels
    scores: list[ModelScores]
    #: Column name -> slice name of each row.
    column_slices: dict[str, np.ndarray]
    #: Whether galleries and mean heatmaps cover the faces that are found.
    hide_faces: bool = False
    _result_cache: OrderedDict[tuple[str, bool, int], Result] = field(default_factory=OrderedDict)

    @property
    def unmatched(self) -> list[str]:
        return self.labels.unmatched

    @property
    def notes(self) -> list[str]:
        notes = [*self.labels.notes, *([HIDDEN_FACES_NOTE] if self.hide_faces else [])]
        for scores in self.scores:
            if scores.failures:
                first_failure = next(iter(scores.failures.values()))
                notes.append(
                    f"{scores.model.name} could not use {len(scores.failures):,} pictures. "
                    f"{first_failure}"
                )
            if isinstance(scores.model, StoredPredictions):
                notes += scores.model.notes
                is_empty = scores.dataset.label_mask & np.isnan(scores.probabilities)
                is_empty[list(scores.failures)] = False
                if count := is_empty.sum():
                    notes.append(f"{scores.model.name} has {count:,} empty scores, left out.")
            elif not scores.model.config.calibration.fitted_on:
                notes.append(f"{scores.model.name} is uncalibrated.")
        return notes

    @property
    def columns(self) -> list[str]:
        """The names of the scored label columns."""
        return self.labels.dataset.attributes

    @property
    def nbytes(self) -> int:
        """An estimate of the peak memory use, including a full result cache."""
        heatmap_bytes = sum(
            sums.nbytes for scores in self.scores for sums in scores.heatmap_sums.values()
        )
        return (
            heatmap_bytes
            + sum(scores.probabilities.nbytes for scores in self.scores)
            + _MAX_CACHED_RESULTS * 200_000
        )

    @cached_property
    def summary(self) -> str:
        return " ".join(summarize_audit(self))

    @cached_property
    def pictures(self) -> pd.DataFrame:
        frames, outcomes = [], {pair: name for name, pair in OUTCOMES.items()}
        for scores, column, rows, cases in self._iter_cases():
            columns = {
                "attribute": scores.attributes[column],
                "label": cases.labels,
                "probability": cases.probabilities,
                "threshold": cases.threshold,
                "predicted": cases.predicted,
                "outcome": list(map(outcomes.get, zip(cases.labels, cases.predicted, strict=True))),
            }
            frames.append(self._build_image_frame(scores, rows, columns))
        return pd.concat(frames or [pd.DataFrame()], ignore_index=True)

    @cached_property
    def age_predictions(self) -> pd.DataFrame:
        """A row per image and model, with the labelled and the predicted age."""
        frames, names = [], ("predicted_age", "age_low", "age_high")
        for scores in self.scores:
            if (ages := self.labels.ages) is not None:
                rows = np.flatnonzero(np.isfinite(scores.ages[:, 0] - ages))
                columns = {"attribute": AGE, "labelled_age": ages[rows]}
                columns |= dict(zip(names, scores.ages[rows].T, strict=True))
                frames.append(self._build_image_frame(scores, rows, columns))
        return pd.concat(frames or [pd.DataFrame()], ignore_index=True)

    @cached_property
    def overall(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": scores.model.name, "thresholds": scores.model.rule}
            | self.score_overall(scores).model_dump(include={*_BENCHMARK_METRICS, "ece"})
            for scores in self.scores
            if scores.attributes
        )

    @cached_property
    def attributes(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": scores.model.name, "attribute": scores.attributes[column], "column": column}
            | _count_cases(cases)
            | to_columns(**{name: function(cases) for name, function in METRICS.items()})
            for scores, column, _, cases in self._iter_cases()
        )

    @cached_property
    def slices(self) -> pd.DataFrame:
        rows = [
            row
            for scores in self.scores
            for column in scores.attributes
            for row in self.compute_slices(scores, column)
        ]
        return pd.DataFrame(sorted(rows, key=_get_slice_sort_key) or _EMPTY_SLICES)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"model": scores.model.name, "attribute": scores.attributes[column], "by": by, **gap}
            for scores, column, rows, cases in self._iter_cases()
            for by, names in self.column_slices.items()
            for gap in cases.iter_gaps(names[rows])
        )

    @cached_property
    def ages(self) -> pd.DataFrame:
        rows = [row for scores in self.scores for row in self.compute_age_rows(scores)]
        return pd.DataFrame(rows or _EMPTY_SLICES)

    @cached_property
    def differences(self) -> pd.DataFrame:
        baseline, *candidates = self.scores
        if not candidates:
            return pd.DataFrame(columns=["model", *COLUMNS, "verdict"])
        slices = self._get_slices(
            next((scores for scores in self.scores if scores.method), baseline)
        )
        frames = {
            scores.model.name: compute_differences(
                self._pair_scores(baseline, scores), slices, self.labels.dataset.people
            )
            for scores in candidates
        }
        table = pd.concat(frames, names=["model"]).reset_index("model")
        ranks = {"worse": 0, "better": 1, "": 2}
        order = np.lexsort([table.p_value.where(table.verdict != "", 0), table.verdict.map(ranks)])
        return table.iloc[order].reset_index(drop=True)

    def mean_map(self, attribute: str, outcome: str, model: str | None = None) -> Heatmap:
        """Return the mean heatmap of ``attribute`` over the images with ``outcome``.

        ``outcome`` is "found", "missed", "false alarm" or "rightly absent". ``model`` is a model
        name, and defaults to the first. The heatmap shows the evidence for the predicted class at
        the network's input size. It is normalised to a peak of 1, or all zero if no image has
        ``outcome``.
        """
        by_name = {scores.model.name: scores for scores in self.scores}
        if outcome not in OUTCOMES or (model and model not in by_name):
            raise SoftbioError(
                f"Invalid outcome={outcome!r} or model={model!r}. Use an outcome from "
                f"{list(OUTCOMES)} and a model from {list(by_name)}."
            )
        scores = by_name[model] if model else self.scores[0]
        if not scores.method:
            raise SoftbioError(f"{scores.model.name} has no heatmaps. Evaluate the model itself.")
        labels = {column: scores.get_label(column) for column in scores.attributes}
        column = find_name(attribute, scores.attributes) or resolve_name(attribute, labels)
        return scores.compute_mean_heatmap(column, outcome)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML report, with galleries and heatmaps, to ``path``."""
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(report.render_report(self), "utf-8")

    def save_tables(self, directory: str | os.PathLike[str]) -> None:
        """Write each table that has rows to ``directory``, as NAME.csv and NAME.tex."""
        tables.write_tables(self, Path(directory))

    def __repr__(self) -> str:
        names = ", ".join(scores.model.name for scores in self.scores)
        return f"<Audit of {names} on {len(self.labels.files):,} pictures>"

    def _repr_html_(self) -> str:
        return report.render_summary(self)

    def apply_corrections(self, corrections: Corrections) -> "Audit":
        """Return the audit with ``corrections`` to its scored labels. No other image is rerun."""
        dataset, all_scores = self.labels.dataset, self.scores
        values = dataset.labels.copy()
        rows = {number: row for row, number in enumerate(self.labels.row_numbers)}
        for (number, column), label in corrections.items():
            if number not in rows or column not in self.columns:
                continue
            row, index = rows[number], self.columns.index(column)
            if dataset.label_mask[row, index] and values[row, index] != label:
                values[row, index] = label
                all_scores = [
                    scores.correct_label(row, column, label, *self.get_results(scores, [row]))
                    if column in scores.attributes
                    else scores
                    for scores in all_scores
                ]
        if all_scores is self.scores:
            return self
        labels = replace(self.labels, dataset=replace(dataset, labels=values))
        return replace(self, labels=labels, scores=all_scores)

    def get_cases(
        self, scores: ModelScores, column: str, threshold: float | None = None
    ) -> tuple[np.ndarray, Cases]:
        """Return the row indices and ``Cases`` with a label and a prediction for ``column``."""
        dataset, index = self.labels.dataset, self.columns.index(column)
        rows = np.flatnonzero(
            dataset.label_mask[:, index] & np.isfinite(scores.get_probabilities(column))
        )
        return rows, Cases(
            dataset.labels[rows, index],
            scores.get_probabilities(column)[rows],
            dataset.people[rows],
            scores.get_threshold(column, threshold),
        )

    def select_outcome_rows(
        self, scores: ModelScores, column: str, outcome: str, threshold: float | None = None
    ) -> np.ndarray:
        """Return the indices of the rows with ``outcome``, in descending order of confidence."""
        rows, cases = self.get_cases(scores, column, threshold)
        label, prediction = OUTCOMES[outcome]
        mask = (cases.labels == label) & (cases.predicted == prediction)
        return rows[mask][
            np.argsort(cases.probabilities[mask] * (-1 if prediction else 1), stable=True)
        ]

    def find_disagreements(self, column: str, threshold: float | None = None) -> np.ndarray:
        """Return the rows where models disagree on ``column``, largest probability gap first."""
        matching_scores = [scores for scores in self.scores if column in scores.attributes]
        probabilities = np.array([scores.get_probabilities(column) for scores in matching_scores])
        thresholds = [[scores.get_threshold(column, threshold)] for scores in matching_scores]
        valid_mask = self.labels.dataset.label_mask[:, self.columns.index(column)]
        valid_mask = valid_mask & np.isfinite(probabilities).all(0)
        rows = np.flatnonzero(
            valid_mask & (probabilities >= thresholds).any(0) & (probabilities < thresholds).any(0)
        )
        return rows[np.argsort(-np.ptp(probabilities[:, rows], axis=0), stable=True)]

    def compute_slices(
        self, scores: ModelScores, column: str, threshold: float | None = None
    ) -> list[dict[str, Any]]:
        rows, cases = self.get_cases(scores, column, threshold)
        slices = {by: names[rows] for by, names in self._get_slices(scores).items()}
        keys, table = {"model": scores.model.name, "attribute": scores.attributes[column]}, []
        for by, name, mask in list_slices(slices, np.ones(len(rows), bool)):
            slice_cases = cases.select_rows(mask)
            row: dict[str, Any] = {**keys, "by": by, "slice": name, **_count_cases(slice_cases)}
            rates = {
                metric: compute_rate_interval(*slice_cases.select_errors(label))
                for metric, label in ERROR_RATES.items()
            }
            row |= to_columns(balanced_accuracy=slice_cases.compute_balanced_accuracy(), **rates)
            table.append(row | {"verdict": cases.compare_slice(mask)})
        return table

    def compute_age_rows(self, scores: ModelScores) -> list[dict[str, Any]]:
        """Return the rows of ``ages`` for one model, the overall one first."""
        if (ages := self.labels.ages) is None or np.isnan(scores.ages[:, 0] - ages).all():
            return []
        rows = iter_age_rows(ages, scores.ages, scores.dataset.people, self._get_slices(scores))
        return [{"model": scores.model.name, **row} for row in rows]

    def score_overall(self, scores: ModelScores) -> Scores:
        """Average over images for a benchmark, as papers do, and otherwise over attributes."""
        overall = scores.score_rows()
        return overall.to_macro_average() if scores.dataset.source.is_custom else overall

    def prepare_for_display(self, pixels: Pixels) -> Pixels:
        """Return ``pixels`` downscaled, with faces covered if ``hide_faces`` is set."""
        return resize_to_fit(cover_faces(pixels) if self.hide_faces else pixels, _MAX_CACHED_SIDE)

    def draw_mean_heatmap(
        self, scores: ModelScores, column: str, outcome: str, threshold: float | None = None
    ) -> Pixels:
        """Draw the mean heatmap of ``outcome`` over the mean of all input images."""
        heatmap = scores.compute_mean_heatmap(column, outcome, threshold)
        canvas = np.asarray(scores.canvas_sum / scores.image_count, np.uint8)
        canvas = np.asarray(cv2.resize(canvas, heatmap.shape[::-1]))
        canvas = cover_faces(canvas) if self.hide_faces else canvas
        return resize_to_fit(draw_heatmap(canvas, heatmap.clip(0, 1), 1), _MAX_CACHED_SIDE)

    def get_results(self, scores: ModelScores, rows: Sequence[int]) -> list[Result | None]:
        """Return the result of each of ``rows`` with its heatmaps, or None if it has none.

        The model is rerun on uncached rows. Only the latest ``_MAX_CACHED_RESULTS`` are cached.
        """
        if not scores.method:
            return [None] * len(rows)
        key, cache = (scores.model.name, self.hide_faces), self._result_cache
        result_by_row = {row: cache.get((*key, row)) for row in rows if row not in scores.failures}
        uncached_rows = [row for row, result in result_by_row.items() if not result]
        for row, result in zip(uncached_rows, scores.iter_results(uncached_rows), strict=True):
            crop = self.prepare_for_display(result.crop)
            result_by_row[row] = cache[*key, row] = replace(result, crop=crop)
        while len(cache) > _MAX_CACHED_RESULTS:
            cache.popitem(last=False)
        return [result_by_row.get(row) for row in rows]

    def _get_slices(self, scores: ModelScores) -> dict[str, np.ndarray]:
        """Return each row's slice by image measure, age band and ``column_slices``."""
        slices = {
            name: assign_terciles(values)
            for name, values in zip(MEASURES, scores.measures.T, strict=True)
            if np.isfinite(values).any()
        }
        if self.labels.ages is not None:
            slices["age band"] = assign_age_bands(self.labels.ages)
        return slices | self.column_slices

    def _pair_scores(self, first: ModelScores, second: ModelScores) -> dict[str, PairedScores]:
        """Return the per-image scores of ``second`` minus ``first``, by attribute of ``second``."""
        pairs = {}
        for column in filter(first.attributes.__contains__, second.attributes):
            is_correct = np.full((2, len(self.labels.files)), np.nan)
            for values, scores in zip(is_correct, (first, second), strict=True):
                rows, cases = self.get_cases(scores, column)
                values[rows] = cases.predicted == cases.labels
            labels = self.labels.dataset.labels[:, self.columns.index(column)]
            pairs[second.attributes[column]] = PairedScores(is_correct[1] - is_correct[0], labels)
        if (ages := self.labels.ages) is not None:
            errors = [np.abs(scores.ages[:, 0] - ages) for scores in (first, second)]
            pairs[AGE] = PairedScores(errors[1] - errors[0])
        return pairs

    def _build_image_frame(
        self, scores: ModelScores, rows: np.ndarray, values: dict[str, Any]
    ) -> pd.DataFrame:
        columns = {
            "file": np.array(self.labels.files, object)[rows],
            "row": np.array(self.labels.row_numbers)[rows],
            "model": scores.model.name,
            **values,
            **dict(zip(MEASURES, scores.measures[rows].T, strict=True)),
        }
        for name in self.column_slices:
            column_name = f"{name} (column)" if name in columns else name
            columns[column_name] = np.array(self.labels.metadata[name], object)[rows]
        return pd.DataFrame(columns)

    def _iter_cases(self) -> Iterator[tuple[ModelScores, str, np.ndarray, Cases]]:
        for scores in self.scores:
            for column in scores.attributes:
                yield scores, column, *self.get_cases(scores, column)


def _get_slice_sort_key(row: dict[str, Any]) -> tuple[bool, float]:
    """Sort significantly worse slices first, by balanced accuracy. Others keep their order."""
    is_worse = row["verdict"] == "worse"
    return not is_worse, row["balanced_accuracy"] if is_worse else 0


def _count_cases(cases: Cases) -> dict[str, int]:
    return {"pictures": len(cases.labels), "positives": int(cases.labels.sum())}
