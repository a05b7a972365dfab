"""Track the people in a video and pool each track's predictions."""

import math
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import fmean

import numpy as np

from softbio.attributes import Part
from softbio.detection.camera import (
    STATIC_CAMERA,
    CameraMotion,
    SceneCutDetector,
    estimate_camera_motion,
)
from softbio.detection.detector import MAX_PEOPLE
from softbio.detection.mtcnn import Face
from softbio.detection.optical_flow import compute_box_flow
from softbio.detection.settings import MIN_CERTAIN_SCORE
from softbio.detection.subjects import DetectedSubject, SearchOptions
from softbio.detection.tracking import Tracker
from softbio.detection.trajectory import Trajectory
from softbio.errors import SoftbioError
from softbio.imaging.boxes import Box
from softbio.imaging.video import Clip, Frame
from softbio.inference.analysis import predict_subjects
from softbio.inference.cropping import CroppedSubject, detect_and_crop
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.pooling import Timeline
from softbio.inference.results import Subject
from softbio.inference.tracks import Track, Tracks
from softbio.models.catalog import DEFAULT_MODELS

DEFAULT_RATE = 2.0

# Optical flow uses at most this many frames a second, with at most this many pixels per side.
_MAX_FLOW_RATE = 15
_MAX_FLOW_SIDE = 640
# Attributes are predicted on a track's first detections, and then on every nth.
_INITIAL_PREDICTION_COUNT = 4
_PREDICTION_INTERVAL = 4
# A track needs this many detections, unless its shot is too short for that.
_MIN_DETECTIONS = 3
# So many detections with MIN_CERTAIN_SCORE are also enough.
_MIN_CERTAIN_DETECTIONS = 2
# Beyond a detection without a neighbour, flow extends a track by this fraction of the interval.
_EXTENSION_FRACTION = 0.5
# A frame gets _OVERLAP_WEIGHT if other boxes cover more than this fraction of the subject's box.
_MAX_OVERLAP_FRACTION = 0.2
_OVERLAP_WEIGHT = 0.1
_STEP_NOTE = "The predictions change at {time:.1f} s, so this track may show two people."
# Tracking needs a box per person, and the same orientation in every frame.
_FRAME_SEARCH = SearchOptions("scene", can_rotate=False)


@dataclass(eq=False)
class _TrackBuilder:
    """Accumulates one track's detections and predictions during decoding."""

    largest_subject: DetectedSubject
    frame_box: Box
    trajectory: Trajectory = field(default_factory=Trajectory)
    scores: list[float] = field(default_factory=list)
    parts: set[Part] = field(default_factory=set)
    timelines: dict[str, Timeline] = field(default_factory=dict)
    #: The track's largest detected face.
    face: Face | None = None

    def add_detection(self, index: int, subject: DetectedSubject) -> None:
        self.trajectory.boxes[index] = subject.box
        self.scores.append(subject.score or 1)
        if subject.box.area > self.largest_subject.box.area:
            self.largest_subject = subject

    def add_prediction(self, time: float, subject: Subject, weight: float) -> None:
        self.parts.update(subject.parts)
        if subject.face and not (self.face and self.face.box.height >= subject.face.box.height):
            self.face = subject.face
        for name, result in subject.results.items():
            box = subject.face.box if result.of_face and subject.face else subject.box
            timeline = self.timelines.setdefault(name, Timeline(result))
            timeline.add_frame(time, result, weight, box.height)

    def build_track(
        self, models: Sequence[Model], notes: list[str], times: np.ndarray, camera_steps: np.ndarray
    ) -> Track:
        box_times, boxes = self.trajectory.smooth_boxes(times, camera_steps, self.frame_box)
        timelines = {
            model.name: self.timelines[model.name]
            for model in models
            if model.name in self.timelines
        }
        results = {name: timeline.pool_results() for name, timeline in timelines.items()}
        # A face's attributes, such as a smile, can change within one person's track.
        step_times = [
            time
            for name, timeline in timelines.items()
            if not results[name].of_face and (time := timeline.find_step_time())
        ]
        if step_times:
            notes = [*notes, _STEP_NOTE.format(time=min(step_times))]
        return Track(
            self.largest_subject.box,
            fmean(self.scores),
            self.face,
            frozenset(self.parts),
            face_too_small=self.largest_subject.face_too_small and not self.face,
            notes=tuple(notes),
            results=results,
            times=box_times,
            boxes=boxes,
            timelines=timelines,
        )


