"""Video decoding, tracking and prediction pooling."""

import csv
from dataclasses import replace

import av
import numpy as np
import pytest
from clips import write_clip
from helpers import ASSETS, CROP, PORTRAIT, STREET
from hypothesis import given
from hypothesis import strategies as st

import softbio
from softbio.detection import detr
from softbio.detection.camera import CameraMotion
from softbio.detection.detector import Detection
from softbio.detection.tracking import Tracker
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image
from softbio.imaging.video import Clip
from softbio.inference.pooling import Timeline, pool_probabilities

CLIP_PATH = ASSETS / "walkers.mp4"
FRAME_BOX = Box(0, 0, 800, 600)
SCENE = read_image(STREET)[240:432, :256]
AGE_MODEL = "utkface-efficientnet-b3"


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.MOV", "libx265"), ("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4")],
)
def test_clip_decodes_pixels_and_timestamps(tmp_path, name, codec):
    times = [0, 0.1, 0.2, 0.7, 0.8, 1.5]
    images = [np.roll(SCENE, 20 * k, 1) for k in range(6)]
    clip = Clip(write_clip(tmp_path / name, zip(times, images, strict=True), codec))
    frames = list(clip.iter_frames())
    assert [frame.time for frame in frames] == pytest.approx(times, abs=2e-3)
    assert clip.notes == []
    assert np.abs(frames[3].pixels - images[3].astype(int)).mean() < 6
    assert clip.read_frame_at(0.75).time == pytest.approx(0.7, abs=2e-3)


@pytest.mark.parametrize("rotation", [1, 2, 3])
def test_clip_applies_rotation_metadata(tmp_path, rotation):
    stored = [(0, np.rot90(SCENE, -rotation))]
    (frame,) = Clip(write_clip(tmp_path / "a.mp4", stored, rotation=90 * rotation)).iter_frames()
    assert np.abs(frame.pixels - SCENE.astype(int)).mean() < 6


def test_clip_converts_hlg_and_rejects_pq(tmp_path):
    linear_light = (
        (SCENE / 255) ** 2.2
        @ np.array([[0.6274, 0.0691, 0.0164], [0.3293, 0.9195, 0.088], [0.0433, 0.0114, 0.8956]])
        * 0.265
    )
    signal = np.where(
        linear_light <= 1 / 12,
        np.sqrt(3 * linear_light),
        0.17883 * np.log((12 * linear_light - 0.28467).clip(1e-6)) + 0.5599,
    )
    stored = [(0, np.rint(signal * 255).astype(np.uint8))]
    (frame,) = Clip(write_clip(tmp_path / "a.mp4", stored, color_trc=18)).iter_frames()
    assert np.abs(frame.pixels - SCENE.astype(int)).mean() < 7
    with pytest.raises(softbio.VideoError, match="HDR"):
        Clip(write_clip(tmp_path / "b.mp4", stored, color_trc=16))


def test_analyze_video_rejects_invalid_files(tmp_path):
    with av.open(tmp_path / "sound.mp4", "w") as file:
        stream = file.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux([*stream.encode(silence), *stream.encode()])
    write_clip(tmp_path / "real.mp4", [(0, SCENE)])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    (tmp_path / "empty.mp4").touch()
    messages = {
        "sound": "no picture stream",
        "list": "not a clip",
        "empty": "not a clip",
        "x": "no file",
    }
    for name, message in messages.items():
        with pytest.raises(softbio.VideoError, match=message):
            softbio.analyze_video(tmp_path / f"{name}.mp4", [])
    with pytest.raises(softbio.PictureError, match="is a clip"):
        softbio.analyze(CLIP_PATH)


def run_tracker(trajectories, seconds, camera_offset=lambda time: 0):
    """Return the track ids of each of ``trajectories``, which map a time to x or None if hidden."""
    tracker, track_ids = Tracker(), [set() for _ in trajectories]
    for time in np.arange(0, seconds, 0.25):
        positions = {
            index: x + camera_offset(time)
            for index, trajectory in enumerate(trajectories)
            if (x := trajectory(time)) is not None
        }
        boxes = [Box(0, 200, 40, 320).shift_by(round(x), 0) for x in positions.values()]
        camera = CameraMotion(1, camera_offset(time) - camera_offset(max(0, time - 0.25)))
        for index, track_id in zip(
            positions, tracker.update_tracks(time, boxes, FRAME_BOX, camera), strict=True
        ):
            track_ids[index] |= {track_id} - {None}
    return track_ids


