import csv
import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import CROP, PORTRAIT, STREET, TEST_IMAGES, build_command
from PIL import Image

import softbio
from softbio.imaging.text import load_font
from softbio.inference import batch
from softbio.reporting import batch_output


def test_error_prints_one_line_and_exits_with_1():
    process = subprocess.run(
        build_command("predict", CROP, "-m", "nope"), capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (1, "")
    (line,) = process.stderr.splitlines()
    assert "'nope'" in line
    assert "peta-resnet34" in line


def test_models_lists_valid_and_corrupt_models(cli, custom_model_directory):
    (custom_model_directory / "config.json").write_text("{")
    entries_by_name = {entry["name"]: entry for entry in json.loads(cli("models", "--json").out)}
    assert entries_by_name["peta-resnet34"]["attributes"] == 35
    assert entries_by_name["celeba-resnet18"]["subject"] == "face"
    assert "f1" not in entries_by_name["utkface-efficientnet-b3"]
    assert "damaged" in entries_by_name["mine"]["error"]


def test_version_output_and_models_table_width(cli):
    assert cli("--version").out == f"softbio {softbio.__version__}\n"
    assert max(map(len, cli("models").out.splitlines())) <= 130


def test_predict_output_matches_library(cli):
    row = json.loads(cli("predict", CROP, "--json", "--thresholds", "fpr@10").out)
    expected = softbio.load("people-resnet34", thresholds="fpr@10").predict(CROP).to_dict()
    assert row["results"]["people-resnet34"] == expected
    _, heading, _, *table = cli("predict", CROP, "--all").out.splitlines()
    assert heading == softbio.analyze(CROP)[0].description != ""
    assert any("Orange legwear" in line and "untested" in line for line in table)
    _, short_heading, _, _, _, *findings = cli("predict", CROP).out.strip().splitlines()
    results = softbio.analyze(CROP)[0].results.values()
    expected_labels = {
        prediction.label
        for result in results
        for prediction in result.attributes.values()
        if prediction.present and prediction.spec.shown_by_default
    }
    assert short_heading == heading
    assert {line.split("|")[1].split(" (near")[0].strip() for line in findings} == expected_labels
    (row,) = csv.DictReader(cli("predict", CROP, "--csv").out.splitlines())
    assert not any("Attractive" in column for column in row)
    assert (row["description"], row["untested"].split("; ")[0]) == (heading, "bottom_orange")


def test_predict_directory_continues_after_invalid_file(cli, tmp_path):
    for name, source in {
        "=1+1.PNG": CROP,
        "街.jpg": STREET,
        "cat.jpg": TEST_IMAGES / "chelsea.jpg",
    }.items():
        shutil.copy(source, tmp_path / name)
    (tmp_path / "bad.jpg").write_text("no")
    (tmp_path / "notes.txt").write_text("no")
    run = cli("predict", ".", "-m", "peta-resnet18", "--out", "people.csv")
    assert not run.ok
    assert "bad.jpg" in run.err
    with (tmp_path / "people.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["file"], row["person"], row["status"]) for row in rows] == [
        ("'=1+1.PNG", "1", "ok"),
        ("bad.jpg", "", "error"),
        ("cat.jpg", "", "nobody found"),
        *(("街.jpg", str(number), "ok") for number in range(1, 9)),
    ]
    assert rows[0]["peta-resnet18.hairLong.verdict"] == "yes"
    assert "--overwrite" in cli("predict", CROP, "--out", "people.csv").error


def test_overlay_paths_are_unique_for_equal_file_names(cli, tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        shutil.copy(CROP, tmp_path / directory / "same.png")
    assert cli("predict", "a", "b", "--framing", "crop", "--overlays", "out").ok
    assert len(list(tmp_path.glob("out/same-person1*/top_red-people-resnet18.jpg"))) == 2


def test_predict_releases_previous_results(cli, monkeypatch):
    live_counts, write = [], batch_output.RowWriter.write

    def count_live_results(self, row):
        gc.collect()
        live_counts.append(sum(type(instance) is softbio.Result for instance in gc.get_objects()))
        write(self, row)

    monkeypatch.setattr(batch_output.RowWriter, "write", count_live_results)
    assert cli("predict", *[CROP] * 4, "--framing", "crop", "--csv").ok
    assert live_counts == [live_counts[0]] * 4


def test_explain_saves_figure_without_metadata(cli, tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "SecretCamera"
    Image.open(CROP).save(tmp_path / "me.jpg", exif=exif)
    output = json.loads(cli("explain", "me.jpg", "-a", "long HAIR", "--json").out)
    assert (output["figure"], output["attribute"]) == ("me-long_hair.png", "long_hair")
    with Image.open(tmp_path / "me-long_hair.png") as figure:
        expected = softbio.figure(tmp_path / "me.jpg", "long_hair")
        assert np.array_equal(figure.convert("RGB"), expected.to_image())
        assert figure.info.keys() == {"dpi"}
    assert "--overwrite" in cli("explain", "me.jpg", "-a", "long_hair").error


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["--method", "occlusion"], {"method": "Occlusion"}),
        (["--for", "--no-difference"], {"against": False, "difference": False}),
        (["--against", "--raw"], {"against": True, "raw": True}),
    ],
)
def test_explain_options_match_library(cli, arguments, options):
    models = ["peta-resnet18", "peta-resnet34"]
    arguments = [*arguments, "--framing", "crop", *(f"-m{name}" for name in models)]
    assert cli("explain", CROP, "-a", "hat", *arguments, "-o", "a.png").ok
    expected = softbio.figure(softbio.analyze(CROP, models, framing="crop"), "hat", **options)
    with Image.open("a.png") as figure:
        assert np.array_equal(figure.convert("RGB"), expected.to_image())


