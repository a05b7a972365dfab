"""Browser tests of the Video tab."""

import csv

import numpy as np
import pytest
from browsing import download_file, select_option, upload_file, wait_for_job, wait_until_idle
from clips import write_clip
from helpers import ASSETS
from playwright.sync_api import expect

from softbio.imaging.video import Clip

UPLOAD_SELECTOR = "#video-upload"
TIME_SCRIPT = "document.querySelector('.clip-scene video').currentTime"


@pytest.fixture
def tab(open_url, server_url):
    page = open_url(f"{server_url}/?tab=video")
    expect(page.get_by_text("Add a clip, or open the example")).to_be_visible()
    wait_until_idle(page, "video")
    return page


def test_video_tab_seeks_to_person_and_time_and_plays_annotated_clip(tab, tmp_path):
    frames = list(Clip(ASSETS / "corridor.mp4").iter_frames())[18:31:3]
    timed_frames = ((index / 4, frame.pixels) for index, frame in enumerate(frames))
    upload_file(tab, write_clip(tmp_path / "a #1.mp4", timed_frames), UPLOAD_SELECTOR)
    expect(tab.locator("#video-source h2")).to_contain_text("1.mp4")
    tab.get_by_label("Person 2 in the clip").locator("span").click()
    expect(tab.locator("#video-pooled")).to_contain_text("Person 2")
    select_option(tab, "Attribute to follow", "Long hair")
    overlays = tab.locator("#video-overlays .overlays")
    expect(overlays).to_have_attribute("data-attribute", "long_hair")
    expect(tab.locator("#video-chart .scatterlayer .trace")).to_have_count(2)
    tab.get_by_label("range slider for Moment").fill("0.1")
    tab.wait_for_function(f"Math.abs({TIME_SCRIPT} - 0.1) < 0.01")
    wait_until_idle(tab, "video")
    previous_source = overlays.locator("img").first.get_attribute("src")
    tab.locator("#video-chart .nsewdrag").click()
    tab.wait_for_function(f"Math.abs({TIME_SCRIPT} - 0.5) < 0.06")
    expect(overlays.locator("img").first).not_to_have_attribute("src", previous_source)
    tab.locator(".tracks button").first.click()
    expect(tab.locator("#video-pooled")).to_contain_text("Person 1")
    expect(overlays).to_have_attribute("data-attribute", "long_hair")
    chart = download_file(tab, tab.locator(".chart:has(#video-chart) [data-format=csv]"))
    assert chart.suggested_filename.endswith("1-person1-long_hair.csv")
    assert len(list(csv.DictReader(chart.path().read_text().splitlines()))) == 6

    tab.set_viewport_size({"width": 390, "height": 844})
    tab.get_by_label("Hide faces in the clip").check()
    tab.get_by_role("button", name="Play the clip").click()
    tab.wait_for_function(
        "document.querySelector('#video-player video')?.currentTime > 0", timeout=180_000
    )
    size = tab.locator("#video-player video").evaluate("v => [v.videoWidth, v.videoHeight]")
    assert size == [768, 2 * (432 + 30)]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390

    tab.route("**/gradio_api/upload*", lambda route: route.abort())
    upload_file(tab, ASSETS / "walkers.mp4", UPLOAD_SELECTOR)
    expect(tab.locator("#video-message")).to_contain_text("'walkers.mp4' could not be uploaded")
    expect(tab.locator("#video-tab :is(video, .tracks)")).to_have_count(0)


def test_video_tab_analyses_and_plays_whole_example_clip(tab):
    tab.locator("#video-example button").click()
    wait_for_job(tab, "video")
    expect(tab.locator("#video-overlays .overlay img")).to_have_count(2)
    tab.get_by_role("button", name="Play the clip").click()
    tab.wait_for_function(
        "document.querySelector('#video-player video')?.currentTime > 1", timeout=180_000
    )
    assert tab.locator("#video-player video").evaluate("video => video.videoWidth") == 1536


def test_video_tab_reports_limits_errors_and_cancellation(tab, tmp_path):
    blank = np.zeros((32, 32, 3), np.uint8)
    (tmp_path / "notes.mp4").write_text("no")
    messages = {
        write_clip(
            tmp_path / "long.mp4", ((index, blank) for index in range(200))
        ): "takes up to 2 minutes",
        write_clip(tmp_path / "blank.mp4", [(0, blank)]): "Nobody was found",
        tmp_path / "notes.mp4": "'notes.mp4' is not a clip",
    }
    for path, message in messages.items():
        upload_file(tab, path, UPLOAD_SELECTOR)
        expect(tab.locator("#video-message")).to_contain_text(message)
        expect(tab.locator(".tracks button")).to_have_count(0)
    expect(tab.locator("#video-message")).not_to_contain_text("Errno")
    tab.locator("#video-example button").click()
    status = tab.locator("#video-tab .job-status")
    expect(status).to_contain_text("Following the people in corridor.mp4")
    expect(status).to_be_in_viewport()
    status.get_by_role("button", name="Cancel").click()
    expect(tab.locator("#video-message")).to_contain_text("Cancelled")
    expect(status).to_be_hidden()
    upload_file(tab, tmp_path / "blank.mp4", UPLOAD_SELECTOR)
    wait_for_job(tab, "video")
    expect(tab.locator("#video-message")).to_contain_text("Nobody was found")
