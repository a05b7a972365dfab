"""Run the reference trackers, and score tracks: python benchmarks/mot_scorer.py DIRECTORY

``mot.py`` runs this in an environment that has ``trackers``, whose OpenCV build conflicts with
softbio's. DIRECTORY has a subdirectory per sequence, with ``gt.txt``, ``softbio.txt`` and
optionally ``detections.json``.
"""

import json
import sys
from pathlib import Path

import numpy as np
import supervision
from trackers import ByteTrackTracker, OCSORTTracker
from trackers.eval import evaluate_mot_sequence

PEERS = {"ByteTrack": ByteTrackTracker, "OC-SORT": OCSORTTracker}


def iter_mot_lines(tracker, frames):
    """Track ``frames``, each a list of (x0, y0, x1, y1, score), and yield MOTChallenge lines."""
    for frame_number, rows in enumerate(frames, 1):
        rows = np.reshape(rows, (-1, 5))
        output = tracker.update(supervision.Detections(rows[:, :4], confidence=rows[:, 4]))
        for index, (x0, y0, x1, y1) in enumerate(output.xyxy):
            if (track_id := output.tracker_id[index]) >= 0:
                box_fields = f"{x0 + 1},{y0 + 1},{x1 - x0},{y1 - y0}"
                yield f"{frame_number},{track_id},{box_fields},1,-1,-1,-1\n"


def score_tracks(path):
    ground_truth_path = path.with_name("gt.txt")
    result = evaluate_mot_sequence(ground_truth_path, path, ["CLEAR", "HOTA", "Identity"])
    return {
        "sequence": path.parent.name,
        "tracker": path.stem,
        "HOTA": round(100 * result.HOTA.HOTA, 1),
        "IDF1": round(100 * result.Identity.IDF1, 1),
        "switches": int(result.CLEAR.IDSW),
        "tracks": len(set(np.loadtxt(path, delimiter=",")[:, 1])),
        "people": len(set(np.loadtxt(ground_truth_path, delimiter=",")[:, 1])),
    }


if __name__ == "__main__":
    for directory in sorted(Path(sys.argv[1]).iterdir()):
        if (detections_path := directory / "detections.json").exists():
            detections = json.loads(detections_path.read_text())
            for name, tracker_class in PEERS.items():
                tracker = tracker_class(frame_rate=detections["frame_rate"])
                lines = iter_mot_lines(tracker, detections["frames"])
                (directory / f"{name}.txt").write_text("".join(lines))
        for path in sorted(directory.glob("*.txt")):
            if path.stem != "gt":
                print(json.dumps(score_tracks(path)))
