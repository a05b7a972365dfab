"""Links, the image that tabs share, and a class copy with a password, in a real Chromium."""

import json
import shutil
import subprocess
from urllib.parse import parse_qsl, urlsplit

import pytest
from browsing import (
    get_overlay_sources,
    run_and_wait_for_overlays,
    select_option,
    skip_measurements,
    upload_file,
    wait_until_idle,
)
from gradio_client import Client
from helpers import ASSETS, CROP, PORTRAIT, STREET, build_command, serve_app
from PIL import Image, ImageOps
from playwright.sync_api import expect

import softbio

PASSWORD = "tiefe Übung"
PAIR = ["peta-resnet18", "peta-resnet50"]


def get_url_parameters(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


def get_state(page, tab_name):
    return page.evaluate("name => window.softbio.getState(name)", tab_name)


@pytest.fixture(scope="module")
def space_url(tmp_path_factory, create_server_command):
    directory = tmp_path_factory.mktemp("class")
    (examples := directory / "lecture").mkdir()
    shutil.copy(CROP, examples / "1 red.png")
    shutil.copy(STREET, examples / '2 Straße & "Platz".jpg')
    shutil.copy(ASSETS / "pedestrian-coat.png", examples / "3 coat.png")
    space, environment = directory / "space", {"SOFTBIO_PASSWORD": PASSWORD}
    options = ["--examples", examples, "--pair", ",".join(PAIR), "--tabs", "about,compare"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SOFTBIO_PASSWORD", PASSWORD)
        subprocess.run(
            build_command("deploy", "lab/demo", "--dry-run", space, *options), check=True
        )
    with serve_app(space, create_server_command(space / "app.py"), **environment) as url:
        yield url


def log_in(page, password=PASSWORD):
    page.get_by_label("username").fill("student")
    page.get_by_label("password").fill(password)
    page.get_by_role("button", name="Login").click()


def test_link_reproduces_view_in_another_browser_on_class_space(open_url, space_url):
    log_in(page := open_url(space_url))
    expect(page.get_by_role("tab")).to_have_text(["About", "Compare"])
    skip_measurements(page)
    page.get_by_role("tab", name="Compare").click()
    expect(page.locator("#examples button")).to_have_count(3)
    expect(page.locator(".model-name")).to_have_text(PAIR)
    expect(page.get_by_text("Can I trust this?").first).to_be_hidden()
    run_and_wait_for_overlays(page, page.get_by_title('2 Straße & "Platz"').click)
    run_and_wait_for_overlays(page, page.get_by_label("Person 3").click)
    for selector in ("#cam-options", "#options"):
        page.locator(f"{selector} > button").click()
    select_option(page, "Second body network", "peta-resnet34")
    select_option(page, "Attribute", "Long hair")
    select_option(page, "Method", "LayerCAM")
    expect(page.locator("#overlays .legend")).to_contain_text("LayerCAM")
    wait_until_idle(page)
    box = softbio.analyze(STREET, "peta-resnet18")[2].box
    linked_box = json.loads(f"[{get_url_parameters(page)['person']}]")
    assert linked_box == pytest.approx(list(box), abs=3)  # The Space's JPEG is encoded anew.

    log_in(other_page := open_url(page.evaluate("location.href")))
    expect(other_page.locator("#overlays .legend")).to_contain_text("LayerCAM")
    expect(other_page.get_by_label("Person 3")).to_have_attribute("aria-pressed", "true")
    expect(other_page.locator(".model-name")).to_have_text(["peta-resnet18", "peta-resnet34"])
    assert get_overlay_sources(other_page) == get_overlay_sources(page)
    assert get_url_parameters(other_page) == get_url_parameters(page)
    expect(other_page.get_by_role("alert")).to_have_count(0)
    other_page.locator("#cam-options > button").click()
    expect(other_page.get_by_label("Method", exact=True)).to_have_value("LayerCAM")


def test_page_api_and_files_require_password(open_url, space_url):
    page = open_url(space_url)
    log_in(page, "wrong")
    expect(page.get_by_text("Incorrect Credentials")).to_be_visible()
    assert "1 red" not in page.request.get(space_url).text()

    client = Client(space_url, auth=("student", PASSWORD), verbose=False)
    assert PAIR[0] in [model["name"] for model in client.predict(api_name="/models")]
    upload = {"files": {"name": "a.png", "mimeType": "image/png", "buffer": CROP.read_bytes()}}
    api_url, request = f"{space_url}/gradio_api", page.request
    request.post(f"{space_url}/login", form={"username": "student", "password": PASSWORD})
    (path,) = request.post(f"{api_url}/upload", multipart=upload).json()
    assert request.get(f"{api_url}/file={path}").body() == CROP.read_bytes()
    page.context.clear_cookies()
    responses = [
        request.get(f"{space_url}/config"),
        request.get(f"{api_url}/info"),
        request.post(f"{api_url}/call/models", data={"data": []}),
        request.post(f"{api_url}/queue/join", data={"data": [], "fn_index": 0}),
        request.post(f"{api_url}/upload", multipart=upload),
        request.get(f"{api_url}/file={path}"),
    ]
    assert [response.status for response in responses] == [401] * len(responses)


def test_unknown_link_values_fall_back_with_notices(open_url, server_url):
    unknown = {"example": "<b>lost", "person": "1,2", "attribute": "wings", "body_first": "gone"}
    query = "&".join(f"{name}={value}" for name, value in unknown.items())
    page = open_url(f"{server_url}/?{query}&method=HiResCAM")
    notices = page.locator("#link-notices .notice")
    expect(notices).to_contain_text([f"{name} “{value}”" for name, value in unknown.items()])
    expect(notices).to_have_count(len(unknown))
    expect(page.locator("#overlays .legend")).to_contain_text("HiResCAM")
    assert not unknown.items() & get_url_parameters(page).items()
    page.locator(".chip[data-pick][aria-pressed=false]").first.click()
    expect(notices).to_have_count(0)
    page.goto(f"{server_url}/?tab=nowhere")
    expect(page.locator("#chart .bars")).to_have_count(2)
    expect(notices).to_contain_text(["tab “nowhere”"])


def test_tabs_share_upload_and_url_omits_it(page, tmp_path):
    skip_measurements(page)
    ImageOps.mirror(Image.open(PORTRAIT)).save(path := tmp_path / "private.png")
    run_and_wait_for_overlays(page, lambda: upload_file(page, path))
    wait_until_idle(page)
    assert not {"example", "person", "attribute"} & set(get_url_parameters(page))
    page.get_by_role("tab", name="Distance").click()
    model = softbio.load("utkface-efficientnet-b3")
    expected_age = softbio.analyze(path, model)[0].results[model.name].age.summary
    expect(page.locator(".lineup .age").first).to_have_text(expected_age)
    assert get_state(page, "distance")["picture"] == get_state(page, "compare")["picture"]
    wait_until_idle(page, "distance")
    assert get_url_parameters(page)["tab"] == "distance"
    assert not {"example", "person"} & set(get_url_parameters(page))

    upload_file(page, CROP, "#distance-upload")
    run_and_wait_for_overlays(page, page.get_by_role("tab", name="Compare").click)
    expect(page.locator(".description")).to_have_text(softbio.analyze(CROP)[0].description)
