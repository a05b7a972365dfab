"""Soft-biometric attribute prediction, with calibrated probabilities and Grad-CAM heatmaps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from softbio.errors import (
    DataError,
    DetectorError,
    ModelError,
    PictureError,
    RecipeError,
    SoftbioError,
    UnknownAttributeError,
    VideoError,
)

if TYPE_CHECKING:
    from softbio.audit.predictions import read_predictions
    from softbio.audit.results import Audit
    from softbio.audit.run import evaluate
    from softbio.evaluation.faithfulness import evaluate_faithfulness
    from softbio.explain.distance_figure import draw_distance_figure
    from softbio.explain.distance_sweep import sweep_distances
    from softbio.explain.grid import Figure, figure
    from softbio.explain.methods import compute_heatmaps
    from softbio.inference.age_model import AgeModel
    from softbio.inference.analysis import analyze
    from softbio.inference.loading import load
    from softbio.inference.model import Model
    from softbio.inference.predictions import Attribute
    from softbio.inference.results import Age, Result, Subject
    from softbio.inference.segmenter import Segmenter
    from softbio.inference.tracks import Track
    from softbio.inference.video import analyze_video
    from softbio.inference.wrapping import wrap
    from softbio.ui.server import launch

__version__ = "0.5.0"
__all__ = [
    "Age",
    "AgeModel",
    "Attribute",
    "Audit",
    "DataError",
    "DetectorError",
    "Figure",
    "Model",
    "ModelError",
    "PictureError",
    "RecipeError",
    "Result",
    "Segmenter",
    "SoftbioError",
    "Subject",
    "Track",
    "UnknownAttributeError",
    "VideoError",
    "analyze",
    "analyze_video",
    "compute_heatmaps",
    "draw_distance_figure",
    "evaluate",
    "evaluate_faithfulness",
    "figure",
    "launch",
    "load",
    "read_predictions",
    "sweep_distances",
    "wrap",
]

# Imported lazily: importing torch takes seconds, and `softbio --help` does not need it.
_LAZY_IMPORTS = {
    "analyze": "inference.analysis",
    "analyze_video": "inference.video",
    "Track": "inference.tracks",
    "load": "inference.loading",
    "wrap": "inference.wrapping",
    "figure": "explain.grid",
    "compute_heatmaps": "explain.methods",
    "sweep_distances": "explain.distance_sweep",
    "draw_distance_figure": "explain.distance_figure",
    "evaluate": "audit.run",
    "read_predictions": "audit.predictions",
    "evaluate_faithfulness": "evaluation.faithfulness",
    "launch": "ui.server",
    "AgeModel": "inference.age_model",
    "Segmenter": "inference.segmenter",
    "Age": "inference.results",
    "Model": "inference.model",
    "Attribute": "inference.predictions",
    "Result": "inference.results",
    "Subject": "inference.results",
    "Figure": "explain.grid",
    "Audit": "audit.results",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'softbio' has no attribute {name!r}")
    return getattr(import_module(f"softbio.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
