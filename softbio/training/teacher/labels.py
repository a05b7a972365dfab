"""The teacher's soft labels for a recipe's training images."""

import hashlib

import numpy as np
import torch
from scipy.special import expit, logit

from softbio.attributes import PERSON, VISIBILITY_OUTPUTS, AttributeSpec, Part
from softbio.data.dataset import Dataset
from softbio.data.digests import hash_files
from softbio.data.sources import Source
from softbio.data.truncation import sample_truncated_views
from softbio.evaluation.attributes import compute_logits
from softbio.imaging.read import Pixels, read_image
from softbio.inference.loading import load
from softbio.models.catalog import locate_model
from softbio.models.model_io import read_config_bytes
from softbio.resources import get_cache_directory
from softbio.training.image_cache import save_array
from softbio.training.recipe import MultiSourceRecipe
from softbio.training.recipe_sections import TeacherAttribute
from softbio.training.task import run_in_batches
from softbio.training.teacher import prompt_scoring
from softbio.training.teacher.heads import BATCH_SIZE, AttributeHead, TokenCache, fit_head
from softbio.training.teacher.siglip import Siglip

# The positive rate of a prompt-only attribute, if its source's ``rates`` has no entry for it.
_DEFAULT_RATE = 0.005
_MAX_TRUNCATED_VIEWS = 1600


def compute_pseudo_labels(recipe: MultiSourceRecipe, dataset: Dataset) -> np.ndarray:
    """Return training images x outputs: the teacher's probabilities, and NaN where it gives none.

    The teacher never sees a validation or test image.
    """
    specs, dataset = recipe.resolve_specs(dataset), dataset.get_split("train")
    label_mask = np.array(
        [
            [source.taught is None or name in source.taught for name in dataset.attributes]
            for source in recipe.sources
        ]
    )[dataset.source_indices]
    rows, columns = np.flatnonzero(label_mask.any(1)), np.flatnonzero(label_mask.any(0))
    names = [dataset.attributes[column] for column in columns]
    probabilities = np.full(label_mask.shape, np.nan, np.float32)
    probabilities[np.ix_(rows, columns)] = _load_or_compute_labels(
        recipe, dataset.select_rows(rows).select_attributes(names), [specs[name] for name in names]
    )
    return np.where(label_mask, probabilities, np.nan)


def _load_or_compute_labels(
    recipe: MultiSourceRecipe, dataset: Dataset, specs: list[AttributeSpec]
) -> np.ndarray:
    """Pseudo-label every image of ``dataset``, or load cached labels for the same content."""
    # A config holds the checksum of its weights, and their calibration.
    assistants = [
        read_config_bytes(locate_model(source.assistant)[1])
        for source in recipe.sources
        if source.assistant
    ]
    layout = [(spec.required_part, spec.slots, spec.colour) for spec in specs]
    key = repr((recipe.teacher, recipe.sources, layout, assistants, dataset.compute_fingerprint()))
    path = get_cache_directory() / f"labels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        probabilities = _Teacher(recipe, dataset, specs).compute_probabilities()
        save_array(path, probabilities)
    return np.load(path)


