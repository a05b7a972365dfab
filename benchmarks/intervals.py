"""Why some age intervals narrow at 10 m: python benchmarks/intervals.py DATA/utkface [MODEL]"""

import sys
from pathlib import Path

import numpy as np
import torch

import softbio
from softbio.data import read_dataset
from softbio.imaging.distance import simulate_distance
from softbio.models.catalog import AGE_MODEL
from softbio.models.intervals import compute_quantile
from softbio.reporting.markdown import format_markdown_table

DISTANCE_M = 10
MIN_NARROWING_YEARS = 2


def compute_unweighted_width(estimates):
    """Return the width of the central 90% of each distribution, before any calibration."""
    distribution = torch.from_numpy(estimates.distribution)
    return (compute_quantile(distribution, 0.95) - compute_quantile(distribution, 0.05)).numpy()


def main(directory, model_name=AGE_MODEL):
    model, dataset = softbio.load(model_name), read_dataset(Path(directory)).get_split("validation")
    simulated_faces = (
        simulate_distance(face, DISTANCE_M, seed)
        for seed, face in enumerate(dataset.iter_images("Simulated"))
    )
    far = model.decode_logits(model.compute_logits(simulated_faces))
    sharp = model.decode_logits(model.compute_logits(dataset.iter_images("Sharp")))
    width_change = (far.high - far.low) - (sharp.high - sharp.low)
    unweighted_change = compute_unweighted_width(far) - compute_unweighted_width(sharp)
    columns = {
        "Change of width, years": width_change,
        "The same before calibration": unweighted_change,
        "Change of the lower bound": far.low - sharp.low,
        "Change of the upper bound": far.high - sharp.high,
        "Estimate gets younger, %": 100 * (far.years < sharp.years),
    }
    for label, estimates in {"sharp": sharp, f"{DISTANCE_M} m": far}.items():
        is_covered = (estimates.low <= dataset.ages) & (dataset.ages <= estimates.high)
        columns[f"MAE, {label}"] = np.abs(estimates.years - dataset.ages)
        columns[f"Coverage, {label}, %"] = 100 * is_covered
    is_narrower = width_change <= -MIN_NARROWING_YEARS
    masks = is_narrower, ~is_narrower

    def format_mean(values):
        return f"{values.mean():.1f} ± {1.96 * values.std() / np.sqrt(len(values)):.1f}"

    rows = [
        [label, *(format_mean(values[mask]) for mask in masks)] for label, values in columns.items()
    ]
    counts = ["Faces", *(str(mask.sum()) for mask in masks)]
    print(format_markdown_table(["", "Interval narrows", "Others"], [counts, *rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
