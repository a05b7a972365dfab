"""Attribute heads on the frozen image encoder of SigLIP 2 (Tschannen et al., 2025)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, override

import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional

from softbio.errors import BackboneError, summarise_error
from softbio.models.network import FeatureMap, PooledNetwork
from softbio.settings import Settings

SIGLIP = "google/siglip2-base-patch16-224"
SIGLIP_REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
#: The height and width of the encoder's input, in pixels.
INPUT_SIZE = 224
NORMALISATION: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}

# The heads also read this block's output, whose tokens are more local than the last block's.
_INTERMEDIATE_BLOCK = 8
_ENCODER_PREFIX = "encoder."


class SiglipArchitecture(Settings):
    """Only the heads are trained and stored. The encoder is downloaded on first use."""

    backbone: Literal["google/siglip2-base-patch16-224"]
    head: Literal["attention"] = "attention"
    hidden_width: PositiveInt = 384
    #: The probability that training hides a token from an output's attention.
    dropout: float = Field(default=0.2, ge=0, lt=1)

    @property
    def family(self) -> str:
        return "siglip2"

    @property
    def normalisation(self) -> dict[str, Any]:
        return NORMALISATION


class Embeddings(NamedTuple):
    #: N x D: the image embedding that SigLIP compares with text.
    pooled: torch.Tensor
    #: N x patches x D, from the last block and from ``_INTERMEDIATE_BLOCK``.
    tokens: torch.Tensor
    intermediate_tokens: torch.Tensor


@contextmanager
def wrap_download_errors() -> Iterator[None]:
    """Silence transformers' logging, and turn a failed download into a ``BackboneError``."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # The Hub client and transformers share no base class.
        raise BackboneError(
            f"{SIGLIP} (1.5 GB) could not be downloaded or loaded ({summarise_error(error)}). "
            "Connect to the internet once."
        ) from error


def download_encoder() -> None:
    """Download SigLIP's weights into the Hub cache, unless they are already there."""
    from huggingface_hub import hf_hub_download

    with wrap_download_errors():
        for name in ("config.json", "model.safetensors"):
            hf_hub_download(SIGLIP, name, revision=SIGLIP_REVISION)


class ImageEncoder(nn.Module):
    """SigLIP's image tower with its published weights. The text tower is never loaded."""

    def __init__(self) -> None:
        from transformers import SiglipVisionModel

        super().__init__()
        with wrap_download_errors():
            self.model = SiglipVisionModel.from_pretrained(
                SIGLIP, revision=SIGLIP_REVISION, dtype=torch.float32
            )
        self.requires_grad_(False)
        self.width: int = self.model.config.hidden_size

    @override
    def forward(self, batch: torch.Tensor) -> Embeddings:
        """Embed a normalised N x 3 x H x W batch, which is resized to ``INPUT_SIZE``."""
        if batch.shape[2:] != (INPUT_SIZE, INPUT_SIZE):
            batch = functional.interpolate(batch, INPUT_SIZE, mode="bilinear", antialias=True)
        output = self.model(batch.to(self.model.dtype), output_hidden_states=True)
        intermediate = output.hidden_states[_INTERMEDIATE_BLOCK]
        return Embeddings(
            output.pooler_output,
            output.last_hidden_state,
            functional.layer_norm(intermediate, (self.width,)),
        )


class SiglipNetwork(PooledNetwork):
    """Attention pooling per output, over the encoder's tokens.

    The feature map has one channel per output: each token's attention weight times its value.
    That channel's mean plus a bias is the logit, so Grad-CAM is the channel itself.
    """

    has_linear_head = True
    has_batch_norm_to_fuse = False
    output_parameter_names = ("queries.weight", "values.weight", "pooled_values.weight", "bias")

    def __init__(self, architecture: SiglipArchitecture, output_count: int) -> None:
        super().__init__()
        self.encoder = ImageEncoder()
        width, hidden_width = self.encoder.width, architecture.hidden_width
        self.token_norm = nn.BatchNorm1d(2 * width, affine=False)
        self.pooled_norm = nn.BatchNorm1d(width, affine=False)
        self.hidden = nn.Sequential(nn.Linear(2 * width, hidden_width), nn.GELU())
        self.queries = nn.Linear(hidden_width, output_count, bias=False)
        self.values = nn.Linear(hidden_width, output_count, bias=False)
        self.pooled_values = nn.Linear(width, output_count, bias=False)
        self.bias = nn.Parameter(torch.zeros(output_count))
        self.feature_map = FeatureMap(channels_last=False)
        self.token_dropout = architecture.dropout
        self.register_state_dict_post_hook(_remove_encoder_weights)
        self.register_load_state_dict_post_hook(_filter_missing_encoder_keys)

    @override
    def run_backbone(self, batch: torch.Tensor) -> torch.Tensor:
        return self.compute_feature_map(*self.standardise_embeddings(self.encoder(batch)))

    def standardise_embeddings(self, embeddings: Embeddings) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the N x D pooled embeddings and both blocks' N x patches x 2D tokens."""
        tokens = torch.cat([embeddings.tokens, embeddings.intermediate_tokens], 2)
        tokens = self.token_norm(tokens.flatten(0, 1)).view_as(tokens)
        return self.pooled_norm(embeddings.pooled), tokens

    def compute_feature_map(self, pooled: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Return N x outputs x h x w contributions, whose mean is the logit less its bias."""
        hidden = self.hidden(tokens)
        scores = self.queries(hidden).float()
        if self.training:
            scores = scores - 1e4 * (torch.rand_like(scores[..., :1]) < self.token_dropout)
        values = self.values(hidden) + self.pooled_values(pooled)[:, None]
        token_count = tokens.shape[1]
        side = round(token_count**0.5)
        return (token_count * scores.softmax(1) * values).transpose(1, 2).unflatten(2, (side, side))

    @override
    def forward_head(self, pooled: torch.Tensor) -> torch.Tensor:
        return pooled + self.bias

    @override
    def reset_outputs(self, bias: torch.Tensor) -> None:
        for layer in (self.queries, self.values, self.pooled_values):
            nn.init.zeros_(layer.weight)
        self.bias.data = bias

    @override
    def compute_cams(self, features: torch.Tensor) -> torch.Tensor:
        return features

    @override
    def get_early_layers(self, stage_count: int) -> list[nn.Module]:
        """Return the encoder, which is frozen for any ``stage_count``."""
        return [self.encoder]


def _remove_encoder_weights(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    for key in [key for key in state if key.startswith(prefix + _ENCODER_PREFIX)]:
        del state[key]


def _filter_missing_encoder_keys(_: nn.Module, incompatible_keys: Any) -> None:
    missing = incompatible_keys.missing_keys
    missing[:] = [key for key in missing if not key.startswith(_ENCODER_PREFIX)]