@pytest.mark.parametrize(
    ("image", "label", "name"),
    [
        (CROP, "hat", "hat"),
        (PORTRAIT, "hat", "Wearing_Hat"),
        (PORTRAIT, "long hair", "long_hair"),
    ],
)
def test_explain_selects_matching_model_pair(cli, image, label, name):
    output = json.loads(cli("explain", image, "-a", label, "--json").out)
    assert (output["attribute"], len(output["results"])) == (name, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", CROP, "-a", "wings"], "Use one of: hat, helmet"),
        (["explain", PORTRAIT, "-a", "attractive"], "no attribute 'attractive'"),
        (["explain", CROP, "--person", 2], "no person 2"),
        (["explain", CROP, "-m", "celeba-resnet18"], "no face"),
        (["explain", PORTRAIT, "-a", "jeans"], "out of view"),
        (["explain", TEST_IMAGES / "coffee.jpg"], "Nobody"),
        (["predict", "."], "no image"),
        (["predict", CROP, "--json", "-o", "x.csv"], "does not match format JSONL"),
        (["explain", CROP, "-a", "hat", "-a", "bag", "-o", "x.gif"], "End it with"),
        (
            ["explain", CROP, "-a", "boots", "-m", "people-resnet18", "-m", "peta-resnet18"],
            "peta-resnet18 has no 'Boots'",
        ),
        (["predict", CROP, "--out", "x.xlsx"], ".csv or .jsonl"),
    ],
)
def test_invalid_arguments_are_rejected(cli, arguments, message):
    assert message in cli(*arguments).error


def test_age_appears_in_all_output_formats(cli, tmp_path):
    name = "utkface-efficientnet-b3"
    result = softbio.analyze(PORTRAIT, name)[0].results[name]
    assert result.age.summary in cli("predict", PORTRAIT).out
    assert json.loads(cli("predict", PORTRAIT, "--json").out)["results"][name] == result.to_dict()
    output = cli("predict", PORTRAIT, CROP, "-m", name, "--csv", "--overlays", "maps").out
    face, faceless = csv.DictReader(output.splitlines())
    assert float(face[f"{name}.age.high"]) == pytest.approx(result.age.high, abs=0.01)
    assert (faceless[f"{name}.age"], faceless[f"{name}.Male.verdict"]) == ("", "no face")
    assert (tmp_path / "maps" / "portrait-person1" / f"age-{name}.jpg").exists()
    assert result.age.summary in cli("explain", PORTRAIT, "-a", "age").out


