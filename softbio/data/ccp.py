"""Clothing Co-Parsing (CCP): street fashion photos, with garment tags and some pixel masks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.delimited import read_columns, read_lines
from softbio.data.files import find_file, find_images
from softbio.data.garments import GarmentMask
from softbio.data.splits import assign_person_ids
from softbio.models.config import DataSource

LABEL_FILES = ("classes.txt",)

_SOURCE = DataSource(
    name="CCP",
    variant="subset, cropped",
    credit="Wei Yang, Ping Luo and Liang Lin (2014)",
    terms="Apache 2.0",
)


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read ``labels.csv``, and the masks in ``garments`` with their ``classes.txt``."""
    classes = [cells[0] for _, cells in read_lines(find_file(files, LABEL_FILES))[0]]
    tags = classes[1:]  # The first is the background.
    columns = read_columns(find_file(files, ["labels.csv"]), "file", "split", *tags)
    mask_paths = {file.stem: file for file in files if file.parent.name == "garments"}
    image_paths = [file for file in files if file.parent.name != "garments"]
    paths, rows = find_images(
        image_paths, [Path(name).stem for name in columns["file"]], allow_missing
    )
    return Dataset(
        kind="ccp",
        source=_SOURCE,
        attributes=tags,
        paths=paths,
        labels=np.stack([columns[tag][rows] == "1" for tag in tags], 1),
        people=assign_person_ids([path.stem for path in paths]),
        splits=columns["split"][rows],
        garments=[
            GarmentMask(mask_paths[path.stem], classes) if path.stem in mask_paths else None
            for path in paths
        ],
    )
