"""Evaluate a model and write its directory."""

from pathlib import Path

from softbio.data.dataset import Dataset
from softbio.evaluation import evaluate
from softbio.inference.loading import AnyModel
from softbio.models.model_io import write_model_directory
from softbio.models.report import AnyReport
from softbio.reporting.card import render_model_card


def save_model(model: AnyModel, weights: bytes, dataset: Dataset, directory: Path) -> AnyReport:
    """Write ``model`` to ``directory``, with a test report and card for its calibration."""
    report = evaluate(model, dataset)
    card = render_model_card(directory.resolve().name, model.config, report)
    write_model_directory(directory, model.config, weights, report, card)
    return report
