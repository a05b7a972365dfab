"""Each shipped model's size and speed: python benchmarks/models.py"""

import softbio
from softbio.export.costs import measure_costs
from softbio.export.onnx_graph import to_onnx
from softbio.models.catalog import SEGMENTER, SHIPPED_MODELS
from softbio.reporting.markdown import format_markdown_table


def measure_model(name):
    model = softbio.load(name, device="cpu")
    costs, size = measure_costs(model, to_onnx(model)), model.config.preprocessing
    size_cells = f"{costs.parameters / 1e6:.1f}", f"{costs.gflops:.2f}"
    speed_cells = f"{costs.predict_fps:.0f}", f"{costs.onnx_fps:.0f}"
    return [f"`{name}`", f"{size.height} x {size.width}", *size_cells, *speed_cells]


if __name__ == "__main__":
    header = ["", "Input", "Million parameters", "GFLOPs", "`predict` a second", "ONNX a second"]
    print(
        format_markdown_table(
            header, [measure_model(name) for name in SHIPPED_MODELS if name != SEGMENTER]
        )
    )
