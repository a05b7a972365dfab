"""Read a label file, and match its columns to the models' attributes."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from softbio.data import custom
from softbio.data.box_columns import read_boxes
from softbio.data.custom_labels import is_manifest, parse_label_column
from softbio.data.dataset import Dataset
from softbio.data.duplicates import group_duplicates
from softbio.data.files import check_missing
from softbio.data.seen_images import restore_splits
from softbio.data.sheet import Sheet, is_missing_value, parse_number, read_sheet
from softbio.errors import DataError
from softbio.inference.model import Model
from softbio.inference.results import AGE
from softbio.known_attributes import find_name, match_column
from softbio.models.redaction import redact_path

_MAX_AGE = 125


@dataclass(frozen=True, eq=False)
class Labels:
    """The rows of a label file that an audit scores."""

    #: Its attributes are the label columns that match at least one model.
    dataset: Dataset
    #: Each row's image path, as written in the label file.
    files: list[str]
    #: Each row's number, as a spreadsheet displays it.
    row_numbers: list[int]
    #: ``files`` without absolute paths, for a report that may be shared.
    display_names: list[str]
    #: N x 4 corners, or NaN for a row without a box.
    boxes: np.ndarray
    #: Model name -> column name -> attribute name.
    matches: dict[str, dict[str, str]]
    #: Column name -> cells, for every column except the image and box columns.
    metadata: dict[str, list[str]]
    unmatched: list[str]
    notes: list[str]
    #: Each row's age in years or NaN, if there are age labels and a model that predicts age.
    ages: np.ndarray | None = None
    #: Whether each image is already a model's input, as in a benchmark.
    is_cropped: bool = False


def predicts_age(model: Model) -> bool:
    return AGE in model.heatmap_names[len(model.config.attributes) :]


def read_labels(
    path: Path,
    models: Sequence[Model],
    *,
    columns: Mapping[str, str] | None = None,
    split: str = "test",
    allow_missing: bool = False,
    ignore: Collection[str] = (),
    by: Collection[str] = (),
    find_images: Callable[[Sheet], list[Path | None]] = custom.find_images,
) -> Labels:
    """Read the labelled rows of ``split`` from ``path``, or all rows if it has no split column.

    Images that any of ``models`` has seen are excluded. Columns in ``by`` are not unmatched.
    """
    if not path.is_file():
        raise DataError(f"Label file {path} does not exist. Pass a CSV file or a workbook.")
    sheet = read_sheet(path, ignore)
    paths = find_images(sheet)
    dataset, other_columns = custom.build_unlabelled_dataset(sheet, paths)
    box_columns, boxes, outside_mask, box_notes = read_boxes(sheet, paths)
    age_column = _find_age_column(sheet) if any(map(predicts_age, models)) else None
    candidate_columns = [name for name in other_columns if name not in (*box_columns, age_column)]
    matches = match_columns(path, candidate_columns, models, columns or {})
    matched = [
        name for name in candidate_columns if any(name in match for match in matches.values())
    ]
    values = {name: parse_label_column(sheet, name) for name in matched}
    scored_columns = [name for name in matched if np.isin(values[name], (0, 1)).any()]
    matches = {
        model: {
            column: attribute for column, attribute in match.items() if column in scored_columns
        }
        for model, match in matches.items()
    }
    for model in models:
        if matches[model.name] or (age_column and predicts_age(model)):
            continue
        raise DataError(
            f"No labelled column of {path.name} is an attribute of {model.name}. It has "
            f"{', '.join(candidate_columns) or 'none'}; "
            f"the model has {', '.join(model.heatmap_names)}. "
            "Rename a column, or map it: --map COLUMN=ATTRIBUTE."
        )
    label_matrix = np.reshape([values[name] for name in scored_columns], (-1, len(paths))).T
    dataset = replace(
        dataset,
        attributes=scored_columns,
        labels=label_matrix == 1,
        unknown=~np.isin(label_matrix, (0, 1)) | outside_mask[:, None],
    )

    ages, has_label = None, np.asarray(dataset.label_mask.any(1))
    if age_column:
        hint = f"Give years from 0 to {_MAX_AGE}, or leave it empty."
        ages = sheet.parse_optional_column(age_column, _parse_age, hint)
        has_label = has_label | (np.isfinite(ages) & ~outside_mask)
    rows, notes = _select_scored_rows(
        sheet, dataset, has_label, paths, boxes, models, split, allow_missing
    )
    notes += box_notes
    used_columns = [
        *matched,
        *(find_name(name, {key: key for key in sheet.columns}) for name in by),
    ]
    if unmatched := [name for name in candidate_columns if name not in used_columns]:
        notes.append(f"Columns that match no attribute: {', '.join(unmatched)}.")
    if empty_columns := [name for name in matched if name not in scored_columns]:
        notes.append(f"Columns without a yes or a no: {', '.join(empty_columns)}.")
    if soft_label_count := int(((label_matrix[rows] > 0) & (label_matrix[rows] < 1)).sum()):
        notes.append(f"{soft_label_count:,} soft labels, between 0 and 1, are not scored.")
    metadata_columns = (
        name for name in sheet.columns if name not in (sheet.image_column, *box_columns)
    )
    scored = dataset.select_rows(rows)
    # Duplicate images are not independent samples, but different boxes in one image may be.
    if not box_columns:
        if all(map(Path.is_file, scored.paths)):  # Stored predictions need no images.
            scored = replace(scored, people=group_duplicates(scored.people, scored.paths))
    elif not sheet.find_column(*custom.PERSON_COLUMNS):
        keys = np.column_stack([scored.people, np.nan_to_num(boxes[rows])])
        scored = replace(scored, people=np.unique(keys, axis=0, return_inverse=True)[1])
    return Labels(
        scored,
        [sheet.columns[sheet.image_column][row] for row in rows],
        [sheet.row_numbers[row] for row in rows],
        [_get_display_name(sheet, row) for row in rows],
        boxes[rows],
        matches,
        {name: [sheet.columns[name][row] for row in rows] for name in metadata_columns},
        unmatched,
        notes,
        None if ages is None else ages[rows],
    )


def _find_age_column(sheet: Sheet) -> str | None:
    """Return the column of ages in years. A column of bands, such as "20-29", is not one."""
    if not (is_manifest(sheet) and (column := sheet.find_column("age", "ageyears"))):
        return None
    cells = (cell for cell in sheet.columns[column] if not is_missing_value(cell))
    is_number = [bool(re.fullmatch(r"[\d.,]+", cell)) for cell in cells]
    return column if np.mean(is_number) > 0.5 else None


def _parse_age(cell: str) -> float:
    if not 0 <= (years := parse_number(cell)) <= _MAX_AGE:
        raise ValueError(cell)
    return years


def _get_display_name(sheet: Sheet, row: int) -> str:
    """Return the image path of ``row``, with an absolute path made relative to ``sheet``.

    An absolute path outside the sheet's directory is reduced to its file name.
    """
    cell, directory = sheet.columns[sheet.image_column][row], sheet.path.absolute().parent
    if Path(cell).is_relative_to(directory):
        return Path(cell).relative_to(directory).as_posix()
    return redact_path(cell)


def match_columns(
    path: Path,
    candidate_columns: list[str],
    models: Sequence[Model],
    column_mapping: Mapping[str, str],
) -> dict[str, dict[str, str]]:
    """Return, by model name, the attribute of each matching column of the labels at ``path``."""
    overrides = {}
    for column, attribute in column_mapping.items():
        if not (column_name := find_name(column, {name: name for name in candidate_columns})):
            raise DataError(
                f"{path} has no column {column!r} to map. "
                f"Use one of: {', '.join(candidate_columns)}."
            )
        if not any(match_column(attribute, model.config.specs) for model in models):
            raise DataError(
                f"No model has the attribute {attribute!r}, which {column!r} is mapped to."
            )
        overrides[column_name] = attribute
    matches: dict[str, dict[str, str]] = {}
    for model in models:
        attribute_by_column = {
            name: match
            for name in candidate_columns
            if (match := match_column(overrides.get(name, name), model.config.specs))
        }
        columns: dict[str, str] = {}
        # Precedence: explicitly mapped columns, then exact matches of the attribute name.
        for name, attribute in sorted(
            attribute_by_column.items(),
            key=lambda item: (item[0] not in overrides, item[1] != item[0]),
        ):
            first_column = columns.setdefault(attribute, name)
            if first_column != name and (
                name in overrides or not (first_column in overrides or first_column == attribute)
            ):
                raise DataError(
                    f"{path} has both {first_column!r} and {name!r} "
                    f"for {model.name}'s {attribute}. Remove one, or pass --ignore with its name."
                )
        matches[model.name] = {
            name: match for name, match in attribute_by_column.items() if columns[match] == name
        }
    return matches


def _select_scored_rows(
    sheet: Sheet,
    dataset: Dataset,
    has_label: np.ndarray,
    paths: list[Path | None],
    boxes: np.ndarray,
    models: Sequence[Model],
    split: str,
    allow_missing: bool,
) -> tuple[np.ndarray, list[str]]:
    notes, has_split = [], bool(dataset.splits[0])
    keep_mask = has_label.copy()
    if has_split and split != "all":
        keep_mask &= dataset.splits == split
        notes.append(f"Only the rows of the {split} split are scored.")
    missing = [
        f"{_get_display_name(sheet, int(row))!r} in row {sheet.row_numbers[row]}"
        for row in np.flatnonzero(keep_mask)
        if not paths[row]
    ]
    check_missing(missing, int(keep_mask.sum()), allow_missing)
    if missing:
        notes.append(f"{len(missing):,} labelled pictures are missing, such as {missing[0]}.")
    rows = custom.find_distinct_rows(sheet, paths, dataset, boxes)
    rows = rows[keep_mask[rows]]
    candidate_count = len(rows)
    for model in models:
        config = model.config
        if not (config.is_seen_complete or has_split) and config.data.name == sheet.path.name:
            raise DataError(
                f"{model.name} was trained on a file named {sheet.path.name}, and does not record "
                "on which images. Pass other labels, add a split column, or train it again."
            )
        if any(config.seen.values()):
            test_dataset = replace(
                dataset.select_rows(rows), splits=np.full(len(rows), "test"), has_hashed_split=False
            )
            model_splits = restore_splits(config, test_dataset, None).splits
            allowed_splits = ["test"]
            if split == "validation":  # Recipes are compared on the model's calibration images.
                allowed_splits = ["validation", "test"] if has_split else ["validation"]
            rows = rows[np.isin(model_splits, allowed_splits)]
    if len(rows) < candidate_count:
        notes.append(
            f"{candidate_count - len(rows):,} pictures that a model has seen are left out."
        )
    if not len(rows):
        cause = "a model has seen them all" if candidate_count else f"none is in the {split} split"
        raise DataError(f"{sheet.path} has no labelled picture to score: {cause}. Add others.")
    return rows, notes
