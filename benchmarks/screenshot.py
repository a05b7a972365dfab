"""Save the README's screenshot of the opening example: python benchmarks/screenshot.py"""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright
from server import run_app

WIDTH = 1440


def main(output_path):
    with run_app() as (address, _), sync_playwright() as playwright:
        path, flags = shutil.which("chromium"), ["--disable-gpu", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        page = browser.new_page(viewport={"width": WIDTH, "height": 800})
        page.goto(address)
        page.wait_for_selector("#chart .bars", timeout=120_000)
        box = page.locator("#panels").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 12}
        page.screenshot(path=output_path, full_page=True, clip=clip)
        print(page.locator("#sentence").inner_text())


if __name__ == "__main__":
    main(Path(__file__).parent.parent / "docs/screenshot.png")
