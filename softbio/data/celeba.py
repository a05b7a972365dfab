"""CelebA's aligned faces, from the official text files or Kaggle's CSV files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.delimited import read_lines
from softbio.data.files import describe_variant, find_file, find_images
from softbio.errors import DataError
from softbio.imaging.align import FaceFrame
from softbio.imaging.read import IMAGE_SUFFIXES
from softbio.known_attributes import to_celeba_spelling
from softbio.models.config import DataSource

LABEL_FILES = ("list_attr_celeba.txt", "list_attr_celeba.csv")
CREDIT = "Ziwei Liu, Ping Luo, Xiaogang Wang and Xiaoou Tang (2015)"

#: The landmarks are MTCNN's medians over 141 aligned faces.
FRAME = FaceFrame(
    width=178,
    height=218,
    landmarks=((70.2, 112.3), (109.3, 112.0), (89.0, 136.3), (72.5, 153.5), (106.2, 153.4)),
)

_PARTITION_FILES = ("list_eval_partition.txt", "list_eval_partition.csv")
_LABEL_BY_CODE: dict[float, bool] = {1: True, -1: False}
_SPLIT_BY_CODE: dict[float, str] = {0: "train", 1: "validation", 2: "test"}
_IMAGE_NAME_PATTERN = re.compile(f".+({'|'.join(map(re.escape, IMAGE_SUFFIXES))})", re.IGNORECASE)
_OFFICIAL_SIZE = 202_599


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    label_file = find_file(files, LABEL_FILES)
    header, labels = _read_list(label_file, _LABEL_BY_CODE)
    attributes = [to_celeba_spelling(name.replace(" ", "_")) for name in header]
    if not len(attributes) == len(set(attributes)) == len(next(iter(labels.values()))):
        raise DataError(
            f"{label_file} does not name each attribute exactly once in its header line. "
            "Restore the header."
        )
    stems = sorted(labels)
    splits = np.array(read_splits(files, stems))
    paths, rows = find_images(files, stems, allow_missing)
    source = DataSource(
        name="CelebA",
        variant=describe_variant(paths, _OFFICIAL_SIZE),
        credit=CREDIT,
        terms="non-commercial research only",
    )
    return Dataset(
        kind="celeba",
        source=source,
        attributes=attributes,
        paths=paths,
        labels=np.array([labels[stem] for stem in stems])[rows],
        # The official splits are person-disjoint, so each image can have a distinct person id.
        people=np.array(rows),
        splits=splits[rows],
        face_frame=FRAME,
    )


def read_splits(files: Sequence[Path], stems: Sequence[str]) -> list[str]:
    path = find_file(files, _PARTITION_FILES)
    _, splits = _read_list(path, _SPLIT_BY_CODE)
    for stem in stems:
        if stem not in splits:
            raise DataError(f"{path} has no line for image {stem}. Add it.")
    return [splits[stem][0] for stem in stems]


def _read_list[Value](
    path: Path, value_by_code: Mapping[float, Value]
) -> tuple[list[str], dict[str, list[Value]]]:
    """Return the header names of the value columns, and the decoded values by image stem."""
    header: list[str] = []
    rows: dict[str, list[Value]] = {}
    value_count = 0
    lines, separator = read_lines(path)
    for line_number, quoted_cells in lines:
        cells = [cell.strip("'") for cell in quoted_cells]
        column = next(
            (k for k, cell in enumerate(cells) if _IMAGE_NAME_PATTERN.fullmatch(cell)), None
        )
        if column is None and not rows:
            header = cells
            continue
        location, value_count = f"{path}, line {line_number}", value_count or len(cells) - 1
        if column is None or not value_count or len(cells) != value_count + 1:
            raise DataError(
                f"{location} is not a file name and {value_count or 'its'} values. Correct it."
            )
        if separator != " " and not rows:  # Only Kaggle's header names the image column.
            del header[column : column + 1]
        name, row = cells.pop(column), []
        for cell in cells:
            try:
                row.append(value_by_code[float(cell)])
            except (KeyError, ValueError):
                allowed_codes = " or ".join(map(str, value_by_code))
                raise DataError(
                    f"{location} has the value {cell!r}. Use {allowed_codes}."
                ) from None
        if rows.setdefault(name.rpartition(".")[0], row) != row:
            raise DataError(f"{location} contradicts an earlier line for {name}. Remove one.")
    if not rows:
        raise DataError(f"{path} has no line with an image file name. Download it again.")
    return header, rows
