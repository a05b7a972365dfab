import asyncio
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gradio as gr
import httpx
import pytest
from helpers import build_command
from starlette.responses import Response
from starlette.testclient import TestClient

from softbio import PictureError
from softbio.files import list_files
from softbio.ui import guard
from softbio.ui.actions import AppContext
from softbio.ui.distance.tab import _DistanceTab
from softbio.ui.guard import RequestGuard
from softbio.ui.registry import ModelRegistry
from softbio.ui.retention import RETENTION_SECONDS, delete_expired, evict_oldest_files
from softbio.ui.server import get_default_host
from softbio.ui.sessions import SessionStore

URL = "http://pictures.invalid/a.png"


@pytest.fixture
def client(tmp_path):
    """An in-process client of ``RequestGuard`` around an echo app. It opens no connection."""

    async def send_request_body(scope, receive, send):
        await Response((await receive())["body"])(scope, receive, send)

    return TestClient(RequestGuard(send_request_body, tmp_path / "uploads"))


def test_guard_allows_uploaded_files(client, tmp_path):
    path = str(tmp_path / "uploads" / "abc" / "a.png")
    event = {"data": [{"path": path}, "body"]}
    assert client.post("/gradio_api/queue/join", json=event).json() == event
    assert client.get(f"/gradio_api/file={path}").status_code == 200
    assert client.post("/gradio_api/upload", content=b"bytes").content == b"bytes"


@pytest.mark.parametrize("name", [URL, "{}/other.png", "{}/uploads/../other.png", "{}/uploads2/a"])
def test_guard_rejects_other_paths_and_urls(client, tmp_path, name):
    name = name.format(tmp_path)
    for data in ([{"path": name}], ["body", [{"nested": {"path": name}}]]):
        for route in ("queue/join", "call/predict", "call/v2/predict"):
            assert client.post(f"/gradio_api/{route}", json={"data": data}).status_code == 403
    assert client.get(f"/gradio_api/file={name}").status_code == 403


@pytest.mark.parametrize("route", [f"proxy={URL}", "run/predict", "deep_link", "component_server"])
def test_guard_rejects_unused_routes(client, route):
    assert client.post(f"/gradio_api/{route}", json={}).status_code == 403


def test_default_host_is_loopback_outside_spaces(monkeypatch):
    monkeypatch.delenv("SPACE_ID", raising=False)
    assert get_default_host() == "127.0.0.1"
    monkeypatch.setenv("SPACE_ID", "lab/softbio")
    assert get_default_host() == "0.0.0.0"


def test_expired_files_and_sessions_are_deleted(tmp_path):
    page = gr.Blocks(analytics_enabled=False)
    state_holder = gr.state_holder.StateHolder()
    state_holder.set_blocks(page)
    state_holder["session-id"].state_data[0] = SimpleNamespace()
    now = time.time()
    for name, age in {"old": RETENTION_SECONDS + 1, "new": 0}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
        os.utime(tmp_path / name / "a.png", (now - age, now - age))
    delete_expired(page, tmp_path, SessionStore(), now)
    assert [path.parent.name for path in tmp_path.rglob("a.png")] == ["new"]
    assert "session-id" in state_holder
    delete_expired(page, tmp_path, SessionStore(), now + 3600)
    assert not list(tmp_path.iterdir())
    assert "session-id" not in state_holder


def test_oldest_uploads_are_evicted_over_disk_budget(tmp_path):
    for age, name in enumerate(["new", "middle", "old"]):
        (tmp_path / name).write_bytes(bytes(40))
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    evict_oldest_files(tmp_path, 100)
    assert {path.name for path in tmp_path.iterdir()} == {"new", "middle"}


def test_hard_links_count_once_and_are_evicted_together(tmp_path):
    (tmp_path / "upload").write_bytes(bytes(60))
    (tmp_path / "link").hardlink_to(tmp_path / "upload")
    evict_oldest_files(tmp_path, 100)
    assert len(list(tmp_path.iterdir())) == 2
    evict_oldest_files(tmp_path, 50)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_chunked", [False, True])
def test_upload_over_total_limit_is_rejected_and_evicts_nothing(tmp_path, monkeypatch, is_chunked):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(guard, "DISK_BUDGET_BYTES", 2000)
    monkeypatch.setattr(guard, "_MAX_UPLOAD_BYTES", 1000)
    (existing_path := tmp_path / "other-session.png").write_bytes(bytes(900))
    page = gr.Blocks(analytics_enabled=False)
    page.max_file_size = None
    app = RequestGuard(gr.routes.App.create_app(page), tmp_path)
    part = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'

    async def post_files(file_count):
        chunks = [part + bytes(600) + b"\r\n"] * file_count + [b"--b--\r\n"]

        async def iter_chunks():
            for chunk in chunks:
                yield chunk

        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post(
                "http://testserver/gradio_api/upload",
                content=iter_chunks() if is_chunked else b"".join(chunks),
                headers={"Content-Type": "multipart/form-data; boundary=b"},
            )

    # Playwright may have an event loop running in the main thread.
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(asyncio.run, post_files(4)).result()
        assert (response.status_code, "1,000 bytes" in response.text) == (413, True)
        assert list_files(tmp_path) == [existing_path]
        assert executor.submit(asyncio.run, post_files(1)).result().status_code == 200


def test_missing_or_external_image_is_reported_as_expired(tmp_path):
    tab = _DistanceTab(AppContext(ModelRegistry(), tmp_path / "uploads"))
    (tmp_path / "outside.png").touch()
    for path in (tmp_path / "uploads" / "gone.png", tmp_path / "outside.png"):
        with pytest.raises(PictureError, match="expired"):
            tab.resolve_image_path({"path": str(path)})


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.3, 3])
def test_sigterm_during_warmup_exits_cleanly(tmp_path, delay):
    with subprocess.Popen(
        build_command("app"), cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as server:
        assert "is running" in server.stdout.readline()
        time.sleep(delay)
        server.terminate()
        assert server.wait(120) == 0
