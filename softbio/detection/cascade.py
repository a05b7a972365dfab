"""MTCNN's three-stage cascade, vectorised over images and candidates."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import batched_nms, box_area, roi_align

from softbio.imaging.read import Pixels
from softbio.models.autocast import disable_autocast
from softbio.models.device import get_default_device, move_to_device

# P-Net's window side and stride, in pixels.
_WINDOW = 12
_STRIDE = 2
# The scale ratio of consecutive pyramid levels.
_SCALE_FACTOR = 0.709
# The score thresholds of P-Net and R-Net.
_STAGE_THRESHOLDS = 0.6, 0.7
# R-Net gets each image's top candidates: the base count, plus one per _AREA_PER_CANDIDATE pixels. A
# small head region holds few faces, and the other candidates would dominate the run time.
_BASE_CANDIDATE_COUNT = 20
_AREA_PER_CANDIDATE = 1000


@disable_autocast()
@torch.inference_mode()
def run_cascade(images: Pixels, min_face_size: int) -> tuple[np.ndarray, ...]:
    """Return each face's index into ``images``, corners, score and 5 x 2 landmarks."""
    proposal_network, refine_network, output_network = _load_networks(
        device := get_default_device()
    )
    batch = (torch.from_numpy(images).to(device).permute(0, 3, 1, 2) - 127.5) / 128
    image_indices, boxes = _generate_proposals(proposal_network, batch, min_face_size)

    offsets, scores = (
        refine_network(_crop_windows(batch, image_indices, boxes, 24))
        if len(boxes)
        else (boxes, boxes)
    )
    keep_indices = batched_nms(boxes, scores[:, 1], image_indices, 0.6)
    keep_indices = keep_indices[scores[keep_indices, 1] > _STAGE_THRESHOLDS[1]]
    image_indices = image_indices[keep_indices]
    boxes = _to_squares(_apply_offsets(boxes[keep_indices], offsets[keep_indices]))
    if not len(boxes):
        return (np.zeros(0),) * 4

    offsets, points, scores = output_network(_crop_windows(batch, image_indices, boxes, 48))
    landmarks = (
        boxes[:, None, :2] + points.view(-1, 2, 5).mT * (boxes[:, 2:] - boxes[:, :2])[:, None]
    )
    outputs = (
        image_indices,
        _apply_offsets(boxes, offsets).double(),
        scores[:, 1],
        landmarks.double(),
    )
    return tuple(tensor.cpu().numpy() for tensor in outputs)


def _generate_proposals(
    network: torch.nn.Module, batch: torch.Tensor, min_face_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run P-Net on a pyramid of ``batch``. Return the top proposals' image indices and boxes."""
    size, scale, scaled = batch.new_tensor(batch.shape[2:]), _WINDOW / min_face_size, batch
    rows = [batch.new_zeros(0, 10)]
    while min(shape := (size * scale).ceil().int().tolist()) >= _WINDOW:
        scaled = functional.interpolate(scaled, shape, mode="bilinear")
        offsets, scores = network(scaled)
        indices, y, x = (scores[:, 1] > _STAGE_THRESHOLDS[0]).nonzero().T
        corner = _STRIDE * torch.stack([x, y], 1)
        to_image_scale = (size / size.new_tensor(shape)).flip(0).repeat(2)
        boxes = torch.cat([corner, corner + _WINDOW], 1) * to_image_scale
        rows.append(
            torch.column_stack(
                [indices, scores[indices, 1, y, x], boxes, offsets[indices, :, y, x]]
            )
        )
        scale *= _SCALE_FACTOR
    candidates = torch.cat(rows)
    image_indices = candidates[:, 0].long()
    boxes = _to_squares(_apply_offsets(candidates[:, 2:6], candidates[:, 6:]))
    keep_indices = batched_nms(boxes, candidates[:, 1], image_indices, 0.65)
    keep_indices = keep_indices[box_area(boxes[keep_indices]) > 0]
    ranks = (
        functional.one_hot(image_indices[keep_indices], len(batch))
        .cumsum(0)
        .gather(1, image_indices[keep_indices, None])
    )
    keep_indices = keep_indices[
        ranks[:, 0] <= _BASE_CANDIDATE_COUNT + size.prod() / _AREA_PER_CANDIDATE
    ]
    return image_indices[keep_indices], boxes[keep_indices]


def _crop_windows(
    batch: torch.Tensor, image_indices: torch.Tensor, boxes: torch.Tensor, side: int
) -> torch.Tensor:
    return roi_align(batch, torch.column_stack([image_indices, boxes]), side, aligned=True)


def _apply_offsets(boxes: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return boxes + offsets * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)


def _to_squares(boxes: torch.Tensor) -> torch.Tensor:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sides = (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True) / 2
    return torch.cat([centres - half_sides, centres + half_sides], 1)


@cache
def _load_networks(device: torch.device) -> list[torch.nn.Module]:
    """Load P-Net, R-Net and O-Net. The package's own loader fails on torch 2.16."""
    from facenet_pytorch import ONet, PNet, RNet

    networks = [network_class(pretrained=False) for network_class in (PNet, RNet, ONet)]
    for network in networks:
        path = files("facenet_pytorch") / "data" / f"{type(network).__name__.lower()}.pt"
        # These files are part of the pinned package, and as trusted as its code.
        network.load_state_dict(torch.load(str(path), map_location="cpu", weights_only=False))
    return [move_to_device(network.eval(), device) for network in networks]