class _Teacher:
    def __init__(
        self, recipe: MultiSourceRecipe, dataset: Dataset, specs: list[AttributeSpec]
    ) -> None:
        self.recipe, self.dataset, self.specs, self.siglip = recipe, dataset, specs, Siglip()
        sources = [recipe.sources[index] for index in dataset.source_indices]
        self.is_upright = np.array([source.upright for source in sources])
        #: Images whose source has enough image quality for zero-shot prompts.
        self.is_clear = np.array([source.words_share > 0 for source in sources])
        #: Truncated views are indexed after the dataset's images, and supervise visibility outputs.
        self.truncated_rows, self.windows = sample_truncated_views(
            self.is_upright & self.is_clear, _MAX_TRUNCATED_VIEWS
        )
        keys = [digest[:32] for digest in hash_files(dataset.paths)]
        keys += [
            "-".join([keys[row], *(f"{values[index]:.4f}" for values in self.windows)])
            for index, row in enumerate(self.truncated_rows)
        ]
        self.tokens = TokenCache(
            self.siglip.embed_to_cache(keys, self._read_view, get_cache_directory())
        )
        #: By source path and attribute, what was added to the logits to give the expected rate.
        self.offsets: dict[tuple[str, str], float] = {}

    def _read_view(self, index: int) -> Pixels:
        if index < len(self.dataset):
            return read_image(self.dataset.paths[index])
        index -= len(self.dataset)
        return self.windows.crop_image(index, self._read_view(self.truncated_rows[index]))

    def compute_probabilities(self) -> np.ndarray:
        head_logits, prompt_logits = self._compute_logits()
        probabilities = np.zeros_like(head_logits)
        for index, source in enumerate(self.recipe.sources):
            if len(rows := np.flatnonzero(self.dataset.source_indices == index)):
                probabilities[rows] = self._blend_logits(
                    source, self.dataset.select_rows(rows), head_logits[rows], prompt_logits[rows]
                )
        return probabilities

    def _blend_logits(
        self, source: Source, dataset: Dataset, head_logits: np.ndarray, prompt_logits: np.ndarray
    ) -> np.ndarray:
        """Blend ``head_logits``, ``prompt_logits`` and the assistant's into probabilities.

        Each probability is multiplied by the visibility of its attribute's required part.
        """
        names, targets = dataset.attributes, dataset.targets
        assistant_logits = _compute_assistant_logits(source, dataset)
        labelled_targets = targets[dataset.label_mask.any(1)]
        result: dict[str, np.ndarray] = {}
        for name in sorted(names, key=lambda name: name not in VISIBILITY_OUTPUTS):
            column = names.index(name)
            if source.upright and name in VISIBILITY_OUTPUTS:
                result[name] = np.ones(len(dataset))
                continue
            visibility_output = VISIBILITY_OUTPUTS[1 + self.specs[column].required_part]
            in_view = result.get(
                PERSON if name in VISIBILITY_OUTPUTS else visibility_output, np.ones(len(dataset))
            )
            prompt_weight = _get_prompt_weight(source, self.recipe.teacher.get(name))
            logits = source.sharpness * (
                (1 - prompt_weight) * head_logits[:, column]
                + prompt_weight * prompt_logits[:, column]
            )
            if name in assistant_logits:
                logits = (logits + assistant_logits[name]) / 2
            if name in source.rates:
                rate = source.rates[name]
            elif len(labelled_targets) and not np.isnan(labelled_targets[:, column]).any():
                rate = float(labelled_targets[:, column].mean())
            elif prompt_weight < 1:
                rate = np.average(expit(head_logits[:, column]), weights=in_view + 1e-6)
            else:
                rate = _DEFAULT_RATE
            offset = prompt_scoring.fit_offset(logits, rate, in_view + 1e-6)
            if name not in source.rates:
                offset = self.offsets.get((source.rates_from, name), offset)
            self.offsets[source.path, name] = offset
            result[name] = in_view * expit(logits + offset)
            if name == PERSON:  # A labelled non-person has no visible parts.
                result[name] = np.where(
                    np.isnan(targets[:, column]), result[name], targets[:, column]
                )
        return np.stack([result[name] for name in names], 1)

    def _compute_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fitted head's logits, and the standardised similarities to the prompts."""
        prompt_logits = self._compute_prompt_logits()
        head = self._fit_head(prompt_logits)
        with torch.no_grad():
            head_logits = run_in_batches(
                lambda rows: head(
                    self.tokens.standardise_batch(self.tokens.read_batch(rows))
                ).cpu(),
                len(self.dataset),
                BATCH_SIZE,
            )
        return head_logits.numpy(), prompt_logits

    def _compute_prompt_logits(self) -> np.ndarray:
        pooled = run_in_batches(
            lambda rows: self.tokens.read_batch(rows)[:, 0].cpu().clone(),
            len(self.dataset),
            BATCH_SIZE,
        )
        scores = prompt_scoring.compute_prompt_scores(pooled, self._embed_prompts())
        names = self.dataset.attributes
        is_typical = self.is_clear if self.is_clear.any() else ~self.is_clear
        if PERSON in names:
            is_typical = is_typical & (self.dataset.targets[:, names.index(PERSON)] != 0)
        mean, deviation = scores[is_typical].mean(0), scores[is_typical].std(0) + 1e-9
        return prompt_scoring.LOGIT_SCALE * (scores - mean) / deviation

    def _resolve_ambiguous_labels(self, prompt_logits: np.ndarray) -> np.ndarray:
        """Return the targets, with labels left unknown by ``maybe`` filled from ``prompt_logits``.

        A head would otherwise see only negatives in a source that has one label for all eyewear.
        The source's ``rates`` determine how many of those images are positive.
        """
        dataset = self.dataset
        targets, has_labels = dataset.targets, dataset.label_mask.any(1)
        for index, source in enumerate(self.recipe.sources):
            rows = np.flatnonzero((dataset.source_indices == index) & has_labels)
            for column, name in enumerate(dataset.attributes):
                rule, is_unknown = (source.labels or {}).get(name), np.isnan(targets[rows, column])
                if rule and rule.maybe and name in source.rates and is_unknown.any():
                    positive_count = source.rates[name] * len(rows) - np.nansum(
                        targets[rows, column]
                    )
                    logits = prompt_logits[rows[is_unknown], column]
                    offset = prompt_scoring.fit_offset(logits, positive_count / is_unknown.sum())
                    targets[rows[is_unknown], column] = expit(logits + offset)
        return targets

    def _fit_head(self, prompt_logits: np.ndarray) -> AttributeHead:
        targets = torch.tensor(self._resolve_ambiguous_labels(prompt_logits))
        view_targets = torch.full((len(self.truncated_rows), targets.shape[1]), torch.nan)
        if PERSON in self.dataset.attributes:
            person_column = self.dataset.attributes.index(PERSON)
            targets[torch.tensor(self.is_upright), person_column] = 1
            view_targets[:, person_column] = 1
            view_targets[:, -len(Part) :] = self.windows.compute_visibility()
        targets = torch.cat([targets, view_targets])
        head = AttributeHead(self.tokens.width, self.specs)
        head.bias.data = targets.nanmean(0).nan_to_num(_DEFAULT_RATE).logit(1e-3)
        if len(labelled_indices := np.flatnonzero(targets.isfinite().any(1))):
            fit_head(head, self.tokens, labelled_indices, targets)
        return head.to(self.tokens.device)

    def _embed_prompts(self) -> torch.Tensor:
        """Return outputs x D: prompt embeddings minus the negative prompts or other colours."""
        directions = torch.zeros(len(self.specs), self.tokens.width)
        for column, name in enumerate(self.dataset.attributes):
            if attribute := self.recipe.teacher.get(name):
                directions[column] = prompt_scoring.compute_prompt_direction(
                    self.siglip, attribute.prompts, attribute.against
                )
        for slots in {spec.slots for spec in self.specs if spec.colour}:
            columns = [
                column
                for column, spec in enumerate(self.specs)
                if spec.colour and spec.slots == slots
            ]
            if len(columns) > 1:
                directions[columns] -= directions[columns].mean(0)
        return directions


def _get_prompt_weight(source: Source, attribute: TeacherAttribute | None) -> float:
    if not attribute:
        return 0
    weight = attribute.words_share
    return (
        weight if weight is not None and (weight == 1 or source.words_share) else source.words_share
    )


def _compute_assistant_logits(source: Source, dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the calibrated logits of ``source.assistant``, keyed by the source's label names."""
    if not source.assistant:
        return {}
    model = load(source.assistant).require_attributes()
    assistant_attributes = model.config.attributes
    logits = compute_logits(model, dataset, f"Running {model.name}")
    calibrated_logits = logit(model.config.calibration.to_probabilities(logits))
    return {
        name: calibrated_logits[:, assistant_attributes.index(rule.any[0])]
        * (-1 if rule.invert else 1)
        for name, rule in (source.labels or {}).items()
        if len(rule.any) == 1 and rule.any[0] in assistant_attributes
    }
