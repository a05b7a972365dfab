"""Training task for multi-label binary attributes."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from softbio.attributes import PART_BOUNDARIES, VISIBILITY_OUTPUTS, Part, Zone
from softbio.data.dataset import Dataset
from softbio.data.truncation import Windows
from softbio.errors import RecipeError
from softbio.evaluation import metrics
from softbio.explain.heatmap_metrics import create_zone_mask
from softbio.imaging.preprocess import to_batch, to_device
from softbio.models.calibration import Calibration
from softbio.models.config import AttributeConfig
from softbio.models.siglip import SIGLIP
from softbio.training import augment
from softbio.training.distillation import Distiller, TeacherOutputs
from softbio.training.face_augment import transplant_faces
from softbio.training.image_cache import load_canvases
from softbio.training.losses import (
    AttributeLoss,
    compute_localisation_loss,
    compute_outside_part_loss,
)
from softbio.training.recipe import AttributeRecipe
from softbio.training.targets import (
    blend_targets,
    compute_repeat_factors,
    mix_targets,
    update_truncated_targets,
)
from softbio.training.task import (
    VALIDATION_LOSS,
    OutputRecorder,
    compute_balancing_weights,
    get_common_config_fields,
    run_in_batches,
    sample_systematically,
    scale_weights_by_source,
)
from softbio.training.teacher.labels import compute_pseudo_labels
from softbio.training.warm_start import build_network

# Masks of zones and body parts are warped with their images, at a quarter of the size.
_MASK_STRIDE = 4
# A body part's band is widened by this fraction of the height, since people are not aligned.
_PART_MARGIN = 0.04


class Targets(NamedTuple):
    #: N x outputs from 0 to 1, and NaN where unknown.
    labels: torch.Tensor
    #: N x masks x H x W: face zones or body parts. None unless a heatmap loss is enabled.
    masks: torch.Tensor | None
    #: Whether a face's heatmap should cover its whole zone.
    should_spread: bool
    teacher: TeacherOutputs | None


class AttributeTask:
    def __init__(self, recipe: AttributeRecipe, dataset: Dataset, work_directory: Path) -> None:
        self._recipe, self._names = recipe, dataset.attributes
        self._train, self._validation = dataset.get_split("train"), dataset.get_split("validation")
        specs = recipe.resolve_specs(dataset)
        self._specs = [specs[name] for name in self._names]
        if any(recipe.augmentation.splice) and all(len(spec.parts) > 1 for spec in self._specs):
            raise RecipeError(
                f"augmentation.splice={list(recipe.augmentation.splice)} requires an attribute of "
                f"a single body part, and {dataset.source.name} has none. "
                "Set augmentation.splice=[0,0,0]."
            )
        pseudo_labels = compute_pseudo_labels(recipe, dataset) if recipe.teacher else None
        self._targets = blend_targets(self._train, recipe.sources, pseudo_labels)
        self._masks = self._create_zone_masks() if dataset.face_frame else self._create_part_masks()
        is_upright = [source.upright for source in recipe.sources] or [True]
        self._is_upright = torch.tensor(is_upright)[self._train.source_indices]
        transplant_probabilities = [source.transplant for source in recipe.sources] or [0.0]
        self._transplant_probabilities = torch.tensor(transplant_probabilities)[
            self._train.source_indices
        ]
        self._weights = self._compute_sampling_weights(recipe.person_balance)
        label_mask = ~np.isnan(self._targets)
        positive_fraction = (
            self._weights
            @ np.nan_to_num(self._targets)
            / np.maximum(1e-9, self._weights @ label_mask)
        )
        positive_rate = torch.tensor(positive_fraction, dtype=torch.float32)
        self._loss = AttributeLoss(recipe.loss, self._names, positive_rate)

        attributes = [
            name for name in self._names if name not in VISIBILITY_OUTPUTS or not recipe.sources
        ]
        pseudo_label_mask = np.isfinite(self._targets) & ~self._train.label_mask
        self.config = AttributeConfig(
            **get_common_config_fields(recipe, dataset),
            architecture=recipe.architecture,
            attributes=attributes,
            specs={name: spec for name, spec in specs.items() if name in attributes},
            visibility=len(attributes) < len(self._names),
            model_labelled=[
                name for column, name in enumerate(attributes) if pseudo_label_mask[:, column].any()
            ],
            teacher=SIGLIP if recipe.teacher or recipe.distillation.model else "",
            face_frame=dataset.face_frame,
            calibration=Calibration.create_identity(len(self._names)),
        )
        self.network = build_network(recipe, self.config, positive_rate.logit(eps=1e-3))
        self._features = OutputRecorder(self.network.feature_map)
        self._distiller: Distiller | None = None
        if recipe.distillation.model:
            self._distiller = Distiller(recipe.distillation, self.network, self._names)
            self._source_targets = blend_targets(self._train, recipe.sources, None)

        self._train_canvases = load_canvases(self._train, recipe.preprocessing, work_directory)
        self._validation_canvases = load_canvases(
            self._validation, recipe.preprocessing, work_directory
        )

    def _create_zone_masks(self) -> torch.Tensor | None:
        """Return the zone masks, which are the same for every aligned face."""
        zones = {column: spec.zone for column, spec in enumerate(self._specs) if spec.zone}
        if not (zones and self._recipe.loss.localisation):
            return None
        self._zone_columns = list(zones)
        return self._render_zone_masks(zones.values())

    def _create_part_masks(self) -> torch.Tensor | None:
        """Return the band of each part of an upright body."""
        if not self._recipe.loss.outside_part:
            return None
        self._part_matrix = torch.tensor(
            [[float(part in spec.parts) for part in Part] for spec in self._specs]
        )
        return self._render_zone_masks(
            Zone(top - _PART_MARGIN, bottom + _PART_MARGIN)
            for top, bottom in pairwise((0, *PART_BOUNDARIES, 1))
        )

    def _render_zone_masks(self, zones: Iterable[Zone]) -> torch.Tensor:
        height, width = (side // _MASK_STRIDE for side in self._recipe.preprocessing.canvas_shape)
        return torch.tensor(
            np.stack([create_zone_mask(zone, height, width) for zone in zones])
        ).float()

    def _compute_sampling_weights(self, person_balance: float) -> np.ndarray:
        weights = compute_balancing_weights(self._train.people, person_balance)
        weights *= compute_repeat_factors(self._targets, self._recipe.rare_rate)
        return scale_weights_by_source(weights, self._train, self._recipe.sources)

    def get_frozen_layers(self, epoch: int) -> list[nn.Module]:
        return self.network.get_early_layers(self._recipe.frozen_stages)

    def sample_rows(self, epoch: int, rng: np.random.Generator) -> np.ndarray:
        recipe = self._recipe
        weights = (
            self._compute_sampling_weights(0) if epoch >= recipe.restart_epoch else self._weights
        )
        count = recipe.epoch_pictures or (round(weights.sum()) if recipe.sources else 0)
        return sample_systematically(weights, count, rng)

    def build_batch(
        self, rows: np.ndarray, epoch: int, device: torch.device
    ) -> tuple[torch.Tensor, Targets]:
        settings, preprocessing = self._recipe.augmentation, self._recipe.preprocessing
        distillation = self._recipe.distillation
        batch = to_batch(self._train_canvases[rows], device).contiguous()
        targets = self._source_targets if self._distiller else self._targets
        labels, is_upright = torch.tensor(targets[rows]), self._is_upright[rows]
        if self.config.face_frame and self._transplant_probabilities.any():
            is_transplanted = torch.rand(len(rows)) < self._transplant_probabilities[rows]
            batch = transplant_faces(
                batch, is_transplanted, self._transplant_probabilities[rows], self.config.face_frame
            )
            is_dropped = torch.tensor([name not in settings.transplanted for name in self._names])
            labels[is_transplanted[:, None] & is_dropped] = torch.nan
        batch = preprocessing.normalise_batch(augment.jitter_colour(batch, *[settings.colour] * 3))
        splice = augment.Splice.sample_random(is_upright, settings.splice)
        labels = splice.apply_to_labels(labels, [spec.parts for spec in self._specs])
        truncation_probability = torch.where(
            is_upright, settings.truncate, distillation.truncate if self._distiller else 0
        )
        is_truncated = torch.rand(len(rows)) < truncation_probability
        windows = Windows.sample_random(is_truncated)
        labels = update_truncated_targets(
            labels, windows.compute_visibility(), self._names, self._specs
        )
        labels[is_truncated & ~is_upright] = torch.nan
        warp = augment.Affine.sample_random(len(rows), settings, preprocessing, windows)

        scale = self._recipe.get_input_scale(epoch)
        height, width = round(preprocessing.height * scale), round(preprocessing.width * scale)
        batch = warp(
            augment.mask_sides(splice.apply_to_images(batch), settings.narrow), height, width
        )
        is_empty = is_upright & ~is_truncated & (torch.rand(len(rows)) < settings.background)
        batch, labels[is_empty] = augment.enlarge_corners(batch, is_empty), 0
        is_aligned = (is_upright | bool(self.config.face_frame)) & ~is_empty
        if self._distiller:
            is_mixed = torch.rand(len(rows)) < distillation.cutmix
            batch, labels[is_mixed] = augment.paste_rectangles(batch, is_mixed), torch.nan
            is_aligned &= ~is_mixed
        batch, is_colourless = augment.degrade_images(batch, settings, preprocessing)

        labels, teacher, masks = to_device(device, labels), None, None
        if self._distiller:
            teacher = self._distiller.run_teacher(batch, preprocessing)
            weights = torch.tensor([source.teacher_share for source in self._recipe.sources] or [0])
            weights = to_device(device, weights[self._train.source_indices[rows], None])
            labels = mix_targets(labels, teacher.probabilities, weights)
        is_colour = torch.tensor([bool(spec.colour) for spec in self._specs])
        labels = labels.masked_fill(
            to_device(device, is_colourless[:, None] & is_colour), torch.nan
        )
        if self._masks is not None:
            masks = (
                to_device(device, self._masks) * to_device(device, is_aligned)[:, None, None, None]
            )
            padding = "zeros" if self.config.face_frame else "border"
            masks = warp(masks, height // _MASK_STRIDE, width // _MASK_STRIDE, padding)
        epochs = self._recipe.epochs
        should_spread = epoch >= epochs - round(self._recipe.loss.spread_share * epochs)
        return batch, Targets(labels, masks, should_spread, teacher)

    def compute_loss(self, outputs: torch.Tensor, targets: Targets) -> torch.Tensor:
        loss, weights = self._loss(outputs, targets.labels), self._recipe.loss
        if self._distiller and targets.teacher:
            loss += self._distiller.compute_feature_loss(self._features.value, targets.teacher)
        if targets.masks is None:
            return loss
        cams = self.network.compute_cams(self._features.value.float())
        if self.config.face_frame:
            columns = self._zone_columns
            return loss + weights.localisation * compute_localisation_loss(
                cams[:, columns], targets.masks, targets.labels[:, columns], targets.should_spread
            )
        part_matrix = to_device(cams.device, self._part_matrix)
        return loss + weights.outside_part * compute_outside_part_loss(
            cams, targets.masks, part_matrix
        )

    def run_validation(self, epoch: int, device: torch.device) -> dict[str, float]:
        images, dataset = self._validation_canvases, self._validation
        batch_size = self._recipe.batch_size
        to_input = self._recipe.preprocessing.to_input
        logits = run_in_batches(
            lambda rows: self.network(to_input(images[rows], device)), len(images), batch_size
        )
        logits = logits.float().cpu()
        results = {VALIDATION_LOSS: float(self._loss(logits, torch.tensor(dataset.targets)))}
        for index, name in enumerate(dataset.source_names or ["mean"]):
            label_mask = dataset.label_mask & (dataset.source_indices == index)[:, None]
            columns = zip(
                dataset.labels.T, logits.nan_to_num().numpy().T, label_mask.T, strict=True
            )
            if auc := metrics.compute_mean(
                metrics.compute_auc(labels[mask], scores[mask]) for labels, scores, mask in columns
            ):
                results[f"{name} AUC"] = auc
        return results
