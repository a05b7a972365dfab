"""Run models on labelled images."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from softbio.audit.benchmarks import build_dataset_labels
from softbio.audit.crops import MEASURES, measure_crop
from softbio.audit.labels import Labels, read_labels
from softbio.audit.predictions import StoredPredictions
from softbio.audit.results import Audit
from softbio.audit.scores import ModelScores
from softbio.audit.statistics import assign_slices
from softbio.data import read_dataset
from softbio.data.custom import find_images
from softbio.data.sheet import Sheet
from softbio.errors import DataError, ModelError, SoftbioError
from softbio.explain.methods import SIGNED_METHODS, CamOptions
from softbio.imaging.read import Pixels
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.results import AGE_COLUMNS
from softbio.known_attributes import find_name
from softbio.models.cam_methods import OCCLUSION
from softbio.progress import show_progress


def evaluate(
    models: Sequence[ModelLike] | ModelLike,
    labels: str | os.PathLike[str],
    *,
    by: Sequence[str] | str = (),
    columns: Mapping[str, str] | None = None,
    split: str = "test",
    thresholds: str | None = None,
    allow_missing: bool = False,
    ignore: Collection[str] = (),
    method: str | None = None,
    hide_faces: bool = False,
) -> Audit:
    """Score ``models`` on the images in ``labels``, and collect heatmaps for error analysis.

    Args:
        models: One or more loaded or wrapped models, anything that ``load`` takes, or the
            result of ``read_predictions``. Later ones are compared with the first.
        labels: A CSV file or workbook with an image column and a column per attribute, headed by
            its name or label. It may also have ``age``, box coordinates, ``subject`` and ``split``.
            Or the directory of a data set, such as PETA.
        by: Columns to slice by, in addition to each image's height, brightness and blur.
        columns: A mapping from column name to attribute, for columns that do not match by name.
        split: The rows to score if the file has a ``split`` column: "test", "validation" or "all".
        thresholds: A stored threshold rule to use instead of each model's default.
        allow_missing: Whether to skip missing image files instead of raising an error.
        ignore: Columns to exclude.
        method: The heatmap method: "Grad-CAM", "Occlusion" or "HiResCAM", in any letter case.
            Defaults to each model's ``heatmap_method``.
        hide_faces: Whether the report covers the faces that it finds. Only for body models.

    Returns:
        An ``Audit``. Images that a model was trained or calibrated on are excluded.

    Raises:
        DataError: The file is malformed, or no column matches a model.
        ModelError: A model cannot be loaded.
        SoftbioError: ``method`` is not one of those.

    Example::

        audit = softbio.evaluate("peta-resnet34", "labels.csv", by="camera")
        print(audit.attributes, audit.slices)
    """
    if split not in ("test", "validation", "all"):
        raise DataError(f"Invalid split={split!r}. Use test, validation or all.")
    if method and (method := CamOptions(method).method) not in SIGNED_METHODS:
        raise SoftbioError(
            f"method is {method!r}, which has no negative part to explain a miss. "
            f"Use one of: {', '.join(SIGNED_METHODS)}."
        )
    if not (loaded_models := _load_distinct_models(models, thresholds)):
        raise ModelError("models is empty. Pass at least one model to evaluate.")
    if hide_faces:
        check_body_models(loaded_models)
    by = [by] if isinstance(by, str) else by
    if Path(labels).is_dir():
        dataset = read_dataset(Path(labels), allow_missing=allow_missing)
        parsed_labels = build_dataset_labels(dataset, loaded_models, split, columns, ignore)
    else:
        is_stored = all(isinstance(model, StoredPredictions) for model in loaded_models)
        parsed_labels = read_labels(
            Path(labels),
            loaded_models,
            columns=columns,
            split=split,
            allow_missing=allow_missing,
            ignore=ignore,
            by=by,
            find_images=_find_optional_images if is_stored else find_images,
        )
    return replace(run_audit(loaded_models, parsed_labels, by, method), hide_faces=hide_faces)


def check_body_models(models: Sequence[Model]) -> None:
    if names := [model.name for model in models if model.config.face_frame]:
        raise SoftbioError(
            f"Hiding faces is for body models, and {names[0]} shows only faces. Omit either."
        )


def run_audit(
    models: Sequence[Model], labels: Labels, by: Sequence[str], method: str | None = None
) -> Audit:
    slices, total = build_slices(labels, by), len(labels.files) * len(models)
    with show_progress(None, "Evaluating", total=total, unit="picture") as bar:
        scores = [score_model(model, labels, bar.update, method) for model in models]
    return Audit(labels, scores, slices)


def _load_distinct_models(
    sources: Sequence[ModelLike] | ModelLike, thresholds: str | None
) -> list[Model]:
    """Load ``sources``, and number those that share a name, as two checkpoints of a class do."""
    is_collection = isinstance(sources, Iterable) and not isinstance(sources, str)
    models: dict[str, Model] = {}
    for source in dict.fromkeys(sources) if is_collection else [sources]:  # type: ignore[arg-type]
        (model,) = load_models([source], thresholds)  # type: ignore[list-item]
        name = f"{model.name} ({len(models) + 1})" if model.name in models else model.name
        models[name] = replace(model, name=name)
    return list(models.values())


def _find_optional_images(sheet: Sheet) -> list[Path | None]:
    """Resolve images like ``find_images``, with a nominal path for each missing one."""
    paths = zip(find_images(sheet), sheet.columns[sheet.image_column], strict=True)
    return [path or sheet.path.parent / cell for path, cell in paths]


def build_slices(labels: Labels, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each row's slice name for each of ``columns``, skipping those in ``MEASURES``."""
    slices = {}
    for requested_name in columns:
        if column := find_name(requested_name, {name: name for name in labels.metadata}):
            slices[column] = assign_slices(column, labels.metadata[column])
        elif requested_name.casefold() not in MEASURES:
            valid_names = ", ".join([*labels.metadata, *MEASURES])
            raise DataError(
                f"There is no column {requested_name!r} to slice by. Use one of: {valid_names}."
            )
    return slices


