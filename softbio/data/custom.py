"""Read a user's CSV file: binary attributes, or a manifest of age, gender and distance."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from softbio.data.box_columns import BOX_HINT, find_box_columns
from softbio.data.custom_labels import (
    add_age_labels,
    add_attribute_labels,
    is_manifest,
    parse_class_names,
)
from softbio.data.dataset import AgeDataset, Dataset
from softbio.data.duplicates import drop_leaked_duplicates, group_duplicates
from softbio.data.files import check_missing
from softbio.data.sheet import Sheet, is_metadata_column, read_sheet
from softbio.data.splits import add_validation_split, assign_person_ids, split_people
from softbio.errors import DataError
from softbio.files import list_files, to_relative_path
from softbio.imaging.read import is_image_file
from softbio.known_attributes import normalise_name
from softbio.models.config import DataSource
from softbio.progress import log_message
from softbio.sensitive import RACE, find_sensitive_topic

PERSON_COLUMNS = ("subject", "subjectid", "person", "personid", "identity", "name")
_SPLIT_COLUMNS = ("split", "partition")
_NUMBER_PATTERN = re.compile(r"-?\d[\d.,]*")
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def build_unlabelled_dataset(sheet: Sheet, paths: list[Path | None]) -> tuple[Dataset, list[str]]:
    """Return a dataset of ``paths`` with person ids and splits, and the remaining column names."""
    person_column = sheet.find_column(*PERSON_COLUMNS)
    split_column = sheet.find_column(*_SPLIT_COLUMNS)
    names = [
        _to_path_key(str(to_relative_path(path, sheet.path.parent)) if path else cell)
        for path, cell in zip(paths, sheet.columns[sheet.image_column], strict=True)
    ]
    if person_column:
        names = sheet.parse_column(
            person_column, _parse_person_name, "Say who it shows, so that splits share nobody."
        )
    people = assign_person_ids(names)
    dataset = Dataset(
        kind="own-bodies",
        source=DataSource.create_custom(sheet.path.name),
        attributes=[],
        paths=[path or Path() for path in paths],
        labels=np.zeros((len(paths), 0), bool),
        people=people,
        splits=np.array(
            _parse_splits(sheet, split_column, people) if split_column else [""] * len(paths)
        ),
    )
    used_columns = (sheet.image_column, person_column, split_column)
    return dataset, [name for name in sheet.columns if name not in used_columns]


def read_dataset(path: Path, allow_missing: bool = False, ignore: Collection[str] = ()) -> Dataset:
    sheet = read_sheet(path, ignore)
    if box_columns := find_box_columns(sheet):
        raise DataError(
            f"{path} has boxes in {', '.join(box_columns.names)}, and training takes whole images. "
            "Use a crop of each person, or pass --ignore with each of those columns."
        )
    dataset, columns = build_unlabelled_dataset(sheet, paths := find_images(sheet))
    has_split_column = bool(dataset.splits[0])
    group_columns = [
        name for name in columns if name.casefold() == "group" or find_sensitive_topic(name) == RACE
    ]
    for name in group_columns:
        log_message(f"The column {name!r} is not learned: softbio infers no race or ethnicity.")
    label_columns = [name for name in columns if name not in group_columns]
    dataset = replace(
        dataset, groups={name: parse_class_names(sheet, name) for name in group_columns}
    )
    add_labels = add_age_labels if is_manifest(sheet) else add_attribute_labels
    dataset = add_labels(dataset, sheet, label_columns)
    missing = [
        f"{cell!r} in row {row}"
        for cell, row, image_path in zip(
            sheet.columns[sheet.image_column], sheet.row_numbers, paths, strict=True
        )
        if not image_path
    ]
    check_missing(missing, len(paths), allow_missing)
    dataset = dataset.select_rows(find_distinct_rows(sheet, paths, dataset))
    if has_split_column:
        dataset = drop_leaked_duplicates(dataset)
    dataset = replace(dataset, people=group_duplicates(dataset.people, dataset.paths))
    splits = (
        add_validation_split(dataset.splits, dataset.people)
        if has_split_column
        else split_people(dataset.people)
    )
    return _remove_partial_corrections(
        replace(dataset, splits=splits, has_hashed_split=not has_split_column)
    )


def _remove_partial_corrections(dataset: Dataset) -> Dataset:
    """Mask a column's hard labels in every split where it still has soft labels.

    Users correct the images that a model got wrong, so partial corrections are a biased sample and
    must not be scored.
    """
    if dataset.soft_labels is None:
        return dataset
    label_mask = dataset.label_mask
    soft_mask = np.isfinite(dataset.soft_labels) & ~label_mask
    for split in set(dataset.splits):
        rows = dataset.splits == split
        label_mask[np.ix_(rows, soft_mask[rows].any(0))] = False
    return replace(dataset, labels=dataset.labels & label_mask, unknown=~label_mask)


def is_reserved(name: str) -> bool:
    """Return whether a column called ``name`` would be parsed as anything but an attribute."""
    reserved_names = (*PERSON_COLUMNS, *_SPLIT_COLUMNS, "group", "age", "ageyears")
    return normalise_name(name) in reserved_names or is_metadata_column(name)


def _to_path_key(name: str) -> str:
    """Return ``name`` as a case-folded POSIX path without an image extension."""
    path = Path(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return (path.with_suffix("") if is_image_file(path) else path).as_posix().casefold()


def _to_key_parts(name: str) -> tuple[str, ...]:
    return Path(_to_path_key(name)).parts


def find_uploads(
    sheet: Sheet, upload_root: Path, to_stored_name: Callable[[str], str]
) -> list[Path | None]:
    """Resolve each row's image like ``find_images``, but only to files under ``upload_root``.

    Each subdirectory of ``upload_root`` has one upload: a file, or the contents of an archive. An
    upload may have lost its leading directories, and what ``to_stored_name`` removes.
    """
    hint = "Upload their folder as a zip file, and write each whole path."
    files = set(filter(is_image_file, list_files(upload_root)))
    image_paths = _match_images(
        sheet, lambda path: Path(os.path.normpath(path)) in files, lambda: sorted(files), hint
    )
    image_paths = [path and Path(os.path.normpath(path)) for path in image_paths]
    files_by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        files_by_key[_to_key_parts(str(file.relative_to(upload_root)))[1:]].append(file)
    cells = sheet.columns[sheet.image_column]
    keys = list(map(_to_key_parts, cells))
    key_by_path = {path: key for path, key in zip(image_paths, keys, strict=True) if path}
    # These directories were uploaded with their names, so a file elsewhere is another image.
    intact_directories = {key[:-1] for key in key_by_path.values()} - {()}
    for row, key in enumerate(keys):
        if image_paths[row] or key[:-1] in intact_directories:
            continue
        stored_name = to_stored_name(cells[row].replace("\\", "/").rpartition("/")[2])
        suffixes = [*(key[start:] for start in range(len(key))), _to_key_parts(stored_name)]
        matches = next((files_by_key[suffix] for suffix in suffixes if suffix in files_by_key), [])
        if len(matches) > 1 or (matches and key_by_path.setdefault(matches[0], key) != key):
            location = sheet.format_location(row, sheet.image_column)
            raise DataError(f"{location} shares its name with another picture. {hint}")
        image_paths[row] = next(iter(matches), None)
    return image_paths


def find_images(sheet: Sheet) -> list[Path | None]:
    """Resolve each row's image relative to ``sheet.path``, or by a unique path suffix."""
    return _match_images(
        sheet, Path.is_file, lambda: list_files(sheet.path.parent), "Write the full path."
    )


