"""The crop command, and the data sets that are read from its output."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import STREET, TEST_IMAGES
from PIL import Image

from softbio.data import read_dataset
from softbio.detection import detr
from softbio.imaging.read import read_image


def test_crop_writes_people_and_reports_unreadable_files(cli, tmp_path):
    (tmp_path / "photos" / "day 1").mkdir(parents=True)
    shutil.copy(STREET, tmp_path / "photos" / "day 1")
    shutil.copy(TEST_IMAGES / "coffee.jpg", tmp_path / "photos")
    (tmp_path / "photos" / "broken.jpg").write_text("no image")
    run = cli("crop", "photos", "--out", "crops", "--max-people", 3, "--min-height", 32)
    assert not run.ok
    assert "broken.jpg" in run.err
    index = pd.read_csv(tmp_path / "crops" / "crop-index.csv")
    assert index.photo.tolist() == ["./day 1/street.jpg"] * 3
    pixels = read_image(STREET)
    expected_boxes = [
        detection.box
        for detection in detr.detect_objects(pixels)
        if detection.is_person and detection.is_confident
    ]
    height, width = pixels.shape[:2]
    for corners in index[["x0", "y0", "x1", "y1"]].to_numpy() * ((width, height) * 2):
        box = detr.Box.clip(corners.tolist(), width, height)
        assert max(map(box.compute_iou, expected_boxes)) > 0.6
    dataset = read_dataset(tmp_path / "crops")
    assert (len(dataset), dataset.attributes, set(dataset.splits)) == (3, [], {"train"})
    assert "not an empty directory" in cli("crop", "photos", "--out", "crops").error


def test_crop_index_accepts_photo_paths_with_many_spaces(tmp_path):
    rows = []
    for index in range(20):
        Image.new("RGB", (16, 16)).save(tmp_path / f"{index}.png")
        photo = f"./Trip to Rome/WhatsApp Image 2026-05-01 at 10.30.00 ({index}).jpg"
        rows.append(f"{index}.png,{photo},0,0,1,1")
    (tmp_path / "crop-index.csv").write_text("\n".join(["file,photo,x0,y0,x1,y1", *rows]))
    assert len(set(read_dataset(tmp_path).people)) == 20


@pytest.fixture
def fashionpedia(tmp_path):
    """800 labelled photos and an unlabelled one. The outfit is on the second of two people."""
    rows, lines = [], []
    image = Image.new("RGB", (16, 16))
    for photo_index in range(801):
        for left in (0, 0.5):
            rows.append((f"{len(rows)}.png", f"./{photo_index}.jpg", left, 0, left + 0.5, 1))
            image.save(tmp_path / rows[-1][0])
        box = {"topX": 0.6, "topY": 0.2, "bottomX": 0.9, "bottomY": 0.9}
        labels = [{"label": "dress" if photo_index % 2 else "coat", **box}]
        lines.append(json.dumps({"image_url": f"test/{photo_index}.jpg", "label": labels}))
    columns = ["file", "photo", "x0", "y0", "x1", "y1"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "crop-index.csv", index=False)
    (tmp_path / "validation.jsonl").write_text("\n".join(lines[:800]))
    return read_dataset(tmp_path)


def test_fashionpedia_assigns_labels_to_overlapping_crop(fashionpedia):
    test = fashionpedia.get_split("test")
    assert [int(path.stem) for path in test.paths] == list(range(1, 800, 2))
    assert np.array_equal(test.select_attributes(["dress"]).labels[:, 0], np.arange(400) % 2 == 1)


def test_fashionpedia_excludes_held_out_photos_from_train(fashionpedia):
    train = fashionpedia.get_split("train")
    assert min(int(path.stem) for path in train.paths) == 2 * 700
    assert (len(train), train.label_mask.all(1).sum()) == (202, 100)
