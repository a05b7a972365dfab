"""The job runner and the jobs' inputs, without a browser."""

import threading
import time
import zipfile

import pytest
from helpers import PORTRAIT, wait_until

import softbio
from softbio.detection.mtcnn import find_faces
from softbio.errors import DataError
from softbio.files import list_files
from softbio.imaging.read import read_image
from softbio.ui.audit.uploads import collect_uploads, find_label_file
from softbio.ui.batch.job import BatchRequest, run_batch
from softbio.ui.job_runner import ABANDON_SECONDS, DETACH_SECONDS, Job, JobRunner


@pytest.fixture
def submit_job(tmp_path):
    """Submit a job that runs until its event is set, and counts as polled for the next minute."""
    runner = JobRunner()

    def submit(queue_name="video"):
        job, event = Job(None, "", tmp_path, last_polled=time.monotonic() + 60), threading.Event()

        def compute(on_progress):
            while not event.wait(0.005):
                on_progress(job.fraction + 1)
            return "result"

        runner.submit(queue_name, job, compute)
        return job, event

    yield submit
    runner.shutdown()


def test_job_is_queued_only_behind_its_own_queue(submit_job):
    (first, _), (second, event), (other, _) = submit_job(), submit_job(), submit_job("batch")
    wait_until(lambda: second.is_queued and first.fraction and other.fraction, 10)
    assert second.fraction == 0
    first.is_cancelled = True
    event.set()
    assert second.future.result(10) == "result"
    assert not first.future.done()


def test_detached_job_yields_to_a_polled_one_and_then_continues(submit_job):
    (detached, _), (polled, event) = submit_job(), submit_job()
    wait_until(lambda: detached.fraction > 3, 10)
    detached.last_polled = time.monotonic() - DETACH_SECONDS - 1
    wait_until(lambda: detached.is_queued and polled.fraction, 10)
    paused_fraction = detached.fraction
    event.set()
    wait_until(lambda: detached.fraction > paused_fraction, 10)
    assert polled.future.result(10) == "result"
    detached.last_polled -= ABANDON_SECONDS
    wait_until(lambda: not detached.is_valid, 10)


def test_job_with_an_expired_output_is_invalid(submit_job, tmp_path):
    (path := tmp_path / "people.csv").touch()
    job, event = submit_job()
    event.set()
    job.future.result(10)
    assert job.is_valid
    path.unlink()
    assert not job.is_valid


@pytest.mark.parametrize(
    ("drops", "expected_names"),
    [
        (["a.csv", "1.png"], "1.png a.csv"),
        (["1.png", "2.png", "a.csv"], "1.png 2.png a.csv"),
        (["1.png a.csv", "b.csv"], "1.png b.csv"),
        (["1.png a.csv", "1.png 2.png"], "1.png 2.png a.csv"),
        (["1.png a.csv", "2.png b.csv"], "2.png b.csv"),
    ],
)
def test_audit_uploads_are_merged_in_any_order(tmp_path, drops, expected_names):
    directory = None
    for drop in drops:
        for path in (paths := [tmp_path / name for name in drop.split()]):
            path.touch()
        directory = collect_uploads(paths, tmp_path, directory)
    assert sorted(path.name for path in list_files(directory)) == expected_names.split()
    assert find_label_file(directory).name == expected_names.split()[-1]


def test_audit_labels_without_images_request_them(tmp_path):
    (path := tmp_path / "a.csv").touch()
    with pytest.raises(DataError, match="have no pictures yet"):
        find_label_file(collect_uploads([path], tmp_path))


@pytest.mark.parametrize(("hide_faces", "face_count"), [(False, 1), (True, 0)])
def test_batch_hides_faces_in_overlays(tmp_path, hide_faces, face_count):
    request = BatchRequest([PORTRAIT], [], "", True, hide_faces, "crop")
    result = run_batch(request, [softbio.load("people-resnet18")], tmp_path, lambda _: None)
    with zipfile.ZipFile(result.downloads["Overlays"]) as archive:
        name = next(name for name in archive.namelist() if "top_orange" in name)
        assert len(find_faces(read_image(archive.extract(name, tmp_path)))) == face_count


def test_batch_errors_distinguish_files_with_equal_names(tmp_path):
    for path in (paths := [tmp_path / "a/x.png", tmp_path / "b/x.png"]):
        path.parent.mkdir()
        path.write_text("no")
    request = BatchRequest(paths, [], "", False, False, "crop")
    result = run_batch(request, [], tmp_path, lambda _: None)
    assert [error.split("'")[1] for error in result.errors] == ["x.png", "x (2).png"]
