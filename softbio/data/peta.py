"""PETA, from ``PETA.mat``: the benchmark's 35 attributes and its first partition."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.files import describe_variant, find_file, find_images, open_mat_file
from softbio.models.config import DataSource

LABEL_FILES = ("peta.mat",)

TOTAL_LABEL_COUNT = 105

_BENCHMARK_LABEL_COUNT = 35
_FIRST_LABEL_COLUMN = 4
_OFFICIAL_SIZE = 19_000


def read_dataset(
    files: Sequence[Path],
    allow_missing: bool = False,
    label_count: int = _BENCHMARK_LABEL_COUNT,
    as_published: bool = False,
) -> Dataset:
    """Read the first ``label_count`` of the 105 labels. Colours are among the later ones.

    ``as_published`` keeps the validation images of people who are also in the train split.
    """
    with open_mat_file(find_file(files, LABEL_FILES), "PETA's label file") as variables:
        content = variables["peta"][0][0]
        rows = content[0].astype(np.int64)
        attributes = [str(name[0][0]) for name in content[1][:label_count]]
        train, validation, test = (
            content[3][0][0][0][0][index].ravel().astype(np.int64) - 1 for index in range(3)
        )
        people = rows[:, 1]
        splits = np.full(len(rows), "", "U10")
        splits[train], splits[test] = "train", "test"
        # The partition is by image, not by person. People in train do not measure generalisation,
        # so their validation images move to train.
        is_in_train = np.isin(people[validation], people[train]) & (not as_published)
        splits[validation] = np.where(is_in_train, "train", "validation")
    paths, image_rows = find_images(
        files, [f"{image_id:05d}" for image_id in rows[:, 0]], allow_missing
    )
    values = rows[image_rows, _FIRST_LABEL_COLUMN : _FIRST_LABEL_COLUMN + label_count] > 0
    return Dataset(
        "peta",
        build_source(paths),
        attributes,
        paths,
        values,
        people[image_rows],
        splits[image_rows],
    )


def build_source(paths: Sequence[Path], note: str = "") -> DataSource:
    return DataSource(
        name="PETA",
        variant=", ".join(filter(None, (describe_variant(paths, _OFFICIAL_SIZE), note))),
        credit="Yubin Deng, Ping Luo, Chen Change Loy and Xiaoou Tang (2014)",
        terms="non-commercial research only",
    )
