"""PA-100K, from ``annotation.mat``."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.duplicates import group_duplicates
from softbio.data.files import describe_variant, find_file, find_images, open_mat_file
from softbio.data.splits import CUSTOM_SPLIT_NOTE, split_people
from softbio.models.config import DataSource
from softbio.progress import log_message

LABEL_FILES = ("annotation.mat",)

_SPLIT_BY_PREFIX = {"train": "train", "val": "validation", "test": "test"}


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    path = find_file(files, LABEL_FILES)
    with open_mat_file(path, "PA-100K's label file", squeeze=True) as content:
        attributes = [str(name) for name in content["attributes"]]
        names = [np.atleast_1d(content[f"{prefix}_images_name"]) for prefix in _SPLIT_BY_PREFIX]
        labels = np.vstack([content[f"{prefix}_label"] for prefix in _SPLIT_BY_PREFIX]) > 0
    stems = [Path(name).stem for split_names in names for name in split_names]
    paths, rows = find_images(files, stems, allow_missing)
    splits = np.repeat(list(_SPLIT_BY_PREFIX.values()), list(map(len, names)))[rows]
    variant = describe_variant(paths, len(stems))
    # PA-100K has no person ids. Its splits are person-disjoint, so each image gets a distinct id.
    people = np.array(rows, np.int64)
    if len(set(splits)) < len(_SPLIT_BY_PREFIX):
        log_message("Warning: an official split has no images, so the available ones are re-split.")
        people = group_duplicates(people, paths)
        # In file order, since neighbouring files often show one person.
        splits, variant = split_people(people), f"{variant}, {CUSTOM_SPLIT_NOTE}"
    source = DataSource(
        name="PA-100K",
        variant=variant,
        credit="Xihui Liu and colleagues (HydraPlus-Net, 2017)",
        terms="those of the data set's authors",
    )
    return Dataset("pa100k", source, attributes, paths, labels[rows], people, splits)
