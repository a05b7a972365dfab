"""The cache key of checkpoints, study runs, decoded images and the teacher's labels."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from softbio.data import read_dataset
from softbio.data.dataset import PersonMask
from softbio.data.garments import GarmentBoxes, GarmentMask
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import Preprocessing
from softbio.training.image_cache import load_canvases


@pytest.fixture
def dataset(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    for index in range(10):
        Image.new("RGB", (20, 40), (index, 0, 0)).save(directory / f"{index}.bmp")
    rows = "".join(f"{index}.bmp,{index % 2}\n" for index in range(10))
    (directory / "labels.csv").write_text(f"file,hat\n{rows}")
    return read_dataset(directory / "labels.csv")


def replace_content(path):
    """Change an image, and keep its name, size and modification time."""
    before = path.stat()
    Image.new("RGB", (20, 40), (200, 0, 0)).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_fingerprint_depends_on_content_and_not_on_location(dataset, tmp_path):
    expected = dataset.compute_fingerprint()
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert read_dataset(moved / "labels.csv").compute_fingerprint() == expected
    replace_content(dataset.paths[-1])
    assert dataset.compute_fingerprint() != expected


def test_fingerprint_covers_masks_boxes_and_landmarks(dataset, tmp_path):
    mask = tmp_path / "mask.bmp"
    Image.new("RGB", (20, 40)).save(mask)
    with_masks = [
        replace(dataset, outlines=[PersonMask(mask)] * 10),
        replace(dataset, outlines=[PersonMask(mask, Box(0, 0, 5, 5))] * 10),
        replace(dataset, garments=[GarmentMask(mask, ["hat"])] * 10),
        replace(dataset, garments=[GarmentMask(mask, ["bag"])] * 10),
    ]
    variants = [
        dataset,
        replace(dataset, garments=[GarmentBoxes([("hat", Box(0, 0, 5, 5))])] * 10),
        replace(dataset, garments=[GarmentBoxes([("hat", Box(0, 0, 5, 6))])] * 10),
        replace(dataset, landmarks=np.zeros((10, 5, 2))),
        replace(dataset, labels=~dataset.labels),
        replace(dataset, splits=dataset.splits[::-1]),
    ]
    fingerprints = {variant.compute_fingerprint() for variant in variants + with_masks}
    replace_content(mask)
    fingerprints |= {variant.compute_fingerprint() for variant in with_masks}
    assert len(fingerprints) == len(variants) + 2 * len(with_masks)


def test_image_cache_preserves_order_and_invalidates_on_change(dataset, tmp_path):
    def decode_red_values():
        preprocessing = Preprocessing(height=40, width=32, fit="stretch")
        return load_canvases(dataset, preprocessing, tmp_path)[:, 0, 0, 0].tolist()

    assert decode_red_values() == decode_red_values() == list(range(10))
    assert len(list(tmp_path.glob("*.npy"))) == 1
    replace_content(dataset.paths[0])
    assert decode_red_values() == [200, *range(1, 10)]
