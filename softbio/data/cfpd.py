"""Colorful Fashion Parsing Data (CFPD): full-body images, with boxes of ten garments."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.data.delimited import read_columns
from softbio.data.files import find_file, find_images
from softbio.data.garments import GarmentBoxes
from softbio.data.splits import assign_person_ids
from softbio.imaging.boxes import Box
from softbio.models.config import DataSource

LABEL_FILES = ("boxes.csv",)

_SOURCE = DataSource(
    name="CFPD",
    variant="boxes, cropped",
    credit="Si Liu and colleagues (2013)",
    terms="research only",
)


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read ``boxes.csv``. Every image is in the train split.

    People recur without ids, and the framing leaks the hat label, so a held-out split would be
    biased.
    """
    columns = read_columns(find_file(files, LABEL_FILES), "file", "item", *Box._fields)
    boxes = defaultdict(list)
    for file, item, *corners in zip(*columns.values(), strict=True):
        boxes[Path(file).stem].append((str(item), Box(*map(int, corners))))
    paths, _ = find_images(files, list(boxes), allow_missing)
    items = sorted(map(str, set(columns["item"])))
    return Dataset(
        kind="cfpd",
        source=_SOURCE,
        attributes=items,
        paths=paths,
        labels=np.array([[item in dict(boxes[path.stem]) for item in items] for path in paths]),
        people=assign_person_ids([path.stem for path in paths]),
        splits=np.full(len(paths), "train", "U10"),
        garments=[GarmentBoxes(boxes[path.stem]) for path in paths],
    )
