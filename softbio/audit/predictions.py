"""Read a file of stored predictions, and join it to labels by file name."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import numpy as np
from scipy.special import expit

from softbio.data.box_columns import find_box_columns, read_boxes
from softbio.data.custom import find_images
from softbio.data.sheet import Sheet, parse_number, read_sheet
from softbio.errors import DataError, ModelError
from softbio.imaging.boxes import Box
from softbio.imaging.read import is_image_file
from softbio.inference.model import Model
from softbio.inference.results import AGE, AGE_COLUMNS
from softbio.inference.wrapping import create_custom_config
from softbio.models.calibration import Calibration
from softbio.models.catalog import list_models
from softbio.models.config import ModelConfig
from softbio.models.fusion import Runner
from softbio.models.model_io import read_config
from softbio.models.output_layout import OutputLayout, OutputType
from softbio.models.wrapped import ImportedArchitecture

_MIN_IOU = 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredPredictions(Model):
    """A model that is known only by its outputs. ``evaluate`` takes it, and nothing can run it."""

    files: list[str] = field(repr=False)
    #: Rows x 4 corners, or NaN for a row without a box.
    boxes: np.ndarray = field(repr=False)
    #: By attribute or age column, each row's value or NaN.
    values: dict[str, np.ndarray] = field(repr=False)
    notes: list[str] = field(repr=False)

    def find_rows(self, files: Sequence[str], boxes: np.ndarray) -> np.ndarray:
        """Return the row for each of ``files``, or -1.

        Of a file's rows, it is the one whose box overlaps that in ``boxes``, or else the first.
        """
        rows_by_key = defaultdict(list)
        for row, file in enumerate(self.files):
            rows_by_key[_to_key(file)].append(row)
        keys = list(map(_to_key, files))
        matches = _match_keys(set(keys), set(rows_by_key))
        return np.array(
            [
                self._select_row(rows_by_key[matches[key]], box) if key in matches else -1
                for key, box in zip(keys, boxes, strict=True)
            ]
        )

    def _select_row(self, rows: list[int], box: np.ndarray) -> int:
        if np.isnan(box[0]) or np.isnan(self.boxes[rows]).all():
            return rows[0]
        overlaps = np.nan_to_num([Box(*box).compute_iou(Box(*self.boxes[row])) for row in rows])
        return rows[overlaps.argmax()] if overlaps.max() >= _MIN_IOU else -1


def read_predictions(
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    name: str | None = None,
    threshold: float | None = None,
    output_type: OutputType = "probabilities",
) -> StoredPredictions:
    """Read any model's predictions, for ``evaluate`` to score in place of that model.

    Args:
        path: A CSV file or workbook with an image column and a score per attribute, or the CSV
            output of ``softbio predict``. It may have a box, ``age``, ``age.low`` and ``age.high``.
        model: Which model of a ``softbio predict`` file to read. Defaults to the first.
        name: The name in the audit. Defaults to ``model``, or to the file's name.
        threshold: The probability from which a prediction is positive. Defaults to the thresholds
            of ``model`` if it is installed, and otherwise to 0.5.
        output_type: "logits" applies a sigmoid to every score.

    Returns:
        The predictions. Their audit has galleries, but no heatmaps.

    Raises:
        DataError: The file is malformed, has no score, or does not have ``model``.

    Example::

        audit = softbio.evaluate(softbio.read_predictions("predictions.csv"), "labels.csv")
    """
    if not (path := Path(path)).is_file():
        raise DataError(f"Predictions file {path} does not exist. Pass a CSV file or a workbook.")
    if output_type not in ("logits", "probabilities") or not 0 <= (threshold or 0) <= 1:
        raise DataError(
            f"Invalid output_type={output_type!r} or threshold={threshold!r}. "
            'Use "probabilities" or "logits", and a threshold from 0 to 1.'
        )
    sheet = read_sheet(path)
    model, columns = _select_columns(sheet, model)
    values, notes = _parse_scores(sheet, columns, output_type)
    files, boxes = sheet.columns[sheet.image_column], np.full((len(sheet.row_numbers), 4), np.nan)
    if model:  # ``softbio predict`` writes pixels, and a quote before a formula's first character.
        files = [file.removeprefix("'") if file[1:2] in "=+-@" else file for file in files]
        corners = ("x0", "y0", "x1", "y1")
        boxes = np.column_stack([sheet.parse_optional_column(key, float, "") for key in corners])
    elif find_box_columns(sheet):
        boxes = read_boxes(sheet, find_images(sheet)).corners
    else:
        _check_unique_files(sheet)
    layout = OutputLayout(regression=[AGE] if AGE in values else [])
    architecture = ImportedArchitecture(library="module", backbone=path.name, output_layout=layout)
    attributes = [column for column in values if column not in AGE_COLUMNS]
    config = create_custom_config(architecture, attributes, (224, 224), {}, None)
    calibration = _create_calibration(attributes, model, threshold)

    def refuse_to_run() -> NoReturn:
        raise ModelError(f"{path.name} has only predictions. Pass it to evaluate, or pass a model.")

    return StoredPredictions(
        name or model or path.stem,
        config.model_copy(update={"calibration": calibration}),
        Runner(refuse_to_run),
        files=files,
        boxes=boxes,
        values=values,
        notes=notes,
    )


def _select_columns(sheet: Sheet, model: str | None) -> tuple[str | None, dict[str, str]]:
    """Return the selected model of a ``softbio predict`` file, and the columns by output name."""
    verdict_columns = (name for name in sheet.columns if name.endswith(".verdict"))
    models = list(dict.fromkeys(name.rsplit(".", 2)[0] for name in verdict_columns))
    if model and model not in models:
        raise DataError(f"{sheet.path} has no model {model!r}. It has: {models}.")
    if models:
        prefix = f"{model or models[0]}."
        columns = (name for name in sheet.columns if name.startswith(prefix))
        return prefix[:-1], {name.removeprefix(prefix): name for name in columns}
    box_columns = find_box_columns(sheet)
    excluded = (sheet.image_column, *(box_columns.names if box_columns else ()))
    return None, {
        name.casefold() if name.casefold() in AGE_COLUMNS else name: name
        for name in sheet.columns
        if name not in excluded
    }


def _parse_scores(
    sheet: Sheet, columns: dict[str, str], output_type: OutputType
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the probabilities and ages in ``columns``, and a note on the other columns."""
    values = {}
    for name, column in columns.items():
        with suppress(DataError):  # A column of text.
            scores = sheet.parse_optional_column(column, parse_number, "")
            if name not in AGE_COLUMNS and output_type == "logits":
                scores = expit(scores)
            if name in AGE_COLUMNS or not ((scores < 0) | (scores > 1)).any():
                values[name] = scores
    if AGE not in values and values.keys() <= set(AGE_COLUMNS):
        raise DataError(
            f"{sheet.path} has no column of scores from 0 to 1, and no age. For logits, call "
            'read_predictions with output_type="logits".'
        )
    skipped = [name for name in columns if name not in values and not name.endswith(".verdict")]
    note = f"Columns of {sheet.path.name} that are not scores from 0 to 1: {', '.join(skipped)}."
    return values, [note] if skipped else []


