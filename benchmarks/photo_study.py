"""Photo study: the accuracy and heatmap localisation of body models on ordinary photos.

python benchmarks/photo_study.py --data DATA --out evidence/photos.json
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import distance_transform_edt

from softbio.attributes import PERSON
from softbio.data import read_dataset, read_sources
from softbio.data.dataset import Dataset
from softbio.data.sources import Source
from softbio.evaluation import metrics, uncertainty
from softbio.evaluation.attributes import compute_logits
from softbio.files import write_atomically
from softbio.inference.loading import load, load_models
from softbio.inference.model import Model
from softbio.models.catalog import PEOPLE, PETA
from softbio.models.gradcam import Heatmap
from softbio.progress import show_progress
from softbio.reporting.evidence.photos import GARMENT_AUC, PEAK_ON_GARMENT, build_photos_section
from softbio.reporting.evidence.records import Measurement, PhotoScores
from softbio.studies.depth import compare_models, select_unseen_people, validate_control

#: The nine garments that both PETA and CCP label.
SHARED_GARMENTS = (
    "hat",
    "sunglasses",
    "scarf",
    "jeans",
    "shorts",
    "skirt",
    "sneakers",
    "sandals",
    "t_shirt",
)
_SOURCE_PATHS = ("peta", "ccp", "voc")
# A garment mask is dilated by this fraction of the crop's height.
_MASK_TOLERANCE = 0.02
# CCP's test split has only two pairs of sneakers, so their metrics are mostly sampling noise.
_RARE_GARMENT = "sneakers"


def is_peak_on_garment(heatmap: Heatmap, mask: np.ndarray) -> bool:
    """Return whether ``heatmap`` peaks within tolerance of ``mask``. False if either is empty."""
    if not (heatmap.any() and mask.any()):
        return False
    return bool(distance_transform_edt(~mask).flat[heatmap.argmax()] <= _MASK_TOLERANCE * len(mask))


def run_photo_study(
    pair: Sequence[Model], baseline: Model, root: Path, max_cases: int, control: Model | None = None
) -> PhotoScores:
    """Measure the people models ``pair`` and the PETA model ``baseline``.

    They are scored on the test splits of the sources of ``pair``, which are under ``root``.
    """
    validate_control(control, pair[0].config.recipe)
    study = PhotoStudy(pair[0], baseline, root)
    logits = list(map(study.measure_model, pair))
    study.measure_baseline(baseline)
    upright_rows = np.flatnonzero(study.get_source_mask("peta") | study.get_source_mask("ccp"))
    dataset = study.test.select_rows(upright_rows).select_attributes(pair[0].config.attributes)
    models_by_name = {model.name: model for model in pair}
    depth = compare_models(
        models_by_name,
        dataset,
        max_cases,
        [model_logits[upright_rows] for model_logits in logits],
        control,
    )
    return PhotoScores(
        metrics=study.metrics, garments=study.by_garment, most_cases=max_cases, depth=depth
    )


class PhotoStudy:
    """Collects each model's metrics, with their intervals."""

    def __init__(self, model: Model, baseline: Model, root: Path) -> None:
        recipe = map(Source.model_validate, model.config.recipe["sources"])
        self.sources = {source.path: source for source in recipe if source.path in _SOURCE_PATHS}
        self.test = read_sources(root, [*self.sources.values()], model.config.outputs).get_split(
            "test"
        )
        self.ccp = read_dataset(root / "ccp").get_split("test")
        self.peta = select_unseen_people(read_dataset(root / "peta"))
        #: The baseline's name for each attribute that it shares with the pair.
        self.peta_names = {
            name: rule.any[0]
            for name, rule in (self.sources["peta"].labels or {}).items()
            if rule.any[0] in baseline.config.attributes
        }
        self.labels = {name: spec.label for name, spec in model.config.specs.items()}
        self.metrics: dict[str, dict[str, Measurement]] = defaultdict(dict)
        self.by_garment: dict[str, dict[str, tuple[float | None, float | None]]] = defaultdict(dict)

    def measure_model(self, model: Model) -> np.ndarray:
        """Measure the people model ``model``, and return its logits for the test images."""
        logits = compute_logits(model, self.test, f"Running {model.name}")
        probabilities = model.config.calibration.to_probabilities(logits)
        peta_probabilities = dict(
            zip(
                model.config.outputs,
                probabilities[self.get_source_mask("peta")].T,
                strict=True,
            )
        )
        self._score_garments(model, {name: name for name in SHARED_GARMENTS})
        self._score_shared_attributes(model, peta_probabilities)
        self._score_extra_outputs(model, probabilities)
        return logits

    def measure_baseline(self, model: Model) -> None:
        """Measure the PETA model ``model`` on the attributes that the people models also have."""
        logits = compute_logits(model, self.peta, f"Running {model.name}")
        probabilities = model.config.calibration.to_probabilities(logits)
        by_name = dict(zip(model.config.attributes, probabilities.T, strict=True))
        self._score_garments(model, self.peta_names)
        self._score_shared_attributes(
            model, {name: by_name[peta_name] for name, peta_name in self.peta_names.items()}
        )

    def get_source_mask(self, source: str) -> np.ndarray:
        """Return the mask of the test images that come from ``source``."""
        return self.test.source_indices == list(self.sources).index(source)

    def _score_garments(self, model: Model, names: dict[str, str]) -> None:
        """Score ``SHARED_GARMENTS`` against CCP's original labels and masks.

        ``names`` maps each garment to its attribute name in ``model``.
        """
        tags = [(self.sources["ccp"].labels or {})[name].any for name in SHARED_GARMENTS]
        labels = np.stack(
            [self.ccp.select_attributes(list(garment_tags)).labels.any(1) for garment_tags in tags],
            1,
        )
        scores, hits = np.zeros(labels.shape), np.full(labels.shape, np.nan)
        for row, result in enumerate(
            model.iter_predictions(show_progress(self.ccp.paths, model.name))
        ):
            masks = (self.ccp.garments or [])[row]
            for column, name in enumerate(SHARED_GARMENTS):
                prediction = result.attributes[names[name]]
                scores[row, column] = prediction.probability
                if masks and labels[row, column] and prediction.probability >= prediction.threshold:
                    heatmap = result.heatmaps[prediction.name]
                    hits[row, column] = is_peak_on_garment(
                        heatmap, masks.get_mask(tags[column], *heatmap.shape)
                    )
        weights = uncertainty.resample_weights(self.ccp.people)
        aucs = uncertainty.compute_weighted_aucs(weights, labels, scores)
        peaks = uncertainty.compute_weighted_means(weights, hits)
        common_mask = np.array(SHARED_GARMENTS) != _RARE_GARMENT
        for metric, values, cases in (
            (GARMENT_AUC, aucs, len(labels)),
            (PEAK_ON_GARMENT, peaks, int(np.isfinite(hits).sum())),
        ):
            self._add_metric(metric, model, values, cases)
            self._add_metric(
                f"{metric}, without {_RARE_GARMENT}", model, values[:, common_mask], cases
            )
        for column, name in enumerate(SHARED_GARMENTS):
            auc, peak = (
                metrics.compute_mean(resampled[:1, column][np.isfinite(resampled[:1, column])])
                for resampled in (aucs, peaks)
            )
            self.by_garment[self.labels[name]][model.name] = auc, peak

    def _score_shared_attributes(self, model: Model, probabilities: dict[str, np.ndarray]) -> None:
        """Score the attributes common to all models against PETA's original labels."""
        labels = self.peta.select_attributes(list(self.peta_names.values())).labels
        scores = np.stack([probabilities[name] for name in self.peta_names], 1)
        aucs = uncertainty.compute_weighted_aucs(
            uncertainty.resample_weights(self.peta.people), labels, scores
        )
        self._add_metric(
            f"PETA unseen: mean AUC of {len(self.peta_names)} shared attributes",
            model,
            aucs,
            len(labels),
        )

    def _score_extra_outputs(self, model: Model, probabilities: np.ndarray) -> None:
        """Score colours, calibration and the visibility outputs."""
        test, outputs = self.test, model.config.outputs
        is_predicted = probabilities >= model.config.calibration.thresholds[model.rule]
        colour_columns = [
            outputs.index(name) for name, spec in model.config.specs.items() if spec.colour
        ]
        rows, weights = self._resample_rows(self.get_source_mask("peta"))
        aucs = uncertainty.compute_weighted_aucs(
            weights, test.labels[rows][:, colour_columns], probabilities[rows][:, colour_columns]
        )
        self._add_metric("PETA unseen: mean AUC of colours", model, aucs, len(rows))
        for source, title in {"ccp": "CCP", "peta": "PETA unseen"}.items():
            self._score_calibration(
                title,
                model,
                test.select_rows(np.flatnonzero(self.get_source_mask(source))).select_attributes(
                    model.config.attributes
                ),
                probabilities[self.get_source_mask(source), : len(model.config.attributes)],
            )

        feet_column, person_column = outputs.index("feet_in_view"), outputs.index(PERSON)
        rows, weights = self._resample_rows(
            self.get_source_mask("voc") & test.label_mask[:, feet_column]
        )
        balanced = metrics.compute_balanced_accuracy(
            test.labels[rows, feet_column], is_predicted[rows, feet_column], weights
        )
        self._add_metric(
            "VOC: feet in view, balanced accuracy", model, balanced[:, None], len(rows)
        )
        for metric, label in {
            "other things taken for a person": False,
            "people missed": True,
        }.items():
            rows, weights = self._resample_rows(
                test.label_mask[:, person_column] & (test.labels[:, person_column] == label)
            )
            errors = (is_predicted[rows, person_column, None] != label).astype(float)
            self._add_metric(
                f"VOC: {metric}",
                model,
                uncertainty.compute_weighted_means(weights, errors),
                len(rows),
            )

    def _score_calibration(
        self, title: str, model: Model, dataset: Dataset, probabilities: np.ndarray
    ) -> None:
        """Record the ECE on ``dataset``, and that of a calibrated model at the same sample size."""
        rng = np.random.default_rng(0)

        def compute_ece(labels: np.ndarray) -> float | None:
            columns = zip(labels.T, probabilities.T, dataset.label_mask.T, strict=True)
            return metrics.compute_mean(
                metrics.compute_calibration_error(y[mask], p[mask])
                for y, p, mask in columns
                if mask.any()
            )

        simulated = [
            compute_ece(rng.random(probabilities.shape) < probabilities) for _ in range(200)
        ]
        measured = compute_ece(dataset.labels)
        self._add_metric(f"{title}: ECE", model, np.array([[measured]] * 2), len(dataset))
        noise_floor = np.array([metrics.compute_mean(simulated), *simulated])[:, None]
        self._add_metric(
            f"{title}: ECE of a perfectly calibrated model", model, noise_floor, len(dataset)
        )

    def _resample_rows(self, row_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.flatnonzero(row_mask), uncertainty.resample_weights(self.test.people[row_mask])

    def _add_metric(self, metric: str, model: Model, values: np.ndarray, cases: int) -> None:
        """Store the mean of ``values`` (resamples x attributes) and its interval."""
        estimate = uncertainty.compute_estimate(uncertainty.compute_row_means(values))
        self.metrics[metric][model.name] = Measurement(estimate=estimate, cases=int(cases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the people pair's sources")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--cases", type=int, default=8, help="heatmaps per attribute")
    parser.add_argument("--control", help="a second seed of the shallower model")
    arguments = parser.parse_args()
    *pair, baseline = load_models([*PEOPLE.compared_models, PETA.models[1]])
    control = load(arguments.control) if arguments.control else None
    record = run_photo_study(pair, baseline, arguments.data, arguments.cases, control)
    with write_atomically(arguments.out) as temporary_path:
        temporary_path.write_text(f"{record.model_dump_json()}\n", "utf-8")
    print(build_photos_section(record).markdown)


if __name__ == "__main__":
    main()
