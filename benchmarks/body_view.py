"""From an upload on Distance to the Body view's heatmaps: python benchmarks/body_view.py"""

import shutil

import numpy as np
from page import measure_action
from playwright.sync_api import sync_playwright
from server import run_app

from softbio.resources import get_bundled_path

FIRST_HEATMAPS = ".sweep-row + .sweep-row img"
LAST_HEATMAPS = ".sweep-row + .sweep-row figure:last-child img"
IDLE_SCRIPT = "!document.body.matches('[data-distance-busy], [data-distance-follow-up]')"


def main():
    crops = [get_bundled_path("assets") / f"pedestrian-{name}.png" for name in ("coat", "suit")]
    with run_app() as (address, _), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{address}/?tab=distance&example=Pedestrian+in+red")
        page.wait_for_selector(LAST_HEATMAPS, timeout=0)

        def upload_crop(index):
            page.set_input_files("#distance-upload input[type=file]", crops[index % 2])
            page.wait_for_function(IDLE_SCRIPT, timeout=0)

        seconds = measure_action(page, "change", upload_crop, [FIRST_HEATMAPS, LAST_HEATMAPS])
    first, last = np.median(seconds, 0)
    print(f"Median: {first:.2f} s to the first heatmaps, and {last:.2f} s to all of them.")


if __name__ == "__main__":
    main()
