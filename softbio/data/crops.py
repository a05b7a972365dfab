"""Crops of the people in a directory of photos, as a data set without labels."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from softbio.data.dataset import Dataset
from softbio.data.delimited import read_columns
from softbio.data.files import check_missing, find_file
from softbio.data.splits import assign_person_ids
from softbio.detection.subjects import SearchOptions
from softbio.errors import PictureError
from softbio.files import write_atomically
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import MIN_SIDE, Pixels, read_image
from softbio.inference.cropping import detect_and_crop
from softbio.models.config import DataSource
from softbio.progress import log_message, show_progress

INDEX_FILE = "crop-index.csv"
LABEL_FILES = (INDEX_FILE,)

_MAX_CROP_SIDE = 320
_WEBP_QUALITY = 90


def write_crops(
    photos: Sequence[Path], root: Path, output_directory: Path, min_height: int, max_people: int
) -> tuple[int, int]:
    """Write each photo's ``max_people`` largest people as WebP files, and ``INDEX_FILE``.

    The index has each crop's file, its photo relative to ``root``, and the person's box as
    fractions of the photo. Returns the number of crops and the number of unreadable photos.
    """
    rows: list[list[object]] = []
    unreadable_count = 0
    output_directory.mkdir(parents=True, exist_ok=True)
    for photo in show_progress(photos, "Cropping", unit="photo"):
        try:
            pixels = read_image(photo)
        except PictureError as error:
            log_message(f"Error: {error} ({photo})")
            unreadable_count += 1
            continue
        (subjects,) = detect_and_crop([pixels], [], SearchOptions())
        tall_subjects = [cropped for cropped in subjects if cropped.body_height >= min_height]
        for cropped in tall_subjects[:max_people]:
            name = f"{len(rows):06d}.webp"
            _save_crop(output_directory / name, cropped.crops[None])
            fractions = np.round(np.divide(cropped.subject.box, pixels.shape[1::-1] * 2), 4)
            # "./" prevents a spreadsheet from interpreting the name as a formula.
            rows.append([name, f"./{photo.relative_to(root).as_posix()}", *fractions])
    with (
        write_atomically(output_directory / INDEX_FILE) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        csv.writer(stream).writerows([["file", "photo", *Box._fields], *rows])
    return len(rows), unreadable_count


def _save_crop(path: Path, crop: Pixels) -> None:
    scale = max(_MAX_CROP_SIDE / max(crop.shape[:2]), MIN_SIDE / min(crop.shape[:2]))
    Image.fromarray(resize_to_fit(crop, round(scale * max(crop.shape[:2])))).save(
        path, quality=_WEBP_QUALITY, method=1
    )


def read_index(
    files: Sequence[Path], allow_missing: bool
) -> tuple[list[Path], list[str], np.ndarray]:
    """Return the path, the photo and the N x 4 box of each crop that ``INDEX_FILE`` lists."""
    index_path = find_file(files, LABEL_FILES)
    columns = read_columns(index_path, "file", "photo", *Box._fields)
    paths = [index_path.parent / name for name in columns["file"]]
    existing_paths = set(files)
    check_missing([p.name for p in paths if p not in existing_paths], len(paths), allow_missing)
    rows = [row for row, path in enumerate(paths) if path in existing_paths]
    boxes = np.stack([columns[name] for name in Box._fields], 1).astype(float)
    return [paths[row] for row in rows], columns["photo"][rows].tolist(), boxes[rows]


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read the output of ``write_crops``. Every crop is for training, with a teacher's labels."""
    paths, photos, _ = read_index(files, allow_missing)
    name = find_file(files, LABEL_FILES).parent.name
    return Dataset(
        kind="crops",
        source=DataSource(name=name, credit="its photographers", terms="those of its photos"),
        attributes=[],
        paths=paths,
        labels=np.zeros((len(paths), 0), bool),
        people=assign_person_ids(photos),
        splits=np.full(len(paths), "train", "U10"),
    )
