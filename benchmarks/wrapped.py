"""Time all heatmaps of a wrapped network against pytorch-grad-cam's batched call.

python benchmarks/wrapped.py
"""

import timeit

import timm
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import softbio
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image
from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

OUTPUT_COUNT = 10
IMAGE_SIZE = 224


def to_patch_grid(tokens):
    return tokens[:, 1:].transpose(1, 2).unflatten(2, (IMAGE_SIZE // 16, IMAGE_SIZE // 16))


def measure_backbone(backbone):
    module = timm.create_model(backbone, num_classes=OUTPUT_COUNT).eval()
    model = softbio.wrap(module, list(map(str, range(OUTPUT_COUNT))), (IMAGE_SIZE, IMAGE_SIZE))
    crop = resize(
        read_image(get_bundled_path("assets") / "pedestrian-red.png"), IMAGE_SIZE, IMAGE_SIZE
    )
    layer, batch = (
        module.get_submodule(model.network.layer),
        model.preprocess(crop).repeat(OUTPUT_COUNT, 1, 1, 1),
    )
    gradcam = GradCAM(module, [layer], to_patch_grid if backbone.startswith("vit") else None)
    methods = (
        lambda: list(model.predict(crop).heatmaps.values()),
        lambda: gradcam(batch, list(map(ClassifierOutputTarget, range(OUTPUT_COUNT)))),
    )
    softbio_ms, gradcam_ms = (
        1000 * min(timeit.repeat(method, number=1, repeat=3)) for method in methods
    )
    return [
        f"`{backbone}`",
        f"{softbio_ms:.0f}",
        f"{gradcam_ms:,.0f}",
        f"{gradcam_ms / softbio_ms:.0f}",
    ]


if __name__ == "__main__":
    rows = map(measure_backbone, ("resnet50", "convnext_tiny", "vit_small_patch16_224"))
    print(format_markdown_table(["", "softbio, ms", "pytorch-grad-cam, ms", "Times as fast"], rows))
