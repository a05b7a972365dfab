"""Measure the accuracy lost to person and face detection.

    python benchmarks/photos.py DATA [LSP]

DATA contains the directories pennfudan, voc, peta and celeba. LSP contains the extended Leeds
Sports Pose images. Its first 500 are for testing, and the settings were tuned on the next 200.
"""

import csv
import json
import sys
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from mosaics import match_boxes, read_pedestrian_scenes

import softbio
from softbio.attributes import Part
from softbio.data import read_dataset
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels, read_image
from softbio.progress import show_progress


def count_pedestrian_matches(root: Path, stride: int = 1) -> dict[str, float]:
    """Match Penn-Fudan's labelled pedestrians one to one with subjects, at IoU 0.5."""
    labelled = detected = fully_visible = 0
    for pixels, true_boxes in show_progress(read_pedestrian_scenes(root)[::stride], "Penn-Fudan"):
        subjects = softbio.analyze(pixels, [])
        matched = [
            subjects[index]
            for index in match_boxes(true_boxes, [subject.box for subject in subjects])
        ]
        labelled, detected = labelled + len(true_boxes), detected + len(matched)
        fully_visible += sum(subject.parts == frozenset(Part) for subject in matched)
    return {"labelled": labelled, "found": detected, "taken as wholly in view": fully_visible}


def count_voc_matches(root: Path, stride: int = 1) -> dict[str, float]:
    """Match the people in VOC's scenes, except those marked difficult, and count the errors."""
    with (root / "scenes.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    counts: Counter[str] = Counter()
    for path in show_progress(sorted((root / "scenes").iterdir())[::stride], "VOC"):
        scene_rows = [row for row in rows if Path(row["file"]).stem == path.stem and row["x0"]]
        true_boxes = [
            [int(row[field]) for field in Box._fields]
            for row in scene_rows
            if row["difficult"] == "0"
        ]
        subjects = softbio.analyze(path, [])
        counts["labelled"] += len(true_boxes)
        counts["found"] += len(
            match_boxes(
                [Box(*coordinates) for coordinates in true_boxes],
                [subject.box for subject in subjects],
            )
        )
        counts["scenes without people"] += not scene_rows
        counts["found in those"] += 0 if scene_rows else len(subjects)
        counts["turned"] += any(getattr(subject, "turned", 0) for subject in subjects)
    return dict(counts)


def count_sports_errors(root: Path, numbers: range = range(1, 501)) -> dict[str, float]:
    """Count the LSP images without a subject, and the rotated ones. Each has an upright scene."""
    analyses = [
        softbio.analyze(root / f"im{number:05d}.jpg", [])
        for number in show_progress(numbers, "LSP")
    ]
    return {
        "images": len(analyses),
        "without a subject": sum(not subjects for subjects in analyses),
        "rotated": sum(any(subject.turned for subject in subjects) for subjects in analyses),
    }


def count_recognised_crops(root: Path, count: int = 300) -> dict[str, float]:
    """Count how many of ``count`` PETA test crops bypass the person detector."""
    paths = read_dataset(root).get_split("test").paths
    indices = np.random.default_rng(0).choice(len(paths), count, replace=False)
    analyses = (softbio.analyze(paths[row], []) for row in show_progress(indices, "PETA"))
    return {
        "crops": count,
        "straight through": sum(
            [subject.score for subject in subjects] == [None] for subjects in analyses
        ),
    }


def measure_alignment_cost(root: Path, count: int = 200, split: str = "test") -> dict[str, float]:
    """Return plain accuracy on aligned CelebA faces, and after re-detection in a larger image.

    An undetected face counts as negative for every attribute.
    """
    model = softbio.load("celeba-resnet34")
    dataset = read_dataset(root).select_attributes(model.config.attributes).get_split(split)
    rng = np.random.default_rng(0)
    direct, realigned, detected = [], [], 0
    for row in show_progress(rng.choice(len(dataset), count, replace=False), "CelebA"):
        face, labels = read_image(dataset.paths[row]), dataset.labels[row]
        direct.append(_get_verdicts(model.predict(face)) == labels)
        subjects = [
            subject
            for subject in softbio.analyze(_augment_face(face, rng), [model])
            if subject.face
        ]
        detected += bool(subjects)
        # ``analyze`` omits appearance judgements, so all 40 are predicted from its aligned crop.
        result = model.predict(subjects[0].results[model.name].crop) if subjects else None
        realigned.append((_get_verdicts(result) if result else False) == labels)
    return {
        "faces": count,
        "found": detected,
        "accuracy, direct": float(np.mean(direct)),
        "accuracy, through analyze": float(np.mean(realigned)),
    }


def _augment_face(face: Pixels, rng: np.random.Generator) -> Pixels:
    """Rotate ``face`` by up to 20 degrees, scale by 0.8 to 1.6, and shift on a grey canvas."""
    matrix = cv2.getRotationMatrix2D((89, 109), rng.uniform(-20, 20), rng.uniform(0.8, 1.6))
    matrix[:, 2] += np.array([320 - 89, 240 - 109]) + rng.uniform(-40, 40, 2)
    return np.asarray(cv2.warpAffine(face, matrix, (640, 480), borderValue=(127, 127, 127)))


def _get_verdicts(result: softbio.Result) -> np.ndarray:
    return np.array([attribute.present for attribute in result.attributes.values()])


if __name__ == "__main__":
    data = Path(sys.argv[1])
    print(json.dumps(count_pedestrian_matches(data / "pennfudan")))
    print(json.dumps(count_voc_matches(data / "voc")))
    print(json.dumps(count_recognised_crops(data / "peta")))
    print(json.dumps(measure_alignment_cost(data / "celeba")))
    if len(sys.argv) > 2:
        print(json.dumps(count_sports_errors(Path(sys.argv[2]))))
