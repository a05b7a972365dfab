"""Presenter for segmenter reports."""

from typing import Any

from softbio.models.config import SegmenterConfig
from softbio.models.report import SegmenterReport
from softbio.reporting.card_template import render_card_template
from softbio.reporting.markdown import format_markdown_table, format_percent


def render_card(name: str, config: SegmenterConfig, report: SegmenterReport) -> str:
    results = f"""\
Intersection over union at each picture's own size, averaged, in percent, for the stored weights on
the {report.split} pictures. A Penn-Fudan person is a crop around one pedestrian, in which every
labelled person counts.

{format_mask_table(report)}"""
    return render_card_template(
        name,
        config,
        "A small DeepLabV3+ that gives each pixel's probability of belonging to a person.",
        "mask = result > 0.5",
        "It is meant for crops of faces and of pedestrians. People are small in a whole scene,\n"
        "and are outlined less well. Against model-labelled masks, IoU measures agreement with\n"
        "the model that made them.",
        {"Decoder": f"DeepLabV3+, {config.architecture.decoder_channels} channels"},
        results,
    )


def summarise_report(
    config: SegmenterConfig, report: SegmenterReport
) -> tuple[dict[str, Any], str]:
    """Return the IoU of ``report`` by source, and a one-line summary."""
    ious = {source: scores.iou for source, scores in report.by_source.items()}
    return {"iou": ious}, "IoU " + " / ".join(map(format_percent, ious.values()))


def format_report(config: SegmenterConfig, report: SegmenterReport, detailed: bool) -> str:
    """Format ``report`` for the terminal. ``detailed`` has no effect."""
    return f"{report.data}, in percent\n\n{format_mask_table(report)}"


def get_json_fields(config: SegmenterConfig, report: SegmenterReport) -> dict[str, Any]:
    return report.model_dump()


def format_mask_table(report: SegmenterReport) -> str:
    rows = report.by_source.items()
    return format_markdown_table(
        ["", "Pictures", "IoU"],
        ([source, f"{scores.pictures:,}", format_percent(scores.iou)] for source, scores in rows),
    )
