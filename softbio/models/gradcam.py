"""Grad-CAM for every attribute from one forward pass."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from softbio.errors import SoftbioError
from softbio.imaging.preprocess import Preprocessing
from softbio.known_attributes import find_name, resolve_name
from softbio.models.fusion import Runner
from softbio.models.wrapped import WrappedNetwork

type Heatmap = NDArray[np.float32]


def compute_logits_and_cams(
    runner: Runner, batch: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return N x K outputs and N x K x h x w maps at the size of the feature map, before the ReLU.

    Grad-CAM (Selvaraju et al., 2017) is ReLU(sum of a_c A_c), where A_c is a channel of the feature
    map and a_c the mean gradient of the output by it. The head sees only each channel's mean, so
    that gradient is the same at every position. For a linear head it is the weight row, and no
    backward pass is needed. Nothing is hooked or stored, so threads may share the network.
    """
    if isinstance(runner.network, WrappedNetwork):
        return runner.network.compute_logits_and_cams(batch)
    logits, features = runner(batch)
    with torch.no_grad():
        area = features.shape[2] * features.shape[3]
        return logits, runner.network.compute_cams(features) / area


class LazyMaps(Mapping[str, Heatmap]):
    """Maps that are computed on access. Pickling computes all of them."""

    def __init__(self, names: Collection[str], compute_map: Callable[[str], Heatmap]) -> None:
        self._names, self._compute_map = names, compute_map

    def __getitem__(self, name: str) -> Heatmap:
        return self._compute_map(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True, eq=False, repr=False)
class Heatmaps(Mapping[str, Heatmap]):
    """Heatmaps by attribute, each resized to the crop on access.

    Each is normalised to 0..1 by its own peak. It is all zero if no position contributes positively
    to the attribute.
    """

    cams: Mapping[str, Heatmap]
    preprocessing: Preprocessing
    crop_shape: tuple[int, int]
    is_negated: bool = False
    #: By name, the labels that are accepted as alternative keys.
    labels: Mapping[str, str] = field(default_factory=dict)
    is_signed: bool = True

    def __getitem__(self, name: str) -> Heatmap:
        return self.resize_to(name, *self.crop_shape)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and find_name(name, self._get_labels()) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.cams)

    def __len__(self) -> int:
        return len(self.cams)

    @property
    def nbytes(self) -> int:
        """The size of the stored maps. Lazy maps are not counted, which would compute them."""
        is_lazy = isinstance(self.cams, LazyMaps)
        return 0 if is_lazy else sum(cam.nbytes for cam in self.cams.values())

    @property
    def against(self) -> "Heatmaps":
        """The heatmaps of negative contributions to each output."""
        if not self.is_signed:
            raise SoftbioError(
                "These heatmaps have no negative part. "
                'Use method="Grad-CAM", "Occlusion" or "HiResCAM".'
            )
        negated = self._derive_maps(self.cams, lambda name: -self.cams[name])
        return replace(self, cams=negated, is_negated=not self.is_negated)

    def select_and_rename(self, names: Mapping[str, str]) -> "Heatmaps":
        """Return the heatmaps in ``names``, a mapping from current to new names."""
        old_names = {new: old for old, new in names.items()}
        cams = self._derive_maps(old_names, lambda name: self.cams[old_names[name]])
        labels = {new: self.labels.get(old, new) for old, new in names.items()}
        return replace(self, cams=cams, labels=labels)

    def get_raw(self, name: str) -> Heatmap:
        """Return the heatmap of ``name`` unprocessed: signed, at its own resolution."""
        if name not in self.cams:
            name = resolve_name(name, self._get_labels())
        return self.cams[name]

    def resize_to(self, name: str, height: int, width: int) -> Heatmap:
        """Return the heatmap of ``name`` for the crop scaled to ``height`` x ``width``."""
        preprocessing = self.preprocessing
        cam = np.maximum(self.get_raw(name), 0)
        heatmap = cv2.resize(cam / (cam.max() or 1), (preprocessing.width, preprocessing.height))
        heatmap = preprocessing.map_to_crop(
            np.asarray(heatmap - heatmap.min(), np.float32), height, width
        )
        return heatmap / (heatmap.max() or np.float32(1))

    def _derive_maps(
        self, names: Collection[str], compute_map: Callable[[str], Heatmap]
    ) -> Mapping[str, Heatmap]:
        maps = LazyMaps(names, compute_map)
        return maps if isinstance(self.cams, LazyMaps) else dict(maps)

    def _get_labels(self) -> dict[str, str]:
        return {name: self.labels.get(name, name) for name in self.cams}