@given(st.integers(0, 2**31))
def test_tracker_keeps_ids_through_occlusion(seed):
    rng = np.random.default_rng(seed)
    right_speed, left_speed = rng.uniform(50, 110, 2)

    def get_occluded_x(time):
        x = 400 - left_speed * (time - 3)
        return None if abs(time - 3) < 0.5 else x + rng.normal(0, 2)

    assert run_tracker(
        [lambda time: 400 + right_speed * (time - 3) + rng.normal(0, 2), get_occluded_x], 6
    ) == [
        {0},
        {1},
    ]


def test_tracker_assigns_new_id_after_exit_or_timeout():
    assert run_tracker([lambda t: x if (x := abs(t - 2.5) * 100 - 50) >= 0 else None], 5) == [
        {0, 1}
    ]
    assert run_tracker([lambda t: None if 1 < t < 2.5 else 300], 5) == [{0}]
    assert run_tracker([lambda t: None if 1 < t < 4 else 300], 5) == [{0, 1}]
    assert run_tracker([lambda t: 300], 5, camera_offset=lambda t: 200 if t > 2 else 0) == [{0}]


@given(st.integers(0, 2**31), st.integers(1, 30))
def test_pooled_probability_is_within_frame_range(seed, repeats):
    rng = np.random.default_rng(seed)
    frames, weights = rng.uniform(0.01, 0.99, (5, 3)), rng.uniform(0.1, 1, 5)
    frames[0, 0] = np.nan
    pooled = pool_probabilities(frames, weights)
    assert ((np.nanmin(frames, 0) <= pooled) & (pooled <= np.nanmax(frames, 0))).all()
    assert pool_probabilities(frames.repeat(repeats, 0), weights.repeat(repeats)) == pytest.approx(
        pooled
    )


def test_pooling_widens_margin_over_threshold_without_changing_decision():
    frames = np.tile([[0.2], [0.3], [0.4]], 2)
    above, below = pool_probabilities(frames, np.ones(3), [0.25, 0.35])
    assert 0.3 < above < 0.35
    assert 0.25 < below < 0.28


def test_pooling_ignores_frames_with_hidden_part():
    model, crop = softbio.load("people-resnet18"), read_image(CROP)
    full_body, upper_body = model.predict_batch([crop, crop[:48]])
    timeline = Timeline(upper_body)
    for time in range(9):
        timeline.add_frame(time, upper_body if time else full_body, 1, 100)
    assert timeline.pool_results().attributes["jeans"].verdict == "out of view"
    for time in (9, 10):
        timeline.add_frame(time, full_body, 1, 100)
    jeans = timeline.pool_results().attributes["jeans"]
    assert jeans == replace(
        full_body.attributes["jeans"],
        probability=pytest.approx(full_body.attributes["jeans"].probability),
    )


@pytest.mark.parametrize(
    ("probabilities", "expected_time"),
    [([0.1] * 4 + [0.9] * 3, 4), ([0.1] * 5 + [0.9] * 2, None), ([0.1, 0.9] * 4, None)],
)
def test_timeline_finds_only_lasting_step(probabilities, expected_time):
    result = softbio.load("people-resnet18").predict(CROP)
    timeline = Timeline(result)
    for time, probability in enumerate(probabilities):
        result.attributes["hat"] = replace(
            result.attributes["hat"], probability=probability, hidden=None
        )
        timeline.add_frame(time, result, 1, 100)
    assert timeline.find_step_time() == expected_time


def test_flow_follows_person_between_sparse_detections(tmp_path, monkeypatch):
    person, detected_offsets = resize(SCENE, 48, 120) // 2, []
    height, width = person.shape[:2]

    def generate_frames():
        for index in range(30):
            pixels = np.full((200, 320, 3), 200, np.uint8)
            pixels[40:, 20 + 4 * min(index, 18) :][:height, :width] = person
            yield index / 25, pixels

    def detect_person(pixels):
        detected_offsets.append(x := int((pixels[60:80].mean((0, 2)) < 160).argmax()))
        return [Detection(Box(x, 40, x + width, 40 + height), 1.0)]

    monkeypatch.setattr(detr, "detect_objects", detect_person)
    (track,) = softbio.analyze_video(write_clip(tmp_path / "a.mp4", generate_frames()), [])
    assert detected_offsets == [20, 72, 92]
    assert (track.start, track.end) == (0, pytest.approx(29 / 25))
    assert track.box_at(0.76).x0 == pytest.approx(92, abs=6)  # Linear interpolation gives 82.


