"""Measure tracking, pooling and speed on MOT15: python benchmarks/mot.py --help

ROOT has SEQUENCE/img1/*.jpg and SEQUENCE/gt/gt.txt. ``mot_attributes.csv`` is model-labelled, from
three crops of each person; an empty cell was not clear in them.
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from mot_sequences import FRAME_RATES, SPLITS, CachedDetector, create_clip, read_ground_truth
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit

import softbio
from softbio.detection import detr
from softbio.imaging.boxes import Box
from softbio.imaging.video import Clip

DIRECTORY = Path(__file__).parent
COLOURS = ("black", "white", "grey", "red", "green", "blue", "brown")


def detect_every_frame(clip_path):
    """Return each frame's confident people as (x0, y0, x1, y1, score), for the peers."""
    return [
        [
            (*detection.box, detection.score)
            for detection in detr.detect_objects(frame.pixels)
            if detection.is_person and detection.is_confident
        ]
        for frame in Clip(clip_path).iter_frames()
    ]


def score_tracking(root, tracks_by_sequence, clip_paths, scorer_python, has_peers):
    with tempfile.TemporaryDirectory() as work_directory:
        for name, tracks in tracks_by_sequence.items():
            (directory := Path(work_directory, name)).mkdir()
            # The scorer reads column 8 as a class, where MOT15 has a world coordinate.
            rows = np.pad(read_ground_truth(root, name), ((0, 0), (0, 3)), constant_values=1)
            np.savetxt(directory / "gt.txt", rows, "%g", ",")
            (directory / "softbio.txt").write_text("".join(tracks.mot_lines()))
            if has_peers:
                frames = detect_every_frame(clip_paths[name])
                detections = {"frame_rate": FRAME_RATES[name], "frames": frames}
                (directory / "detections.json").write_text(json.dumps(detections))
        subprocess.run([scorer_python, DIRECTORY / "mot_scorer.py", work_directory], check=True)


def read_labels():
    """Return 0, 1 or NaN by sequence and person, with a column per attribute."""
    labels = pd.read_csv(DIRECTORY / "mot_attributes.csv", index_col=["sequence", "person"])
    for part in ("top", "bottom"):
        colours = labels.pop(f"{part}_colour")
        for colour in COLOURS:
            labels[f"{part}_{colour}"] = (colours == colour).astype(float).where(colours.notna())
    return labels


def match_person(track, ground_truth, frame_times):
    """Return the person whom ``track`` overlaps in most frames, or None if under half of them."""
    votes, frame_count = (
        Counter(),
        ((frame_times >= track.start) & (frame_times <= track.end)).sum(),
    )
    for frame_number, person, x, y, width, height in np.rint(ground_truth).astype(int).tolist():
        if box := track.box_at(frame_times[frame_number - 1]):
            votes[person] += (
                box.compute_iou(Box(x - 1, y - 1, x - 1 + width, y - 1 + height)) >= 0.5
            )
    return next(
        (person for person, count in votes.most_common(1) if 2 * count >= frame_count), None
    )


def iter_predictions(root, tracks_by_sequence, model_name):
    """Yield (track key, label, threshold, probabilities by rule) per label that is in view."""
    labels = read_labels()
    for name, tracks in tracks_by_sequence.items():
        ground_truth = read_ground_truth(root, name)
        for index, track in enumerate(tracks):
            person = match_person(track, ground_truth, tracks.frame_times)
            if (name, person) not in labels.index:
                continue
            timeline = track.timelines[model_name]
            for attribute_name, label in labels.loc[name, person].dropna().items():
                attribute = track.results[model_name].attributes[attribute_name]
                values = timeline.probabilities(attribute_name)
                best_value = values[timeline.times.index(timeline.best_time)]
                if attribute.visible and np.isfinite(best_value):
                    values = values[np.isfinite(values)]
                    rules = {
                        "one frame": values,
                        "best frame": [best_value],
                        "median": [np.median(values)],
                        "mean probability": [values.mean()],
                        "mean log odds": [expit(logit(values).mean())],
                        "pooled": [attribute.probability],
                    }
                    yield (name, index), label, attribute.threshold, rules