def analyze_video(
    clip: str | os.PathLike[str],
    models: Sequence[ModelLike] | ModelLike = DEFAULT_MODELS,
    *,
    rate: float = DEFAULT_RATE,
    thresholds: str | None = None,
    on_progress: Callable[[float], object] = lambda seconds: None,
) -> Tracks:
    """Track each person in ``clip`` and pool the predictions of ``models`` per track.

    Tracking uses only position and motion. A person who leaves and returns gets a new track, and a
    scene cut ends all tracks.

    Args:
        clip: The path of an MP4, MOV, WebM, MKV, AVI, MPEG-TS, GIF or raw H.264 or HEVC file.
        models: Loaded models, or sources that ``load`` accepts.
        rate: The detection rate in frames per second, from 1 to 60.
        thresholds: A stored threshold rule that overrides each model's default.
        on_progress: Called with the seconds of video processed. It may raise to cancel.

    Returns:
        A ``Track`` per person, in order of appearance. For a truncated file, the tracks cover the
        decodable part, and the list's ``notes`` report the truncation.

    Raises:
        VideoError: ``clip`` is not a video file, or has no video stream.
        ModelError: A model or the person detector cannot be loaded.

    Example::

        for track in softbio.analyze_video("clip.mp4", "people-resnet34"):
            print(track.start, track.end, track.description)
    """
    if not 1 <= rate <= 60:
        raise SoftbioError(f"rate is {rate}, expected 1 to 60 frames per second.")
    source, analyzer = Clip(clip), VideoAnalyzer(load_models(models, thresholds))
    return analyze_clip(source, analyzer, rate, on_progress)


def analyze_clip(
    clip: Clip, analyzer: "VideoAnalyzer", rate: float, on_progress: Callable[[float], object]
) -> Tracks:
    """Pass ``analyzer`` the frames of ``clip`` that it has not seen, and return the tracks.

    ``on_progress`` is called between frames, when ``analyzer`` can be saved as a checkpoint.
    """
    analyzer.rate = rate
    for frame in islice(clip.iter_frames(), len(analyzer.times), None):
        analyzer.process_frame(frame)
        on_progress(frame.time)
    analyzer.finish_shot()
    notes = list(clip.notes)
    if analyzer.is_over_limit:
        notes.append(f"Some frames have over {MAX_PEOPLE} people, and the smallest are left out.")
    times = np.array(analyzer.sample_times)
    camera_steps = np.array(analyzer.camera_steps).view(complex).reshape(-1, 2)
    tracks = (
        builder.build_track(analyzer.models, notes, times, camera_steps)
        for builder in analyzer.finished_tracks
    )
    return Tracks(sorted(tracks, key=lambda track: track.start), np.array(analyzer.times), notes)


