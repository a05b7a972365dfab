"""The distance-adaptive network: fused blocks, distance-aware attention, and a head per task."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, override

import timm
import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional

from softbio.errors import ModelError
from softbio.models.face_preprocessing import FacePreprocessing, FacePreprocessor
from softbio.models.intervals import YEAR_COUNT
from softbio.models.network import Backbone, FeatureMap, PooledNetwork, wrap_backbone_errors

_HEAD_WIDTH = 256
_NECK_WIDTH = 512
_GATE_WIDTH = 64


class AgeArchitecture(Backbone):
    backbone: str = "efficientnet_b3.ra2_in1k"
    #: The blocks, counted from 1, whose outputs are concatenated. Later ones are dropped.
    blocks: tuple[PositiveInt, ...] = Field(default=(4, 6), min_length=1)
    #: 1 removes the last block's downsampling, which doubles its resolution.
    last_stride: Literal[1, 2] = 2
    #: "linear" heads follow a 1 x 1 convolution, and their heatmap sums to their output. "dense"
    #: heads normalise their input, so their heatmap's positive and negative values cancel.
    head: Literal["dense", "linear"] = "dense"
    #: Predict a distribution over years instead of a scalar.
    distribution: bool = False
    #: Reweigh the channels by the predicted distance class.
    attention: bool = True
    dropout: float = Field(default=0.2, ge=0, lt=1)
    #: The probability that training drops the deepest residual unit. Earlier ones have less.
    drop_path: float = Field(default=0.0, ge=0, lt=1)


class AgeOutputs(NamedTuple):
    """The network's columns, in order."""

    male: torch.Tensor
    #: Standardised. With a distribution, its mean.
    age: torch.Tensor
    distance: torch.Tensor
    categories: list[torch.Tensor]
    #: A logit for each year. It has no columns for a network without a distribution.
    years: torch.Tensor


class AgeNetwork(PooledNetwork):
    """Maps prepared faces to a gender logit, an age, and logits of distance and of categories.

    ``stages`` prepares the faces. It is stored with the network, and is not part of ``forward``.
    """

    def __init__(
        self,
        architecture: AgeArchitecture,
        stages: FacePreprocessing,
        distance_count: int,
        category_sizes: Sequence[int],
        age_scale: tuple[float, float],
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.stages = FacePreprocessor(stages)
        self.fused_blocks = sorted(set(architecture.blocks))
        self.blocks = nn.ModuleList(
            _build_blocks(architecture, pretrained)[: self.fused_blocks[-1]]
        )
        if architecture.last_stride == 1:
            for layer in self.blocks[-1].modules():
                if isinstance(layer, nn.Conv2d):
                    layer.stride = (1, 1)
        self.age_scale = age_scale
        self.neck: nn.Module = nn.Identity()
        self.feature_map = FeatureMap(channels_last=False)
        with torch.no_grad():
            channels = self.eval().forward_features(torch.zeros(1, 3, 64, 64)).shape[1]
        self.train()
        if architecture.head == "linear":
            projection, channels = nn.Conv2d(channels, _NECK_WIDTH, 1, bias=False), _NECK_WIDTH
            self.neck = nn.Sequential(projection, nn.BatchNorm2d(channels), nn.SiLU())
        year_count = YEAR_COUNT if architecture.distribution else 0
        self.widths = [1, 1, distance_count, *category_sizes, year_count]
        self.male, self.age, self.distance, *extra_heads = (
            _build_head(channels, width, architecture)
            for width in (1, year_count or 1, distance_count, *category_sizes)
        )
        self.categories = nn.ModuleList(extra_heads)
        self.gate = None
        if architecture.attention:
            self.gate = nn.Sequential(
                nn.Linear(channels + distance_count, _GATE_WIDTH),
                nn.SiLU(),
                nn.Linear(_GATE_WIDTH, channels),
                nn.Sigmoid(),
            )

    @override
    def run_backbone(self, batch: torch.Tensor) -> torch.Tensor:
        feature_maps: list[torch.Tensor] = []
        for block_number, block in enumerate(self.blocks, 1):
            batch = block(batch)
            if block_number in self.fused_blocks:
                size = (feature_maps[0] if feature_maps else batch).shape[2:]
                feature_maps.append(
                    functional.interpolate(batch, size, mode="bilinear").to(batch.dtype)
                )
        return self.neck(torch.cat(feature_maps, 1))

    @override
    def forward_head(self, pooled: torch.Tensor) -> torch.Tensor:
        """Gate ``pooled``, which equals pooling the gated feature map, and run the heads."""
        distance = self.distance(pooled)
        if self.gate:
            pooled = 2 * pooled * self.gate(torch.cat([pooled, distance.softmax(-1)], -1))
        extra_logits = [head(pooled) for head in self.categories]
        male, age = self.male(pooled), self.age(pooled)
        if self.widths[-1]:
            extra_logits.append(age)
            years = self.standardise_age(torch.arange(YEAR_COUNT, device=pooled.device))
            age = (age.softmax(-1) * years).sum(-1, keepdim=True)
        return torch.cat([male, age, distance, *extra_logits], -1)

    def standardise_age(self, years: torch.Tensor) -> torch.Tensor:
        return (years - self.age_scale[0]) / self.age_scale[1]

    def split(self, outputs: torch.Tensor) -> AgeOutputs:
        male, age, distance, *categories, years = outputs.float().split(self.widths, -1)
        return AgeOutputs(male[..., 0], age[..., 0], distance, categories, years)


def _build_head(channels: int, width: int, architecture: AgeArchitecture) -> nn.Module:
    if architecture.head == "linear":
        return nn.Sequential(nn.Dropout(architecture.dropout), nn.Linear(channels, width))
    return nn.Sequential(
        nn.LayerNorm(channels),
        nn.Linear(channels, _HEAD_WIDTH),
        nn.SiLU(),
        nn.Dropout(architecture.dropout),
        nn.Linear(_HEAD_WIDTH, width),
    )


def _build_blocks(architecture: AgeArchitecture, pretrained: bool) -> list[nn.Module]:
    """Return the backbone's blocks. The first includes the stem."""
    with wrap_backbone_errors(architecture):
        model = timm.create_model(
            architecture.backbone if pretrained else architecture.family,
            pretrained=pretrained,
            drop_path_rate=architecture.drop_path,
        )
    if isinstance(model, timm.models.EfficientNet):
        stem, blocks = [model.conv_stem, model.bn1], list(model.blocks)
    elif isinstance(model, timm.models.ResNet):
        stem = [model.conv1, model.bn1, model.act1, model.maxpool]
        blocks = [model.layer1, model.layer2, model.layer3, model.layer4]
    else:
        raise ModelError(
            f"An age model cannot be built on {architecture.family}. "
            "Use an EfficientNet, a MobileNetV2 or a ResNet."
        )
    if max(architecture.blocks) > len(blocks):
        raise ModelError(
            f"{architecture.family} has {len(blocks)} blocks. "
            f"Set architecture.blocks=[{len(blocks) - 1},{len(blocks)}]."
        )
    return [nn.Sequential(*stem, blocks[0]), *blocks[1:]]