def score_pooling(predictions):
    """Print each rule's mistakes. Those of one frame are the mean over the track's frames."""
    rows = defaultdict(list)
    for key, label, threshold, rules in predictions:
        for rule, values in rules.items():
            rows[rule] += [
                (
                    str(key),
                    1 / len(values),
                    ((value >= threshold) != label) / len(values),
                    value,
                    label,
                )
                for value in values
            ]
    columns = ["track", "weight", "mistakes", "probability", "label"]
    tables = {rule: pd.DataFrame(values, columns=columns) for rule, values in rows.items()}
    baseline = tables["one frame"].groupby("track").mistakes.sum().to_numpy()
    samples = np.random.default_rng(0).integers(len(baseline), size=(2000, len(baseline)))
    for rule, table in tables.items():
        mistakes = table.groupby("track").mistakes.sum().to_numpy()
        reductions = 1 - mistakes[samples].sum(1) / baseline[samples].sum(1)
        residuals = (table.probability - table.label) * table.weight
        bin_residuals = residuals.groupby((10 * table.probability).astype(int)).sum()
        scores = {
            "rule": rule,
            "tracks": len(baseline),
            "labels": round(table.weight.sum()),
            "mistakes": round(mistakes.sum(), 1),
            "% fewer": round(100 * (1 - mistakes.sum() / baseline.sum()), 1),
            "95% interval": np.percentile(100 * reductions, [2.5, 97.5]).round(1).tolist(),
            "ECE": round(100 * bin_residuals.abs().sum() / table.weight.sum(), 1),
            "scale": round(fit_scale(table), 2),
        }
        print(json.dumps(scores))


def fit_scale(table):
    """Return the maximum-likelihood factor on the log odds of ``table``'s probabilities."""
    margins = logit(table.probability.clip(1e-6, 1 - 1e-6)) * np.where(table.label, 1, -1)
    return minimize_scalar(lambda scale: table.weight @ np.logaddexp(0, -scale * margins)).x


def measure_speed(clip_path, model):
    """Return the cost of ``analyze_video`` after a warm-up, without the cache."""
    softbio.analyze(next(Clip(clip_path).iter_frames()).pixels, model)
    detector_seconds = []

    def detect_objects(pixels, detector=detr.detect_objects):
        start_time, detections = time.process_time(), detector(pixels)
        detector_seconds.append(time.process_time() - start_time)
        return detections

    with patch.object(detr, "detect_objects", detect_objects):
        start_time, tracks = time.process_time(), softbio.analyze_video(clip_path, model)
    return {
        "sequence": clip_path.stem,
        "CPU seconds": round(time.process_time() - start_time, 1),
        "in the detector": round(sum(detector_seconds), 1),
        "detector calls": len(detector_seconds),
        "frames": len(tracks.frame_times),
        "described crops": sum(len(track.timelines[model.name].times) for track in tracks),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10,
    }


def measure_peer_speed(clip_path):
    """Return a lower bound on the peers' cost: decoding and detection, without any description."""
    start_time = time.process_time()
    detect_every_frame(clip_path)
    return {"peers' CPU seconds": round(time.process_time() - start_time, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("cache", type=Path, help="a directory for the clips and the detections")
    parser.add_argument("sequences", nargs="+", choices=[*SPLITS, *FRAME_RATES])
    parser.add_argument("--scorer", help="score tracks with this Python, which has `trackers`")
    parser.add_argument("--peers", action="store_true", help="also measure ByteTrack and OC-SORT")
    parser.add_argument("--pooling", action="store_true", help="compare the pooling rules")
    parser.add_argument("--speed", action="store_true", help="measure CPU time")
    parser.add_argument("--model", default="people-resnet34")
    options = parser.parse_args()
    detector, model = CachedDetector(options.cache / "detections"), softbio.load(options.model)
    names = [name for value in options.sequences for name in SPLITS.get(value, [value])]
    clip_paths = {name: create_clip(options.root, name, options.cache) for name in names}
    if options.speed:
        for path in clip_paths.values():
            costs = measure_speed(path, model)
            print(
                json.dumps(costs | (measure_peer_speed(path) if options.peers else {})), flush=True
            )
    if not (options.scorer or options.pooling):
        return
    with patch.object(detr, "detect_objects", detector):
        models = [model] if options.pooling else []
        tracks = {name: softbio.analyze_video(path, models) for name, path in clip_paths.items()}
        if options.scorer:
            score_tracking(options.root, tracks, clip_paths, options.scorer, options.peers)
    if options.pooling:
        score_pooling(iter_predictions(options.root, tracks, model.name))


if __name__ == "__main__":
    main()
