"""Interrupted jobs, ``--resume``, and the checks of output paths."""

import csv
import json
import ntpath
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from clips import write_clip
from helpers import ASSETS, CROP, PORTRAIT, STREET
from PIL import Image

from softbio import SoftbioError
from softbio.cli import clips
from softbio.imaging.read import read_image
from softbio.imaging.video import Clip
from softbio.inference import batch
from softbio.inference.loading import load_models
from softbio.inference.video import VideoAnalyzer, analyze_clip
from softbio.inference.video_checkpoint import decode_analyzer, encode_analyzer
from softbio.jobs import open_job
from softbio.reporting import batch_output
from softbio.training.teacher import zero_shot

SCENE = read_image(STREET)[240:432, :256]
PREDICT = ("predict", "crops", "-m", "peta-resnet18", "--framing", "crop", "-o", "out.jsonl")
# Runs the command, and kills its own process in the clip's third detection.
KILL_SCRIPT = """
import os, signal
from softbio.cli import clips, main
clips._MIN_CHECKPOINT_INTERVAL_SECONDS, clips._MAX_CHECKPOINT_OVERHEAD = 0, 1
process_frame = clips.VideoAnalyzer.process_frame
def process_until_killed(analyzer, frame):
    process_frame(analyzer, frame)
    if frame.index == 2:
        os.kill(os.getpid(), signal.SIGKILL)
clips.VideoAnalyzer.process_frame = process_until_killed
main()
"""


