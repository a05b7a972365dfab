"""The page, served by app.py and used in a real Chromium."""

import csv
import shutil
import zipfile
from itertools import combinations

import numpy as np
import pytest
from browsing import (
    PEOPLE_PAIR,
    assert_figure_matches,
    download_file,
    draw_stroke,
    get_overlay_sources,
    run_and_wait_for_overlays,
    select_option,
    skip_measurements,
    upload_file,
    wait_for_measurements,
)
from helpers import ASSETS, CROP, PORTRAIT, STREET, TEST_IMAGES, serve_app
from PIL import Image
from playwright.sync_api import expect

import softbio
from softbio.explain.comparison import Comparison
from softbio.explain.heatmap_metrics import compute_active_area
from softbio.imaging.boxes import Box
from softbio.inference.predictions import format_probability

SUIT = ASSETS / "pedestrian-suit.png"


@pytest.fixture
def page(page):
    """A page without follow-ups. test_differences.py and test_actions.py cover those."""
    skip_measurements(page)
    return page


def assert_predictions_match(page, path):
    name = page.locator(".overlays").get_attribute("data-attribute")
    for card, model in ((".first", "people-resnet18"), (".second", "people-resnet34")):
        attribute = softbio.load(model).predict(path).attributes[name]
        expected_text = (
            f"{attribute.label}: {attribute.verdict} {format_probability(attribute.probability)}"
        )
        expect(page.locator(f".overlay{card} .answer")).to_have_text(expected_text)


def test_example_fits_viewport(page):
    assert_predictions_match(page, CROP)
    first, second = (image.bounding_box() for image in page.locator(".overlay .cam img").all())
    assert first["y"] == second["y"]
    assert first["height"] > 350
    assert first["y"] + first["height"] <= 900
    expect(page.locator(".overlay.first")).to_contain_text("on unseen people")
    expect(page.locator(".overlay.first")).to_contain_text("Such a finding is right")
    expect(page.locator("#chart .bars .point")).to_have_count(104)
    expect(page.locator(".description")).to_have_text(softbio.analyze(CROP)[0].description)