def _match_images(
    sheet: Sheet,
    is_file: Callable[[Path], bool],
    list_candidates: Callable[[], list[Path]],
    ambiguity_hint: str,
) -> list[Path | None]:
    """Return each row's path if ``is_file``, or else the only candidate that ends with it."""
    cells = sheet.parse_column(sheet.image_column, _require_text, "Name a picture.")
    paths = [sheet.path.parent / cell.replace("\\", "/") for cell in cells]
    image_paths = [path if is_file(path) else None for path in paths]
    if all(image_paths):
        return image_paths
    directories_by_name: dict[str, set[Path]] = defaultdict(set)
    for path in filter(None, image_paths):
        directories_by_name[_to_path_key(path.name)].add(path.parent)
    files_by_suffix: dict[tuple[str, ...], list[Path]] = {
        _to_key_parts(cell): [] for cell, path in zip(cells, image_paths, strict=True) if not path
    }
    # These directories contain other versions of the images, such as masks or thumbnails.
    variant_directories = set()
    for file in filter(is_image_file, list_candidates()):
        key = _to_key_parts(str(file))
        if any(directory != file.parent for directory in directories_by_name.get(key[-1], ())):
            variant_directories.add(file.parent)
        for start in range(len(key)):
            if key[start:] in files_by_suffix:
                files_by_suffix[key[start:]].append(file)

    def can_substitute(file: Path, path: Path) -> bool:
        if not directories_by_name or _to_path_key(str(file)) == _to_path_key(str(path)):
            return True
        has_same_format = not is_image_file(path) or file.suffix.lower() == path.suffix.lower()
        return has_same_format and file.parent not in variant_directories

    for row in [row for row, path in enumerate(image_paths) if not path]:
        candidates = files_by_suffix[_to_key_parts(cells[row])]
        matches = [file for file in candidates if can_substitute(file, paths[row])]
        if len(matches) > 1:
            raise DataError(
                f"{sheet.format_location(row, sheet.image_column)} matches both {matches[0]} and "
                f"{matches[1]}. {ambiguity_hint}"
            )
        image_paths[row] = next(iter(matches), None)
    return image_paths


