"""The Compare tab's measurements and brush, in a real Chromium."""

from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import pytest
from browsing import (
    PEOPLE_PAIR,
    compute_reference_occlusion,
    draw_stroke,
    run_and_wait_for_overlays,
    select_option,
    upload_file,
    wait_for_measurements,
    wait_until_idle,
)
from helpers import ASSETS, CROP, PORTRAIT
from PIL import Image, ImageOps
from playwright.sync_api import expect

import softbio
from softbio.explain.context import measure_context
from softbio.explain.difference import describe_difference, measure_differences
from softbio.explain.stages import StageProbe
from softbio.inference.overlay import draw_overlay
from softbio.inference.predictions import format_probability
from softbio.reporting.attributes import describe_heatmap_training
from softbio.ui.compare.brush import draw_strokes
from softbio.ui.compare.layout import CompareLayout

# Across the pedestrian's jacket, as fractions (x, y) of the crop.
STROKES = [((0.2, 0.25), (0.8, 0.25)), ((0.2, 0.35), (0.8, 0.35))]


@pytest.fixture(scope="module")
def models():
    return [softbio.load(name) for name in PEOPLE_PAIR]


def get_attribute_name(page):
    return page.locator(".overlays").get_attribute("data-attribute")


def get_strokes(page):
    return page.evaluate("window.softbio.getState('compare').paint.strokes")


def count_painted_pixels(page):
    return page.locator("#brush canvas").evaluate(
        """canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height)
            .data.filter((value, index) => index % 4 == 3 && value).length"""
    )


def assert_brush_matches(page, models, stroke_count):
    """Assert that every row under the brush equals the models' output on the painted crop."""
    expect(page.locator(".changes")).to_have_attribute("data-stroke-count", str(stroke_count))
    strokes = [np.array(points) for points in get_strokes(page)]
    rows = page.locator(".changes tbody").all()
    assert rows[0].get_attribute("data-attribute") == get_attribute_name(page)
    for index, model in enumerate(models):
        before = model.predict(CROP)
        after = model.predict(draw_strokes(before.crop, strokes))
        for row in rows:
            name = row.get_attribute("data-attribute")
            expected_text = " → ".join(
                format_probability(result.attributes[name].probability)
                for result in (before, after)
            )
            expect(row.locator("td").nth(index)).to_have_text(expected_text)


def test_page_opens_on_measured_difference_within_laptop_viewport(open_session, server_url, models):
    page = open_session(server_url, 1366, 768, example=None)
    expect(page.locator(".card-title b")).to_have_text(["Shallow: ResNet18", "Deep: ResNet34"])
    for selector, count in ((".cam img", 2), (".occlusion img", 2), (".context", 2), ("canvas", 1)):
        boxes = [element.bounding_box() for element in page.locator(f"#panels {selector}").all()]
        assert [box["y"] + box["height"] <= 768 for box in boxes] == [True] * count

    label = page.evaluate("window.softbio.getState('compare').picture")
    results = [model.predict(ASSETS / CompareLayout.example_files[label]) for model in models]
    differences = measure_differences(models, results)
    difference = differences[get_attribute_name(page)]
    assert difference.is_significant
    expect(page.locator("#sentence")).to_have_text(describe_difference(difference))

    expected_names = [
        name
        for name, difference in differences.items()
        if difference.is_significant and difference.predictions[0].spec.shown_by_default
    ]
    chips, toggle = page.locator(".chip[data-pick]"), page.locator(".chip.toggle")
    chip_count = chips.count()
    expect(toggle).to_have_text(f"They disagree on {len(expected_names)}")
    toggle.click()
    expect(toggle).to_have_attribute("aria-pressed", "true")
    assert [chip.get_attribute("data-pick") for chip in chips.all()] == expected_names
    assert get_attribute_name(page) == expected_names[0]
    toggle.click()
    expect(chips).to_have_count(chip_count)


def test_cards_show_occlusion_context_and_training(page, models):
    select_option(page, "Attribute", "Long hair")
    expect(page.locator(".overlays")).to_have_attribute("data-attribute", "long_hair")
    wait_for_measurements(page)
    for card, model in zip(page.locator(".overlay").all(), models, strict=True):
        result = model.predict(CROP)
        context = measure_context(model, result.crop, "long_hair", result.heatmaps["long_hair"])
        figures = card.locator(".context b").all_text_contents()
        assert figures[:3] == list(map(format_probability, context))
        expect(card.locator(".training")).to_have_text(describe_heatmap_training(model.config))
        heatmaps = compute_reference_occlusion(model.name, CROP)
        expected = draw_overlay(replace(result, heatmaps=heatmaps), "long_hair")
        with urlopen(card.locator(".occlusion img").get_attribute("src")) as data_url:
            assert np.abs(np.asarray(Image.open(data_url), int) - expected).mean() < 2  # JPEG loss.


