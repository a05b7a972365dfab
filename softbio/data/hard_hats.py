"""Hard Hat Workers: crops of its photos, which have boxes of helmets and of bare heads."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np

from softbio.data.crops import read_index
from softbio.data.dataset import Dataset
from softbio.data.files import convert_parse_errors
from softbio.data.splits import assign_person_ids, split_people
from softbio.models.config import DataSource

LABEL_FILES = ("hard_hat_workers0.xml",)

_SOURCE = DataSource(
    name="Hard Hat Workers",
    variant="cropped",
    credit="its labellers, as published on Kaggle by andrewmvd",
    terms="web photos, each with its own",
)
# A head belongs to a person if its centre is within this top fraction of the person's box.
_HEAD_FRACTION = 0.35


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read the output of ``softbio crop`` and each photo's Pascal VOC file, split by photo.

    A crop is dropped if it contains no labelled head, or heads of both classes.
    """
    paths, photos, person_boxes = read_index(files, allow_missing)
    annotation_paths = {file.stem: file for file in files if file.suffix == ".xml"}
    labels = {}
    for row, (photo, (x0, y0, x1, y1)) in enumerate(zip(photos, person_boxes, strict=True)):
        if annotation_path := annotation_paths.get(PurePosixPath(photo).stem):
            classes = {
                name
                for name, x, y in _read_head_centres(annotation_path)
                if x0 <= x <= x1 and y0 <= y <= y0 + _HEAD_FRACTION * (y1 - y0)
            }
            if len(classes) == 1:
                labels[row] = "helmet" in classes
    people = assign_person_ids([photos[row] for row in labels])
    return Dataset(
        kind="hard-hats",
        source=_SOURCE,
        attributes=["helmet"],
        paths=[paths[row] for row in labels],
        labels=np.array(list(labels.values()), bool)[:, None],
        people=people,
        splits=split_people(people),
    )


def _read_head_centres(path: Path) -> list[tuple[str, float, float]]:
    """Return the class of each helmet or bare head, and its centre as fractions of the photo."""

    def compute_mean(element: ElementTree.Element, *keys: str) -> float:
        return sum(float(element.findtext(f".//{key}", "")) for key in keys) / len(keys)

    error_types = ElementTree.ParseError, ValueError, ZeroDivisionError
    with convert_parse_errors(path, "a Pascal VOC file", "Replace it.", *error_types):
        root = ElementTree.parse(path).getroot()
        return [
            (
                name,
                compute_mean(element, "xmin", "xmax") / compute_mean(root, "width"),
                compute_mean(element, "ymin", "ymax") / compute_mean(root, "height"),
            )
            for element in root.iter("object")
            if (name := element.findtext("name", "")) in ("helmet", "head")
        ]
