"""Images with person masks: CelebA's faces and Penn-Fudan's street scenes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import find_objects

from softbio.data import celeba
from softbio.data.dataset import Dataset, PersonMask
from softbio.data.files import convert_parse_errors, find_images
from softbio.data.splits import assign_person_ids, split_people
from softbio.errors import DataError
from softbio.imaging.boxes import Box, with_margin
from softbio.imaging.read import MIN_SIDE, Pixels, is_image_file, read_image
from softbio.models.config import DataSource

SOURCE_GROUP = "Source"

_CREDITS = {
    "CelebA": f"{celeba.CREDIT}, with model-labelled masks",
    "Penn-Fudan": "Liming Wang, Jianbo Shi, Gang Song and I-fan Shen (2007)",
}

#: An image path, its person mask, its split and its source.
type Row = tuple[Path, PersonMask, str, str]


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    rows = [*_iter_face_rows(files, allow_missing), *_iter_street_rows(files, allow_missing)]
    if not rows:
        raise DataError(
            "Found neither CelebA's masks directory nor Penn-Fudan's PedMasks. "
            "Set --data to a directory that contains one or both datasets."
        )
    paths, person_masks, splits, sources = (list(column) for column in zip(*rows, strict=True))
    names = [name for name in _CREDITS if any(source.startswith(name) for source in sources)]
    return Dataset(
        kind="person",
        source=DataSource(
            name=" and ".join(names),
            variant="WebP copy" if paths[0].suffix == ".webp" else "",
            credit="; ".join(f"{name} by {_CREDITS[name]}" for name in names),
            terms="non-commercial research only",
        ),
        attributes=[],
        paths=paths,
        labels=np.zeros((len(paths), 0), bool),
        people=assign_person_ids([path.stem for path in paths]),
        splits=np.array(splits),
        groups={SOURCE_GROUP: np.array(sources)},
        outlines=person_masks,
    )


def read_image_and_mask(dataset: Dataset, row: int) -> tuple[Pixels, np.ndarray]:
    """Return the pixels and the boolean person mask of ``row``, cropped to its region."""
    path, region = (dataset.outlines or [])[row]
    pixels, mask = read_image(dataset.paths[row]), _read_mask(path) > 0
    if mask.shape != pixels.shape[:2]:
        raise DataError(
            f"Mask {path} has shape {mask.shape}, but image {dataset.paths[row]} has "
            f"{pixels.shape[:2]}. Resize one to match."
        )
    x0, y0, x1, y1 = region or (0, 0, *mask.shape[::-1])
    return pixels[y0:y1, x0:x1], mask[y0:y1, x0:x1]


def _read_mask(path: Path) -> np.ndarray:
    with (
        convert_parse_errors(path, "a mask", "Download it again.", OSError),
        Image.open(path) as image,
    ):
        return np.asarray(image if image.mode == "P" else image.convert("L"))


def _find_mask_image_pairs(
    files: Sequence[Path], directory_name: str, allow_missing: bool
) -> list[tuple[Path, Path]]:
    masks = [
        file for file in files if file.parent.name.lower() == directory_name and is_image_file(file)
    ]
    if not masks:
        return []
    mask_directory, root = masks[0].parent, masks[0].parent.parent
    candidates = [
        file for file in files if file.parent != mask_directory and file.is_relative_to(root)
    ]
    stems = [mask.stem.removesuffix("_mask") for mask in masks]
    paths, rows = find_images(candidates, stems, allow_missing)
    return [(masks[row], path) for row, path in zip(rows, paths, strict=True)]


def _iter_face_rows(files: Sequence[Path], allow_missing: bool) -> Iterator[Row]:
    if pairs := _find_mask_image_pairs(files, "masks", allow_missing):
        splits = celeba.read_splits(files, [path.stem for _, path in pairs])
        for (mask, path), split in zip(pairs, splits, strict=True):
            yield path, PersonMask(mask), split, "CelebA faces"


def _iter_street_rows(files: Sequence[Path], allow_missing: bool) -> Iterator[Row]:
    """Yield each scene, and a crop around each of its people, all in the scene's split."""
    if not (pairs := _find_mask_image_pairs(files, "pedmasks", allow_missing)):
        return
    splits = split_people(assign_person_ids([path.stem for _, path in pairs]))
    for (mask, path), split in zip(pairs, splits, strict=True):
        yield path, PersonMask(mask), split, "Penn-Fudan scenes"
        instance_mask = _read_mask(mask)
        for rows, columns in filter(None, find_objects(instance_mask)):
            box = Box(columns.start, rows.start, columns.stop, rows.stop)
            region = with_margin(box, instance_mask.shape[1], instance_mask.shape[0], MIN_SIDE)
            yield path, PersonMask(mask, region), split, "Penn-Fudan people"
