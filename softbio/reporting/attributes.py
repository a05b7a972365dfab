"""Presenter for attribute model reports."""

from collections.abc import Mapping
from typing import Any

from softbio.models.config import AttributeConfig, ModelConfig
from softbio.models.report import (
    MIN_POSITIVES,
    NEAR_CHANCE,
    AttributeReport,
    AttributeScores,
    Scores,
    is_untested,
)
from softbio.models.siglip import SiglipArchitecture
from softbio.models.wrapped import ImportedArchitecture
from softbio.reporting.card_template import (
    MODEL_LABELLED_NOTE,
    PERCEIVED_NOTE,
    describe_calibration,
    format_gender_table,
    format_group_tables,
    render_card_template,
)
from softbio.reporting.markdown import format_markdown_table, format_percent

_MODEL_LABELLED_NOTE = f"""{MODEL_LABELLED_NOTE} An attribute
with fewer than {MIN_POSITIVES} such positives to be scored on is marked *untested*."""
_COLUMNS = {
    "mA": "balanced_accuracy",
    "Prec": "precision",
    "Rec": "recall",
    "F1": "f1",
    "AUC": "auc",
    "ECE": "ece",
    "Peak in zone": "peak_in_zone",
}


def render_card(name: str, config: AttributeConfig, report: AttributeReport) -> str:
    architecture = config.architecture
    subject = "an aligned face" if config.face_frame else "a crop of one whole person"
    if config.visibility:
        subject = "a crop of one person in any pose"
    if isinstance(architecture, ImportedArchitecture):
        head = f"imported from {architecture.library}; Grad-CAM reads `{architecture.layer}`"
    elif isinstance(architecture, SiglipArchitecture):
        head = "attention pooling per attribute, on the frozen encoder's tokens"
    else:
        head = (
            f"last stride {architecture.last_stride}, global average pooling, {architecture.head}"
        )
    teacher = {"Teacher": f"`{config.teacher}`"} if config.teacher else {}
    return render_card_template(
        name,
        config,
        f"Predicts {len(config.attributes)} attributes from {subject}, each with a Grad-CAM map.",
        f'result.attributes["{config.attributes[0]}"].probability',
        f"{PERCEIVED_NOTE}\n\n{_MODEL_LABELLED_NOTE}" if config.model_labelled else PERCEIVED_NOTE,
        {
            "Head": head,
            **teacher,
            "Heatmaps": describe_heatmap_training(config),
            **describe_calibration(config),
        },
        _format_results(config, report),
    )


def describe_heatmap_training(config: ModelConfig) -> str:
    """Return a plain sentence on how the stored recipe in ``config`` influenced the heatmaps."""
    if config.origin == "imported":
        return "It was trained elsewhere, so what shaped its heatmaps is not known."
    augmentation, loss, distillation = (
        config.recipe.get(section) or {} for section in ("augmentation", "loss", "distillation")
    )
    influences = {
        "splicing (parts of different people in one picture)": any(augmentation.get("splice", ())),
        "patches pasted in from other pictures": augmentation.get("cutmix")
        or (distillation.get("model") and distillation.get("cutmix")),
        "a zone loss (a reward for heat where the attribute is)": loss.get("localisation"),
        "a penalty on heat outside the attribute's body part": loss.get("outside_part"),
        "a loss on each cell of the gender map": loss.get("cells"),
        "copying a teacher network's answers": distillation.get("model"),
        "a teacher network's labels": not distillation.get("model")
        and config.teacher
        and config.recipe.get("teacher"),
    }
    phrases = [phrase for phrase, is_used in influences.items() if is_used]
    if not phrases:
        return "Its recipe did not steer its heatmaps: no splicing, zone loss or teacher."
    listing = " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
    return f"Training shaped its heatmaps through {listing}."


def _format_results(config: AttributeConfig, report: AttributeReport) -> str:
    if not report.all:
        return "**Uncalibrated**, and not measured. `softbio calibrate` does both."
    rows = get_subset_scores(report, config.calibration.rule)
    hardest_subset = list(rows)[-1]
    by_rule = {
        rule: get_subset_scores(report, rule)[hardest_subset]
        for rule in config.calibration.thresholds
    }
    return f"""\
In percent, for the stored weights on {report.data}, as `softbio evaluate` prints them.\
{_describe_average(rows[hardest_subset])}

{format_overall_table(rows)}

### By threshold rule: {hardest_subset.lower()}

{format_overall_table(by_rule, "Rule")}

### By attribute: {hardest_subset.lower()}

An attribute is near chance below {NEAR_CHANCE:.0%} mA; guessing scores 50%.

{format_attribute_table(rows[hardest_subset], config)}{_format_extra_tables(config, report)}"""


