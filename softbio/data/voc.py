"""Person and non-person crops from VOC 2007, with visibility labels only."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.delimited import read_columns
from softbio.data.files import find_file, find_images
from softbio.data.splits import assign_person_ids, split_people
from softbio.imaging.read import is_image_file
from softbio.models.config import DataSource

LABEL_FILES = ("crops.csv",)

_SOURCE = DataSource(
    name="VOC",
    variant="2007, cropped",
    credit="Mark Everingham, Luc Van Gool, Christopher Williams, John Winn and Andrew Zisserman",
    terms="those of Flickr",
)


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read ``crops.csv`` and the ``others`` directory, split by photo."""
    crops = read_columns(find_file(files, LABEL_FILES), "file", "photo", "feet_in_view")
    paths, rows = find_images(files, [Path(name).stem for name in crops["file"]], allow_missing)
    non_person_paths = [
        file for file in files if file.parent.name == "others" and is_image_file(file)
    ]
    photos = [*crops["photo"][rows], *(file.stem.rpartition("_")[2] for file in non_person_paths)]
    feet_labels = np.array([*crops["feet_in_view"][rows], *[""] * len(non_person_paths)])
    is_person = np.arange(len(photos)) < len(paths)
    people = assign_person_ids(photos)
    return Dataset(
        kind="voc",
        source=_SOURCE,
        attributes=["person", "feet_in_view"],
        paths=[*paths, *non_person_paths],
        labels=np.stack([is_person, feet_labels == "1"], 1),
        people=people,
        splits=split_people(people),
        unknown=np.stack([np.zeros_like(is_person), feet_labels == ""], 1),
    )
