"""Fashionpedia: crops of its photos, some of which have boxes of 46 classes of apparel."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torchvision.ops import box_iou

from softbio.data.crops import read_index
from softbio.data.dataset import Dataset
from softbio.data.files import convert_parse_errors, find_file
from softbio.data.splits import assign_person_ids
from softbio.models.config import DataSource

LABEL_FILES = ("validation.jsonl",)

_SOURCE = DataSource(
    name="Fashionpedia",
    variant="2020 validation and test photos, cropped",
    credit="Menglin Jia and colleagues (2020)",
    terms="CC BY 4.0 for the labels, and each photo's own",
)
# The label file's first lines are the test split, the next the validation split, the rest train.
_TEST_COUNT = 400
_VALIDATION_COUNT = 300
_CORNER_KEYS = ("topX", "topY", "bottomX", "bottomY")


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read the output of ``softbio crop`` and ``validation.jsonl``.

    A photo's labels go to the crop that best overlaps its labelled boxes. Every other crop is
    unlabelled training data, unless its photo is in the validation or test split.
    """
    paths, photos, person_boxes = read_index(files, allow_missing)
    annotations = _read_annotations(find_file(files, LABEL_FILES))
    attributes = sorted({name for names, _ in annotations.values() for name in names})
    rows_by_photo = defaultdict(list)
    for row, photo in enumerate(photos):
        rows_by_photo[PurePosixPath(photo).stem].append(row)
    labels = np.zeros((len(paths), len(attributes)), bool)
    unknown = np.ones_like(labels)
    splits = np.full(len(paths), "train", "U10")
    for line_index, (stem, (names, outfit_box)) in enumerate(annotations.items()):
        if not (rows := rows_by_photo[stem]):
            continue
        overlaps = box_iou(torch.tensor(person_boxes[rows]), torch.tensor([outfit_box]).double())
        row = rows[int(overlaps.argmax())]
        labels[row], unknown[row] = np.isin(attributes, names), False
        if line_index < _TEST_COUNT + _VALIDATION_COUNT:
            splits[rows] = "test" if line_index < _TEST_COUNT else "validation"
    dataset = Dataset(
        kind="fashionpedia",
        source=_SOURCE,
        attributes=attributes,
        paths=paths,
        labels=labels,
        unknown=unknown,
        people=assign_person_ids(photos),
        splits=splits,
    )
    return dataset.select_rows(np.flatnonzero((splits == "train") | ~unknown.all(1)))


def _read_annotations(path: Path) -> dict[str, tuple[list[str], list[float]]]:
    """Return, by photo stem, the class names and the box around all of their boxes."""
    annotations = {}
    expected, hint = "a list of Fashionpedia's boxes", "docs/people.md has its layout."
    with convert_parse_errors(path, expected, hint, ValueError, LookupError, TypeError):
        for record in map(json.loads, path.read_text("utf-8").splitlines()):
            corners = np.array([[box[key] for key in _CORNER_KEYS] for box in record["label"]])
            annotations[PurePosixPath(record["image_url"]).stem] = (
                [box["label"] for box in record["label"]],
                [*corners[:, :2].min(0), *corners[:, 2:].max(0)],
            )
    return annotations