def find_distinct_rows(
    sheet: Sheet, paths: list[Path | None], dataset: Dataset, boxes: np.ndarray | None = None
) -> np.ndarray:
    """Return the first row of each resolved image or box. Repeated rows must have equal labels."""
    columns: list[np.ndarray] = [np.nan_to_num(dataset.targets, nan=-1), dataset.splits]
    if isinstance(dataset, AgeDataset):
        columns += [np.nan_to_num(dataset.ages, nan=-1), *dataset.categories.values()]
        if dataset.metres is not None:
            columns.append(dataset.metres)
    first_rows: dict[tuple[Path, bytes], int] = {}
    for row, path in enumerate(paths):
        box = b"" if boxes is None else boxes[row].tobytes()
        first_row = first_rows.setdefault((path.resolve(), box), row) if path else row
        if first_row == row:
            continue
        has_other_labels = any(np.any(values[row] != values[first_row]) for values in columns)
        # One such column may be a row id. Several are likely a box in an unknown format.
        numeric_columns = [
            name
            for name, cells in sheet.columns.items()
            if name not in dataset.attributes
            and cells[row] != cells[first_row]
            and _NUMBER_PATTERN.fullmatch(cells[row])
        ]
        has_box = boxes is not None and np.isfinite(boxes[row]).all()
        if len(numeric_columns) > 1 and not has_box:
            problem = f"other values in {', '.join(numeric_columns)}. {BOX_HINT}"
        elif has_other_labels:
            problem = "other labels. Remove one."
        else:
            continue
        raise DataError(
            f"{sheet.format_location(row, sheet.image_column)} repeats the picture of row "
            f"{sheet.row_numbers[first_row]} with {problem}"
        )
    return np.array(list(first_rows.values()), int)


def _parse_splits(sheet: Sheet, column: str, people: np.ndarray) -> list[str]:
    hint = "Use train, validation or test."
    splits = sheet.parse_column(column, lambda cell: _SPLIT_ALIASES[cell.casefold()], hint)
    first_rows: dict[int, int] = {}
    for row, person in enumerate(people):
        if splits[first_row := first_rows.setdefault(person, row)] != splits[row]:
            raise DataError(
                f"{sheet.format_location(row, column)} puts someone in {splits[row]} who is in "
                f"{splits[first_row]} in row {sheet.row_numbers[first_row]}. "
                "Keep a person in one split."
            )
    return splits


def _require_text(cell: str) -> str:
    if not cell:
        raise ValueError
    return cell


def _parse_person_name(cell: str) -> str:
    return _require_text(cell).casefold()
