"""Rapid actions against slow models: once idle, the page shows the last action."""

import csv
import random
import shutil

import pytest
from browsing import (
    PEOPLE_PAIR,
    assert_figure_matches,
    download_file,
    get_overlay_sources,
    select_option,
    upload_file,
    wait_for_job,
    wait_for_measurements,
    wait_until_idle,
)
from clips import write_clip
from helpers import ASSETS, CROP, PORTRAIT, STREET, TEST_IMAGES, serve_app, wait_until
from PIL import Image
from playwright.sync_api import expect

import softbio
from softbio.imaging.distance import simulate_distance
from softbio.imaging.read import read_image
from softbio.inference.predictions import format_probability
from softbio.ui.sessions import SessionStore

# Occlusion blocks while the file "block" exists, and jobs while "block-jobs" does. A renamed ResNet
# replaces the swap model.
SLOW_SERVER_SCRIPT = """
import time
from dataclasses import replace
from pathlib import Path

import softbio
from softbio.inference.model import Model
from softbio.ui.actions import ActionSuperseded
from softbio.ui.compare import measurements
from softbio.ui.job_runner import JobRunner

def compute_when_unblocked(*arguments, on_progress):
    try:
        while Path("block").exists():
            Path("started").touch()
            on_progress(0)
            time.sleep(0.02)
    except ActionSuperseded:
        Path("cancelled").touch()
        raise
    return softbio.compute_heatmaps(*arguments, on_progress=on_progress)

def submit_blocked(runner, queue_name, job, compute, submit=JobRunner.submit):
    def run_when_unblocked(on_progress):
        # An audit starts only after its labels are read.
        while Path("block-jobs").exists() and job.description != "Reading the labels":
            on_progress(0)
            time.sleep(0.02)
        return compute(on_progress)

    with open("jobs.log", "a") as log:
        print(job.description, file=log)
    submit(runner, queue_name, job, run_when_unblocked)

JobRunner.submit = submit_blocked
measurements.compute_heatmaps = compute_when_unblocked
original_predict = Model.predict_pixels
Model.predict_pixels = lambda *arguments: time.sleep(0.25) or original_predict(*arguments)
softbio.launch(replace(softbio.load("people-resnet34"), name="people-siglip2"))
"""
SUIT = ASSETS / "pedestrian-suit.png"
COAT = ASSETS / "pedestrian-coat.png"
EXAMPLES = {"Pedestrian in red": CROP, "Pedestrian in a coat": COAT}
LABELS = {"long_hair": "Long hair", "backpack": "Backpack", "coat": "Coat"}


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("slow")


@pytest.fixture(scope="module")
def address(server_directory, create_server_command):
    (script_path := server_directory / "server.py").write_text(SLOW_SERVER_SCRIPT)
    with serve_app(server_directory, create_server_command(script_path)) as address:
        yield address


@pytest.fixture
def page(open_session, address):
    page = open_session(address)
    for selector in ("#cam-options", "#options"):
        page.locator(f"{selector} > button").click()
    return page


def run_random_action(page, expected, rng):
    """Perform a random action on ``page``, and update ``expected`` with the resulting state."""
    kind = rng.choice(["upload", "upload", "example", "attribute", "network", "against"])
    if kind == "upload":
        expected |= {"image": rng.choice([CROP, SUIT, COAT]), "attribute": None}
        upload_file(page, expected["image"])
    elif kind == "example":
        label = rng.choice(list(EXAMPLES))
        expected |= {"image": EXAMPLES[label], "attribute": None}
        page.get_by_title(label).click()
    elif kind == "attribute":
        expected["attribute"] = rng.choice(list(LABELS))
        select_option(page, "Attribute", LABELS[expected["attribute"]])
    elif kind == "network":
        expected["first"] = rng.choice(["people-resnet18", "people-resnet34"])
        select_option(page, "First body network", expected["first"])
    else:
        expected["against"] = not expected["against"]
        page.get_by_label("Show evidence against").click()
    page.wait_for_timeout(rng.choice([0, 0, 100, 400]))


