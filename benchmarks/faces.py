"""Face model metrics that the model cards omit: python benchmarks/faces.py DATA [SPLIT [AGE_MODEL]]

DATA contains the directories lfw, utkface, celeba and optionally fairface. SPLIT is test, or
validation for tuning.
"""

import json
import sys
from dataclasses import astuple
from pathlib import Path

import cv2
import numpy as np

import softbio
from softbio.attributes import Zone
from softbio.data import read_dataset
from softbio.data.alignment import align_dataset
from softbio.evaluation import metrics
from softbio.evaluation.faithfulness import FRACTIONS, build_rankings
from softbio.evaluation.groups import score_groups
from softbio.evaluation.intervals import impute_ages
from softbio.explain import heatmap_metrics
from softbio.imaging.distance import simulate_distance
from softbio.imaging.preprocess import resize
from softbio.inference.results import MAX_AGE_INTERVAL_WIDTH, AgeResult
from softbio.progress import show_progress
from softbio.reporting.card_template import format_rate
from softbio.studies.probes import DELETION_MEASURES

AGE_MODEL = "utkface-efficientnet-b3"
FACE_MODELS = ["celeba-resnet18", "celeba-resnet34"]
FACE_ZONE = Zone(0.1, 0.9, 0.1, 0.9)
# A surgical mask in UTKFace's alignment.
MASK_POLYGON = np.array(
    [(0, 78), (95, 62), (190, 78), (175, 160), (130, 199), (60, 199), (15, 160)]
)
# The height of MTCNN's face box in CelebA's alignment.
CELEBA_FACE_HEIGHT = 112


def simulate_print(face, seed=0):
    """Imitate a scan of an old print: sepia, faded, soft and grainy."""
    grey = cv2.GaussianBlur(face.mean(2), (0, 0), face.shape[1] / 160)
    grey = 45 + 0.7 * grey + np.random.default_rng(seed).normal(0, 5, grey.shape)
    return (grey[..., None] * (1.05, 0.95, 0.8)).clip(0, 255).astype(np.uint8)