def score_model(
    model: Model, labels: Labels, on_image: Callable[[], object], method: str | None = None
) -> ModelScores:
    """Run ``model`` on every row of ``labels``, calling ``on_image`` before each image.

    An unusable image is recorded in ``failures`` and skipped.
    """
    if isinstance(model, StoredPredictions):
        return _join_predictions(model, labels)
    scores = ModelScores(model, labels, method or model.heatmap_method)
    if model.heatmap_method == OCCLUSION != scores.method:
        raise ModelError(f"{model.name} has no layer for method={method!r}. Use occlusion.")

    usable_rows: list[int] = []

    def iter_crops() -> Iterator[Pixels]:
        for row, path in enumerate(labels.dataset.paths):
            on_image()
            try:
                crop, height = scores.read_crop(row)
            except ModelError:
                raise
            except SoftbioError as error:
                file_name = labels.display_names[row]
                cause = str(error).replace(repr(str(path)), repr(file_name))
                scores.failures[row] = f"Row {labels.row_numbers[row]}, {file_name!r}: {cause}"
            else:
                scores.measures[row] = measure_crop(crop, height)
                usable_rows.append(row)
                yield crop

    for index, result in enumerate(model.iter_predictions(iter_crops())):
        scores.add_result(usable_rows[index], result)
    if len(scores.failures) == len(labels.files):
        raise DataError(f"{model.name} can use none of the pictures. {scores.failures[0]}")
    return scores


def _join_predictions(predictions: StoredPredictions, labels: Labels) -> ModelScores:
    scores = ModelScores(predictions, labels, "")
    rows = predictions.find_rows(labels.files, labels.boxes)
    if (rows < 0).all():
        raise DataError(
            f"No image of {predictions.name}, such as {predictions.files[0]!r}, matches a labelled "
            f"image and box, such as {labels.files[0]!r}. Write the same paths in both files."
        )
    targets = (scores.probabilities, scores.dataset.attributes), (scores.ages, AGE_COLUMNS)
    for values, names in targets:
        for column, name in zip(values.T, names, strict=False):
            if name in predictions.values:
                column[rows >= 0] = predictions.values[name][rows[rows >= 0]]
    for row in np.flatnonzero(rows < 0).tolist():
        location = f"Row {labels.row_numbers[row]}, {labels.display_names[row]!r}"
        scores.failures[row] = f"{location}: It has no prediction."
    return scores
