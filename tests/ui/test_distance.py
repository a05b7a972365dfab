"""The Distance tab, in a real Chromium."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from browsing import PEOPLE_PAIR, select_option, upload_file, wait_until_idle
from helpers import CROP, PORTRAIT, STREET, TEST_IMAGES
from PIL import Image
from playwright.sync_api import expect

import softbio
from softbio.explain.distance_sweep import DistanceSweep
from softbio.imaging.distance import simulate_distance
from softbio.inference.predictions import format_probability
from softbio.inference.results import Age
from softbio.ui.distance.face import render_lineup

MODEL_NAME = "utkface-efficientnet-b3"
UPLOAD_SELECTOR = "#distance-upload"


@pytest.fixture
def tab(page):
    page.get_by_role("tab", name="Distance").click()
    expect(page.locator(".lineup .card")).to_have_count(5)
    return page


def predict_age_summaries(path, person_index=0):
    """Return the library's age summaries of the original face and the four simulated distances."""
    model = softbio.load(MODEL_NAME)
    original = softbio.analyze(path, model)[person_index].results[MODEL_NAME]
    simulated = [
        model.predict(simulate_distance(original.crop, metres)) for metres in (4, 6, 8, 10)
    ]
    return [result.age.summary for result in (original, *simulated)]


def test_initial_example_renders_all_panels(tab):
    expect(tab.locator(".lineup .age")).to_have_text(predict_age_summaries(PORTRAIT))
    expect(tab.locator(".lineup .distribution")).to_have_count(5)
    expect(tab.locator(".lineup figure:has(.age) .direction")).to_have_text(
        [re.compile("Evidence for (older|younger)")] * 5
    )
    expect(tab.locator(".lineup h4")).to_contain_text(["As uploaded", "4 m", "6 m", "8 m", "10 m"])
    image_sources = tab.locator(".lineup img").evaluate_all("images => images.map(img => img.src)")
    assert len(set(image_sources)) == 15
    expect(tab.locator(".simulated")).to_contain_text("assumes the same camera")
    stages = ["Aligned", "Resized", "Equalised", "Person mask", "Background blurred"]
    expect(tab.locator(".strip b")).to_contain_text(stages)
    expect(tab.locator("#distance-curve")).to_contain_text("90% interval")
    expect(tab.locator("#distance-curve .point")).to_have_count(2 * 19)


def test_slider_warns_beyond_trained_range(tab):
    tab.get_by_label("range slider for Simulated distance").fill("20")
    expect(tab.locator(".chosen h4")).to_contain_text("20 m")
    expect(tab.locator(".chosen .warning")).to_have_count(0)
    tab.locator("#distance-options > button").click()
    select_option(tab, "Age network", "<b>ages")
    expect(tab.locator(".chosen .warning")).to_contain_text("trained range of 10 m")


def test_click_selects_second_face(tab, tmp_path):
    group = Image.new("RGB", (900, 512))
    group.paste(Image.open(PORTRAIT))
    group.paste(Image.open(PORTRAIT).convert("L").resize((400, 400)), (500, 112))
    group.save(tmp_path / "two.png")
    upload_file(tab, tmp_path / "two.png", UPLOAD_SELECTOR)
    tab.get_by_alt_text("Person 2").click()
    expect(tab.locator(".faces button").nth(1)).to_have_attribute("aria-pressed", "true")
    expect(tab.locator(".lineup .age")).to_have_text(predict_age_summaries(tmp_path / "two.png", 1))


@pytest.mark.parametrize("path", [TEST_IMAGES / "chelsea.jpg", STREET], ids=["cat", "street"])
def test_image_without_face_shows_error_and_no_age(tab, path):
    upload_file(tab, path, UPLOAD_SELECTOR)
    if path == STREET:
        expect(tab.locator(".sweep-row")).to_have_count(3)
        tab.locator("#distance-pickers").get_by_label("Face", exact=True).check()
    expect(tab.locator("#distance-message")).to_contain_text("so no age is estimated")
    expect(tab.locator(".age")).to_have_count(0)
    expect(tab.locator("#distance-curve")).to_be_hidden()
    tab.locator("#distance-examples button").first.click()
    expect(tab.locator(".lineup .age")).to_have_count(5)
    expect(tab.locator("#distance-curve .point")).to_have_count(2 * 19)