@pytest.mark.parametrize("seed", range(3))
def test_compare_renders_last_action(page, seed):
    rng = random.Random(seed)
    expected = {"image": CROP, "attribute": None, "first": "people-resnet18", "against": False}
    for _ in range(3):
        for _ in range(4):
            run_random_action(page, expected, rng)
        with page.expect_download(timeout=120_000) as download:
            page.get_by_role("button", name="Download figure").click()
        wait_until_idle(page)
        name = page.locator(".overlays").get_attribute("data-attribute")
        assert name == (expected["attribute"] or name)
        subject = softbio.analyze(expected["image"], expected["first"], framing="crop")[0]
        result = subject.results[expected["first"]]
        prediction = result.attributes[name]
        expect(page.locator(".overlay.first .model-name")).to_have_text(expected["first"])
        expect(page.locator(".overlay.first .answer")).to_have_text(
            f"{prediction.label}: {prediction.verdict} {format_probability(prediction.probability)}"
        )
        assert page.get_by_label("Attribute", exact=True).input_value().startswith(prediction.label)
        expect(page.get_by_label("First body network")).to_have_value(expected["first"])
        expect(page.get_by_label("Show evidence against")).to_be_checked(
            checked=expected["against"]
        )
        assert download.value.suggested_filename == f"{expected['image'].stem}-{name}.png"
        model_names = expected["first"], *({*PEOPLE_PAIR} - {expected["first"]})
        assert_figure_matches(
            download.value.path(), expected["image"], model_names, name, expected["against"]
        )


def select_tab(page, name):
    page.get_by_role("tab", name=name.title()).click()
    expect(page.locator(f"#{name}-tab")).to_be_visible()
    wait_until_idle(page, name)


def start_batch(page, path):
    select_tab(page, "batch")
    upload_file(page, path, "#batch-upload")
    expect(page.locator("#batch-upload .file-preview tr")).to_have_count(1)
    page.get_by_role("button", name="Run batch").click()


def test_jobs_survive_tab_changes_and_reloads_and_match_the_commands(
    open_url, address, server_directory, cli, tmp_path
):
    for path in (CROP, SUIT):
        shutil.copy(path, tmp_path)
    (tmp_path / "mine.csv").write_text(f"file,jeans\n{CROP.name},yes\n{SUIT.name},no\n")
    write_clip(tmp_path / "short.mp4", [(0, read_image(ASSETS / "shop.jpg")[100:, :160])])
    (block_path := server_directory / "block-jobs").touch()
    descriptions = {
        "video": "Following the people in short.mp4",
        "audit": "Checking the pictures of mine.csv",
        "batch": "Reading the pictures",
    }
    page = open_url(f"{address}/?tab=video")
    expect(page.locator("#video-upload")).to_be_visible()
    upload_file(page, tmp_path / "short.mp4", "#video-upload")
    select_tab(page, "audit")
    upload_file(page, tmp_path / "mine.csv", "#audit-upload")
    expect(page.locator("#audit-message")).to_contain_text("no pictures yet")
    upload_file(page, [CROP, SUIT], "#audit-upload")
    expect(page.locator("#audit-tab .job-status")).to_contain_text(descriptions["audit"])
    start_batch(page, CROP)
    expect(page.locator("#batch-tab .job-status")).to_contain_text(descriptions["batch"])

    for name in random.Random(0).sample([*descriptions] * 2 + ["about", "reload", "reload"], 9):
        if name == "reload":
            page.reload()
            expect(page.locator(".action-tab:visible, #about:visible")).to_have_count(1)
        elif name == "about":
            page.get_by_role("tab", name="About").click()
        else:
            select_tab(page, name)
            expect(page.locator(f"#{name}-tab .job-status")).to_contain_text(descriptions[name])
    select_tab(page, "batch")
    other_page = open_url(f"{address}/?tab=batch")
    start_batch(other_page, SUIT)
    expect(other_page.locator("#batch-tab .job-status")).to_contain_text("Queued")
    other_page.close()
    block_path.unlink()

    def read_download(name, role="link"):
        return download_file(page, page.get_by_role(role, name=name)).path().read_bytes()

    wait_for_job(page, "batch")
    for label, flag in (("JSON Lines", "--json"), ("CSV", "--csv")):
        text = cli("predict", CROP.name, flag).out
        assert read_download(label).decode() == text
    (row,) = csv.DictReader(text.splitlines())
    expect(page.locator("#batch-people .card")).to_contain_text(row["description"])

    select_tab(page, "video")
    options = [f"--model={name}" for name in (*PEOPLE_PAIR, "utkface-efficientnet-b3")]
    assert cli("predict", "short.mp4", *options, "--out", "a.csv", "--mot", "a.txt").ok
    wait_for_job(page, "video")
    assert read_download("CSV") == (tmp_path / "a.csv").read_bytes()
    assert read_download("MOT") == (tmp_path / "a.txt").read_bytes()
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    expect(page.locator(".tracks small")).to_have_text([row["description"] for row in rows])

    select_tab(page, "audit")
    expect(page.locator("#audit-summary")).to_contain_text("mine.csv: 2 pictures")
    assert cli("evaluate", *PEOPLE_PAIR, "--data", "mine.csv", "--report", "a.html").ok
    assert read_download("Download audit", "button") == (tmp_path / "a.html").read_bytes()
    submitted = (server_directory / "jobs.log").read_text().splitlines()
    # The other session submitted the second batch.
    assert [submitted.count(text) for text in descriptions.values()] == [1, 1, 2]


