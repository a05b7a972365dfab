"""Time a prediction with 35 heatmaps against other libraries: python benchmarks/heatmaps.py"""

import copy
import statistics
import time

import torch
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch.nn import functional
from torchcam.methods import GradCAM as TorchCam

import softbio
from softbio.models.catalog import PEOPLE
from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

ROUND_COUNT = 7


def main():
    model = softbio.load("peta-resnet34", device="cpu")
    size = model.config.preprocessing.width, model.config.preprocessing.height
    crop = Image.open(get_bundled_path("assets") / "pedestrian-red.png").convert("RGB").resize(size)
    batch = model.preprocess(crop)[None]
    # A second instance, since accessing ``model.network`` adds a check to each of its batches.
    network = softbio.load(model.name, device="cpu").network
    # The other libraries get the memory format that is fastest in PyTorch at batch size 1.
    contiguous_network, gradcam_network, torchcam_network = (
        copy.deepcopy(network).to(memory_format=torch.contiguous_format) for _ in range(3)
    )
    targets = [ClassifierOutputTarget(k) for k in range(len(model.config.attributes))]
    gradcam, torchcam = (
        GradCAM(gradcam_network, [gradcam_network.feature_map]),
        TorchCam(torchcam_network, torchcam_network.feature_map),
    )

    def forward(network):
        with torch.no_grad():
            return network(batch)

    def run_torchcam():
        logits = torchcam_network(batch)
        heatmaps = [torchcam(target.category, logits, retain_graph=True)[0] for target in targets]
        return functional.interpolate(torch.stack(heatmaps), size[::-1], mode="bilinear")

    methods = {
        "softbio: `predict` and 35 full-size maps": lambda: list(
            model.predict(crop).heatmaps.values()
        ),
        **{
            f"softbio, `{people_model.name}`: `predict` and 52 maps of that size": (
                lambda model=people_model: list(model.predict(crop).heatmaps.values())
            )
            for people_model in map(softbio.load, PEOPLE.compared_models)
        },
        "One eager forward pass, no maps": lambda: forward(contiguous_network),
        "The same, channels-last": lambda: forward(network),
        "pytorch-grad-cam, once per attribute": lambda: [gradcam(batch, [k]) for k in targets],
        "pytorch-grad-cam, one batch of 35": lambda: gradcam(batch.repeat(35, 1, 1, 1), targets),
        "torch-cam, one forward pass and 35 gradients": run_torchcam,
    }
    times = {name: [] for name in methods}
    for _ in range(ROUND_COUNT):  # Interleaved, so that load spikes affect all methods equally.
        for name, run in methods.items():
            run()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(durations) for name, durations in times.items()}
    softbio_seconds = next(iter(medians.values()))
    rows = (
        [name, f"{seconds * 1000:,.1f}", f"{seconds / softbio_seconds:.1f}"]
        for name, seconds in medians.items()
    )
    print(format_markdown_table(["", "ms", "Times softbio's"], rows))


if __name__ == "__main__":
    main()
