"""Every tab handles the next action after a failure. The server is launched from a thread."""

import pytest
from browsing import (
    get_overlay_sources,
    run_and_wait_for_overlays,
    skip_measurements,
    upload_file,
    wait_until_idle,
)
from helpers import serve_app
from playwright.sync_api import expect

# While the file "fault" exists, a tab raises, or returns a chart that Gradio rejects.
SERVER_SCRIPT = """
import threading
from pathlib import Path

import softbio
from softbio.ui.actions import ActionTab

original_connect = ActionTab.connect_controls

def connect_with_fault(tab, *arguments):
    original_render, fault = tab.render, Path("fault")

    def render(action):
        if not fault.exists():
            return original_render(action)
        if fault.read_text() == "postprocess":
            return {tab.chart: object()}
        raise IndexError("/private/path")

    tab.render = render
    original_connect(tab, *arguments)

ActionTab.connect_controls = connect_with_fault
thread = threading.Thread(target=softbio.launch)
thread.start()
thread.join()
"""
ERROR_MESSAGE = "Something went wrong on the server"


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("faulty")


@pytest.fixture(scope="module")
def address(server_directory, create_server_command):
    (script_path := server_directory / "server.py").write_text(SERVER_SCRIPT)
    with serve_app(server_directory, create_server_command(script_path)) as address:
        yield address


@pytest.fixture
def page(open_session, address):
    skip_measurements(page := open_session(address))
    return page


@pytest.fixture
def fault_path(server_directory):
    yield (path := server_directory / "fault")
    path.unlink(missing_ok=True)


def test_every_tab_recovers_from_an_exception(page, fault_path, tmp_path):
    def simulate_failure(name):
        fault_path.write_text("handler")
        page.get_by_role("tab", name=name.title()).click()
        if name in ("compare", "batch"):  # Selecting these tabs again dispatches no action.
            page.evaluate("name => window.softbio.dispatch(name)", name)
        tab = page.locator(f"#{name}-tab")
        expect(tab.get_by_role("alert")).to_contain_text(ERROR_MESSAGE)
        expect(tab).not_to_contain_text("/private/path")
        wait_until_idle(page, name)
        fault_path.unlink()
        return tab

    simulate_failure("compare")
    assert get_overlay_sources(page) == []
    run_and_wait_for_overlays(page, page.get_by_title("Pedestrian in a coat").click)
    expect(page.locator("#chart .bars")).to_have_count(2)
    expect(page.locator("#message")).to_be_hidden()

    for name, suffix, expected in (
        ("distance", "jpg", "is not a picture"),
        ("video", "mp4", "is not a clip"),
        ("audit", "txt", "'notes.txt' have no pictures yet"),
    ):
        tab = simulate_failure(name)
        (path := tmp_path / f"notes.{suffix}").write_text("no")
        upload_file(page, path, f"#{name}-upload")
        expect(tab.get_by_role("alert")).to_contain_text(expected)

    tab = simulate_failure("batch")
    tab.get_by_role("button", name="Run batch").click()
    expect(tab.get_by_role("alert")).to_contain_text("Add at least one picture")

    tab = simulate_failure("evidence")
    page.get_by_role("tab", name="About").click()
    page.get_by_role("tab", name="Evidence").click()
    expect(tab.locator("#trust-sentence .sentence")).to_be_visible()
    expect(tab.locator("#evidence-depth .point").first).to_be_visible()


def test_tab_recovers_from_a_failure_inside_gradio(page, fault_path):
    fault_path.write_text("postprocess")
    page.get_by_title("Pedestrian in a suit").click()
    wait_until_idle(page)
    fault_path.unlink()
    run_and_wait_for_overlays(page, page.get_by_title("Pedestrian in a coat").click)
    expect(page.locator("#overlays").get_by_text("Error", exact=True)).to_be_hidden()