def test_upload_cancels_score_cam_and_clears_results(page):
    select_option(page, "Method", "Score-CAM")
    expect(page.locator("#overlays .progress-level")).to_contain_text("Score-CAM")
    upload_file(page, TEST_IMAGES / "chelsea.jpg")
    wait_until_idle(page)
    expect(page.locator("#message")).to_contain_text("Nobody was found")
    assert get_overlay_sources(page) == []
    expect(page.get_by_role("button", name="Download figure")).to_be_disabled()


def test_grad_cam_precedes_occlusion_and_new_action_cancels_it(page, server_directory):
    (block_path := server_directory / "block").touch()
    upload_file(page, SUIT)
    wait_until_idle(page)
    wait_until((server_directory / "started").exists)
    expect(page.locator(".overlay .cam img")).to_have_count(2)
    expect(page.locator(".overlay .placeholder")).to_have_count(2)
    expect(page.locator(".overlays")).to_have_css("opacity", "1")
    page.get_by_title("Pedestrian in red").click()
    wait_until((server_directory / "cancelled").exists)
    block_path.unlink()
    expect(page.locator(".overlay .occlusion img")).to_have_count(2)


def test_follow_up_keeps_dropdown_open(page, server_directory):
    (block_path := server_directory / "block").touch()
    upload_file(page, COAT)
    wait_until_idle(page)
    page.get_by_label("Attribute", exact=True).fill("Back")
    block_path.unlink()
    wait_for_measurements(page)
    expect(page.locator(".overlay .occlusion img")).to_have_count(2)
    expect(page.get_by_label("Attribute", exact=True)).to_have_value("Back")
    expect(page.get_by_role("option", name="Backpack")).to_be_visible()


def test_swap_button_toggles_second_model(page):
    page.get_by_role("button", name="Swap in").click()
    expect(page.locator(".model-name")).to_have_text(["people-resnet18", "people-siglip2"])
    expect(page.get_by_label("Second body network")).to_have_value("people-siglip2")
    page.get_by_role("button", name="Back to ResNet34").click()
    expect(page.locator(".model-name")).to_have_text(["people-resnet18", "people-resnet34"])


def test_upload_resets_framing_and_model_change_keeps_person(page):
    page.locator("#options").get_by_label("A crop of one person").check()
    upload_file(page, STREET)
    expect(page.locator(".scene button")).to_have_count(8)
    expect(page.locator("#options").get_by_label("Decide for me")).to_be_checked()
    select_option(page, "First body network", "peta-resnet18")
    page.get_by_label("Person 4").click()
    wait_until_idle(page)
    expect(page.get_by_label("Person 4")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".overlay .model-name")).to_have_text(["peta-resnet18", "peta-resnet34"])


def test_distance_renders_last_action(page, tmp_path):
    Image.open(PORTRAIT).convert("L").save(grey := tmp_path / "grey.png")
    page.get_by_role("tab", name="Distance").click()
    rng, model = random.Random(0), softbio.load("utkface-efficientnet-b3")
    for _ in range(3):
        metres = rng.randrange(2, 21)
        page.get_by_label("range slider for Simulated distance").fill(str(metres))
        for image_path in rng.sample([grey, PORTRAIT, grey, PORTRAIT], 2):
            if image_path == grey:
                upload_file(page, grey, "#distance-upload")
            else:
                page.locator("#distance-examples").get_by_title("Portrait").click()
        wait_until_idle(page, "distance")
        original = softbio.analyze(image_path, model)[0].results[model.name]
        expect(page.locator(".lineup .age").first).to_have_text(original.age.summary)
        simulated = model.predict(simulate_distance(original.crop, metres))
        expect(page.locator(".chosen .age")).to_have_text(simulated.age.summary)
        expect(page.locator(".chosen h4")).to_contain_text(f"{metres} m")


def test_tab_key_closes_dropdown_and_outlines_focused_checkbox(page):
    page.get_by_label("Attribute", exact=True).click()
    expect(page.get_by_role("listbox")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.get_by_role("listbox")).to_have_count(0)
    page.locator("#cam-options > button").focus()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Show evidence against")).to_have_css("outline-style", "solid")


def test_session_store_evicts_least_recently_used_cache():
    sessions = SessionStore(budget_bytes=100)
    first, second = (sessions.register_action(name, "compare", 1) for name in "ab")
    for session in (first, second):
        sessions.set_cache(session, "view", 40)
    assert sessions.register_action("a", "compare", 0).latest_action_number == 1
    sessions.set_cache(third := sessions.register_action("c", "compare", 1), "view", 40)
    assert [session.cache for session in (first, second, third)] == ["view", None, "view"]