def test_approaching_face_is_one_track_weighted_to_near_frames(tmp_path):
    portrait = read_image(PORTRAIT)

    def generate_frames():
        for step, side in enumerate(np.geomspace(110, 360, 16).astype(int)):
            pixels = np.full((360, 480, 3), 150, np.uint8)
            pixels[:side, 240 - side // 2 :][:, :side] = resize(portrait, side, side)
            yield step / 4, pixels

    (track,) = softbio.analyze_video(write_clip(tmp_path / "a.mp4", generate_frames()), AGE_MODEL)
    face_heights, _, low, high, distances_m = np.array(track.timelines[AGE_MODEL].ages).T
    pooled = track.results[AGE_MODEL].age
    assert face_heights[-1] > 2 * face_heights[0]
    assert distances_m[0] > distances_m[-1]
    assert (high - low).min() <= pooled.high - pooled.low < (high - low).mean()


def test_example_clip_keeps_tracks_through_crossings():
    tracks = softbio.analyze_video(CLIP_PATH, "people-resnet18")
    (red,) = (track for track in tracks if track.description.startswith("Red") and track.start == 0)
    assert red.end > 6.5
    for track in (track for track in tracks if track.start == 0):
        probabilities = track.timelines["people-resnet18"].probabilities("top_red")
        assert np.mean((probabilities > 0.5) == (track is red)) > 0.8


def test_scene_cut_ends_all_tracks(tmp_path):
    dim = (SCENE * (0.5, 0.6, 0.8)).astype(np.uint8)
    path = write_clip(tmp_path / "a.mp4", ((k / 4, SCENE if k < 4 else dim) for k in range(8)))
    assert [(track.start, track.end) for track in softbio.analyze_video(path, [])] == [
        (0, 0.75),
        (1, 1.75),
    ]


def test_change_of_frame_size_ends_all_tracks(tmp_path, monkeypatch):
    monkeypatch.setattr(detr, "detect_objects", lambda _: [Detection(Box(20, 20, 60, 120), 1.0)])
    parts = (
        write_clip(tmp_path / "part.h264", [(0, pixels), (0.1, pixels)]).read_bytes()
        for pixels in (SCENE, resize(SCENE, 192, 144))
    )
    (path := tmp_path / "a.h264").write_bytes(b"".join(parts))
    assert [len(track.times) for track in softbio.analyze_video(path, [])] == [2, 2]


def test_predict_writes_all_outputs_for_truncated_clip(cli, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(CLIP_PATH.read_bytes()[:300_000])
    outputs = ["--mot", "a.txt", "--annotated", "a.mp4", "-a", "Long hair", "--out", "a.csv"]
    run = cli("predict", CROP, "cut.mp4", "-m", "people-resnet18", "-m", "peta-resnet18", *outputs)
    assert run.ok, run
    assert "cut off after" in run.err
    photo, *rows = csv.DictReader((tmp_path / "a.csv").open())
    assert (photo["first_s"], rows[0]["first_s"]) == ("", "0.0")
    assert any(row["description"].startswith("Red") for row in rows)
    boxes = np.loadtxt(tmp_path / "a.txt", delimiter=",")
    assert set(boxes[:, 1]) == {int(row["person"]) for row in rows}
    frames = boxes[boxes[:, 1] == 1, 0]
    assert frames.tolist() == list(range(1, 2 + round(10 * float(rows[0]["last_s"]))))
    source, annotated = (list(Clip(tmp_path / name).iter_frames()) for name in ("cut.mp4", "a.mp4"))
    assert [frame.time for frame in annotated] == pytest.approx(
        [frame.time for frame in source], abs=1e-3
    )
    assert annotated[0].pixels.shape == (606, 1536, 3)
    with av.open(tmp_path / "a.mp4") as file:
        decoder = file.streams[0].codec_context
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([CLIP_PATH, "--mot", "a.txt"], "for one clip"),
        (["--annotated", "a.gif"], "End it with .mp4"),
        (["--annotated", "a.mp4", "-a", "fez"], "No body model has 'fez'"),
        (["--annotated", CLIP_PATH, "--overwrite"], "is an input"),
    ],
)
def test_predict_validates_options_before_reading_clip(cli, options, message):
    assert message in cli("predict", CLIP_PATH, *options).error