class VideoAnalyzer:
    """The state of one clip's analysis. ``video_checkpoint`` pickles it."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self.rate = DEFAULT_RATE
        #: The time of every frame so far, and of those sampled for detection or optical flow.
        self.times, self.sample_times = array("d"), array("d")
        #: Per sample, the ``CameraMotion`` from the previous one, as real and imaginary parts.
        self.camera_steps = array("d")
        self.finished_tracks: list[_TrackBuilder] = []
        self.frame_box = Box(0, 0, 1, 1)
        self.is_over_limit = False
        self._cut_detector = SceneCutDetector()
        self._detection_count = 0
        self._tracker = Tracker()
        self._tracks: dict[int, _TrackBuilder] = {}
        #: The latest detection's boxes by track id, and the greyscale samples from that frame on.
        self._latest_boxes: dict[int, Box] = {}
        self._images: list[np.ndarray] = []
        self._next_detection_time = 0.0

    def process_frame(self, frame: Frame) -> None:
        """Add the next ``frame``, and detect people in ``rate`` frames a second."""
        self.times.append(frame.time)
        image = frame.to_greyscale(_MAX_FLOW_SIDE)
        is_resized = bool(self._images) and image.shape != self._images[0].shape
        if self._cut_detector.is_cut(frame.thumbnail) or is_resized:
            self.finish_shot()
        if len(self._images) > 1 and np.diff(self.sample_times[-2:]) < 1 / _MAX_FLOW_RATE - 1e-3:
            # That sample was kept only in case it was the shot's last frame.
            del self.sample_times[-1], self._images[-1]
        self.sample_times.append(frame.time)
        self._images.append(image)
        if len(self._images) == 1 or frame.time >= self._next_detection_time - 1e-3:
            self._detect_people(frame)
            self._next_detection_time = (math.floor(frame.time * self.rate + 0.01) + 1) / self.rate

    def finish_shot(self) -> None:
        """End the tracks since the last scene cut, and move them to ``finished_tracks``."""
        if not self._images:
            return
        if len(self._images) > 1:
            self._record_camera_motion()
        for track_id, flow in self._compute_forward_flow().items():
            start_index = len(self.sample_times) - len(self._images)
            self._tracks[track_id].trajectory.add_flow(start_index, flow)
        min_detections = min(_MIN_DETECTIONS, math.ceil(self._detection_count / 2))
        self.finished_tracks += [
            track
            for track in self._tracks.values()
            if len(track.scores) >= min_detections
            or sum(score >= MIN_CERTAIN_SCORE for score in track.scores) >= _MIN_CERTAIN_DETECTIONS
        ]
        self._tracker, self._detection_count = Tracker(), 0
        self._tracks, self._latest_boxes, self._images = {}, {}, []

    def _record_camera_motion(self) -> CameraMotion:
        """Extend ``camera_steps``, and return the motion since the previous detection."""
        steps = np.array(
            [estimate_camera_motion(*pair, self.frame_box) for pair in pairwise(self._images)]
            or [STATIC_CAMERA],
            complex,
        )
        self.camera_steps.extend(steps.view(float).ravel())
        return CameraMotion.compose_steps(steps).select_rows(-1)

    def _compute_forward_flow(self) -> dict[int, np.ndarray]:
        flow = compute_box_flow(self._images, list(self._latest_boxes.values()), self.frame_box)
        return dict(zip(self._latest_boxes, flow, strict=True))

    def _detect_people(self, frame: Frame) -> None:
        (cropped_subjects,) = detect_and_crop([frame.pixels], self.models, _FRAME_SEARCH)
        self.frame_box = Box.from_image(frame.pixels)
        self._detection_count += 1
        self.is_over_limit |= any(cropped.subject.notes for cropped in cropped_subjects)
        boxes = [cropped.subject.box for cropped in cropped_subjects]
        pending: dict[_TrackBuilder, CroppedSubject] = {}
        for track, cropped in self._assign_tracks(cropped_subjects).items():
            count = len(track.scores)
            if count <= _INITIAL_PREDICTION_COUNT or count % _PREDICTION_INTERVAL == 0:
                pending[track] = cropped
        subjects = predict_subjects(list(pending.values()), self.models)
        for track, subject in zip(pending, subjects, strict=True):
            box = subject.box
            overlap_area = sum(box.compute_intersection_area(other) for other in boxes) - box.area
            weight = _OVERLAP_WEIGHT if overlap_area > _MAX_OVERLAP_FRACTION * box.area else 1
            track.add_prediction(frame.time, subject, weight)

    def _assign_tracks(
        self, cropped_subjects: Sequence[CroppedSubject]
    ) -> dict[_TrackBuilder, CroppedSubject]:
        """Add the latest sample's ``cropped_subjects``, and the flow up to it, to their tracks."""
        index, step_count = len(self.sample_times) - 1, len(self._images) - 1
        boxes = [cropped.subject.box for cropped in cropped_subjects]
        forward_flow = self._compute_forward_flow()
        backward_flow = -compute_box_flow(self._images[::-1], boxes, self.frame_box)[:, ::-1]
        track_ids = self._tracker.update_tracks(
            self.sample_times[index],
            boxes,
            self.frame_box,
            self._record_camera_motion(),
            {track_id: flow.sum(0) for track_id, flow in forward_flow.items()},
            backward_flow.sum(1) if step_count else None,
        )
        extension = int(_EXTENSION_FRACTION * step_count)
        for previous_id, flow in forward_flow.items():
            count = step_count if previous_id in track_ids else extension
            self._tracks[previous_id].trajectory.add_flow(index - step_count, flow[:count])
        self._latest_boxes, self._images, assigned = {}, self._images[-1:], {}
        for track_id, cropped, flow in zip(track_ids, cropped_subjects, backward_flow, strict=True):
            if track_id is None:
                continue
            track = self._tracks.setdefault(
                track_id, _TrackBuilder(cropped.subject, self.frame_box)
            )
            count = step_count if track_id in forward_flow else extension
            track.trajectory.add_flow(index - count, flow[step_count - count :])
            track.add_detection(index, cropped.subject)
            self._latest_boxes[track_id], assigned[track] = cropped.subject.box, cropped
        return assigned
