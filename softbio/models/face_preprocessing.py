"""Preprocessing of resized faces for the age network, in both training and inference."""

import torch
from torch import nn

from softbio.imaging.enhance import blur_background, equalise
from softbio.imaging.preprocess import Normalisation
from softbio.models.segmenter import SegmenterArchitecture, SegmenterNetwork
from softbio.settings import Settings


class EmbeddedSegmenter(Settings):
    """A segmenter stored in the age model's weights, so that later segmenters cannot affect it."""

    name: str
    architecture: SegmenterArchitecture
    normalisation: Normalisation


class FacePreprocessing(Settings):
    equalise: bool
    #: None leaves the background sharp.
    segmenter: EmbeddedSegmenter | None


class FacePreprocessor(nn.Module):
    """Maps N x 3 x H x W values in 0..1 to the same, equalised and with a blurred background."""

    def __init__(self, settings: FacePreprocessing) -> None:
        super().__init__()
        self.settings = settings
        embedded = settings.segmenter
        self.segmenter = SegmenterNetwork(embedded.architecture) if embedded else None

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return list(self.run_stages(batch).values())[-1]

    def run_stages(self, batch: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return ``batch`` after each stage, by stage name."""
        steps = {"Resized": batch}
        if self.settings.equalise:
            steps["Equalised"] = equalise(batch)
        if self.segmenter and (embedded := self.settings.segmenter):
            person_mask = self.segmenter(embedded.normalisation.normalise_batch(batch)).sigmoid()
            blurred = blur_background(steps.get("Equalised", batch), person_mask)
            steps |= {"Person mask": person_mask.expand_as(batch), "Background blurred": blurred}
        return steps
