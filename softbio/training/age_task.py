"""Training task for age, gender and distance, with a curriculum over distances."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

from softbio.data.dataset import AgeDataset
from softbio.evaluation.ages import encode_classes, find_nearest_class
from softbio.imaging.align import fit_similarity_transform
from softbio.imaging.distance import FACE_METRES, FOCAL_PIXELS, simulate_distance
from softbio.imaging.preprocess import to_batch, to_device
from softbio.imaging.read import Pixels
from softbio.models.config import AgeConfig
from softbio.training.age_loss import (
    UNKNOWN,
    AgeTargets,
    compute_age_loss,
    compute_class_weights,
    compute_cutmix_loss,
)
from softbio.training.age_setup import build_age_config, load_segmenter
from softbio.training.face_augment import (
    apply_covering_and_yaw,
    apply_cutmix,
    degrade_face,
    warp_and_jitter_colour,
)
from softbio.training.image_cache import load_canvases
from softbio.training.recipe import AgeRecipe
from softbio.training.targets import blend_targets
from softbio.training.task import (
    VALIDATION_LOSS,
    OutputRecorder,
    compute_balancing_weights,
    run_in_batches,
    sample_systematically,
    scale_weights_by_source,
)
from softbio.training.teacher.labels import compute_pseudo_labels
from softbio.training.warm_start import build_network

_MAX_THREADS = 4
# Bin edges in years. Oversampling balances these bins within each gender.
_AGE_BANDS = (5, 13, 20, 30, 40, 50, 65, 80)


class AgeTask:
    def __init__(self, recipe: AgeRecipe, dataset: AgeDataset, work_directory: Path) -> None:
        self._recipe = recipe
        self._pool = ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads()))
        train, validation = dataset.get_split("train"), dataset.get_split("validation")
        segmenter = load_segmenter(recipe.stages.background_blur)
        self.config = build_age_config(recipe, dataset, segmenter)
        self.network = build_network(recipe, self.config)
        if segmenter and self.network.stages.segmenter:
            self.network.stages.segmenter.load_state_dict(segmenter.network.state_dict())

        self._features = OutputRecorder(self.network.feature_map)

        pseudo_labels = compute_pseudo_labels(recipe, dataset) if recipe.teacher else None
        self._train = _FaceSplit(
            train,
            blend_targets(train, recipe.sources, pseudo_labels)[:, 0],
            self.config,
            work_directory,
        )
        self._validation = _FaceSplit(
            validation, validation.targets[:, 0], self.config, work_directory
        )
        min_ages = np.array([source.youngest for source in recipe.sources] or [0])
        lower_bounds = self._train.age_bounds[:, 0]
        lower_bounds[:] = np.maximum(lower_bounds, min_ages[train.source_indices])
        bands = np.digitize(np.fmax(train.ages, train.age_bands.mean(1)), _AGE_BANDS)
        weights = compute_balancing_weights(
            3 * bands + self._train.classes[:, 0], recipe.oversampling
        )
        self._sampling_weights = scale_weights_by_source(weights, train, recipe.sources)
        if recipe.loss.class_weights:
            columns = [
                compute_class_weights(column, self._sampling_weights)
                for column in self._train.classes.T
            ]
            self._train.weights = np.stack(columns, 1)

    def get_frozen_layers(self, epoch: int) -> list[nn.Module]:
        count = self._recipe.curriculum.frozen_blocks[self._recipe.get_phase_index(epoch)]
        return [self.network.stages, *list(self.network.blocks)[:count]]

    def get_distance_classes(self, epoch: int) -> np.ndarray:
        """Return the indices of the distance classes that the curriculum uses in ``epoch``."""
        curriculum, all_classes = self._recipe.curriculum, np.arange(len(self.config.distances))
        count = math.ceil(
            len(all_classes) * (self._recipe.get_phase_index(epoch) + 1) / len(curriculum.shares)
        )
        orders = {
            "progressive": all_classes[:count],
            "reversed": all_classes[-count:],
            "sharp": all_classes[:1],
        }
        return orders.get(curriculum.order, all_classes)

    def sample_rows(self, epoch: int, rng: np.random.Generator) -> np.ndarray:
        row_mask = self._train.get_distance_mask(self.get_distance_classes(epoch))
        count = round(self._sampling_weights.sum()) if self._recipe.sources else 0
        return sample_systematically(
            self._sampling_weights * row_mask, self._recipe.epoch_pictures or count, rng
        )

    def build_batch(
        self, rows: np.ndarray, epoch: int, device: torch.device
    ) -> tuple[torch.Tensor, tuple[AgeTargets, torch.Tensor]]:
        faces, classes = self._augment_faces(rows, epoch)
        batch = self._preprocess_faces(faces, device)
        batch, patch_masks = apply_cutmix(batch, self._recipe.augmentation.cutmix)
        return batch, (self._train.build_targets(rows, classes, device), patch_masks)

    def _augment_faces(self, rows: np.ndarray, epoch: int) -> tuple[list[Pixels], np.ndarray]:
        """Return the augmented faces of ``rows``, and their distance classes."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        train, settings = self._train, self._recipe.augmentation
        metres: list[float | None]
        if train.metres is None:
            active_classes = self.get_distance_classes(epoch)
            distance_weights = np.array(
                self._recipe.distance_shares or [1] * len(self.config.distances)
            )
            classes = rng.choice(
                active_classes,
                len(rows),
                p=distance_weights[active_classes] / distance_weights[active_classes].sum(),
            )
            # A face whose native resolution is already low enough is not degraded further.
            native_classes = train.native_classes[rows]
            metres = [
                self._sample_distance(sampled_class, rng)
                if sampled_class > native_class or not native_class
                else None
                for sampled_class, native_class in zip(classes, native_classes, strict=True)
            ]
            classes = np.maximum(classes, native_classes)
        else:
            classes, metres = train.distances[rows], train.metres[rows].tolist()

        def augment_face(
            face: Pixels, distance: float | None, face_rng: np.random.Generator
        ) -> Pixels:
            return degrade_face(face, distance, self.config.simulated, settings, face_rng)

        frame = self.config.face_frame
        covered = [
            apply_covering_and_yaw(face, frame, settings, rng) for face in train.canvases[rows]
        ]
        warped = warp_and_jitter_colour(np.stack(covered), settings, self.config.preprocessing)
        return list(self._pool.map(augment_face, warped, metres, rng.spawn(len(rows)))), classes

    def compute_loss(
        self, outputs: torch.Tensor, targets: tuple[AgeTargets, torch.Tensor]
    ) -> torch.Tensor:
        (labels, patch_masks), settings = targets, self._recipe.loss
        if self._recipe.augmentation.cutmix or settings.cells:
            features = self._features.value.float()
            return compute_cutmix_loss(self.network, features, patch_masks, labels, settings)
        return compute_age_loss(self.network, outputs, labels, settings)

    def run_validation(self, epoch: int, device: torch.device) -> dict[str, float]:
        """Score the distance classes of ``epoch``. Simulated faces are assigned round-robin."""
        faces, config = self._validation, self.config
        active_classes = self.get_distance_classes(epoch)
        rows = np.flatnonzero(faces.get_distance_mask(active_classes))
        classes = (
            active_classes[rows % len(active_classes)]
            if config.simulated
            else faces.distances[rows]
        )

        def get_face(row: int, distance: int) -> Pixels:
            if config.simulated and distance:
                return simulate_distance(faces.canvases[row], config.distances[distance], row)
            return faces.canvases[row]

        outputs = run_in_batches(
            lambda indices: self.network(
                self._preprocess_faces(list(map(get_face, rows[indices], classes[indices])), device)
            ),
            len(rows),
            self._recipe.batch_size,
        )
        targets, heads = faces.build_targets(rows, classes, device), self.network.split(outputs)
        is_correct = ((heads.male > 0) == targets.male)[targets.weights[:, 0] > 0]
        return {
            VALIDATION_LOSS: float(
                compute_age_loss(self.network, outputs, targets, self._recipe.loss)
            ),
            "gender accuracy": float(is_correct.float().mean()),
            "age MAE": float((config.decode_outputs(heads).years - targets.ages).abs().nanmean()),
        }

    def _sample_distance(self, class_index: int, rng: np.random.Generator) -> float | None:
        """Sample a distance in metres for ``class_index``, or None for no degradation.

        A fraction of the nearest class is undegraded, to match uploaded images.
        """
        recipe, classes = self._recipe, self.config.distances
        metres = classes[class_index]
        if class_index:  # Real distances also lie between the classes.
            previous_metres = classes[class_index - 1]
            next_metres = [*classes, metres][class_index + 1]
            return rng.triangular(
                (previous_metres + metres) / 2, metres, (metres + next_metres) / 2
            )
        is_undegraded = (
            recipe.curriculum.order == "sharp" or rng.random() < recipe.augmentation.undegraded
        )
        return None if is_undegraded else metres * rng.uniform(0.7, 1.4)

    def _preprocess_faces(self, faces: list[Pixels], device: torch.device) -> torch.Tensor:
        return self.config.prepare_input(self.network, to_batch(np.stack(faces), device))


