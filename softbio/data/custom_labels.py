"""The label columns of a user's CSV file."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from softbio.attributes import AttributeSpec
from softbio.data.dataset import AgeDataset, Dataset
from softbio.data.sheet import Sheet, is_missing_value, parse_number
from softbio.errors import DataError, summarise_error
from softbio.known_attributes import GENDER_COLUMNS, get_default_spec, normalise_name

MAX_CLASSES = 20
_DISTANCE_COLUMNS = (
    "distance",
    "distancem",
    "distancemetres",
    "distancemeters",
    "metres",
    "meters",
)
_BOOLEAN_VALUES = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}
_GENDER_VALUES = {"male": 1, "m": 1, "man": 1, "female": 0, "f": 0, "woman": 0}


def is_manifest(sheet: Sheet) -> bool:
    """Return whether ``sheet`` has an age column with non-boolean values."""
    age_column = sheet.find_column("age", "ageyears")
    cells = {cell.casefold() for cell in sheet.columns[age_column]} if age_column else set()
    return not all(map(is_missing_value, cells - {*_BOOLEAN_VALUES, "0", "1", "-1"}))


def add_attribute_labels(dataset: Dataset, sheet: Sheet, columns: list[str]) -> Dataset:
    if not columns:
        raise DataError(f"{sheet.path} has no label column. Add one for each attribute.")
    values = np.stack([parse_label_column(sheet, name, parse_gender=False) for name in columns], 1)
    for name, column in zip(columns, values.T, strict=True):
        if np.isnan(column).all():
            raise DataError(f"{sheet.path}, column {name!r} is empty. Fill or remove it.")
    soft_mask = (values > 0) & (values < 1)
    return replace(
        dataset,
        attributes=columns,
        labels=values == 1,
        unknown=np.isnan(values) | soft_mask,
        soft_labels=values.astype(np.float32) if soft_mask.any() else None,
        specs={
            name: spec_fields
            for name in columns
            if (spec_fields := _parse_spec_fields(sheet, name))
        },
    )


def parse_label_column(sheet: Sheet, name: str, parse_gender: bool = True) -> np.ndarray:
    """Parse column ``name`` as 1, 0, a soft label between them, or NaN.

    With ``parse_gender``, a gender column gives 1 for male and 0 for female.
    """
    if parse_gender and normalise_name(name) in GENDER_COLUMNS:
        hint = "Write male or female, or leave it empty. For 1 and 0, name the column 'male'."
        return sheet.parse_optional_column(name, lambda cell: _GENDER_VALUES[cell.casefold()], hint)
    hint = (
        "Use 1/0, 1/-1, yes/no, true/false, a share between 0 and 1 or an empty cell, "
        "or pass --ignore with the column."
    )
    column = sheet.parse_optional_column(name, _parse_label, hint)
    _check_negative_encoding(sheet, name, column)
    return column.clip(0)


def _check_negative_encoding(sheet: Sheet, name: str, column: np.ndarray) -> None:
    if 0 in column and -1 in column:
        raise DataError(
            f"{sheet.format_location(int(np.argmax(column == -1)), name)} has -1 where other "
            "rows have 0, so one of them may mean unknown. Use one for no, and leave unknown "
            "cells empty."
        )


def _parse_spec_fields(sheet: Sheet, column: str) -> dict[str, Any]:
    """Parse the #label, #group, #parts, #zone and #judgement rows for ``column``."""
    fields: dict[str, Any] = {}
    for (row, field), cells in sheet.spec_rows.items():
        if not (text := cells[column]):
            continue
        tokens = re.split(r"[\s+/]+", text)
        try:
            fields[field] = tokens if field == "parts" else text
            if field == "zone":
                fields[field] = dict(
                    zip(("top", "bottom", "left", "right"), map(parse_number, tokens), strict=False)
                )
            AttributeSpec.model_validate(dict(get_default_spec(column)) | fields)
        except ValueError as error:
            raise DataError(
                f"{sheet.path}, row {row}, column {column!r} has {text[:40]!r} "
                f"({summarise_error(error)}). Correct it."
            ) from error
    return fields


def add_age_labels(dataset: Dataset, sheet: Sheet, columns: list[str]) -> AgeDataset:
    age_column = sheet.find_column("age", "ageyears")
    distance_column = sheet.find_column(*_DISTANCE_COLUMNS)
    gender_column = sheet.find_column(*GENDER_COLUMNS, "male")
    if not age_column or not gender_column:
        raise DataError(
            f"{sheet.path} has ages and no column 'gender'. Add it; cells may be empty."
        )
    if normalise_name(gender_column) == "male":
        male_labels = sheet.parse_optional_column(
            gender_column, _parse_boolean, "Use 1/0, yes/no or an empty cell."
        )
        _check_negative_encoding(sheet, gender_column, male_labels)
    else:
        male_labels = parse_label_column(sheet, gender_column)
    hint = "Give every image a distance in metres, or remove the column to simulate them."
    category_columns = [
        name for name in columns if name not in (age_column, gender_column, distance_column)
    ]
    categories = {name: parse_class_names(sheet, name) for name in category_columns}
    for name, classes in categories.items():
        if not 2 <= (class_count := len(set(classes) - {""})) <= MAX_CLASSES:
            raise DataError(
                f"{sheet.path}, column {name!r} has {class_count} distinct values, expected 2 to "
                f"{MAX_CLASSES}. Remove the column, or pass --ignore with its name."
            )
        pair_count = len(set(zip(classes, dataset.people, strict=True)))
        if class_count == len(set(dataset.people)) == pair_count:
            raise DataError(
                f"{sheet.path}, column {name!r} has a unique value per person, and softbio "
                "does not identify people. Remove the column, or pass --ignore with its name."
            )
    dataset = replace(
        dataset,
        kind="manifest",
        attributes=["Male"],
        labels=(male_labels > 0)[:, None],
        unknown=np.isnan(male_labels)[:, None],
    )
    return AgeDataset(
        **vars(dataset),
        ages=sheet.parse_optional_column(
            age_column, _parse_years, "Give years from 0 to 125, or leave it empty."
        ),
        metres=np.array(sheet.parse_column(distance_column, _parse_metres, hint))
        if distance_column
        else None,
        categories=categories,
    )


def parse_class_names(sheet: Sheet, column: str) -> np.ndarray:
    """Return the case-folded cells, with "" for a missing value. "NA" and "null" are classes."""
    cells = (cell.casefold() for cell in sheet.columns[column])
    return np.array(
        ["" if is_missing_value(cell) and not cell.isalpha() else cell for cell in cells]
    )


def _parse_boolean(cell: str) -> float:
    if (token := cell.casefold()) in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[token]
    return {1.0: 1, 0.0: 0, -1.0: -1}[parse_number(cell)]


def _parse_label(cell: str) -> float:
    """Parse yes, no, or a soft label between 0 and 1."""
    if cell.casefold() not in _BOOLEAN_VALUES and 0 < (probability := parse_number(cell)) < 1:
        return probability
    return _parse_boolean(cell)


def _parse_years(cell: str) -> float:
    years = parse_number(cell)
    if years < 0 or years > 125:
        raise ValueError
    return years


def _parse_metres(cell: str) -> float:
    if (metres := parse_number(cell, "m")) <= 0:
        raise ValueError
    return metres
