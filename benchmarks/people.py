"""The people models on sources that CI lacks: python benchmarks/people.py DATA [options]

DATA holds the recipe's ``ccp``, ``celeba`` and ``fashionpedia``. ``--held-out`` names a directory
with ``ppe`` and ``market``, each with a ``labels.csv``, and a second ``ccp``, which no model
learned from. Its ``labels.csv`` needs a ``split`` column, of any values.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from photo_study import SHARED_GARMENTS, is_peak_on_garment

import softbio
from softbio.attributes import PART_BOUNDARIES, Zone
from softbio.data import read_dataset, read_sources
from softbio.data.sources import Source
from softbio.evaluation.metrics import compute_auc
from softbio.explain.heatmap_metrics import is_peak_in_zone
from softbio.imaging.read import read_image
from softbio.models.catalog import PEOPLE
from softbio.reporting.markdown import format_markdown_table, format_percent
from softbio.training.recipe_file import read_recipe

FASHIONPEDIA_GARMENTS = (
    "dress",
    "shorts",
    "skirt",
    "jacket",
    "coat",
    "hat",
    "bag",
    "scarf",
    "shirt",
)
MARKET_COLUMNS = {"male": "personalMale", "long_hair": "hairLong", "backpack": "carryingBackpack"}
SOURCES: dict[str, Source] = {source.path: source for source in read_recipe("people").sources}


def predict_margins(model, paths):
    """Return probability minus threshold as images x attributes. A margin >= 0 is a positive."""
    calibration = model.config.calibration
    margins = (
        calibration.to_probabilities(model.compute_logits(paths))
        - calibration.thresholds[model.rule]
    )
    return pd.DataFrame(margins, columns=model.config.outputs)


def score_margins(labels, margins):
    """Return the AUC, recall and precision of one attribute."""
    labels, margins = np.asarray(labels, bool), np.asarray(margins)
    true_positive_count = (labels & (margins >= 0)).sum()
    return (
        compute_auc(labels, margins),
        true_positive_count / labels.sum(),
        true_positive_count / max(1, (margins >= 0).sum()),
    )


def read_labels(dataset):
    return pd.DataFrame(dataset.labels, columns=dataset.attributes)


def measure_fashionpedia(model, root, split):
    dataset = read_sources(root, [SOURCES["fashionpedia"]], model.config.outputs).get_split(split)
    labels, margins = read_labels(dataset), predict_margins(model, dataset.paths)
    scores = {name: score_margins(labels[name], margins[name]) for name in FASHIONPEDIA_GARMENTS}
    title = f"Fashionpedia ({len(dataset)})"
    return {
        f"{title}, mean of nine: AUC / recall / precision": np.mean([*scores.values()], 0),
        **{f"{name} ({labels[name].sum()} positives)": row for name, row in scores.items()},
    }


def measure_accessories(model, root, split, held_out):
    """Score scarves, ties and clear glasses on CCP, and ties and any eyewear on CelebA."""
    ccp = [read_dataset(root / "ccp").get_split(split)]
    if held_out:
        ccp.append(read_dataset(held_out / "ccp"))
    labels = pd.concat(map(read_labels, ccp))
    margins = predict_margins(model, [path for dataset in ccp for path in dataset.paths])
    columns = {f"CCP {name}": (labels[name], margins[name]) for name in ("scarf", "tie", "glasses")}
    celeba = read_dataset(root / "celeba").get_split(split)
    labels, margins = read_labels(celeba), predict_margins(model, celeba.paths)
    columns["CelebA tie"] = labels["Wearing_Necktie"], margins["tie"]
    columns["CelebA eyewear"] = labels["Eyeglasses"], margins[["glasses", "sunglasses"]].max(axis=1)
    return {
        f"{name} ({labels.sum()} positives)": score_margins(labels, margins)
        for name, (labels, margins) in columns.items()
    }


def measure_held_out(model, root):
    ppe, market = (pd.read_csv(root / name / "labels.csv") for name in ("ppe", "market"))
    is_predicted = predict_margins(model, [root / "ppe" / file for file in ppe.file])["helmet"] >= 0
    margins = predict_margins(model, [root / "market" / file for file in market.file])
    return {
        "Hard hats: found / false alarms": [is_predicted[ppe.helmet == k].mean() for k in (1, 0)],
        f"Market-1501 AUC: {' / '.join(MARKET_COLUMNS)}": [
            compute_auc(market[column].to_numpy(bool), margins[name].to_numpy())
            for name, column in MARKET_COLUMNS.items()
        ],
    }


def measure_heatmaps(model, ccp):
    """Locate the peaks of heatmaps on true positives, and of ``against`` on true negatives."""
    edges = (0, *PART_BOUNDARIES, 1)
    hits = {name: ([], []) for name in SHARED_GARMENTS}
    zones = {
        name: Zone(edges[spec.parts[0]], edges[spec.parts[-1] + 1])
        for name, spec in model.config.specs.items()
    }
    labels = read_labels(ccp)
    for row, result in enumerate(model.iter_predictions(ccp.paths)):
        for name in SHARED_GARMENTS:
            tags, attribute = list(SOURCES["ccp"].labels[name].any), result.attributes[name]
            is_positive = labels.loc[row, tags].any()
            is_predicted = attribute.probability >= attribute.threshold
            if is_positive and is_predicted:
                heatmap = result.heatmaps[name]
                mask = ccp.garments[row].get_mask(tags, *heatmap.shape)
                hits[name][0].append(is_peak_on_garment(heatmap, mask))
            elif not (is_positive or is_predicted):
                hits[name][1].append(is_peak_in_zone(result.heatmaps.against[name], zones[name]))
    on_object, on_part = (
        np.mean([np.mean(pair[k]) for pair in hits.values() if pair[k]]) for k in (0, 1)
    )
    chance_level = np.mean([zones[name].bottom - zones[name].top for name in SHARED_GARMENTS])
    return {
        "CCP: peak on the garment": [on_object],
        "CCP: evidence against peaks on its body part / by chance": [on_part, chance_level],
    }


def compute_correlation(heatmap, other_heatmap):
    return np.corrcoef(heatmap.ravel(), other_heatmap.ravel())[0, 1]


def compare_heatmaps(models, ccp):
    """Correlate the heatmaps of two ``models`` on their common positives, and under mirroring.

    A difference is clear where the two correlate under 0.8, and are at least twice as far from 1 as
    the noisier model is from its mirrored run.
    """
    crops = list(map(read_image, ccp.paths))
    runs = [
        zip(
            model.iter_predictions(crops),
            model.iter_predictions(crop[:, ::-1] for crop in crops),
            strict=True,
        )
        for model in models
    ]
    rows = []
    for person_index, results in enumerate(zip(*runs, strict=True)):
        for name in models[0].config.attributes:
            if all(result.attributes[name].verdict == "yes" for result, _ in results):
                noise = min(
                    compute_correlation(result.heatmaps[name], mirrored.heatmaps[name][:, ::-1])
                    for result, mirrored in results
                )
                pair = compute_correlation(*(result.heatmaps[name] for result, _ in results))
                rows.append((person_index, pair, noise, pair < 0.8 and 1 - pair >= 2 * (1 - noise)))
    table = pd.DataFrame(rows, columns=["person", "pair", "noise", "is_clear"])
    return [
        f"{table.pair.mean():.2f}",
        f"{table.noise.mean():.2f}",
        format_percent(table.is_clear.mean()),
        format_percent(table.groupby("person").is_clear.any().sum() / len(crops)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--held-out", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--models", nargs="+", default=PEOPLE.models)
    arguments = parser.parse_args()
    root, split, held_out = arguments.data, arguments.split, arguments.held_out
    models = list(map(softbio.load, arguments.models))
    ccp = read_dataset(root / "ccp").get_split(split)
    columns = [
        measure_fashionpedia(model, root, split)
        | measure_accessories(model, root, split, held_out)
        | (measure_held_out(model, held_out) if held_out else {})
        | measure_heatmaps(model, ccp)
        for model in models
    ]
    rows = [
        [key, *(" / ".join(map(format_percent, column[key])) for column in columns)]
        for key in columns[0]
    ]
    print(format_markdown_table(["Percent", *(f"`{model.name}`" for model in models)], rows))
    header = ["Heatmaps", "Correlation", "Noise", "Clear, % of findings", "% of people"]
    rows = [
        [" and ".join(f"`{model.name}`" for model in pair), *compare_heatmaps(pair, ccp)]
        for pair in combinations(models, 2)
    ]
    print(f"\n{format_markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
