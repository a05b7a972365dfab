"""Labels that name a side of the body or the image."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import softbio
from softbio.data import read_dataset
from softbio.training.label_checks import disable_flip_for_sides
from softbio.training.recipe_file import read_recipe


def test_model_learns_left_right_label(cli, toy_recipe, tmp_path):
    rng, rows = np.random.default_rng(0), ["file,bag_on_left"]
    for index in range(200):
        pixels = rng.integers(60, 120, (64, 32, 3), np.uint8)
        # A network that pools its features tells sides apart only by their order: red, then blue.
        pixels[:, :16, index % 2 * 2] = pixels[:, 16:, 2 - index % 2 * 2] = 255
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{index % 2}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    arguments = ["--recipe", toy_recipe, "--set", "augmentation={}", "--out", "sided"]
    assert cli("train", "--data", "labels.csv", *arguments).ok
    assert softbio.load("sided").report.all["f1"].auc > 0.95


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": ["facingRight"]}, False),
        ({"attributes": ["Left-hand"]}, False),
        ({"categories": {"pose": np.array(["front", "left"])}}, False),
        ({"attributes": ["upright", "bright"]}, True),
    ],
)
def test_only_left_right_labels_disable_flip(toy_faces, toy_recipe, fields, expected):
    dataset = replace(read_dataset(toy_faces), **fields)
    assert disable_flip_for_sides(read_recipe(toy_recipe), dataset).augmentation.flip == expected
