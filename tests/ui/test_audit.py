"""Browser tests of the Audit tab and the Batch tab's person cards."""

import csv
import shutil
import sys
import zipfile

import pytest
from browsing import select_option, skip_measurements, upload_file, wait_until_idle
from helpers import ASSETS, CROP, STREET, serve_app
from playwright.sync_api import expect

import softbio

EXAMPLE_DIRECTORY = ASSETS / "audit"
UPLOAD_SELECTOR = "#audit-upload"


@pytest.fixture
def tab(open_url, server_url):
    """The Audit tab, while it runs the example. An upload cancels that job."""
    page = open_url(f"{server_url}/?tab=audit")
    expect(page.locator("#audit-tab :is(.job-status, .matrix):visible").first).to_be_visible()
    return page


def count_confusion_cells(predictions, threshold=0.5):
    predicted = predictions.probability >= threshold
    cells = (
        predictions.label & predicted,
        predictions.label & ~predicted,
        ~predictions.label & predicted,
        ~predictions.label & ~predicted,
    )
    return [str(mask.sum()) for mask in cells]


def test_example_audit_supports_threshold_download_and_compare(tab):
    predictions = softbio.evaluate("people-resnet34", EXAMPLE_DIRECTORY / "labels.csv").pictures
    expect(tab.locator("#audit-summary .sentence")).to_have_count(3)
    cells = tab.locator(".matrix").nth(1).locator(".cell b")
    select_option(tab, "Labelled attribute", "Jeans")
    expect(cells).to_have_text(count_confusion_cells(predictions.query("attribute == 'jeans'")))
    select_option(tab, "Labelled attribute", "Coat")
    expect(tab.locator("#audit-heading")).to_contain_text("Coat")
    number_box = tab.get_by_label("number input for Threshold of both")
    number_box.fill("")
    wait_until_idle(tab, "audit")
    number_box.press("9")
    wait_until_idle(tab, "audit")
    number_box.press("0")
    coats = predictions.query("attribute == 'coat'")
    expect(cells).to_have_text(count_confusion_cells(coats, 0.9))
    tab.locator('[data-pick="1-missed"]').click()
    missed = coats.query("label and probability < 0.9").sort_values("probability").file.tolist()
    expect(tab.locator("#audit-heading")).to_contain_text("missed by people-resnet34")
    expect(tab.locator(".case small")).to_have_text(missed)
    expect(tab.locator(".means img")).to_have_count(8)
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Download audit").click()
        tab.locator('[data-pick="0-found"]').click()
        tab.locator('[data-pick="1-missed"]').click()
    assert "Coat: missed by people-resnet34" in download.value.path().read_text()
    assert download.value.suggested_filename == "labels-audit.html"
    tab.locator(".case").first.click()
    expect(tab.locator("#overlays .overlays")).to_have_attribute("data-attribute", "coat")
    expect(tab.locator("#overlays .overlay.second")).to_be_visible()
    probability = coats.query("file == @missed[0]").probability.iloc[0]
    expect(tab.locator("#overlays .overlay.second .answer")).to_contain_text(f"{probability:.0%}")


def test_labels_resolve_only_to_uploaded_files(tab, tmp_path):
    name = "<img src=x onerror=alert(1)>.png"
    shutil.copy(CROP, tmp_path / name)
    lines = [
        "file,jeans,<u>cam,x0,y0,x1,y1",
        f"crops/{name},no,<i>a",
        f"{ASSETS / 'portrait.jpg'},no,b",
    ]
    (tmp_path / "mine.csv").write_text("\n".join([*lines, "street.jpg,yes,b,101,288,142,396"]))
    upload_file(tab, [tmp_path / name, STREET], UPLOAD_SELECTOR)
    expect(tab.locator("#audit-message")).to_contain_text("no CSV file")
    expect(tab.locator(".matrix")).to_have_count(0)
    upload_file(tab, tmp_path / "mine.csv", UPLOAD_SELECTOR)
    expect(tab.locator("#audit-message")).to_contain_text("1 labelled pictures are missing")
    expect(tab.locator("#audit-message")).to_contain_text("match no attribute: <u>cam")
    tab.locator('[data-pick="1-false-alarm"]').click()
    expect(tab.locator(".case small")).to_have_text([f"crops/{name}"])
    assert tab.locator("#audit-tab :is(u, img[src=x])").count() == 0