class _FaceSplit:
    """One split's canvases and numerically encoded labels."""

    def __init__(
        self, dataset: AgeDataset, male: np.ndarray, config: AgeConfig, work_directory: Path
    ) -> None:
        self.canvases = load_canvases(dataset, config.preprocessing, work_directory)
        self.metres = dataset.metres
        self.distances = np.zeros(len(dataset), int)
        if dataset.metres is not None:
            self.distances = find_nearest_class(dataset.metres, config.distances)
        #: The distance class equivalent to each face's native resolution.
        self.native_classes = find_nearest_class(
            _estimate_native_distances(dataset, config), config.distances
        )
        self.ages, self.male = dataset.ages, np.nan_to_num(male)
        self.age_bounds = np.where(np.isnan(dataset.age_bands), (0, np.inf), dataset.age_bands)
        gender = np.where(np.isnan(male), UNKNOWN, male >= 0.5)
        category_indices = [
            encode_classes(dataset.categories[name], class_names)
            for name, class_names in config.categories.items()
        ]
        self.classes = np.stack([gender, *category_indices], 1)
        self.weights = (self.classes != UNKNOWN).astype(float)

    def get_distance_mask(self, distances: np.ndarray) -> np.ndarray:
        """Return the mask of rows in the classes ``distances``, or all rows if none matches."""
        row_mask = np.isin(self.distances, distances)
        return row_mask if row_mask.any() else ~row_mask

    def build_targets(
        self, rows: np.ndarray, distances: np.ndarray, device: torch.device
    ) -> AgeTargets:
        float_columns = self.ages, self.male, self.weights, self.age_bounds
        ages, male, weights, bounds = (column[rows].astype(np.float32) for column in float_columns)
        columns = ages, distances, male, self.classes[rows, 1:], weights, bounds
        return AgeTargets(*(to_device(device, column) for column in columns))


def _estimate_native_distances(dataset: AgeDataset, config: AgeConfig) -> np.ndarray:
    """Return the distance in metres at which the simulated camera gives each face's size."""
    metres, frame = np.zeros(len(dataset)), config.face_frame
    for row, landmarks in enumerate(() if dataset.landmarks is None else dataset.landmarks):
        if np.isfinite(landmarks).all():
            scale = np.hypot(*fit_similarity_transform(landmarks, np.array(frame.landmarks))[0, :2])
            metres[row] = FOCAL_PIXELS * FACE_METRES * scale / frame.width
    return metres
