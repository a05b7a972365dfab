"""Playwright helpers for the page."""

from functools import cache

import numpy as np
from PIL import Image

import softbio
from softbio.explain.comparison import Comparison
from softbio.explain.methods import CamOptions
from softbio.ui.compare.measurements import Measurements
from softbio.ui.compare.overlay_panel import OverlayPanel

PEOPLE_PAIR = ("people-resnet18", "people-resnet34")


@cache
def compute_reference_occlusion(model_name, crop_path):
    return softbio.compute_heatmaps(model_name, crop_path, "occlusion")


def get_overlay_sources(page):
    return page.locator(".overlay .cam img").evaluate_all("images => images.map(img => img.src)")


def run_and_wait_for_overlays(page, action):
    """Call ``action``, and wait until both overlays have loaded new images."""
    previous_sources = get_overlay_sources(page)
    action()
    page.wait_for_function(
        """previous => [...document.querySelectorAll('.overlay .cam img')]
            .filter((img, index) => img.src != previous[index] && img.naturalWidth).length == 2""",
        arg=previous_sources,
        timeout=120_000,
    )


def upload_file(page, path, selector="#upload"):
    page.set_input_files(f"{selector} input[type=file]", path)


def select_option(page, label, option):
    page.get_by_label(label, exact=True).first.click()
    page.get_by_role("option", name=option).first.click()


def wait_until_idle(page, tab="compare"):
    """Wait until ``tab`` has rendered its last action."""
    page.wait_for_function(
        f"!document.body.hasAttribute('data-{tab}-busy')", polling=100, timeout=120_000
    )


def wait_for_job(page, tab):
    """Wait until ``tab`` has rendered its last action and all follow-ups."""
    page.wait_for_function(
        f"!document.body.matches('[data-{tab}-busy], [data-{tab}-follow-up]')",
        polling=100,
        timeout=120_000,
    )


def wait_for_measurements(page):
    wait_for_job(page, "compare")


def download_file(page, locator):
    """Click ``locator``, and return the download that it starts."""
    with page.expect_download(timeout=120_000) as download:
        locator.click()
    return download.value


def skip_measurements(page):
    """Make ``page`` request no follow-ups, for a test that reads none of their results."""
    page.evaluate(
        """() => {
            const {handleReply} = window.softbio;
            window.softbio.handleReply = (name, reply, controls) => {
                if (reply && name == 'compare') reply = {...reply, needs_follow_up: false};
                return handleReply(name, reply, controls);
            };
        }"""
    )


def draw_stroke(page, start, end):
    """Drag the mouse over the brush canvas. ``start`` and ``end`` are fractions (x, y) of it."""
    canvas = page.locator("#brush canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    first, last = (
        (box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end)
    )
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last)
    page.mouse.up()


def assert_figure_matches(path, crop, model_names, name, against=False):
    """Assert that the figure at ``path`` shows ``name`` for ``crop``. Return its row count."""
    actual = np.asarray(Image.open(path).convert("RGB"), int)
    models = [softbio.load(model_name) for model_name in model_names]
    results = [model.predict(crop) for model in models]
    measurements, options = Measurements(models, Comparison(results)), CamOptions(against=against)
    panel = OverlayPanel.compute_heatmaps(models, results, name, options, lambda fraction: None)
    figure = panel.draw_figure(measurements)
    if figure.to_image().height != len(actual):  # It was downloaded after occlusion had arrived.
        for model_name in model_names:
            measurements.occlusion_maps[model_name] = compute_reference_occlusion(model_name, crop)
        figure = panel.draw_figure(measurements)
    expected = np.asarray(figure.to_image(), int)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() < 0.05
    return len(figure.rows)