def test_upload_then_switch_attribute_then_download(open_session, server_url):
    page = open_session(server_url)
    run_and_wait_for_overlays(page, lambda: upload_file(page, SUIT))
    assert_predictions_match(page, SUIT)
    run_and_wait_for_overlays(page, lambda: select_option(page, "Attribute", "Trousers"))
    assert_predictions_match(page, SUIT)
    gallery_card = page.locator(".gallery button").last
    run_and_wait_for_overlays(page, gallery_card.click)
    wait_for_measurements(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download figure").click()
    assert (
        download.value.suggested_filename
        == f"{SUIT.stem}-{gallery_card.get_attribute('data-pick')}.png"
    )
    name = gallery_card.get_attribute("data-pick")
    assert assert_figure_matches(download.value.path(), SUIT, PEOPLE_PAIR, name) == 2
    draw_stroke(page, (0.2, 0.5), (0.8, 0.5))
    expect(page.locator(".changes")).to_be_visible()
    tests = download_file(page, page.locator("#overlays").get_by_role("button", name="CSV"))
    assert tests.suggested_filename == f"{SUIT.stem}-{name}-tests.csv"
    actual = {
        row["test"]: format_probability(float(row["probability"]))
        for row in csv.DictReader(tests.path().read_text().splitlines())
        if (row["model"], row["attribute"]) == (PEOPLE_PAIR[0], name)
    }
    expect(page.locator(".changes td b").first).to_have_text(actual.pop("Painted"))
    del actual["Unpainted"]
    expect(page.locator(".overlay.first .context b")).to_have_text(list(actual.values()))


def test_click_selects_person_in_scene(page):
    run_and_wait_for_overlays(page, lambda: upload_file(page, STREET))
    expect(page.locator(".scene button")).to_have_count(8)
    expect(page.get_by_label("Person 1")).to_have_attribute("aria-pressed", "true")
    run_and_wait_for_overlays(page, page.get_by_label("Person 2").click)
    expect(page.get_by_label("Person 2")).to_have_attribute("aria-pressed", "true")
    subject = softbio.analyze(STREET, PEOPLE_PAIR)[1]
    expected_name = Comparison(list(subject.results.values())).select_default_attribute()
    expect(page.locator(".overlays")).to_have_attribute("data-attribute", expected_name)
    select_option(page, "Attribute", "Backpack")
    page.get_by_label("Person 1").click()
    expect(page.locator(".description")).to_contain_text("Person 1")
    expect(page.locator(".overlays")).to_have_attribute("data-attribute", "backpack")


def test_crowded_and_rotated_images(page, tmp_path):
    Image.fromarray(np.tile(Image.open(STREET), (2, 2, 1))).save(tmp_path / "crowd.png")
    run_and_wait_for_overlays(page, lambda: upload_file(page, tmp_path / "crowd.png"))
    assert page.locator(".people button:visible").count() >= 30
    labels = [label.bounding_box() for label in page.locator(".scene span:visible").all()]
    boxes = [Box(b["x"], b["y"], b["x"] + b["width"], b["y"] + b["height"]) for b in labels]
    assert len(boxes) > 4
    assert not any(
        first.compute_intersection_area(second) for first, second in combinations(boxes, 2)
    )
    run_and_wait_for_overlays(page, page.locator(".people button").nth(29).click)
    expect(page.locator(".description")).to_contain_text("Person 30")
    Image.open(PORTRAIT).rotate(90).save(tmp_path / "sideways.png")
    run_and_wait_for_overlays(page, lambda: upload_file(page, tmp_path / "sideways.png"))
    expect(page.locator("#message")).to_contain_text("a quarter turn clockwise")


def test_portrait_selects_face_and_hides_judgements(page):
    run_and_wait_for_overlays(page, lambda: upload_file(page, PORTRAIT))
    expect(page.get_by_role("radio", name="Face")).to_be_checked()
    expect(page.locator(".overlay.second")).to_contain_text("celeba-resnet34")
    expect(page.locator("#chart")).to_contain_text("Perceived as male")
    expect(page.locator("#chart")).not_to_contain_text("Attractive")
    page.locator("#options > button").click()
    expect(page.get_by_label("Second face network")).to_be_visible()
    expect(page.get_by_label("judgements")).to_have_count(0)
    run_and_wait_for_overlays(page, page.get_by_role("radio", name="Body").check)
    expect(page.locator("#findings")).to_contain_text("out of view")
    expect(page.locator("#chart")).to_contain_text("Long hair")
    expect(page.locator("#chart")).not_to_contain_text("Trousers")


def test_untested_attribute_and_greyscale_image_show_notes(page, tmp_path):
    select_option(page, "Attribute", "Orange legwear")
    expect(page.locator(".overlay.first")).to_contain_text("Untested")
    expect(page.locator("#chart")).to_contain_text("Orange legwear (untested)")
    Image.open(SUIT).convert("L").save(tmp_path / "grey.png")
    upload_file(page, tmp_path / "grey.png")
    expect(page.locator("#findings")).to_contain_text("no colour is named")
    expect(page.locator("#chart")).not_to_contain_text("Black top")


def test_invalid_upload_clears_results_and_heic_upload_recovers(page, tmp_path):
    (tmp_path / "notes.jpg").write_text("no")
    upload_file(page, tmp_path / "notes.jpg")
    expect(page.locator("#message")).to_contain_text("'notes.jpg' is not a picture")
    assert get_overlay_sources(page) == []
    expect(page.get_by_role("button", name="Download figure")).to_be_disabled()
    Image.open(SUIT).save(tmp_path / "写真.HEIC", quality=95)
    run_and_wait_for_overlays(page, lambda: upload_file(page, tmp_path / "写真.HEIC"))
    assert_predictions_match(page, tmp_path / "写真.HEIC")
    expect(page.locator("#message")).to_be_hidden()


def test_paste_and_webcam(page):
    paste_script = """bytes => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], 'image.png'));
        document.body.dispatchEvent(new ClipboardEvent('paste', {clipboardData, bubbles: true}));
    }"""
    run_and_wait_for_overlays(page, lambda: page.evaluate(paste_script, list(SUIT.read_bytes())))
    assert_predictions_match(page, SUIT)
    page.get_by_label("Capture from camera").click()
    page.get_by_text("Click to Access Webcam").click()
    page.wait_for_function("document.querySelector('#upload video')?.videoWidth")
    page.get_by_label("capture photo").click()
    expect(page.locator("#message")).to_contain_text("Nobody was found")  # A fake webcam.
    assert get_overlay_sources(page) == []


def test_sessions_are_isolated(open_session, server_url):
    paths_by_page = {
        open_session(server_url): SUIT,
        open_session(server_url): ASSETS / "pedestrian-coat.png",
    }
    initial_sources = get_overlay_sources(next(iter(paths_by_page)))
    for page, path in paths_by_page.items():
        upload_file(page, path)
    for page in paths_by_page:
        expect(page.locator(".overlay.first .cam img")).not_to_have_attribute(
            "src", initial_sources[0]
        )
    for page, path in paths_by_page.items():
        run_and_wait_for_overlays(
            page, lambda page=page: select_option(page, "Attribute", "Perceived as male")
        )
        assert_predictions_match(page, path)
    assert get_overlay_sources(open_session(server_url)) == initial_sources


def test_options_list_custom_models_and_report_corrupt_model(page):
    page.locator("#options > button").click()
    threshold = softbio.load("people-resnet18").predict(CROP).attributes["long_hair"].threshold
    select_option(page, "Attribute", "Long hair")
    expect(page.locator(".overlay.first")).to_contain_text(f"Threshold: {threshold:.0%}")
    select_option(page, "Thresholds", "20% false positives")
    expect(page.locator(".overlay.first")).not_to_contain_text(f"Threshold: {threshold:.0%}")
    select_option(page, "First body network", "damaged")
    expect(page.locator("#message")).to_contain_text("Restore the folder")
    select_option(page, "First body network", "<i>mine")
    expect(page.locator(".overlay.first .model-name")).to_have_text("<i>mine")
    expect(page.locator("#chart .bars .point")).to_have_count(6)


def test_options_list_peta_models(page):
    page.locator("#options > button").click()
    run_and_wait_for_overlays(
        page, lambda: select_option(page, "Second body network", "peta-resnet34")
    )
    expect(page.locator(".overlay .model-name")).to_have_text(["peta-resnet18", "peta-resnet34"])
    shallow, deep = get_overlay_sources(page)
    select_option(page, "Second body network", "peta-resnet50")
    expect(page.locator(".overlay .model-name")).to_have_text(["peta-resnet18", "peta-resnet50"])
    assert get_overlay_sources(page)[0] == shallow
    assert get_overlay_sources(page)[1] != deep
    select_option(page, "First body network", "peta-resnet50")
    expect(page.locator(".overlay .model-name")).to_have_text(["peta-resnet50", "peta-resnet18"])


def test_model_with_disjoint_attributes_is_paired_with_itself(page):
    page.locator("#options > button").click()
    run_and_wait_for_overlays(page, lambda: select_option(page, "Second body network", "strange"))
    expect(page.locator(".overlay .model-name")).to_have_text(["strange"] * 2)
    expect(page.locator("#chart")).to_contain_text("<u>a")


def test_cam_options_update_overlays(page):
    name = page.locator(".overlays").get_attribute("data-attribute")
    model = softbio.load("people-resnet34")
    result = model.predict(CROP)
    expect(page.locator(".second .map-area")).to_contain_text(
        f"{compute_active_area(result.heatmaps[name]):.0%}"
    )
    page.locator("#cam-options > button").click()
    run_and_wait_for_overlays(page, lambda: select_option(page, "Layer", "One stage earlier"))
    run_and_wait_for_overlays(page, page.get_by_label("Show evidence against").check)
    expect(page.locator("#overlays .legend")).to_contain_text("evidence against")
    run_and_wait_for_overlays(page, lambda: select_option(page, "Method", "LayerCAM"))
    expect(page.locator("#overlays .legend")).to_contain_text("LayerCAM, one stage earlier")
    expect(page.locator("#overlays .legend")).to_contain_text("evidence for")
    expect(page.get_by_label("Show evidence against")).to_be_disabled()


def test_score_cam_shows_progress(page):
    page.locator("#cam-options > button").click()
    select_option(page, "Layer", "Two stages earlier")
    expect(page.locator("#overlays .legend")).to_contain_text("two stages earlier")
    select_option(page, "Method", "Score-CAM")
    expect(page.locator("#overlays .progress-level")).to_contain_text("Score-CAM")
    expect(page.locator("#overlays .legend")).to_contain_text("Score-CAM")


def test_batch_exports_csv_and_overlays(page, tmp_path):
    shutil.copy(CROP, tmp_path / "=1+1.png")
    (tmp_path / "bad.png").write_text("no")
    (tmp_path / "other").mkdir()
    files = [tmp_path / "=1+1.png", tmp_path / "bad.png", TEST_IMAGES / "coffee.jpg"]
    files.append(shutil.copy(SUIT, tmp_path / "other" / "=1+1.png"))
    page.get_by_role("tab", name="Batch").click()
    page.set_input_files("#batch-upload input[type=file]", files)
    expect(page.locator("#batch-upload .file-preview tr")).to_have_count(4)
    page.get_by_label("Include overlays").check()
    page.get_by_role("button", name="Run batch").click()
    expect(page.locator("#batch-summary")).to_contain_text("'bad.png' is not a picture")
    links = (page.get_by_role("link", name=name) for name in ("CSV", "Overlays"))
    download_paths = [download_file(page, link).path() for link in links]
    rows = list(csv.DictReader(download_paths[0].read_text("utf-8-sig").splitlines()))
    assert [row["status"] for row in rows] == ["ok", "error", "nobody found", "ok"]
    assert [rows[index]["overlays"] for index in (0, 3)] == ["'=1+1-person1", "'=1+1 (2)-person1"]
    assert rows[0]["file"].startswith("'=")
    assert any(
        name.endswith("top_red-people-resnet34.jpg")
        for name in zipfile.ZipFile(download_paths[1]).namelist()
    )


def test_mobile_viewport_shows_both_overlays_without_overflow(open_session, server_url):
    skip_measurements(page := open_session(server_url, 390, 844))
    first, second = (image.bounding_box() for image in page.locator(".overlay .cam img").all())
    assert first["y"] == second["y"] < 844
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    run_and_wait_for_overlays(page, lambda: upload_file(page, STREET))
    assert page.locator(".overlay .cam img").first.bounding_box()["y"] < 700
    assert page.get_by_title("Show number 2").bounding_box()["width"] >= 44
    run_and_wait_for_overlays(page, page.get_by_title("Show number 2").click)


def test_offline_crops_work_and_exit_deletes_uploads(open_session, create_server_command, tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    with serve_app(tmp_path, create_server_command(), **environment) as address:
        skip_measurements(page := open_session(address))
        upload_file(page, STREET)
        expect(page.locator("#message")).to_contain_text("could not be downloaded")
        run_and_wait_for_overlays(page, lambda: upload_file(page, SUIT))
        assert list(tmp_path.rglob(SUIT.name))
    assert not list(tmp_path.rglob(SUIT.name))
