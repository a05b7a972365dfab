"""Tests of the wheel and Space deployment. The Hub client is an autospecced mock."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import gradio as gr
import pytest
from gradio_client import Client, handle_file
from helpers import CROP, ROOT, build_command, serve_app
from huggingface_hub import HfApi, SpaceCard, SpaceInfo
from PIL import ExifTags, Image

import softbio
from softbio.detection import detr
from softbio.locks import create_fork_safe_lock
from softbio.models import device
from softbio.models.catalog import SHIPPED_MODELS
from softbio.models.model_io import MODEL_FILES
from softbio.ui.actions import Action, AppContext
from softbio.ui.batch.job import BatchRequest
from softbio.ui.batch.tab import MAX_FILES, _BatchTab
from softbio.ui.registry import ModelRegistry
from softbio.ui.sessions import Session

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture
def hub(monkeypatch):
    hub = create_autospec(HfApi, instance=True)
    hub.repo_exists.return_value = False
    hub.get_space_secrets.return_value = {}
    monkeypatch.delenv("SOFTBIO_PASSWORD", raising=False)
    hub.upload_folder.side_effect = lambda folder_path, **_: setattr(
        hub,
        "uploaded",
        {path.relative_to(folder_path).as_posix() for path in folder_path.rglob("*")},
    )
    monkeypatch.setattr("softbio.export.space.HfApi", lambda: hub)
    return hub


def test_deploy_defaults_to_private_and_uploads_only_named_models(cli, hub, custom_model_directory):
    (custom_model_directory / "notes.txt").write_text("private")
    run = cli("deploy", "lab/demo")
    assert "private" in run.out
    assert "paid plan" in run.err
    assert hub.create_repo.call_args.kwargs["visibility"] == "private"
    assert {f"weights/{name}/model.safetensors" for name in SHIPPED_MODELS} < hub.uploaded
    assert not [name for name in hub.uploaded if name.startswith("models") or "pycache" in name]
    assert cli("deploy", "lab/demo", "-m", "mine", "--public", "--zerogpu").ok
    assert hub.create_repo.call_args.kwargs["visibility"] == "public"
    assert hub.create_repo.call_args.kwargs["space_hardware"] == "zero-a10g"
    assert {Path(name).name for name in hub.uploaded if name.startswith("models/mine/")} == set(
        MODEL_FILES
    )


@pytest.mark.parametrize(("visibility", "private"), [("public", False), ("protected", True)])
def test_deploy_requires_flags_to_overwrite_or_publish_existing_space(
    cli, hub, visibility, private
):
    hub.repo_exists.return_value = True
    hub.space_info.return_value = SpaceInfo(id="lab/demo", private=private, visibility=visibility)
    assert "--overwrite" in cli("deploy", "lab/demo").error
    for flags in ([], ["--public" if private else "--protected"]):
        assert f"is {visibility}" in cli("deploy", "lab/demo", "--overwrite", *flags).error
    hub.upload_folder.assert_not_called()
    assert visibility in cli("deploy", "lab/demo", "--overwrite", f"--{visibility}").out
    hub.space_info.return_value = SpaceInfo(id="lab/demo", private=True, visibility="private")
    assert cli("deploy", "lab/demo", "--overwrite").ok
    hub.update_repo_settings.assert_not_called()


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("options", "expected_python", "expected_pins"),
    [
        ([], PYTHON_VERSION, set()),
        (["--zerogpu"], "3.12.12", {"torch==2.8.0", "torchvision==0.23.0"}),
    ],
)
def test_only_zerogpu_pins_python_and_torch(
    cli, hub, tmp_path, dry_run, options, expected_python, expected_pins
):
    space = tmp_path / "space"
    hub.upload_folder.side_effect = lambda folder_path, **_: shutil.copytree(folder_path, space)
    assert cli("deploy", "lab/demo", *options, *(["--dry-run", space] if dry_run else [])).ok
    assert SpaceCard.load(space / "README.md").data.python_version == expected_python
    actual, reference = (
        set((root / "requirements.txt").read_text().splitlines()) for root in (space, ROOT)
    )
    assert actual - reference == expected_pins
    assert len(actual) == len(reference)


def test_deploy_reports_invalid_arguments_and_hub_errors(cli, hub, tmp_path):
    assert "USER/SPACE" in cli("deploy", "demo").error
    (tmp_path / "notes.txt").touch()
    assert "not empty" in cli("deploy", "lab/demo", "--dry-run", ".").error
    hub.create_repo.side_effect = OSError("402 Payment Required")
    assert "paid plan" in cli("deploy", "lab/demo").error


@pytest.fixture
def examples_directory(tmp_path):
    (directory := tmp_path / "lecture").mkdir()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Artist: "Private Name", ExifTags.Base.Orientation: 6})
    for name in ("a.jpg", "b.png"):
        Image.new("RGB", (40, 20), "red").save(directory / name, exif=exif, comment="Private Name")
    (directory / "notes.txt").write_text("Private Name")
    return directory


def test_dry_run_lists_examples_and_strips_metadata(cli, examples_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("SOFTBIO_PASSWORD", "class-secret")
    run = cli("deploy", "lab/demo", "--public", "--examples", "lecture", "--dry-run", "space")
    assert "Anyone can open the app, with the password." in run.out
    assert "including examples and models, without the password" in run.out
    assert run.out.endswith("without EXIF data:\n  a.jpg\n  b.png\n")
    paths = sorted((tmp_path / "space/class-examples").iterdir())
    assert [path.name for path in paths] == ["a.jpg", "b.png"]
    for path in paths:
        with Image.open(path) as image:
            assert (image.size, dict(image.getexif())) == ((20, 40), {})
        assert b"Private Name" not in path.read_bytes()
    script = (tmp_path / "space/app.py").read_text()
    assert "require_password=True" in script
    assert "class-secret" not in script + run.out + run.err


def test_password_becomes_secret_before_upload_and_survives_update(cli, hub, monkeypatch):
    assert "can open the app, without a password" in cli("deploy", "lab/demo").out
    hub.add_space_secret.assert_not_called()
    hub.get_space_secrets.return_value = {"SOFTBIO_PASSWORD": None}
    assert json.loads(cli("deploy", "lab/demo", "--json").out)["password"]
    hub.reset_mock()
    monkeypatch.setenv("SOFTBIO_PASSWORD", "class-secret")
    assert cli("deploy", "lab/demo").ok
    hub.add_space_secret.assert_called_once_with("lab/demo", "SOFTBIO_PASSWORD", "class-secret")
    call_names = [call[0] for call in hub.method_calls]
    assert call_names.index("add_space_secret") < call_names.index("upload_folder")


def test_launch_refuses_to_start_without_required_password(monkeypatch):
    monkeypatch.setenv("SOFTBIO_PASSWORD", "")
    with pytest.raises(softbio.SoftbioError, match="SOFTBIO_PASSWORD is empty"):
        softbio.launch(require_password=True)


@pytest.mark.parametrize("command", [["app"], ["deploy", "lab/demo", "--dry-run", "space"]])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tabs", "compare,slides"], "no tab 'slides'"),
        (["--pair", "peta-resnet18"], "expected two of"),
        (["--pair", "peta-resnet18,celeba-resnet18"], "cannot be compared"),
        (["--examples", "missing"], "Cannot list missing"),
        (["--examples", "."], "has 0 images"),
    ],
)
def test_invalid_page_option_is_rejected(cli, tmp_path, command, options, message):
    assert message in cli(*command, *options).error
    assert not (tmp_path / "space").exists()


def test_sdk_version_matches_requirements():
    version = SpaceCard.load(ROOT / "softbio/export/space_card.md").data.sdk_version
    assert f"gradio~={version}\n" in (ROOT / "requirements.txt").read_text()


@pytest.mark.slow
def test_installed_wheel_predicts_and_assembles_working_space(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_packages := tmp_path / "site")
    assert "LicenseRef-Research-Weights" in next(site_packages.glob("*-info/METADATA")).read_text(
        "utf-8"
    )
    assert (site_packages / "softbio" / "py.typed").exists()

    def run_installed_cli(*arguments):
        return subprocess.check_output(build_command(*arguments), cwd=site_packages, text=True)

    directories = [
        Path(entry["folder"]) for entry in json.loads(run_installed_cli("models", "--json"))
    ]
    assert {directory.relative_to(site_packages).name for directory in directories} == set(
        SHIPPED_MODELS
    )
    assert "Long hair" in run_installed_cli(
        "predict", "softbio/bundled/assets/pedestrian-red.png", "--framing", "crop"
    )
    run_installed_cli("deploy", "lab/demo", "--dry-run", space := tmp_path / "space")
    card = SpaceCard.load(space / "README.md").data
    assert (card.sdk, card.app_file, card.python_version) == ("gradio", "app.py", PYTHON_VERSION)
    assert card.preload_from_hub == [f"{detr.DETECTOR} {','.join(detr._FILES)} {detr.REVISION}"]
    assert (space / "requirements.txt").read_text() == (ROOT / "requirements.txt").read_text()
    with serve_app(space, [sys.executable, "app.py"]) as url:
        (person,) = Client(url, verbose=False).predict(handle_file(CROP), api_name="/predict")
    assert person["results"]["people-resnet34"]["attributes"]["top_red"]["present"]


@pytest.fixture
def zerogpu(monkeypatch):
    """A fake ``spaces`` module that records requested durations and enforces a quota."""
    spaces = SimpleNamespace(durations=[], quota=120)

    def run_with_quota(function, duration, *arguments):
        spaces.durations.append(duration(*arguments))
        if spaces.durations[-1] * 1.5 > spaces.quota:
            raise RuntimeError("ZeroGPU quota exceeded")
        return function(*arguments)

    spaces.GPU = lambda duration: lambda function: partial(run_with_quota, function, duration)
    monkeypatch.setitem(sys.modules, "spaces", spaces)
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    return spaces


def test_on_zerogpu_cuda_is_used_only_inside_a_lease(zerogpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    run = device.with_leased_gpu(device.get_default_device, lambda: 10)
    assert (run().type, device.get_default_device().type) == ("cuda", "cpu")
    zerogpu.quota = 0
    assert run().type == "cpu"
    monkeypatch.delenv("SPACES_ZERO_GPU")
    assert device.get_default_device().type == "cuda"


def test_batch_is_validated_before_gpu_lease_and_fits_quota(zerogpu, tmp_path):
    with gr.Blocks(analytics_enabled=False):
        (tab := _BatchTab(AppContext(ModelRegistry(), tmp_path))).build()
    options = {"rule": "", "overlays": False, "hide_faces": False, "framing": "crop"}

    def render_summary(files):
        state = (
            tab.initial_state | options | {"files": files, "models": ["peta-resnet18"], "run": True}
        )
        values = tab.render(action := Action(1, state, session := Session()))
        while action.needs_follow_up:
            values = tab.render(action := Action(1, state, session, is_follow_up=True))
        return values[tab.summary]

    assert "at least one picture" in render_summary([])
    assert zerogpu.durations == []
    assert "People: 1" in render_summary([str(shutil.copy(CROP, tmp_path))])
    largest_job = BatchRequest([CROP] * MAX_FILES, [], *options.values())
    assert zerogpu.durations[0] < largest_job.gpu_seconds <= 120 / 1.5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_inherits_no_acquired_lock():
    lock = create_fork_safe_lock()
    lock.acquire()
    threading.Timer(0.2, lock.release).start()
    if not (child := os.fork()):
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0
