"""PETA's official download: a directory and a ``Label.txt`` per subset, and no split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data import peta
from softbio.data.dataset import Dataset
from softbio.data.delimited import read_lines
from softbio.data.duplicates import group_duplicates
from softbio.data.files import check_missing
from softbio.data.splits import CUSTOM_SPLIT_NOTE, assign_person_ids, split_people
from softbio.errors import DataError
from softbio.imaging.read import is_image_file
from softbio.known_attributes import PETA_ATTRIBUTES
from softbio.progress import log_message

LABEL_FILES = ("label.txt",)

_SPELLINGS = {"footwearsneakers": "footwearsneaker"}
_ID_PATTERN = re.compile(r"\d+")


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    images_by_person: dict[tuple[Path, int], list[Path]] = defaultdict(list)
    for file in filter(is_image_file, files):
        if id_match := _ID_PATTERN.search(file.stem):
            images_by_person[file.parent, int(id_match[0])].append(file)
    labels_by_person = {
        (file.parent, person): positive_names
        for file in files
        if file.name.lower() in LABEL_FILES
        for person, positive_names in _read_labels(file).items()
    }
    missing = [_format_person_name(*key) for key in labels_by_person if key not in images_by_person]
    check_missing(missing, len(labels_by_person), allow_missing, "people have no image")
    if unlabelled_paths := [
        path
        for key in images_by_person
        if key not in labels_by_person
        for path in images_by_person[key]
    ]:
        log_message(
            f"Warning: {len(unlabelled_paths):,} images have no label, "
            f"such as {unlabelled_paths[0]}."
        )
    rows = [(key, path) for key in labels_by_person for path in images_by_person.get(key, [])]
    paths = [path for _, path in rows]
    people = group_duplicates(
        assign_person_ids([_format_person_name(*key) for key, _ in rows]), paths
    )
    labels = np.array(
        [[name.lower() in labels_by_person[key] for name in PETA_ATTRIBUTES] for key, _ in rows]
    )
    source = peta.build_source(paths, CUSTOM_SPLIT_NOTE)
    return Dataset("peta", source, PETA_ATTRIBUTES, paths, labels, people, split_people(people))


def _format_person_name(directory: Path, person: int) -> str:
    """Prefix ``person`` with its subset name, because ids repeat across subsets."""
    subset = directory.parent if directory.name.lower() == "archive" else directory
    return f"{subset.name} {person}"


def _read_labels(path: Path) -> dict[int, set[str]]:
    """Return the lower-case names of the positive attributes, by person id."""
    labels_by_person: dict[int, set[str]] = {}
    for line_number, cells in read_lines(path)[0]:
        tokens = " ".join(cells).lower().replace("'", "").split()
        positive_names = {_SPELLINGS.get(token, token) for token in tokens[1:]}
        if not labels_by_person and not any(
            token.startswith("upperbody") for token in positive_names
        ):  # A title line.
            continue
        if not positive_names or not (id_match := _ID_PATTERN.match(tokens[0])):
            raise DataError(
                f"{path}, line {line_number}, is not an id and its attributes. Correct it."
            )
        if labels_by_person.setdefault(int(id_match[0]), positive_names) != positive_names:
            raise DataError(f"{path}, line {line_number}, contradicts an earlier one. Remove one.")
    if not labels_by_person:
        raise DataError(f"{path} has no line with an id and its attributes. Download it again.")
    return labels_by_person
