import sys

import numpy as np

from softbio.detection.camera import STATIC_CAMERA
from softbio.detection.tracking import Tracker
from softbio.imaging.boxes import Box


def count_python_calls(person_count):
    """Count the function calls of one update with ``person_count`` established tracks."""
    boxes = [Box(0, 0, 40, 120).shift_by(100 * index, 0) for index in range(person_count)]
    tracker, frame, events = Tracker(), Box(0, 0, 100 * person_count, 120), []
    for time in (0, 0.25, 0.5):
        tracker.update_tracks(time, boxes, frame)
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        track_ids = tracker.update_tracks(0.75, boxes, frame)
    finally:
        sys.setprofile(None)
    assert track_ids == list(range(person_count))
    return events.count("call")


def test_update_call_count_is_linear_in_person_count():
    assert count_python_calls(200) <= 11 * count_python_calls(20)


def test_flow_keeps_ids_of_people_who_cross_before_second_detection():
    left, frame, tracker = Box(300, 200, 340, 320), Box(0, 0, 800, 600), Tracker()
    boxes, flow = [left, left.shift_by(50, 0)], np.array([[50.0, 0], [-50, 0]])
    assert tracker.update_tracks(0, boxes, frame) == [0, 1]
    track_ids = tracker.update_tracks(
        0.5, boxes, frame, STATIC_CAMERA, dict(enumerate(flow)), flow[::-1]
    )
    assert track_ids == [1, 0]