def test_gallery_corrects_labels_and_reviews_soft_ones(tab, tmp_path):
    images = [shutil.copy(CROP, tmp_path / f"{name}.png") for name in "abc"]
    (tmp_path / "hard.csv").write_text("file,jeans,x0_px,y0,x1,y1\na.png,yes,0,0,40,90")
    upload_file(tab, [*images, tmp_path / "hard.csv"], UPLOAD_SELECTOR)
    expect(tab.locator("#audit-summary")).to_contain_text("On 1 picture,")
    cells = tab.locator(".matrix").first.locator(".cell b")
    (index,) = (index for index, count in enumerate(cells.all_inner_texts()) if count == "1")
    tab.get_by_role("button", name="Change the label to no").click()
    expect(cells).to_have_text([str(int(other == index + 2)) for other in range(4)])
    tab.get_by_label("Hide faces").check()
    expect(tab.locator("#audit-message")).to_contain_text("not found stays visible")

    (tmp_path / "soft.csv").write_text("file,cape\na.png,0.99\nb.png,0.45\nc.png,0.2")
    upload_file(tab, tmp_path / "soft.csv", UPLOAD_SELECTOR)
    expect(tab.locator("#audit-review small")).to_have_text(["b.png", "c.png", "a.png"])
    tab.get_by_role("button", name="Yes", exact=True).first.click()
    expect(tab.locator("#audit-review small")).to_have_text(["c.png", "a.png"])
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Download labels").click()
    lines = download.value.path().read_text("utf-8-sig").split()
    assert lines == ["file,cape", "a.png,0.99", "b.png,1", "c.png,0.2"]


def test_upload_over_image_limit_is_rejected(tab, tmp_path):
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for number in range(2002):
            archive.writestr(f"{number}.png", "")
    upload_file(tab, tmp_path / "many.zip", UPLOAD_SELECTOR)
    expect(tab.locator("#audit-message")).to_contain_text("the page takes 2,000")


def test_gallery_shows_false_negatives_on_ccp(tab, real_data, tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "ccp.zip", "w") as archive,
        (real_data / "ccp/labels.csv").open() as file,
    ):
        archive.write(file.name, "ccp/labels.csv")
        for row in (row for row in csv.DictReader(file) if row["split"] == "test"):
            archive.write(real_data / "ccp" / row["file"], f"ccp/{row['file']}")
    upload_file(tab, tmp_path / "ccp.zip", UPLOAD_SELECTOR)
    expect(tab.locator("#audit-message")).to_contain_text("test split", timeout=400_000)
    select_option(tab, "Labelled attribute", "Hat")
    expect(tab.locator("#audit-heading")).to_contain_text("Hat: missed by people-resnet18")
    expected_count = min(12, int(tab.locator('[data-pick="0-missed"] b').inner_text()))
    expect(tab.get_by_alt_text("Evidence against, people-resnet18")).to_have_count(expected_count)
    assert expected_count > 0


def test_batch_filters_people_and_opens_compare(page):
    page.get_by_role("tab", name="Batch").click()
    upload_file(page, [STREET, ASSETS / "pedestrian-suit.png"], "#batch-upload")
    expect(page.locator("#batch-upload .file-preview tr")).to_have_count(2)
    page.get_by_role("button", name="Run batch").click()
    expect(page.locator("#batch-people .card img")).to_have_count(9)
    select_option(page, "Show only", "Red top")
    people = softbio.analyze(STREET, ["people-resnet18", "people-resnet34"])
    expected_numbers = [
        number
        for number, person in enumerate(people, 1)
        if any(result.attributes["top_red"].verdict == "yes" for result in person.results.values())
    ]
    expect(page.locator("#batch-people small")).to_have_text(
        [f"street.jpg, person {number}" for number in expected_numbers]
    )
    page.locator("#batch-people .card").first.click()
    expect(page.get_by_label(f"Person {expected_numbers[0]}", exact=True)).to_have_attribute(
        "aria-pressed", "true"
    )
    expect(page.locator("#overlays .overlays")).to_have_attribute("data-attribute", "top_red")


def test_batch_passes_its_models_and_threshold_rule_to_compare(open_url, server_url):
    skip_measurements(page := open_url(f"{server_url}/?tab=batch"))
    for name in ("people-resnet18", "people-resnet34", "peta-resnet34", "peta-resnet50"):
        page.get_by_role("checkbox", name=name).click()
    page.get_by_role("button", name="Options").click()
    page.get_by_role("combobox", name="Thresholds").click()
    page.get_by_role("option", name="20% false positives").click()
    upload_file(page, CROP, "#batch-upload")
    expect(page.locator("#batch-upload .file-preview tr")).to_have_count(1)
    page.get_by_role("button", name="Run batch").click()
    page.locator("#batch-people .card").click(timeout=120_000)
    expect(page.locator("#overlays .model-name")).to_have_text(["peta-resnet34", "peta-resnet50"])
    assert page.evaluate("window.softbio.getState('compare').rule") == "fpr@20"


def test_launch_serves_wrapped_model(open_session, tmp_path):
    code = (
        "import softbio, timm; module = timm.create_model('resnet10t', num_classes=2);"
        "softbio.launch(softbio.wrap(module, ['jeans', 'vest'], (64, 32), name='mine'))"
    )
    with serve_app(tmp_path, (sys.executable, "-c", code)) as url:
        page = open_session(url)
        page.locator("#options > button").click()
        select_option(page, "First body network", "mine")
        expect(page.locator(".overlay.first")).to_contain_text("Uncalibrated")
        wait_until_idle(page)