def test_custom_model_shows_its_preprocessing_stages(tab):
    tab.locator("#distance-options > button").click()
    select_option(tab, "Age network", "<b>ages")
    expect(tab.locator(".strip b")).to_have_text(["1. Aligned", "2. Resized"])


def test_mobile_viewport_has_no_horizontal_overflow(open_session, server_url):
    page = open_session(server_url, 390, 844)
    page.get_by_role("tab", name="Distance").click()
    expect(page.locator("#distance-curve .point")).to_have_count(2 * 19)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.locator("#distance-examples").get_by_title("Pedestrian in red").click()
    expect(page.locator("#distance-body-curve .point")).to_have_count(2 * 7)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def download_file(page, selector, file_format):
    """Click the ``file_format`` button in ``selector``, and return the downloaded file's path."""
    with page.expect_download() as download:
        page.locator(selector).get_by_role("button", name=file_format).click()
    assert download.value.suggested_filename.endswith(file_format.lower())
    return download.value.path()


def test_body_view_follows_compare_and_matches_library(page):
    upload_file(page, CROP)
    wait_until_idle(page)
    page.get_by_role("tab", name="Distance").click()
    expect(page.locator("#distance-body-curve .point")).to_have_count(2 * 7)
    expected = softbio.sweep_distances(PEOPLE_PAIR, CROP)
    button = page.locator("#distance-findings tbody button").last
    name = button.get_attribute("data-pick")
    button.click()
    rows = expected[expected.attribute == name]
    expect(page.locator(".sweep-row .verdict")).to_have_text(
        list(map(format_probability, rows.probability))
    )
    wait_until_idle(page, "distance")
    cells = page.locator("#distance-findings tbody tr").last.locator("td").all_inner_texts()
    for cell, (_, steps) in zip(cells, rows.groupby("model"), strict=True):
        limit = steps.distance[(steps.probability >= steps.threshold).cummin()].max()
        assert cell == (
            "not found" if np.isnan(limit) else f"to {limit} m" if limit else "only in the original"
        )
    for selector, table in {
        "#distance-lineup": expected,
        ".chart:has(#distance-body-curve)": rows,
    }.items():
        actual = pd.read_csv(download_file(page, selector, "CSV"))
        pd.testing.assert_frame_equal(actual, table.reset_index(drop=True), atol=1e-3)
    assert "80 m" in download_file(page, "#distance-lineup", "SVG").read_text("utf-8")
    assert "example" not in page.url and "attribute" not in page.url


def test_link_reproduces_body_view(open_session, server_url):
    page = open_session(server_url, example=None)
    page.goto(f"{server_url}/?tab=distance&example=Pedestrian+in+red&attribute=hat&side=body")
    expect(page.locator("#distance-body-curve")).to_contain_text("Hat")
    expect(page.locator("#link-notices")).to_be_empty()
    page.locator("#distance-options > button").click()
    select_option(page, "Second network for bodies", "peta-resnet34")
    expect(page).to_have_url(re.compile(r"body_first=peta-.*body_second=peta-resnet34"))


def test_face_view_downloads_every_figure(tab):
    assert len(pd.read_csv(download_file(tab, ".chart:has(#distance-curve)", "CSV"))) == 19
    assert list(pd.read_csv(download_file(tab, "#distance-chosen", "CSV")).distance) == [14]
    assert "evidence for" in download_file(tab, "#distance-lineup", "SVG").read_text("utf-8")
    assert Image.open(download_file(tab, "#distance-steps", "PNG")).format == "PNG"


def test_shaded_interval_cuts_equal_tails_from_the_drawn_curve():
    model = softbio.load(MODEL_NAME)
    result = model.predict(np.asarray(Image.open(PORTRAIT))[40:240, 125:325])
    wider = replace(result, age=Age(result.age.years, result.age.low, result.age.high + 5))
    html = render_lineup(DistanceSweep(model, wider, dict.fromkeys((4, 6, 8, 10), result)))
    assert html.count("Narrower, but no surer") == 4
    left, width, points = re.findall(r'<rect x="(.*?)".*? width="(.*?)".*?points="(.*?)"', html)[-1]
    heights = 30 - np.array([float(point.split(",")[1]) for point in points.split()[1:-1]])
    bounds = float(left), float(left) + float(width)
    low, high = np.interp(bounds, np.arange(101) + 0.5, heights.cumsum() / heights.sum())
    assert low == pytest.approx(1 - high, abs=0.01)
