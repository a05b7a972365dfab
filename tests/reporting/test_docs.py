import inspect
import re

import numpy as np
import pytest
from gradio_client import Client
from helpers import CROP, ROOT, build_command, serve_app
from PIL import Image

import softbio
from softbio.models.catalog import AGE_MODEL, CELEBA, PETA, SHIPPED_MODELS
from softbio.reporting.card import render_model_card
from softbio.reporting.evidence.findings import Evidence
from softbio.reporting.evidence.photos import GARMENT_AUC, PEAK_ON_GARMENT
from softbio.reporting.markdown import format_percent, format_years


def read_document(name):
    return re.sub(" +", " ", (ROOT / name).read_text("utf-8"))


def test_python_doc_examples_run(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(
        "\n".join(
            re.findall(
                r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL
            )
        ),
        {},
    )
    description, hair, person, smiling, age = capsys.readouterr().out.splitlines()
    result = softbio.load("people-resnet34").predict(CROP)
    assert description == result.description
    assert description.startswith("Red")
    assert hair.startswith("Long hair")
    assert float(hair.split()[2]) == pytest.approx(
        result.attributes["long_hair"].probability, abs=1e-4
    )
    assert re.fullmatch(r"Box\(.*\) Orange.* out of view", person)
    assert float(smiling) > 0.5
    assert re.search(r"Age\(years=[2-5]\d\.", age)


@pytest.mark.parametrize("name", [name for name in softbio.__all__ if "Error" not in name])
def test_public_api_docstrings_have_examples(name):
    exported = getattr(softbio, name)
    sections = ["Example::"]
    if inspect.isfunction(exported):
        sections += ["Args:", "Returns:", "Raises:"]
    assert all(section in exported.__doc__ for section in sections)


def test_readme_matches_photo_study_metrics():
    metrics = Evidence.from_directory().photos.metrics
    for metric in (GARMENT_AUC, PEAK_ON_GARMENT):
        row = " | ".join(
            format_percent(measurement.estimate.value) for measurement in metrics[metric].values()
        )
        assert f"| {row} |" in read_document("README.md")


def test_readme_matches_replication_metrics():
    record = Evidence.from_directory().long_replication
    report = record.networks["resnet50.tv_in1k"]
    for scores in (report.all[record.rule], report.unseen[record.rule]):
        assert (
            f"{format_percent(scores.mean_accuracy)} / {format_percent(scores.f1)}"
            in read_document("README.md")
        )


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_published_metrics_match_stored_reports(name):
    model, readme = softbio.load(name), read_document("README.md")
    card = (ROOT / "weights" / name / "README.md").read_text("utf-8")
    assert card == render_model_card(name, model.config, model.report)
    if name in PETA.models:
        for scores in (model.report.all[model.rule], model.report.unseen[model.rule]):
            assert f"{format_percent(scores.mean_accuracy)} / {format_percent(scores.f1)}" in readme
    if name in CELEBA.models:
        scores = model.report.all[model.rule]
        assert (
            f"| {format_percent(scores.plain_accuracy)} / {format_percent(scores.mean_accuracy)} |"
            in readme
        )
    if name == AGE_MODEL:
        for scores in (model.report.by_distance[distance] for distance in ("4 m", "10 m")):
            assert (
                f"| {format_percent(scores.gender.accuracy)} | {format_years(scores.mae)} |"
                in readme
            )


def test_results_page_matches_study_report_output(cli):
    assert cli("study", "report").out == (ROOT / "docs/results.md").read_text("utf-8")


@pytest.mark.slow
def test_custom_data_tutorial_runs(cli, tmp_path):
    """Extend the tutorial's CSV table with synthetic rows, and run its commands verbatim."""
    text = (ROOT / "docs/own-data.md").read_text("utf-8")
    header, *rows = re.findall(r"```csv\n(.*?)```", text, re.DOTALL)[0].splitlines()
    rng = np.random.default_rng(0)
    for number in range(len(rows) + 1, 81):
        helmet, vest = rng.choice(["yes", "no"], 2)
        rows.append(f"crops/{number:04d}.png,{helmet},{vest if number % 9 else ''},p{number // 2}")
    (tmp_path / "crops").mkdir()
    for name, helmet, vest, _ in (row.split(",") for row in rows):
        pixels = rng.integers(60, 120, (64, 28, 3), np.uint8)
        pixels[:12, :, 0] += np.uint8(130 * (helmet == "yes"))
        pixels[16:34, :, 1] += np.uint8(130 * (vest == "yes"))
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
    *commands, app = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)[0].splitlines()
    results = [cli(*line.split()[1:]) for line in commands]
    assert all(result.ok for result in results), results
    assert "Helmet, my-labels-resnet18: yes" in results[-1].out
    assert softbio.load("my-labels-resnet18").report.unseen["f1"].auc > 0.95
    with serve_app(tmp_path, build_command(*app.split()[1:])) as address:
        components = Client(address, verbose=False).config["components"]
    (dropdown,) = (
        component["props"]
        for component in components
        if component["props"].get("label") == "First body network"
    )
    assert ["my-labels-resnet18"] * 2 in dropdown["choices"]


def test_doc_links_resolve():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
                slugs = [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in headings
                ]
                assert anchor in slugs, (page, target, anchor)
