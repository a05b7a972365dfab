"""Model directories of earlier formats, and what the newest one records."""

import json
import shutil
from pathlib import Path

import pytest

import softbio
from softbio.models.config import FORMAT_VERSION
from softbio.models.model_io import read_config, read_report, serialize_config
from softbio.reporting.card import render_model_card

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def copy_format(tmp_path):
    """Copy a stored directory, with overrides in its recipe."""

    def copy_directory(name, **overrides):
        directory = shutil.copytree(FORMATS / name, tmp_path / name)
        fields = json.loads((directory / "config.json").read_text())
        fields["recipe"] |= overrides
        (directory / "config.json").write_text(json.dumps(fields))
        return directory

    return copy_directory


@pytest.mark.parametrize("name", [path.parent.name for path in FORMATS.glob("*/config.json")])
def test_every_format_migrates_without_losing_a_field(copy_format, name):
    directory = copy_format(name)
    stored = json.loads((directory / "config.json").read_text())
    migrated = json.loads(serialize_config(config := read_config(directory)))
    assert migrated["format_version"] == FORMAT_VERSION == 4
    for source in stored["recipe"].get("sources", ()):
        del source["regions"]
    for entry in stored["recipe"].get("teacher", {}).values():
        del entry["region"]
    for spec in stored.get("specs", {}).values():
        spec.setdefault("shown_by_default", True)
    if stored["data"]["credit"] == "its owner":
        stored["data"]["is_custom"] = True
    for key in stored.keys() & {"recipe", "data", "seen", "specs", "calibration", "parents"}:
        assert migrated[key] == stored[key]
    (directory / "config.json").write_text(json.dumps(migrated))
    assert read_config(directory) == config


@pytest.mark.parametrize(
    ("name", "origin"),
    [("1", "public"), ("2-age", "custom"), ("3-imported", "imported"), ("4", "custom")],
)
def test_every_format_has_an_origin(name, origin):
    assert read_config(FORMATS / name).origin == origin


def test_format_4_origin_is_independent_of_credit(copy_format):
    path = copy_format("4") / "config.json"
    path.write_text(path.read_text().replace("its owner", "Ana"))
    config = read_config(path.parent)
    assert (config.origin, config.data.is_custom) == ("custom", True)


def test_format_4_records_its_parents_and_their_images():
    model = softbio.load(FORMATS / "4")
    assert [(parent.name, parent.data.name) for parent in model.config.parents] == [
        ("parent", "second.csv"),
        ("grandparent", "first.csv"),
    ]
    assert len(model.config.seen["train"].split()) == 3 * 28
    assert model.report.all["f1"].average == "macro"


@pytest.mark.parametrize("start_from", ["/home/ana/base", "C:\\Users\\ana\\base"])
def test_absolute_paths_of_format_3_are_not_deployed(cli, copy_format, tmp_path, start_from):
    sources = [{"path": "/home/ana/a.csv", "assistant": "/home/ana/helper"}, {"path": "data/b"}]
    stages = {"background_blur": "/home/ana/segmenter"}
    directory = copy_format("3-age", start_from=start_from, sources=sources, stages=stages)
    recipe = read_config(directory).recipe
    assert (recipe["start_from"], recipe["stages"]) == ("base", {"background_blur": "segmenter"})
    assert recipe["sources"] == [{"path": "a.csv", "assistant": "helper"}, {"path": "data/b"}]
    assert cli("deploy", "lab/demo", "-m", directory, "--dry-run", "space").ok
    deployed = tmp_path / "space/models/3-age"
    assert json.loads((deployed / "config.json").read_text())["recipe"] == recipe
    assert softbio.load(deployed).config == read_config(directory)


@pytest.mark.parametrize("start_from", ["people", "/opt/softbio/weights/people-resnet18"])
def test_format_3_migration_restores_shipped_parent(copy_format, start_from):
    architecture = {"backbone": "resnet18.tv_in1k"}
    directory = copy_format("3", start_from=start_from, pretrained=True, architecture=architecture)
    config = read_config(directory)
    card = render_model_card("mine", config, read_report(directory, config))
    assert "- `people-resnet18`, which learned from PETA" in card


def test_stored_custom_data_scores_are_macro_averaged(copy_format):
    directory = copy_format("1")
    fields = json.loads((directory / "config.json").read_text())
    fields["data"] |= {"name": "labels.csv", "credit": "its owner"}
    (directory / "config.json").write_text(json.dumps(fields))
    report = json.loads((directory / "metrics.json").read_text()) | {"data": "labels.csv"}
    (directory / "metrics.json").write_text(json.dumps(report))
    expected = [scores["f1"] for scores in report["all"]["f1"]["attributes"].values()]
    actual = softbio.load(directory).report.all["f1"].f1
    assert actual == pytest.approx(sum(expected) / len(expected))
