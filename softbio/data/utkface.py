"""UTKFace's aligned faces, whose labels are in their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import AgeDataset
from softbio.data.files import describe_variant
from softbio.data.splits import assign_person_ids, split_people
from softbio.errors import DataError
from softbio.files import hash_file
from softbio.imaging.align import FaceFrame
from softbio.imaging.read import is_image_file
from softbio.models.config import DataSource
from softbio.progress import log_message

#: The landmarks are MTCNN's medians over 201 aligned faces.
FRAME = FaceFrame(
    width=200,
    height=200,
    landmarks=((50.1, 42.5), (139.7, 41.5), (95.1, 95.0), (54.3, 134.0), (133.8, 134.3)),
)

# Age, gender, group and time. A few real names lack the group.
_FILE_NAME_PATTERN = re.compile(r"(\d{1,3})_([01])_(?:([0-4])?_)?\d{14,}")
_GROUPS = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "Others", None: ""}
_MIN_FULL_SIZE = 22_000


def has_images(files: Sequence[Path]) -> bool:
    return any(_FILE_NAME_PATTERN.match(file.name) for file in files)


def read_dataset(files: Sequence[Path], _allow_missing: bool = False) -> AgeDataset:
    image_paths = [file for file in files if is_image_file(file)]
    match_by_path = {
        file: match for file in image_paths if (match := _FILE_NAME_PATTERN.match(file.name))
    }
    if unmatched_paths := [file for file in image_paths if file not in match_by_path]:
        log_message(
            f"Warning: {len(unmatched_paths):,} images are not named like "
            f"age_gender_group_time, such as {unmatched_paths[0].name}, and are skipped."
        )
    paths_by_digest = defaultdict(list)
    for file in sorted(match_by_path, key=lambda path: path.name):
        paths_by_digest[hash_file(file)].append(file)
    # Duplicates would leak between splits. If their labels conflict, all of them are dropped.
    paths = [
        duplicates[0]
        for duplicates in paths_by_digest.values()
        if len({match_by_path[path].group(1, 2) for path in duplicates}) == 1
    ]
    if not paths:
        raise DataError("No UTKFace image remains after removing duplicates. Download it again.")
    if len(paths) < len(match_by_path):
        log_message(
            f"Left out {len(match_by_path) - len(paths):,} images that have identical copies."
        )
    matches = [match_by_path[path] for path in paths]
    people = assign_person_ids([match[0] for match in matches])
    return AgeDataset(
        kind="utkface",
        source=DataSource(
            name="UTKFace",
            variant=describe_variant(paths, _MIN_FULL_SIZE),
            credit="Zhifei Zhang, Yang Song and Hairong Qi (2017)",
            terms="non-commercial research only",
        ),
        attributes=["Male"],
        paths=paths,
        labels=np.array([[match[2] == "0"] for match in matches]),
        people=people,
        splits=split_people(people),
        face_frame=FRAME,
        ages=np.array([float(match[1]) for match in matches]),
        groups={"UTKFace group": np.array([_GROUPS[match[3]] for match in matches])},
    )