def test_explain_covers_all_people_attributes_and_models(cli, tmp_path):
    models = ["people-resnet18", "peta-resnet18"]
    arguments = ["-a", "hat", "-a", "long hair", "--person", 1, "--person", 2, "--json"]
    run = cli("explain", STREET, *arguments, *(f"-m{name}" for name in models))
    output = list(map(json.loads, run.out.splitlines()))
    assert [
        (record["person"], record["attribute"], list(record["results"])) for record in output
    ] == [(person, name, models) for person in (1, 2) for name in ("hat", "long_hair")]
    assert len(list(tmp_path.glob("street-person?-*.png"))) == 4


def test_predict_reports_unreadable_files(cli, tmp_path, monkeypatch):
    for name in ("photos/locked", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    for name in (
        "photos/a.jpe",
        "photos/b.HIF",
        "photos/crash.png",
        "photos/notes.txt",
        "elsewhere/c.png",
    ):
        shutil.copy(CROP, tmp_path / name)
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    scandir, read = os.scandir, batch.read_image

    def list_with_permission_error(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    def read_with_failure(path):
        return 1 / 0 if path.stem == "crash" else read(path)

    monkeypatch.setattr(os, "scandir", list_with_permission_error)
    monkeypatch.setattr(batch, "read_image", read_with_failure)
    arguments = [
        "photos",
        "-m",
        "peta-resnet18",
        "--framing",
        "crop",
        "--csv",
        "--overlays",
        "photos/maps",
    ]
    first_run, second_run = cli("predict", *arguments), cli("predict", *arguments)
    for run in (first_run, second_run):
        assert [
            (Path(row["file"]).name, row["status"]) for row in csv.DictReader(run.out.splitlines())
        ] == [
            ("locked", "error"),
            ("a.jpe", "ok"),
            ("b.HIF", "ok"),
            ("crash.png", "error"),
            ("c.png", "ok"),
        ]
    assert "softbio): 1, such as photos/notes.txt" in first_run.err
    assert not first_run.ok


def test_predict_preserves_concurrently_written_output(cli, tmp_path, monkeypatch):
    def write_concurrently(photos, *_):
        (tmp_path / "out.csv").write_text("concurrent output")
        return [[] for _ in photos]

    monkeypatch.setattr(batch, "detect_and_crop", write_concurrently)
    assert "Another process" in cli("predict", CROP, "-m", "peta-resnet18", "-o", "out.csv").error
    assert (tmp_path / "out.csv").read_text() == "concurrent output"
    monkeypatch.setattr(batch, "detect_and_crop", None)
    assert cli(
        "predict", CROP, "-m", "peta-resnet18", "-o", "out.csv", "--resume", "--overwrite"
    ).ok
    assert "nobody found" in (tmp_path / "out.csv").read_text()


@pytest.mark.slow
def test_csv_is_utf8_regardless_of_terminal_encoding(tmp_path):
    arguments = build_command(
        "predict",
        shutil.copy(CROP, tmp_path / "写真.png"),
        "--csv",
        "--framing",
        "crop",
        "-mpeta-resnet18",
    )
    output = subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "写真.png" in output.decode("utf-8")


def test_font_has_non_ascii_glyphs():
    glyphs = {bytes(load_font(20).getmask(letter)) for letter in "üЖλ\U0010ffff"}
    assert len(glyphs) == 4


def test_predict_rejects_judgements_option(cli):
    run = cli("predict", CROP, "--judgements")
    assert not run.ok
    assert "No such option" in run.err + run.error