@pytest.fixture(autouse=True)
def crop_directory(tmp_path, monkeypatch):
    """Five crops, in batches of two."""
    monkeypatch.setattr(batch, "_MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(zero_shot, "_BATCH_SIZE", 2)
    (directory := tmp_path / "crops").mkdir()
    for path in (ASSETS / "audit").glob("0[1-5].jpg"):
        shutil.copy(path, directory)
    return directory


@pytest.fixture(autouse=True)
def sigint_handler():
    """Handle SIGINT, which a process that a shell starts in the background ignores."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_call(monkeypatch, owner, name, call_number, signal_number=signal.SIGINT):
    """Raise a signal after call ``call_number`` of a function. Return a list of every call."""
    function, calls = getattr(owner, name), []

    def call_and_interrupt(*arguments):
        calls.append(arguments)
        result = function(*arguments)
        if len(calls) == call_number:
            signal.raise_signal(signal_number)
        return result

    monkeypatch.setattr(owner, name, call_and_interrupt)
    return calls


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_resumed_predict_matches_uninterrupted_run(cli, tmp_path, monkeypatch, signal_number):
    (tmp_path / "crops/00.jpg").write_text("no")
    arguments = (*PREDICT, "--overlays", "maps")
    assert not cli(*arguments).ok
    expected, expected_directories = Path("out.jsonl").read_bytes(), list_names(Path("maps"))
    Path("out.jsonl").unlink()
    shutil.rmtree("maps")
    calls = interrupt_call(monkeypatch, batch_output, "save_overlays", 3, signal_number)
    assert "out.jsonl.partial keeps the results of 2 inputs" in cli(*arguments).err
    assert list_names(tmp_path) == ["crops", "maps", "out.jsonl.partial"]
    assert "Pass --resume" in cli(*arguments).error
    run = cli(*arguments, "--resume")
    assert (run.ok, "00.jpg" in run.err, len(calls)) == (False, True, 3 + 4)
    assert Path("out.jsonl").read_bytes() == expected
    assert list_names(Path("maps")) == expected_directories
    assert list_names(tmp_path) == ["crops", "maps", "out.jsonl"]


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        (["-m", "peta-resnet34"], "--model"),
        (["--thresholds", "0.5"], "--thresholds"),
        (["--framing", "auto"], "--framing"),
        (["--rate", 4], "--rate"),
        (["--overlays", "maps"], "--overlays"),
    ],
)
def test_resume_rejects_other_settings(cli, monkeypatch, options, setting):
    interrupt_call(monkeypatch, batch, "predict_subjects", 2)
    assert not cli(*PREDICT).ok
    assert setting in cli(*PREDICT, *options, "--resume").error
    assert "Resuming after 2 of 5" in cli(*PREDICT, "--resume").err


def test_resume_processes_changed_inputs_and_overwrite_restarts(cli, monkeypatch):
    interrupt_call(monkeypatch, batch, "predict_subjects", 3)
    assert not cli(*PREDICT).ok
    shutil.copy(CROP, "crops/02.jpg")
    shutil.copy("out.jsonl.partial", "other.jsonl.partial")
    assert "Resuming after 3 of 5" in cli(*PREDICT, "--resume").err
    assert "Starting again" in cli(*PREDICT, "-o", "other.jsonl", "--overwrite").err
    actual, expected = (
        [json.loads(line)["box"] for line in Path(name).read_text().splitlines()]
        for name in ("out.jsonl", "other.jsonl")
    )
    assert actual == expected


def test_full_disk_keeps_committed_batches(tmp_path):
    paths, output_path = [tmp_path / "a", tmp_path / "b"], tmp_path / "out.csv"
    with (
        pytest.raises(SoftbioError, match="Free some disk space"),
        open_job(output_path, resume=False, overwrite=False) as job,
    ):
        job._journal.execute("PRAGMA max_page_count = 10")
        list(job.run(paths, lambda _: [["first"], ["x" * 100_000]], "Testing"))
    with open_job(output_path, resume=True, overwrite=False) as job:
        assert list(job.run(paths, lambda _: [["second"]], "Testing")) == ["first", "second"]


def test_running_job_is_locked(cli, tmp_path):
    with open_job(tmp_path / "out.jsonl", resume=False, overwrite=False):
        assert "Another process is running" in cli(*PREDICT, "--overwrite").error


@pytest.mark.slow
def test_clip_resumes_after_sigkill(cli, tmp_path, monkeypatch):
    write_clip(tmp_path / "a.mp4", ((k / 4, np.roll(SCENE, 3 * k, 1)) for k in range(4)))
    arguments = ["predict", str(CROP), "a.mp4", "-m", "peta-resnet18"]
    assert cli(*arguments, "-o", "expected.csv", "--mot", "expected.txt").ok
    arguments += ["-o", "actual.csv", "--mot", "actual.txt"]
    process = subprocess.run([sys.executable, "-c", KILL_SCRIPT, *arguments])
    assert process.returncode == -signal.SIGKILL
    (tmp_path / "partial-1-actual.csv").touch()
    calls = interrupt_call(monkeypatch, clips.VideoAnalyzer, "process_frame", None)
    assert cli(*arguments, "--resume").ok
    assert [frame.index for _, frame in calls] == [2, 3]
    for suffix in (".csv", ".txt"):
        assert Path(f"actual{suffix}").read_text() == Path(f"expected{suffix}").read_text() != ""
    assert list(tmp_path.glob("*partial*")) == []


def test_failed_annotated_clip_keeps_other_outputs(cli, tmp_path, monkeypatch):
    write_clip(tmp_path / "a.mp4", [(0, SCENE)])
    arguments = ["predict", "a.mp4", "-m", "peta-resnet18", "-o", "out.csv", "--mot", "out.txt"]
    arguments += ["--annotated", "out.mp4"]
    with monkeypatch.context() as context:
        context.setattr(clips, "write_annotated_clip", Mock(side_effect=OSError(28, "No space")))
        assert "No space" in cli(*arguments).error
    assert ",ok," in (expected := Path("out.csv").read_text())
    assert Path("out.txt").read_text().startswith("1,1,")
    monkeypatch.setattr(clips.VideoAnalyzer, "process_frame", None)
    assert cli(*arguments, "--resume").ok
    assert Path("out.csv").read_text() == expected
    assert list_names(tmp_path) == ["a.mp4", "crops", "out.csv", "out.mp4", "out.txt"]


def test_checkpoint_restores_face_results_and_their_models(tmp_path):
    models = load_models(["people-resnet18", "celeba-resnet18", "utkface-efficientnet-b3"])
    clip = Clip(write_clip(tmp_path / "a.mp4", [(0, read_image(PORTRAIT))]))
    (expected,) = analyze_clip(clip, analyzer := VideoAnalyzer(models), 4, lambda _: None)
    restored_analyzer = decode_analyzer(encode_analyzer(analyzer), models)
    (actual,) = analyze_clip(clip, restored_analyzer, 4, None)
    assert actual.to_dict() == expected.to_dict()
    assert [result.source_model for result in actual.results.values()] == models


def test_checkpoint_with_foreign_global_is_rejected():
    with pytest.raises(SoftbioError, match=r"builtins\.print is not allowed"):
        decode_analyzer(pickle.dumps(print), [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--csv", "--out", "c.mp4"], "c.mp4 is an input"),
        (["--mot", "link.txt"], "link.txt is an input"),
        (["crops", "--mot", "crops/01.jpg"], "01.jpg is an input"),
        (["--out", "t.csv", "--mot", "crops/../T.csv"], "conflicts with another output"),
        (["--out", "t.csv", "--mot", "t.csv/boxes.txt"], "conflicts with another output"),
        (["--out", "t.csv", "--overlays", "t.csv"], "conflicts with an output"),
        (["--out", "t.csv", "--annotated", "c.mp4/a.mp4"], "Cannot create a file in c.mp4"),
        (["--overlays", "c.mp4"], "Cannot create a file in c.mp4"),
        (["--resume"], "Pass its --out"),
    ],
)
def test_outputs_are_checked_before_any_work(cli, tmp_path, options, message):
    (tmp_path / "c.mp4").write_text("clip")
    (tmp_path / "link.txt").hardlink_to(tmp_path / "c.mp4")
    assert message in cli("predict", "c.mp4", *options, "--overwrite").error
    assert list_names(tmp_path) == ["c.mp4", "crops", "link.txt"]
    assert (tmp_path / "c.mp4").read_text() == "clip"


def test_animated_gif_is_clip_only_if_named(cli, tmp_path):
    (tmp_path / "gifs").mkdir()
    image, next_image = Image.fromarray(SCENE), Image.fromarray(np.roll(SCENE, 3, 1))
    image.save("gifs/a.gif", append_images=[next_image], duration=500)
    image.save("still.gif")
    options = ["-m", "peta-resnet18", "--framing", "crop", "--csv"]
    run = cli("predict", "gifs", "still.gif", *options)
    notes = [row["notes"] for row in csv.DictReader(run.out.splitlines())]
    assert notes == ["Only the first frame was read.", ""]
    assert "a.gif: Only the first frame" in run.err
    track, *_ = csv.DictReader(cli("predict", "gifs/a.gif", *options).out.splitlines())
    assert (track["first_s"], track["last_s"], track["notes"]) == ("0.0", "0.5", "")


class ToySiglip:
    """Embeds an image as its mean colour, and a prompt by its length."""

    def embed_prompts(self, prompts):
        return torch.tensor([[len(prompt) / 1000, 0, -0.02] for prompt in prompts])

    def embed_images(self, images):
        return torch.tensor(np.array([image.mean((0, 1)) for image in images]))[:, None]


def test_resumed_label_matches_uninterrupted_run(cli, monkeypatch):
    monkeypatch.setattr(zero_shot, "Siglip", ToySiglip)
    assert cli("label", "crops", "-a", "hat", "-o", "expected.csv").ok
    calls = interrupt_call(monkeypatch, ToySiglip, "embed_images", 2)
    assert "keeps the results of 2 inputs" in cli("label", "crops", "-a", "hat").err
    assert "--attribute" in cli("label", "crops", "-a", "hat=a cap", "--resume").error
    assert cli("label", "crops", "-a", "hat", "--resume").ok
    assert [len(images) for _, images in calls] == [2, 2, 2, 1]
    assert Path("labels.csv").read_text() == Path("expected.csv").read_text()


def test_label_crops_photos_on_request(cli, monkeypatch):
    monkeypatch.setattr(zero_shot, "Siglip", ToySiglip)
    run = cli("label", "crops", "-a", "hat", "--crops", "people", "--json")
    files = [row["file"] for row in csv.DictReader(Path("labels.csv").read_text().splitlines())]
    assert files == sorted(path.as_posix() for path in Path("people").glob("*.webp"))
    assert json.loads(run.out)["pictures"] == len(files) > 0


def test_label_writes_absolute_paths_across_drives(cli, monkeypatch, crop_directory):
    monkeypatch.setattr(zero_shot, "Siglip", ToySiglip)
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/a.jpg", "D:/labels"))
    assert cli("label", "crops", "-a", "hat").ok
    first_row, *_ = csv.DictReader(Path("labels.csv").read_text().splitlines())
    assert Path(first_row["file"]) == crop_directory.resolve() / "01.jpg"
