"""DeepLabV3+ for person segmentation."""

import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import functional

from softbio.models.network import Backbone, wrap_backbone_errors

_STRIDE = 16
# DeepLab's 6, 12 and 18 suit 513 pixels. On small crops they would sample only padding.
_ATROUS_RATES = (2, 4, 6)


class SegmenterArchitecture(Backbone):
    backbone: str = "mobilenetv2_100.ra_in1k"
    decoder_channels: PositiveInt = 96


class SegmenterNetwork(nn.Module):
    """Maps a batch of images of any size to N x 1 x H x W logits for "person"."""

    def __init__(self, architecture: SegmenterArchitecture, pretrained: bool = False) -> None:
        from segmentation_models_pytorch import DeepLabV3Plus

        super().__init__()
        with wrap_backbone_errors(architecture):
            self.deeplab = DeepLabV3Plus(
                f"tu-{architecture.backbone if pretrained else architecture.family}",
                encoder_weights=pretrained or None,
                decoder_channels=architecture.decoder_channels,
                decoder_atrous_rates=_ATROUS_RATES,
            )

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        height, width = batch.shape[2:]
        padded = functional.pad(batch, (0, -width % _STRIDE, 0, -height % _STRIDE))
        return self.deeplab(padded)[..., :height, :width]