def test_stage_grid_fits_laptop_viewport_and_heatmaps_enlarge(open_session, server_url, models):
    page = open_session(server_url, 1366, 768)
    name, crop = get_attribute_name(page), models[0].predict(CROP).crop
    expect(page.locator(".stages")).to_have_attribute("data-attribute", name)
    expected_captions = []
    for model in models:
        probe = StageProbe(model, crop)
        for cam, field in zip(
            probe.compute_cams(name), probe.measure_receptive_fields(), strict=True
        ):
            expected_captions.append("Map {} \u00d7 {}Sees {} \u00d7 {}".format(*cam.shape, *field))
    assert len(expected_captions) == 8
    expect(page.locator(".stages figcaption")).to_contain_text(expected_captions)
    assert page.locator("#stages").bounding_box()["height"] <= 768
    for selector in (".stages img", ".occlusion img", ".difference-maps img"):
        (image := page.locator(selector).first).click()
        enlarged = page.locator("#enlarged img")
        expect(enlarged).to_have_attribute("src", image.get_attribute("src"))
        assert enlarged.bounding_box()["height"] > 1.5 * image.bounding_box()["height"]
        enlarged.click()
        expect(enlarged).to_be_hidden()


def test_brush_predicts_again_with_undo_and_clear(page, models):
    expect(page.get_by_role("button", name="Undo")).to_be_disabled()
    pixel_counts = []
    for stroke_count, stroke in enumerate(STROKES, 1):
        draw_stroke(page, *stroke)
        assert_brush_matches(page, models, stroke_count)
        pixel_counts.append(count_painted_pixels(page))
    assert np.allclose(get_strokes(page), STROKES, atol=0.01)
    assert page.locator(".changes tbody").count() > 1
    page.get_by_role("button", name="Undo").click()
    assert_brush_matches(page, models, 1)
    assert 0 < count_painted_pixels(page) == pixel_counts[0] < pixel_counts[1]
    run_and_wait_for_overlays(
        page, page.locator(".chip[data-pick][aria-pressed=false]").first.click
    )
    assert_brush_matches(page, models, 1)
    assert count_painted_pixels(page) == pixel_counts[0]
    page.locator("#brush").get_by_role("button", name="Clear").click()
    expect(page.locator(".changes")).to_have_count(0)
    assert count_painted_pixels(page) == 0


def test_touch_stroke_paints_without_scrolling(open_session, server_url, models):
    page = open_session(server_url, 390, 844, has_touch=True, is_mobile=True)
    canvas = page.locator("#brush canvas")
    canvas.scroll_into_view_if_needed()
    box, devtools = canvas.bounding_box(), page.context.new_cdp_session(page)
    for event_type, y in (("touchStart", 0.2), ("touchMove", 0.4), ("touchMove", 0.6)):
        point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + y * box["height"]}
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [point]})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert_brush_matches(page, models, 1)
    assert get_strokes(page)[0][-1] == pytest.approx([0.5, 0.6], abs=0.01)
    assert canvas.bounding_box() == box
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.get_by_role("button", name="Undo").bounding_box()["height"] >= 44
    page.get_by_role("button", name="Undo").tap()
    expect(page.locator(".changes")).to_have_count(0)


def test_12_megapixel_portrait_clears_strokes_and_gets_all_measurements(page, tmp_path):
    ImageOps.fit(Image.open(PORTRAIT), (3000, 4000)).save(path := tmp_path / "portrait.jpg")
    draw_stroke(page, *STROKES[0])
    wait_until_idle(page)
    run_and_wait_for_overlays(page, lambda: upload_file(page, path))
    wait_for_measurements(page)
    expect(page.locator(".model-name")).to_have_text(["celeba-resnet18", "celeba-resnet34"])
    expect(page.locator(".occlusion img")).to_have_count(2)
    expect(page.locator(".context b")).to_contain_text(["%"] * 6)
    expect(page.locator(".stages img")).to_have_count(8)
    expect(page.locator("#sentence .placeholder")).to_have_count(0)
    expect(page.locator(".changes")).to_have_count(0)
    assert count_painted_pixels(page) == 0
    draw_stroke(page, (0.3, 0.7), (0.7, 0.7))
    expect(page.locator(".changes")).to_have_attribute("data-stroke-count", "1")
