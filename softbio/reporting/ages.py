"""Presenter for age model reports."""

from collections.abc import Mapping
from typing import Any

from softbio.imaging.distance import CAMERA
from softbio.models.config import AgeConfig
from softbio.models.report import AgeReport, AgeScores
from softbio.reporting.attributes import describe_heatmap_training
from softbio.reporting.card_template import (
    MODEL_LABELLED_NOTE,
    PERCEIVED_NOTE,
    describe_calibration,
    format_gender_table,
    format_group_tables,
    render_card_template,
)
from softbio.reporting.markdown import format_markdown_table, format_percent, format_years

COVERED = "Covered"


def render_card(name: str, config: AgeConfig, report: AgeReport) -> str:
    architecture, stages = config.architecture, config.stages
    steps = ["alignment", "resize"]
    if stages.equalise:
        steps.append("histogram equalisation")
    if stages.segmenter:
        steps.append(f"background blur by its own copy of `{stages.segmenter.name}`")
    distance_note = "Its distances were measured, and an estimate assumes the same camera."
    if config.simulated:
        distance_note = (
            f"**Distances are simulated**, for {CAMERA}, and an estimated distance assumes that "
            "camera.\nReal distant faces also turn away and are lit worse."
        )
    results = f"""\
For the stored weights on the {report.split} faces of {report.data}, as `softbio evaluate` prints
them. Ages are in years and the rest in percent. Bias is the predicted age less the true one. The
interval is calibrated to hold 90% of all faces at each distance, not of each group below.

{format_age_tables(report)}"""
    facts = {
        "Fused blocks": " and ".join(map(str, architecture.blocks)),
        "Age": "a distribution over 0 to 100 years" if architecture.distribution else "one number",
        **({"Teacher": f"`{config.teacher}`, for gender"} if config.teacher else {}),
        "Attention": "by predicted distance" if architecture.attention else "none",
        "Preprocessing": ", ".join(steps),
        "Distance classes": f"{', '.join(f'{distance:g}' for distance in config.distances)} m",
        "Heatmaps": describe_heatmap_training(config),
        **describe_calibration(config),
    }
    limits = (
        f"{PERCEIVED_NOTE}\n\n{distance_note}\nGroups in the results come from the data's labels: "
        "the model does not predict them."
    )
    if config.teacher:
        limits += f"\n\n{MODEL_LABELLED_NOTE}"
    return render_card_template(
        name,
        config,
        "Predicts gender, age with a 90% interval, and distance from an aligned face, "
        "with Grad-CAM maps.",
        f'result.attributes["{config.attributes[0]}"].probability, '
        "result.age.years, result.distance_m",
        limits,
        facts,
        results,
    )


def summarise_report(config: AgeConfig, report: AgeReport) -> tuple[dict[str, Any], str]:
    """Return the metrics of ``report`` at the farthest distance, and a one-line summary."""
    distance, far_scores = list(report.by_distance.items())[-1]
    accuracy, mae = far_scores.gender.accuracy, far_scores.mae
    summary = f"At {distance}: gender {format_percent(accuracy)}, age MAE {format_years(mae)}"
    return {"distance": distance, "gender_accuracy": accuracy, "mae": mae}, summary


def format_report(config: AgeConfig, report: AgeReport, detailed: bool) -> str:
    """Format ``report`` for the terminal. ``detailed`` adds the gender and slice tables."""
    distance_kind = "simulated" if report.simulated else "measured"
    tables = format_age_tables(report) if detailed else format_distance_table(report.by_distance)
    return (
        f"{report.data}, {distance_kind} distances; ages in years, the rest in percent\n\n{tables}"
    )


def get_json_fields(config: AgeConfig, report: AgeReport) -> dict[str, Any]:
    return report.model_dump()


def format_distance_table(rows: Mapping[str, AgeScores]) -> str:
    heads = list(next(iter(rows.values())).categories)
    header = ["", "Faces", "Gender acc", "Gender ECE", "Age MAE", "Coverage", "Interval width"]
    return format_markdown_table(
        [*header, "Distance class acc", *(f"{name} acc" for name in heads)],
        (
            [
                name,
                f"{scores.faces:,}",
                format_percent(scores.gender.accuracy),
                format_percent(scores.gender.ece),
                format_years(scores.mae),
                format_percent(scores.coverage),
                format_years(scores.width),
                *map(format_percent, (scores.distance_accuracy, *scores.categories.values())),
            ]
            for name, scores in rows.items()
        ),
    )


def format_slice_table(slice_name: str, groups: Mapping[str, Mapping[str, AgeScores]]) -> str:
    return format_markdown_table(
        [slice_name, "Distance", "Faces", "Gender acc", "Age MAE", "Age bias", "Coverage"],
        (
            [
                group,
                distance,
                f"{scores.faces:,}",
                format_percent(scores.gender.accuracy),
                format_years(scores.mae),
                format_years(scores.bias),
                format_percent(scores.coverage),
            ]
            for group, by_distance in groups.items()
            for distance, scores in by_distance.items()
        ),
    )


def format_age_tables(report: AgeReport) -> str:
    slices = (
        f"### {slice_name}\n\n{format_slice_table(slice_name, groups)}"
        for slice_name, groups in report.slices.items()
    )
    gender_scores = {name: scores.gender for name, scores in report.by_source.items()}
    gender_tables = (
        [f"### Women and men\n\n{format_gender_table(gender_scores)}"] if gender_scores else []
    )
    if report.by_group:
        gender_tables.append(f"### By group\n\n{format_group_tables(report.by_group)}")
    return "\n\n".join(
        [format_distance_table(get_condition_scores(report)), *gender_tables, *slices]
    )


def get_condition_scores(report: AgeReport) -> dict[str, AgeScores]:
    """Return the scores in ``report`` at each distance, then those on occluded faces."""
    return report.by_distance | ({COVERED: report.covered} if report.covered else {})
