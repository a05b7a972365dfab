"""Check the audit's statistics in simulation, its speed, and transformers classifiers.

python benchmarks/audits.py simulation|speed|transformers
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import softbio
from softbio.audit.differences import PairedScores, compute_differences
from softbio.resources import get_bundled_path

ATTRIBUTES = ("hat", "coat", "bag")
SLICE_SIZE = 300


def simulate_audit(
    seed: int,
    fall: float = 0,
    slice_count: int = 10,
    images_per_person: int = 2,
    independent_fraction: float = 1 / 3,
) -> pd.DataFrame:
    """Compare two models of 85% accuracy, of which the second loses ``fall`` on hat in slice 0.

    A person's images share their labels, and half the time their errors. The models' errors are
    drawn independently for ``independent_fraction`` of the images, and are otherwise shared.
    """
    rng, count = np.random.default_rng(seed), SLICE_SIZE * slice_count
    people = np.arange(count) // images_per_person
    cameras = (np.arange(count) // SLICE_SIZE).astype(str)

    def draw_noise() -> np.ndarray:
        is_shared = rng.random(count)[people] < 0.5
        return np.where(is_shared, rng.random(count)[people], rng.random(count))

    pairs = {}
    for name in ATTRIBUTES:
        first = draw_noise()
        second = np.where(draw_noise() < independent_fraction, draw_noise(), first)
        accuracy = 0.85 - fall * (cameras == "0") * (name == "hat")
        deltas = (second < accuracy) * 1.0 - (first < 0.85)
        pairs[name] = PairedScores(deltas, rng.random(count)[people] < 0.4)
    return compute_differences(pairs, {"camera": cameras}, people)


def measure_simulation(audit_count: int = 300) -> None:
    equal = [simulate_audit(seed) for seed in range(audit_count)]
    rows = pd.concat(equal)
    coverage = ((rows.low <= 0) & (rows.high >= 0)).groupby(rows.by == "").mean()
    print(f"Coverage: {coverage[True]:.1%} overall, {coverage[False]:.1%} in slices")
    false_count = sum((table.verdict == "worse").any() for table in equal)
    print(f"Audits of equal models with a regression: {false_count} of {audit_count}")
    for setting in ((1, 0), (1, 1 / 3), (2, 1 / 3)):
        planted = pd.concat(simulate_audit(seed, 0.1, 10, *setting) for seed in range(100))
        named_count = len(
            planted.query("attribute == 'hat' and slice == '0' and verdict == 'worse'")
        )
        print(f"Images per person, independent fraction {setting}: fall named in {named_count}%")


def measure_speed(row_count: int = 100_000, fairlearn_resample_count: int = 100) -> None:
    """Time all tables from CSV files, and Fairlearn's rates from arrays with fewer resamples."""
    from fairlearn.metrics import MetricFrame, false_negative_rate, false_positive_rate

    rng = np.random.default_rng(0)
    labels, cameras = rng.integers(0, 2, row_count), rng.choice(list("abcd"), row_count)
    scores = 1 / (1 + np.exp(-rng.normal(2 * labels - 1)))
    files = [f"{index}.jpg" for index in range(row_count)]
    with tempfile.TemporaryDirectory() as directory:
        labels_path, scores_path = Path(directory, "labels.csv"), Path(directory, "scores.csv")
        table = pd.DataFrame({"file": files, "hat": labels, "camera": cameras})
        table.to_csv(labels_path, index=False)
        pd.DataFrame({"file": files, "hat": scores}).to_csv(scores_path, index=False)
        evaluate, read_predictions = softbio.evaluate, softbio.read_predictions
        start = time.process_time()
        audit = evaluate(read_predictions(scores_path), labels_path, by="camera")
        slices = audit.slices.filter(regex="slice|_rate")
        print(f"softbio, to the groups' intervals: {time.process_time() - start:.1f} s")
        print(audit.gaps, audit.attributes, slices.to_string(), sep="\n")
        print(f"softbio, with every table: {time.process_time() - start:.1f} s")
    start = time.process_time()
    frame = MetricFrame(
        metrics={"missed": false_negative_rate, "false alarm": false_positive_rate},
        y_true=labels,
        y_pred=(scores >= 0.5).astype(int),
        sensitive_features=cameras,
        n_boot=fairlearn_resample_count,
        ci_quantiles=[0.025, 0.975],
        random_state=0,
    )
    print(*frame.by_group_ci, sep="\n")
    print(f"Fairlearn, {fairlearn_resample_count} resamples: {time.process_time() - start:.1f} s")


def compare_transformers() -> None:
    from transformers import pipeline

    for name in ("microsoft/resnet-50", "google/vit-base-patch16-224"):
        model, classify = softbio.load(name), pipeline("image-classification", name)
        for file in ("street.jpg", "portrait.jpg", "pedestrian-red.png"):
            result = model.predict(path := get_bundled_path("assets") / file)
            expected = classify(str(path), top_k=1000)
            actual = sorted((item.probability for item in result.attributes.values()), reverse=True)
            error = np.abs(np.subtract(actual, [item["score"] for item in expected])).max()
            top = max(result.attributes.values(), key=lambda item: item.probability).name
            print(
                name, file, f"{error:.1e}", top == expected[0]["label"], result.heatmaps[top].max()
            )


if __name__ == "__main__":
    commands = {
        "simulation": measure_simulation,
        "speed": measure_speed,
        "transformers": compare_transformers,
    }
    commands[sys.argv[1]]()