def to_greyscale(face):
    return cv2.cvtColor(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def sample_split(root, split, count):
    dataset = read_dataset(root).get_split(split)
    return dataset.select_rows(np.random.default_rng(0).permutation(len(dataset))[:count])


def measure_gender_accuracy(lfw, models):
    """Return the accuracy of ``models`` on women and on men. An undetected face is an error."""
    is_correct = []
    for pixels, male in zip(lfw.iter_images("LFW"), lfw.labels[:, 0], strict=True):
        centre = np.array(pixels.shape[1::-1]) / 2
        faces = [subject for subject in softbio.analyze(pixels, models) if subject.face]
        nearest = min(
            faces, key=lambda subject: np.hypot(*(subject.face.box.centre - centre)), default=None
        )
        predictions = (
            [result.attributes["Male"] for result in nearest.results.values()] if faces else []
        )
        is_correct.append(
            [prediction.visible and prediction.present == male for prediction in predictions]
            or [False] * len(models)
        )
    accuracies = (np.array(is_correct)[lfw.labels[:, 0] == male].mean(0) for male in (False, True))
    return {model.name: pair for model, *pair in zip(models, *accuracies, strict=True)}


def measure_fairface(model, fairface):
    """Return rates with 95% intervals on the images of ``fairface`` in which a face is found."""
    faces = align_dataset(fairface, model.config.face_frame)
    is_male, ages, distributions = [], [], []
    for result in model.iter_predictions(faces.iter_images("FairFace")):
        is_male.append(result.attributes["Male"].present)
        if isinstance(result, AgeResult):
            ages.append(astuple(result.age))
            distributions.append(result.age_distribution)
    (groups,) = score_groups(faces, is_male == faces.labels[:, 0]).values()
    rates = {
        f"gender, {name}": format_rate(scores.gender_accuracy, scores.faces)
        for name, scores in groups.items()
    }
    if ages:
        (years, low, high), (first_year, last_year) = np.transpose(ages), faces.age_bands.T
        imputed = impute_ages(np.array(distributions), faces.ages, faces.age_bands)
        outcomes = {
            "interval holds for an imputed year": (low <= imputed) & (imputed <= high),
            "in the labelled band": (first_year <= years.round()) & (years.round() <= last_year),
            "under 10, given 18 or more": years[last_year < 10] >= 18,
            "10 to 19, given 18 or more": years[last_year == 19] >= 18,
            "wide interval": high - low > MAX_AGE_INTERVAL_WIDTH,
        }
        rates |= {name: format_rate(mask.mean(), len(mask)) for name, mask in outcomes.items()}
    return {"model": model.name, "faces": len(faces), **rates}


def measure_age_robustness(model, faces):
    """Measure stability under mirroring, interval coverage under a mask, and the heatmaps."""
    images, true_ages = list(faces.iter_images("UTKFace")), faces.ages
    sharp, mirrored, near, masked = (
        list(model.iter_predictions(map(transform, images)))
        for transform in (
            np.asarray,
            np.fliplr,
            lambda face: simulate_distance(face, 4),
            lambda face: cv2.fillPoly(face.copy(), [MASK_POLYGON], (160, 200, 225)),
        )
    )
    variants = {"masked": masked}
    variants["grey"] = model.predict_batch(map(to_greyscale, images))
    variants["as a print"] = model.predict_batch(map(simulate_print, images, range(len(images))))
    years = np.array([[result.age.years for result in results] for results in (sharp, mirrored)])
    adults = [
        (sharp_result, near_result)
        for sharp_result, near_result, age in zip(sharp, near, true_ages, strict=True)
        if age >= 18
    ]
    heatmaps = [
        [
            _get_heatmap(result, "Male", sharp_result.male.present)
            for result in (sharp_result, near_result)
        ]
        for sharp_result, near_result in adults
    ]
    return {
        "faces": len(faces),
        "MAE": np.abs(years[0] - true_ages).mean(),
        "change under mirroring": np.abs(years[0] - years[1]).mean(),
        **{
            f"interval holds, {name}": np.mean(
                [
                    result.age.low <= age <= result.age.high
                    for result, age in zip(results, true_ages, strict=True)
                ]
            )
            for name, results in variants.items()
        },
        "gender map peaks inside": np.mean(
            [heatmap_metrics.is_peak_in_zone(heatmap, FACE_ZONE) for heatmap, _ in heatmaps]
        ),
        "its correlation at 4 m": np.mean(
            [
                np.nan_to_num(np.corrcoef(sharp_map.ravel(), near_map.ravel())[0, 1])
                for sharp_map, near_map in heatmaps
            ]
        ),
    }


def measure_deletion(model, faces):
    """Occlude 10, 30 and 50% of each of ``faces``, and measure the drop in the prediction.

    For gender, that is the drop in the predicted class's probability. For age, it is the years that
    the prediction moves from its side of the training mean toward the other.
    """
    drops = {}
    for row, result in enumerate(model.iter_predictions(faces.iter_images("Deletion"))):
        is_older = result.age.years >= model.config.age_mean
        for name, is_positive in (("Male", result.male.present), ("age", is_older)):
            heatmaps = {"Grad-CAM": _get_heatmap(result, name, is_positive)}
            for method, ranking in build_rankings(heatmaps, result.crop.shape[:2], [row]).items():
                masks = [heatmap_metrics.select_top_pixels(ranking, size) for size in FRACTIONS]
                masked_crops = (
                    heatmap_metrics.apply_occlusion(result.crop, mask, model.config.preprocessing)
                    for mask in masks
                )
                masked_value = np.mean(
                    [
                        _get_output(masked_result, name)
                        for masked_result in model.predict_batch(masked_crops)
                    ]
                )
                drop = (_get_output(result, name) - masked_value) * (1 if is_positive else -1)
                drops.setdefault(f"{name}, {DELETION_MEASURES[method]}", []).append(drop)
    return {
        key: (np.mean(values), 1.96 * np.std(values) / len(values) ** 0.5)
        for key, values in drops.items()
    }


def score_by_face_size(model, faces, heights=(112, 48, 32, 24, 16)):
    """Return mA and ECE for CelebA ``faces`` downscaled to each of ``heights``, in pixels."""
    images, config, scores = list(faces.iter_images("CelebA")), model.config, {}
    for height in show_progress(heights, "Sizes"):
        size = [round(side * height / CELEBA_FACE_HEIGHT) for side in (178, 218)]
        logits = model.compute_logits(resize(resize(image, *size), 178, 218) for image in images)
        probabilities, thresholds = (
            config.calibration.to_probabilities(logits),
            [0.5] * len(config.attributes),
        )
        size_scores = metrics.score_attributes(
            config.attributes, faces.labels, probabilities, thresholds, {}, faces.label_mask
        )
        scores[height] = size_scores.mean_accuracy, size_scores.ece
    return scores


def _get_heatmap(result, name, is_positive):
    return (result.heatmaps if is_positive else result.heatmaps.against)[name]


def _get_output(result, name):
    return result.age.years if name == "age" else result.male.probability


if __name__ == "__main__":
    data, split = Path(sys.argv[1]), [*sys.argv, "test"][2]
    age_model_name = sys.argv[3] if len(sys.argv) > 3 else AGE_MODEL
    *pair, age_model = models = [softbio.load(name) for name in [*FACE_MODELS, age_model_name]]
    print(json.dumps(measure_gender_accuracy(read_dataset(data / "lfw").get_split(split), models)))
    print(
        json.dumps(measure_age_robustness(age_model, sample_split(data / "utkface", split, 1000)))
    )
    print(json.dumps(measure_deletion(age_model, sample_split(data / "utkface", split, 150))))
    print(json.dumps(score_by_face_size(pair[1], sample_split(data / "celeba", split, 500))))
    if (data / "fairface").is_dir():
        fairface = read_dataset(data / "fairface").get_split(split)
        for model in models:
            print(json.dumps(measure_fairface(model, fairface)))
