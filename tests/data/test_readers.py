import json
import shutil

import numpy as np
import pytest
from helpers import write_toy_utkface
from PIL import Image

from softbio import DataError
from softbio.data import read_dataset

OFFICIAL = "3\nSmiling Male \n000001.jpg  1 -1\n000002.jpg -1 -1\n000003.jpg -1  1\n"
KAGGLE = "image_id,Smiling,Male\n000001.jpg,1,-1\n000002.jpg,-1,-1\n000003.jpg,-1,1\n"


def write_celeba(root, labels):
    is_kaggle = "000001.jpg " not in labels
    image_directory = root / "img_align_celeba" / ("img_align_celeba" if is_kaggle else "")
    for directory in (image_directory, root / "img_celeba", root / "masks"):
        directory.mkdir(parents=True)
        for image_id in (1, 2, 3):
            Image.new("RGB", (178, 218)).save(directory / f"{image_id:06d}.png")
    splits = "000003.jpg 2\n000001.jpg 0\n000002.jpg 1\n"
    if is_kaggle:
        splits = "image_id,partition\n" + splits.replace(" ", ",")
    suffix = "csv" if is_kaggle else "txt"
    (root / f"list_attr_celeba.{suffix}").write_bytes(labels.encode())
    (root / f"list_eval_partition.{suffix}").write_text(splits)
    return root


@pytest.mark.parametrize(
    "labels",
    [
        OFFICIAL,
        OFFICIAL.replace("\n", "\r\n"),
        KAGGLE,
        "\ufeff" + KAGGLE.replace(",", ";"),
        KAGGLE.replace(",", "\t").upper(),
        "My faces,,\n,,\n" + KAGGLE.replace("\n", "\n,,\n"),
        KAGGLE.replace("Male", '"Male"').replace("image_id", "Image Id").replace(",1", ",1.0"),
        "Smiling,Male,image_id\n1,-1,000001.jpg\n-1,-1,000002.jpg\n-1,1,000003.jpg\n",
    ],
)
def test_celeba_accepts_label_file_dialects(tmp_path, labels):
    dataset = read_dataset(write_celeba(tmp_path, labels))
    assert dataset.attributes == ["Smiling", "Male"]
    assert dataset.labels.tolist() == [[True, False], [False, False], [False, True]]
    assert dataset.splits.tolist() == ["train", "validation", "test"]
    assert {path.parent.name for path in dataset.paths} == {"img_align_celeba"}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (KAGGLE.replace("-1,1", "-1,maybe"), "line 4 has the value 'maybe'"),
        (KAGGLE.replace("-1,1", ",1"), "line 4 has the value ''"),
        (KAGGLE.replace("-1,1", "1"), "line 4 is not a file name and 2 values"),
        (OFFICIAL.replace("Male", "Male Young"), "does not name each attribute"),
        (KAGGLE + "000001.jpg,1,1\n", "line 5 contradicts"),
        (KAGGLE + "000004.jpg,1,1\n", "no line for image 000004"),
        (KAGGLE.partition("\n")[2], "does not name each attribute"),
        ("", "no line with an image"),
    ],
)
def test_invalid_celeba_raises_data_error(tmp_path, labels, message):
    with pytest.raises(DataError, match=message):
        read_dataset(write_celeba(tmp_path, labels))


def test_peta_excludes_train_people_from_validation(toy_data):
    dataset = read_dataset(toy_data)
    assert [len(dataset.get_split(name)) for name in ("train", "validation", "test")] == [
        170,
        70,
        80,
    ]
    assert dataset.get_unseen_mask("validation").all()
    assert np.flatnonzero(~dataset.get_unseen_mask("test")).tolist() == list(range(10))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "images" / "00007.png").unlink(), "1 of the 320 .* 00007"),
        (lambda root: (root / "PETA.mat").write_text("not MATLAB's"), "not PETA's label file"),
        (lambda root: (root / "PETA.mat").unlink(), "neither PETA.mat"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_invalid_peta_raises_data_error(toy_data, tmp_path, corrupt, message):
    root = shutil.copytree(toy_data, tmp_path / "peta")
    corrupt(root)
    with pytest.raises(DataError, match=message):
        read_dataset(root)


def test_utkface_parses_names_and_drops_duplicates(tmp_path):
    write_toy_utkface(tmp_path, 10)
    names = ["39_1_20170116174525125.jpg.chip.png", "24_0_1_20170116220224657 .jpg.chip.png"]
    names += ["55_0_0_20170116232725357jpg.chip.png"]
    for red_value, name in enumerate(names):
        Image.new("RGB", (20, 20), (red_value, 0, 0)).save(tmp_path / name)
    shutil.copy(tmp_path / names[1], tmp_path / "24_0_1_20170116220224999.png")
    shutil.copy(tmp_path / names[2], tmp_path / "20_1_0_20170116232725999.png")
    dataset = read_dataset(tmp_path)
    columns = dataset.ages, dataset.labels[:, 0], dataset.groups["UTKFace group"]
    rows = {path.name: row for path, *row in zip(dataset.paths, *columns, strict=True)}
    assert len(rows) == 12
    assert [rows.get(name) for name in names] == [[39, False, ""], [24, True, "Black"], None]


def test_original_peta_matches_benchmark_labels(real_data):
    with pytest.raises(DataError, match=r"8,6\d\d of the 8,70\d labelled people.*--allow-missing"):
        read_dataset(real_data / "peta-original")
    dataset = read_dataset(real_data / "peta-original", allow_missing=True)
    benchmark = read_dataset(real_data / "peta")
    assert (len(dataset), set(dataset.attributes)) == (80, set(benchmark.attributes))
    assert dataset.get_unseen_mask("test").all()
    assert dataset.select_attributes(["footwearSneaker"]).labels.any()
    label_rows = {row.tobytes() for row in benchmark.labels}
    assert all(
        row.tobytes() in label_rows
        for row in dataset.select_attributes(benchmark.attributes).labels
    )


def test_evaluate_rejects_mismatched_split(cli, real_data):
    arguments = ["--data", real_data / "peta-original", "--allow-missing"]
    assert "another split" in cli("evaluate", "peta-resnet18", *arguments).error


def test_pa100k_trains_on_partial_download(cli, real_data):
    arguments = ["train", "--data", real_data / "pa100k", "--epochs", 1, "--json"]
    assert "99,000 of the 100,000" in cli(*arguments).error
    overrides = ["--set", "preprocessing={height=96,width=48}", "--set", "batch_size=16"]
    report = json.loads(cli(*arguments, *overrides, "--allow-missing").out)
    assert "not the benchmark's split" in report["data"]
    assert (report["all"]["pictures"], len(report["all"]["attributes"])) == (200, 26)
    assert report["all"]["auc"] > 0.8
