"""Online distillation: a SigLIP model labels the augmented view that the student sees."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from softbio.errors import RecipeError
from softbio.imaging.preprocess import Normalisation
from softbio.inference.loading import load
from softbio.models.device import has_fast_bfloat16
from softbio.models.network import AUXILIARY_HEAD, AttributeNetwork, PooledNetwork
from softbio.models.siglip import SiglipNetwork
from softbio.training.recipe_sections import Distillation


class TeacherOutputs(NamedTuple):
    #: N x outputs, uncalibrated, in the student's order.
    probabilities: torch.Tensor
    #: N x D and N x C x h x w, standardised by channel.
    embeddings: torch.Tensor
    tokens: torch.Tensor


class Distiller:
    """Runs the teacher, and matches the student's features to the teacher's.

    The projections between the two are added to ``student`` as ``AUXILIARY_HEAD``, so they are
    trained and checkpointed with it, and are not stored in the model.
    """

    def __init__(self, settings: Distillation, student: PooledNetwork, outputs: list[str]) -> None:
        model = load(settings.model).require_attributes()
        teacher = model.runner.network
        if not (isinstance(teacher, SiglipNetwork) and isinstance(student, AttributeNetwork)):
            raise RecipeError(
                f"distillation.model={settings.model} must be a SigLIP 2 model, such as "
                "people-siglip2, and architecture.backbone a timm model."
            )
        if missing := [name for name in outputs if name not in model.config.outputs]:
            raise RecipeError(
                f"distillation.model={settings.model} does not predict {missing[0]!r}. "
                "Train a teacher on the same sources first."
            )
        self._settings, self._teacher = settings, teacher
        self._normalisation = model.config.preprocessing
        self._columns = [model.config.outputs.index(name) for name in outputs]
        self._dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
        teacher.encoder.to(self._dtype)
        channel_count = student.backbone.feature_info.channels()[-1]
        self._embedding_projection = nn.Linear(channel_count, teacher.pooled_norm.num_features)
        self._token_projection = nn.Conv2d(channel_count, teacher.token_norm.num_features, 1)
        student.add_module(
            AUXILIARY_HEAD, nn.ModuleList([self._embedding_projection, self._token_projection])
        )

    @torch.no_grad()
    def run_teacher(self, batch: torch.Tensor, normalisation: Normalisation) -> TeacherOutputs:
        """Label a batch that was normalised with ``normalisation``."""
        teacher = self._teacher.to(batch.device)
        batch = self._normalisation.normalise_batch(normalisation.denormalise_batch(batch))
        embeddings = teacher.encoder(batch)
        with self._create_autocast(batch):
            pooled, tokens = teacher.standardise_embeddings(embeddings)
            features = teacher.compute_feature_map(pooled, tokens)
        logits = teacher.forward_head(features.mean((2, 3)))
        return TeacherOutputs(
            logits.sigmoid()[:, self._columns],
            pooled,
            tokens.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2),
        )

    def compute_feature_loss(self, features: torch.Tensor, targets: TeacherOutputs) -> torch.Tensor:
        """Return the weighted squared errors of the student's N x C x h x w ``features``."""
        with self._create_autocast(features):
            embeddings = self._embedding_projection(features.mean((2, 3)))
            resized = functional.interpolate(features, targets.tokens.shape[2:], mode="bilinear")
            tokens = self._token_projection(resized)
            embedding_loss = functional.mse_loss(embeddings, targets.embeddings)
            token_loss = functional.mse_loss(tokens, targets.tokens)
        return (
            self._settings.embedding_weight * embedding_loss
            + self._settings.token_weight * token_loss
        )

    def _create_autocast(self, tensor: torch.Tensor) -> torch.autocast:
        return torch.autocast(tensor.device.type, torch.bfloat16, self._dtype == torch.bfloat16)
