"""Read MOT15 sequences as clips, and cache DETR's detections in their frames."""

import hashlib
import json
from fractions import Fraction
from unittest.mock import patch

import av
import numpy as np
from PIL import Image

from softbio.detection import detr
from softbio.detection.detector import Detection
from softbio.imaging.boxes import Box

FRAME_RATES = {"TUD-Stadtmitte": 25, "PETS09-S2L1": 7, "TUD-Campus": 25, "ETH-Sunnyday": 14}
SPLITS = {"tuning": ["TUD-Stadtmitte", "PETS09-S2L1"], "test": ["TUD-Campus", "ETH-Sunnyday"]}

_MIN_CACHED_SCORE = 0.1
_detect_objects = detr.detect_objects


def create_clip(root, name, work_directory):
    """Return the path of a Motion JPEG clip that holds the sequence's images unchanged."""
    if (path := work_directory / f"{name}.mov").exists():
        return path
    image_paths = sorted((root / name / "img1").glob("*.jpg"))
    with av.open(partial_path := path.with_suffix(".partial"), "w", "mov") as file:
        stream = file.add_stream("mjpeg", FRAME_RATES[name], pix_fmt="yuvj420p")
        with Image.open(image_paths[0]) as image:
            stream.width, stream.height = image.size
        for index, image_path in enumerate(image_paths):
            packet = av.Packet(image_path.read_bytes())
            packet.stream, packet.time_base = stream, Fraction(1, FRAME_RATES[name])
            packet.pts, packet.dts, packet.duration = index, index, 1
            packet.is_keyframe = True
            file.mux(packet)
    return partial_path.rename(path)


def read_ground_truth(root, name):
    """Return the scored rows of ``gt.txt``: frame, person, left, top, width, height, 1-based."""
    rows = np.loadtxt(root / name / "gt" / "gt.txt", delimiter=",")
    return rows[rows[:, 6] != 0, :6]


class CachedDetector:
    """Replaces ``detr.detect_objects``, and stores its output by the digest of its input."""

    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory

    def __call__(self, pixels):
        path = self.directory / f"{hashlib.sha1(pixels.tobytes()).hexdigest()}.json"
        if not path.exists():
            with patch.object(detr, "MIN_CANDIDATE_SCORE", _MIN_CACHED_SCORE):
                rows = [[row.box, row.score, row.class_name] for row in _detect_objects(pixels)]
            path.with_suffix(".partial").write_text(json.dumps(rows))
            path.with_suffix(".partial").rename(path)
        return [
            Detection(Box(*corners), score, class_name)
            for corners, score, class_name in json.loads(path.read_text())
            if score >= detr.MIN_CANDIDATE_SCORE
        ]
