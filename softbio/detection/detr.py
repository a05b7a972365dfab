"""Find people with DETR (Carion et al., 2020)."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import batched_nms, box_convert

from softbio.detection.detector import Detection
from softbio.detection.settings import (
    DUPLICATE_FRACTION,
    INPUT_SIDE,
    MAX_ASPECT,
    MAX_UPSCALE,
    MIN_CANDIDATE_SCORE,
    MIN_STANDING_ASPECT,
    TILE_ASPECT,
)
from softbio.errors import DetectorError, summarise_error
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import Pixels
from softbio.locks import create_fork_safe_lock
from softbio.models.autocast import disable_autocast
from softbio.models.device import get_default_device, has_fast_bfloat16, move_to_device
from softbio.models.fusion import fuse_conv_bn

DETECTOR = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"

_FILES = ("config.json", "model.safetensors")
# The input area of the backbone's ImageNet pretraining, in pixels.
_MIN_INPUT_AREA = 224 * 224
_load_lock = create_fork_safe_lock()


def is_detector_cached() -> bool:
    """Return whether the detector can be used without a download."""
    from huggingface_hub import try_to_load_from_cache

    paths = (try_to_load_from_cache(DETECTOR, name, revision=REVISION) for name in _FILES)
    return all(isinstance(path, str) for path in paths)


@disable_autocast()
def detect_objects(pixels: Pixels) -> list[Detection]:
    """Return the objects in ``pixels`` by descending score, including low-scoring ones."""
    with _load_lock:
        network = _load_network(device := get_default_device())
    preprocessing = _select_preprocessing(pixels)
    with torch.inference_mode():
        batch = preprocessing.to_input(preprocessing.to_canvas(pixels)[None], device)
        batch = batch.contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=network.model.dtype == torch.bfloat16):
            (queries,) = network.model(pixel_values=batch).last_hidden_state.float()
        scores, classes = network.class_labels_classifier(queries).softmax(-1)[:, :-1].cpu().max(1)
        boxes = box_convert(network.bbox_predictor(queries).sigmoid().cpu(), "cxcywh", "xyxy")
    # DETR occasionally returns duplicate boxes for one object.
    keep_indices = batched_nms(boxes, scores, classes, DUPLICATE_FRACTION)
    height, width = pixels.shape[:2]
    return [
        Detection(
            Box.clip((boxes[index].numpy() * ((width, height) * 2)).tolist(), width, height),
            float(scores[index]),
            network.config.id2label[int(classes[index])],
        )
        for index in keep_indices[scores[keep_indices] >= MIN_CANDIDATE_SCORE].tolist()
    ]


def _select_preprocessing(pixels: Pixels) -> Preprocessing:
    """Stretch ``pixels`` to the nearest aspect ratio of a camera. Padding would shift the boxes."""
    height, width = pixels.shape[:2]
    max_area = INPUT_SIDE**2 / TILE_ASPECT
    area = np.clip(MAX_UPSCALE**2 * height * width, _MIN_INPUT_AREA, max_area)
    aspect = np.clip(width / height, 1 / MIN_STANDING_ASPECT, MAX_ASPECT)
    return Preprocessing(
        height=round((area / aspect) ** 0.5), width=round((area * aspect) ** 0.5), fit="stretch"
    )


@cache
def _load_network(device: torch.device) -> Any:
    try:
        from huggingface_hub import hf_hub_download

        is_cached = is_detector_cached()
        paths = [
            hf_hub_download(DETECTOR, name, revision=REVISION, local_files_only=is_cached)
            for name in _FILES
        ]

        from transformers import DetrForObjectDetection
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        network: Any = DetrForObjectDetection.from_pretrained(Path(paths[0]).parent)
    except Exception as error:  # The Hub client and transformers share no base class.
        raise DetectorError(
            f"The person detector ({DETECTOR}, 170 MB) could not be downloaded or loaded "
            f"({summarise_error(error)}). "
            "Connect to the internet once, or use a crop of one person."
        ) from error
    network = move_to_device(network.eval(), device)
    sample = torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0)).to(device)
    network = fuse_conv_bn(network, lambda module: module(pixel_values=sample).logits) or network
    if device.type == "cpu" and has_fast_bfloat16():
        # Only convolutions and linear layers use bfloat16. Position embeddings and heads in
        # bfloat16 would shift corners by whole pixels.
        for layer in network.model.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                layer.bfloat16()
    return network
