"""Measure person and face detection in images on which a single 640 x 480 pass fails.

    python benchmarks/mosaics.py DATA [SEED]

DATA contains the directories pennfudan and lfw. The settings were tuned on seed 1.
"""

import sys
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

import softbio
from softbio.detection.settings import MIN_HEIGHT
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image
from softbio.reporting.markdown import format_markdown_table

AGE_MODEL = "utkface-efficientnet-b3"
# Image size, column count, row count and cell size. Each cell contains one scene.
LAYOUTS = {
    "A crowd": ((2800, 1680), 5, 4, (560, 420)),
    "A panorama": ((4480, 420), 8, 1, (560, 420)),
    "Small people in 12 MP": ((4000, 3000), 4, 3, (240, 180)),
    "A phone screenshot": ((1080, 2340), 2, 4, (300, 225)),
}


def read_pedestrian_scenes(root):
    """Return Penn-Fudan's scenes, each with its labelled boxes."""
    masks = {path.stem.removesuffix("_mask"): path for path in (root / "PedMasks").iterdir()}
    scenes = []
    for path in sorted((root / "PNGImages").iterdir()):
        mask = np.asarray(Image.open(masks[path.stem]))
        extents = (cv2.boundingRect(np.uint8(mask == k)) for k in np.unique(mask[mask > 0]))
        scenes.append((read_image(path), [Box(x, y, x + w, y + h) for x, y, w, h in extents]))
    return scenes


def match_boxes(true_boxes, boxes):
    """Return the indices of the ``boxes`` that match ``true_boxes`` one to one, at IoU 0.5."""
    is_match = np.array(
        [[true_box.compute_iou(box) >= 0.5 for box in boxes] for true_box in true_boxes]
    )
    if not is_match.size:
        return []
    return [
        k for j, k in zip(*linear_sum_assignment(is_match, True), strict=True) if is_match[j, k]
    ]


def make_background(size, rng):
    """Return a noise texture of ``size``, so that no region can be skipped as blank."""
    layers = (
        resize(rng.normal(0, sigma, (cells, cells, 3)).astype(np.float32), *size)
        for cells, sigma in ((5, 20), (60, 12), (700, 8))
    )
    return (120 + sum(layers)).clip(0, 255).astype(np.uint8)


def add_images_to_grid(canvas, columns, rows, images, rng):
    """Paste each of ``images`` randomly in its grid cell of ``canvas``, and yield its corner."""
    cell = np.array(canvas.shape[1::-1]) // (columns, rows)
    for index, pixels in enumerate(images):
        size = np.array(pixels.shape[1::-1])
        x, y = (cell * (index % columns, index // columns) + rng.integers(cell - size + 1)).tolist()
        canvas[y : y + size[1], x : x + size[0]] = pixels
        yield x, y


def build_mosaic(layout, scenes, rng):
    size, columns, rows, cell = LAYOUTS[layout]
    canvas, images, boxes = make_background(size, rng), [], []
    for index in rng.choice(len(scenes), columns * rows, replace=False):
        pixels, true_boxes = scenes[index]
        scale = min(cell[0] / pixels.shape[1], cell[1] / pixels.shape[0])
        images.append(resize(pixels, *(int(side * scale) for side in pixels.shape[1::-1])))
        boxes.append(
            [Box(*(round(value * scale) for value in true_box)) for true_box in true_boxes]
        )
    corners = add_images_to_grid(canvas, columns, rows, images, rng)
    placements = zip(corners, boxes, strict=True)
    return canvas, [
        Box(*np.add(box, 2 * corner).tolist())
        for corner, scene_boxes in placements
        for box in scene_boxes
    ]


def count_detections(layout, scenes, seed=0, image_count=4):
    """Count matches and duplicates (unmatched boxes that overlap a labelled person at IoU 0.5)."""
    counts, rng = Counter(), np.random.default_rng(seed)
    for _ in range(image_count):
        pixels, true_boxes = build_mosaic(layout, scenes, rng)
        boxes = [subject.box for subject in softbio.analyze(pixels, [])]
        matched = match_boxes(true_boxes, boxes)
        unmatched = (box for index, box in enumerate(boxes) if index not in matched)
        duplicates = sum(
            any(true_box.compute_iou(box) >= 0.5 for true_box in true_boxes) for box in unmatched
        )
        tall = [true_box for true_box in true_boxes if true_box.height >= MIN_HEIGHT]
        counts.update(labelled=len(true_boxes), found=len(matched), duplicates=duplicates)
        counts.update(tall=len(tall), tall_found=len(match_boxes(tall, boxes)))
    return counts


def sample_portraits(root, count, seed):
    paths = sorted((root / "images").iterdir())
    indices = np.random.default_rng(seed).choice(len(paths), count, replace=False)
    return [read_image(paths[index]) for index in indices]


def count_rotated_face_ages(root, seed=0, count=12):
    """Count the portraits, rotated by 90 or 270 degrees, that are set upright and get an age."""
    return sum(
        any(
            AGE_MODEL in subject.results
            and getattr(subject, "turned", 0) == 360 - 90 * quarter_turns
            for subject in softbio.analyze(np.rot90(pixels, quarter_turns), AGE_MODEL)
        )
        for pixels, quarter_turns in zip(
            sample_portraits(root, count, seed), (1, 3) * count, strict=False
        )
    )


def count_small_face_ages(root, seed=0):
    """Count which of 24 faces, about 50 pixels tall in one 12 MP frame, get an age."""
    rng = np.random.default_rng(seed)
    canvas, small = (
        make_background((4000, 3000), rng),
        [resize(portrait, 100, 100) for portrait in sample_portraits(root, 24, seed)],
    )
    corners = list(add_images_to_grid(canvas, 6, 4, small, rng))
    faces = [
        subject.face.box
        for subject in softbio.analyze(canvas, AGE_MODEL)
        if AGE_MODEL in subject.results
    ]
    return sum(any(face.contains_point(x + 50, y + 50) for face in faces) for x, y in corners)


if __name__ == "__main__":
    data, seed = Path(sys.argv[1]), int([*sys.argv, 0][2])
    scenes, rows = read_pedestrian_scenes(data / "pennfudan"), []
    for layout in LAYOUTS:
        counts = count_detections(layout, scenes, seed)
        percentages = (
            f"{100 * counts[key] / counts['labelled']:.1f}" for key in ("found", "duplicates")
        )
        rows.append(
            [
                layout,
                str(counts["labelled"]),
                *percentages,
                f"{100 * counts['tall_found'] / counts['tall']:.1f}",
            ]
        )
    print(
        format_markdown_table(
            ["", "Labelled people", "Found, %", "Duplicates, %", f"Found from {MIN_HEIGHT} px, %"],
            rows,
        )
    )
    print(f"Sideways portraits with an age: {count_rotated_face_ages(data / 'lfw', seed)} of 12")
    print(f"Small faces with an age: {count_small_face_ages(data / 'lfw', seed)} of 24")