def _create_calibration(
    attributes: list[str], model: str | None, threshold: float | None
) -> Calibration:
    rule = f"{0.5 if threshold is None else threshold:g}"
    thresholds = {rule: [float(rule)] * len(attributes)}
    if threshold is None and (directory := list_models().get(model or "")):
        config = read_config(directory)
        if isinstance(config, ModelConfig) and set(attributes) <= set(config.attributes):
            rule = config.calibration.rule
            thresholds = {
                key: [values[config.attributes.index(name)] for name in attributes]
                for key, values in config.calibration.thresholds.items()
            }
    identity = Calibration.create_identity(len(attributes))
    return identity.model_copy(update={"rule": rule, "thresholds": thresholds})


def _check_unique_files(sheet: Sheet) -> None:
    first_rows: dict[str, int] = {}
    for row, file in enumerate(sheet.columns[sheet.image_column]):
        if first_rows.setdefault(_to_key(file), row) != row:
            raise DataError(
                f"{sheet.format_location(row, sheet.image_column)} repeats {file!r}. "
                "Keep one row per image, or add each row's box."
            )


def _to_key(file: str) -> str:
    """Return ``file`` as a case-folded POSIX path without an image extension."""
    path = Path(file.casefold().replace("\\", "/"))
    return (path.with_suffix("") if is_image_file(path) else path).as_posix()


def _iter_suffixes(key: str) -> Iterator[str]:
    while key := key.partition("/")[2]:
        yield key


def _match_keys(label_keys: set[str], prediction_keys: set[str]) -> dict[str, str]:
    """Pair equal paths, and then those of which one ends with the other."""
    matches = {key: key for key in label_keys & prediction_keys}
    label_keys, prediction_keys = label_keys - matches.keys(), prediction_keys - matches.keys()
    pairs = [(key, end) for key in label_keys for end in _iter_suffixes(key)]
    pairs += [(end, key) for key in prediction_keys for end in _iter_suffixes(key)]
    used_keys = set()
    for label_key, key in sorted(pairs):
        if label_key in label_keys and key in prediction_keys:
            if label_key in matches or key in used_keys:
                raise DataError(
                    f"The labelled image {label_key!r} and the predicted image {key!r} match "
                    "ambiguously. Write the same paths in both files."
                )
            matches[label_key] = key
            used_keys.add(key)
    return matches
