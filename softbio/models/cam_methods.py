"""Other CAM methods and earlier layers, for any number of outputs from one forward pass."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from softbio.models.autocast import disable_autocast
from softbio.models.fusion import Runner
from softbio.models.gradcam import Heatmap

OCCLUSION = "Occlusion"
SCORE_CAM = "Score-CAM"
METHODS = ("Grad-CAM", OCCLUSION, "Grad-CAM++", "HiResCAM", "LayerCAM", SCORE_CAM)
#: Each CAM method's class in pytorch-grad-cam.
CAM_CLASSES = {
    "Grad-CAM": "GradCAM",
    "Grad-CAM++": "GradCAMPlusPlus",
    "HiResCAM": "HiResCAM",
    "LayerCAM": "LayerCAM",
    SCORE_CAM: "ScoreCAM",
}

_SCORE_CAM_BATCH_SIZE = 16


@disable_autocast()
def compute_hooked_cams(
    runner: Runner,
    batch: torch.Tensor,
    columns: Sequence[int],
    *,
    sign: int,
    method: str,
    stages_back: int,
    on_progress: Callable[[float], object],
) -> Heatmap:
    """Return a map, before the ReLU, of ``sign`` times each logit in ``columns``.

    ``batch`` holds one image.
    """
    import pytorch_grad_cam

    layer_outputs: list[torch.Tensor] = []

    def capture_output(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        layer_outputs.append(output.detach().requires_grad_())
        return layer_outputs[-1].clone()  # Later layers may operate in place.

    with torch.inference_mode(False), torch.enable_grad():
        # The hook goes on a copy, since other threads use the original network.
        network = copy.deepcopy(runner.network).requires_grad_(False)
        network.get_cam_target(stages_back).register_forward_hook(capture_output)
        scores = sign * network(batch.clone())[0, list(columns)]
        activations = layer_outputs[0].detach().cpu()
        if method == SCORE_CAM:
            logits = _compute_masked_logits(runner, batch, activations[0], on_progress)
            weights = (sign * logits[:, list(columns)]).softmax(0)
            return torch.einsum("ck,chw->khw", weights, activations[0]).numpy()
        cam, cams = getattr(pytorch_grad_cam, CAM_CLASSES[method])(network, []), []
        for score in scores:
            (gradients,) = torch.autograd.grad(score, layer_outputs[0], retain_graph=True)
            arrays = activations.numpy(), gradients.cpu().numpy()
            cams.append(cam.get_cam_image(batch, None, None, *arrays, eigen_smooth=False)[0])
            on_progress(len(cams) / len(scores))
    return np.stack(cams)


def _compute_masked_logits(
    runner: Runner,
    batch: torch.Tensor,
    activations: torch.Tensor,
    on_progress: Callable[[float], object],
) -> torch.Tensor:
    """Return Score-CAM's channels x outputs logits, of ``batch`` masked by each channel.

    pytorch-grad-cam repeats these passes for each output, and holds all masked inputs in memory.
    """
    logits: list[torch.Tensor] = []
    for channels in activations[:, None].to(batch.device).split(_SCORE_CAM_BATCH_SIZE):
        on_progress(len(logits) / len(activations))
        masks = functional.interpolate(
            channels, batch.shape[2:], mode="bilinear", align_corners=True
        )
        masks = masks - masks.amin((2, 3), keepdim=True)
        logits.extend(runner(batch * masks / (masks.amax((2, 3), keepdim=True) + 1e-8))[0].cpu())
    on_progress(1)
    return torch.stack(logits)
