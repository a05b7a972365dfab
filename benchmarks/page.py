"""From an action in Chromium to its result on screen: python benchmarks/page.py"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from playwright.sync_api import sync_playwright
from server import run_app

from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

ROUND_COUNT = 5
CAM_IMAGES = "#overlays .cam img"
OCCLUSION_IMAGES = "#overlays .occlusion img"
BRUSH_TABLE = "#brush .changes"
# Timed inside the page: from the input's event to the frame after the selector's elements have
# changed and any images among them are decoded. It resolves to one time per selector.
TIMER_SCRIPT = """([event, selectors]) => {
    const getElements = selector => [...document.querySelectorAll(selector)];
    const waitForUpdate = selector => {
        const previous = getElements(selector).map(element => element.outerHTML);
        const isUpdated = (element, index) =>
            element.outerHTML != previous[index] && element.naturalWidth !== 0;
        return new Promise(resolve => window.addEventListener(event, () => {
            const start = performance.now();
            const pollFrame = () => requestAnimationFrame(
                getElements(selector).length && getElements(selector).every(isUpdated)
                    ? () => resolve(performance.now() - start) : pollFrame);
            pollFrame();
        }, {capture: true, once: true}));
    };
    window.elapsedMs = Promise.all(selectors.map(waitForUpdate));
}"""
IDLE_SCRIPT = "!document.body.matches('[data-compare-busy], [data-compare-follow-up]')"


def draw_stroke(page, index):
    box = page.locator("#brush canvas").bounding_box()
    y = box["y"] + box["height"] * (index + 1) / (ROUND_COUNT + 1)
    page.mouse.move(box["x"] + 0.2 * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.8 * box["width"], y, steps=10)
    page.mouse.up()


def measure_action(page, event, action, selectors):
    """Return ``ROUND_COUNT`` x ``len(selectors)`` seconds. ``action`` takes the round's index."""
    times = []
    for index in range(ROUND_COUNT):
        page.wait_for_function(IDLE_SCRIPT, timeout=0)
        page.wait_for_timeout(1000)
        page.evaluate(TIMER_SCRIPT, [event, selectors])
        action(index)
        times.append(page.evaluate("window.elapsedMs"))
    return np.array(times) / 1000


def main(directory):
    assets = get_bundled_path("assets")
    crops = [assets / f"pedestrian-{name}.png" for name in ("coat", "suit")]
    scenes = [directory / "street.jpg", directory / "mirrored.jpg"]
    street = Image.open(assets / "street.jpg").resize((4000, 3000), Image.Resampling.LANCZOS)
    street.save(scenes[0], quality=95)
    street.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(scenes[1], quality=95)
    crowds = [directory / "crowd.jpg", directory / "mirrored crowd.jpg"]
    crowd = Image.fromarray(np.tile(Image.open(assets / "street.jpg"), (3, 4, 1)))
    crowd.save(crowds[0], quality=95)
    crowd.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(crowds[1], quality=95)
    portraits = [directory / "portrait.jpg", directory / "mirrored portrait.jpg"]
    portrait = ImageOps.fit(Image.open(assets / "portrait.jpg"), (3000, 4000))
    portrait.save(portraits[0], quality=95)
    ImageOps.mirror(portrait).save(portraits[1], quality=95)
    with run_app() as (address, _), sync_playwright() as playwright:
        path, flags = shutil.which("chromium"), ["--disable-gpu", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(address)
        page.wait_for_selector("#chart .bars")
        # The opening example may equal the first upload, whose overlays would then not change.
        page.get_by_title("Pedestrian in red").click()

        def make_upload_action(paths):
            return lambda index: page.set_input_files("#upload input[type=file]", paths[index % 2])

        def select_attribute(_):
            page.locator(".chip[data-pick][aria-pressed=false]").first.click()

        def select_person(index):
            page.locator(".people button").nth(index + 1).click()

        times = {}

        def measure_with_occlusion(name, event, action):
            cam, occlusion = measure_action(page, event, action, [CAM_IMAGES, OCCLUSION_IMAGES]).T
            times.update({name: cam, f"{name}: from Grad-CAM to occlusion": occlusion - cam})

        def measure_brush(name):
            times[name] = measure_action(
                page, "pointerup", partial(draw_stroke, page), [BRUSH_TABLE]
            )

        measure_with_occlusion("A crop", "change", make_upload_action(crops))
        times["Another attribute"] = measure_action(page, "click", select_attribute, [CAM_IMAGES])
        measure_brush("A brush stroke")
        measure_with_occlusion("A 12-megapixel portrait", "change", make_upload_action(portraits))
        measure_brush("A brush stroke on it")
        for name, paths in (
            ("A 12-megapixel street of 8 people", scenes),
            ("A crowd of 96", crowds),
        ):
            times[name] = measure_action(page, "change", make_upload_action(paths), [CAM_IMAGES])
        times["Another of them"] = measure_action(page, "click", select_person, [CAM_IMAGES])
    rows = [
        [name, f"{np.median(seconds):.2f}", f"{seconds.max():.2f}"]
        for name, seconds in times.items()
    ]
    print(format_markdown_table(["", "Median s", "Slowest s"], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
