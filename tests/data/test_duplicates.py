"""Byte-identical images under different names."""

import shutil

import numpy as np
import pytest
from PIL import Image

from softbio.data import read_dataset, read_sources
from softbio.data.sources import Source


@pytest.fixture
def write_labels(tmp_path):
    """Write a CSV file of rows ``(colour, *cells)``. Rows of one colour are identical images."""

    def write_csv(header, rows, name="labels"):
        lines = [f"file,hat{header}"]
        for index, (colour, *cells) in enumerate(rows):
            Image.new("RGB", (20, 40), (colour, 0, 0)).save(tmp_path / f"{name}{index}.png")
            lines.append(",".join([f"{name}{index}.png", str(colour % 2), *cells]))
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
        return tmp_path / f"{name}.csv"

    return write_csv


def count_leaked_images(dataset):
    contents = [path.read_bytes() for path in dataset.paths]
    return len(set(zip(contents, dataset.splits, strict=True))) - len(set(contents))


def test_duplicates_get_same_split(write_labels):
    dataset = read_dataset(write_labels("", [[index % 30] for index in range(90)]))
    assert count_leaked_images(dataset) == 0
    assert np.unique(dataset.splits, return_counts=True)[1].tolist() == [18, 63, 9]


def test_subjects_with_common_image_are_merged_transitively(write_labels):
    chain = [[0, "a"], [0, "b"], [1, "b"], [1, "c"], [2, "c"]]
    others = [[10 + index, f"p{index}"] for index in range(9)]
    dataset = read_dataset(write_labels(",subject", chain + others))
    assert (len(set(dataset.people[:5])), len(set(dataset.people))) == (1, 10)


def test_large_groups_are_not_biased_toward_test(write_labels):
    rows = [[index % 20] for index in range(160)] + [[index] for index in range(20, 100)]
    dataset = read_dataset(write_labels("", rows))
    assert (dataset.splits[:160] == "test").mean() < 0.4


def test_explicit_split_drops_later_duplicates(write_labels, capsys):
    rows = [[0, "test"], [0, "train"], [0, "validation"], [1, "validation"], [1, "test"]]
    dataset = read_dataset(write_labels(",split", [*rows, [2, "test"], [2, "test"]]))
    assert [path.stem[-1] for path in dataset.paths] == ["1", "3", "5", "6"]
    assert dataset.splits.tolist() == ["train", "validation", "test", "test"]
    assert "Left out 3 validation or test images" in capsys.readouterr().err


def test_duplicates_across_sources_get_same_split(write_labels, tmp_path):
    for name in ("first", "second"):
        write_labels("", [[index] for index in range(30)], name)
    dataset = read_sources(tmp_path, [Source(path="first.csv"), Source(path="second.csv")], ["hat"])
    assert count_leaked_images(dataset) == 0
    assert (dataset.splits == "train").sum() == 42


def test_duplicates_get_same_split_in_original_peta(tmp_path):
    directory = tmp_path / "VIPeR"
    directory.mkdir()
    for index in range(30):
        Image.new("RGB", (20, 40), (index, 0, 0)).save(directory / f"{index}_a.png")
    (directory / "Label.txt").write_text("".join(f"{k} upperBodyCasual\n" for k in range(30)))
    shutil.copytree(directory, tmp_path / "CUHK")
    dataset = read_dataset(tmp_path)
    assert (len(dataset), count_leaked_images(dataset)) == (60, 0)