def _describe_average(scores: Scores) -> str:
    return "\nMetrics are averaged over attributes." if scores.average == "macro" else ""


def summarise_report(
    config: AttributeConfig, report: AttributeReport
) -> tuple[dict[str, Any], str]:
    """Return the mA, F1 and ECE of ``report`` on unseen people, and a one-line summary."""
    scores = report.unseen.get(config.calibration.rule)
    metrics = {key: getattr(scores, key, None) for key in ("mean_accuracy", "f1", "ece")}
    summary = "mA {}, F1 {}, ECE {}".format(*map(format_percent, metrics.values()))
    return metrics, summary if config.calibration.fitted_on else "uncalibrated"


def format_report(config: AttributeConfig, report: AttributeReport, detailed: bool) -> str:
    """Format ``report`` for the terminal, under the threshold rule of ``config``."""
    rows = get_subset_scores(report, rule := config.calibration.rule)
    title = f"{report.data}, thresholds {rule}, in percent{_describe_average(report.all[rule])}"
    blocks = [title, format_overall_table(rows)]
    if detailed:
        blocks += [
            f"{name}\n\n{format_attribute_table(scores, config)}" for name, scores in rows.items()
        ]
    if not any(scores.accuracy is not None for scores in report.all[rule].attributes.values()):
        blocks[1:] = [f"Untested: no {report.split} picture has a label that a person made."]
    extra_tables = _format_extra_tables(config, report) if detailed else ""
    return "\n\n".join(blocks) + extra_tables


def get_json_fields(config: AttributeConfig, report: AttributeReport) -> dict[str, Any]:
    """Return the fields of ``report``, limited to the threshold rule of ``config``."""
    fields, rule = report.model_dump(), config.calibration.rule
    return fields | {
        "thresholds": rule,
        "all": fields["all"][rule],
        "unseen": fields["unseen"].get(rule),
    }


def get_subset_scores(report: AttributeReport, rule: str) -> dict[str, Scores]:
    """Return the scores under ``rule`` on all images, and on unseen people if a proper subset."""
    subset_scores = {f"All {report.split} pictures": report.all[rule]}
    if report.unseen and report.unseen[rule].pictures < report.all[rule].pictures:
        subset_scores["Unseen people"] = report.unseen[rule]
    return subset_scores


def format_overall_table(rows: Mapping[str, Scores], heading: str = "") -> str:
    columns = {
        "mA": "mean_accuracy",
        "Acc": "accuracy",
        "Prec": "precision",
        "Rec": "recall",
        "F1": "f1",
        "AUC": "auc",
        "Plain acc": "plain_accuracy",
        "ECE": "ece",
        "Peak in zone": "peak_in_zone",
    }
    return format_markdown_table(
        [heading, "Pictures", *columns],
        (
            [
                name,
                f"{scores.pictures:,}",
                *(format_percent(getattr(scores, field)) for field in columns.values()),
            ]
            for name, scores in rows.items()
        ),
    )


def format_attribute_table(scores: Scores, config: AttributeConfig) -> str:
    rows = []
    for name, spec in config.specs.items():
        attribute_scores = scores.attributes[name]
        label = spec.label
        if is_untested(config, name, attribute_scores):
            label += " (untested)"
        elif attribute_scores.near_chance:
            label += " (near chance)"
        rows.append([name, label, *_format_cells(attribute_scores)])
    return format_markdown_table(["Attribute", "Label", "Positives", *_COLUMNS], rows)


def get_gender_scores_by_source(
    config: AttributeConfig, report: AttributeReport
) -> dict[str, AttributeScores]:
    """Return the gender scores in ``report`` by source. Empty unless it is a face model's."""
    if not (config.face_frame and (gender := config.gender_attribute)):
        return {}
    return {source: scores.attributes[gender] for source, scores in report.by_source.items()}


def _format_extra_tables(config: AttributeConfig, report: AttributeReport) -> str:
    gender_scores = get_gender_scores_by_source(config, report)
    rows = (
        [f"{name} (untested)" if scores.has_too_few_positives else name, *_format_cells(scores)]
        for name, scores in report.visibility.items()
    )
    tables = {
        "Women and men": gender_scores and format_gender_table(gender_scores),
        "By group": format_group_tables(report.by_group),
        "By source": not gender_scores
        and report.by_source
        and format_overall_table(report.by_source),
        "What is in view": report.visibility
        and format_markdown_table(["Output", "Positives", *_COLUMNS], rows),
    }
    return "".join(f"\n\n### {title}\n\n{table}" for title, table in tables.items() if table)


def _format_cells(scores: AttributeScores) -> list[str]:
    return [
        f"{scores.positives:,}",
        *(format_percent(getattr(scores, field)) for field in _COLUMNS.values()),
    ]
