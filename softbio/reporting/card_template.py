"""The text and tables that all model cards share."""

from collections.abc import Mapping

from softbio.evaluation.uncertainty import compute_wilson_interval
from softbio.models.catalog import SHIPPED_MODELS
from softbio.models.config import Config, ModelConfig
from softbio.models.report import AttributeScores, GroupScores
from softbio.models.siglip import SIGLIP
from softbio.reporting.markdown import format_markdown_table, format_percent

PERCEIVED_NOTE = """\
Labels, gender and age included, record what the data set's labellers perceived, and are not facts
about anyone. Expect lower accuracy and worse calibration on other cameras and populations."""
MODEL_LABELLED_NOTE = """\
Part of what it learned from is **model-labelled**: another network's soft labels, which carry that
network's mistakes and biases. Calibration and scores use only labels that people made."""
_IMAGENET_NOTE = """
Its backbone was pretrained first, and timm's usual weights come from ImageNet, which has terms of
its own: non-commercial research and education."""
_SIGLIP_NOTE = """
These weights are only its heads. Its frozen encoder is Google's SigLIP 2, under Apache 2.0, which
downloads on first use (1.5 GB)."""


def render_card_template(
    name: str,
    config: Config,
    summary: str,
    usage: str,
    limits: str,
    facts: dict[str, str],
    results: str,
) -> str:
    """Fill the Markdown template that all model cards use. ``facts`` extends its training table."""
    data, preprocessing = config.data, config.preprocessing
    rows = {
        "Input": f"{preprocessing.height} x {preprocessing.width}, {preprocessing.fit}",
        **facts,
        "Seed": config.seed,
    }
    licence = " See the [licence](../LICENSE.md)." if name in SHIPPED_MODELS else ""
    is_pretrained = config.recipe.get("pretrained") or any(
        parent.pretrained for parent in config.parents
    )
    pretrained = _IMAGENET_NOTE if is_pretrained else ""
    if config.architecture.backbone == SIGLIP:
        pretrained = _SIGLIP_NOTE
    parents = _describe_parents(config)
    table = "\n".join(f"| {key} | {value} |" for key, value in rows.items())
    return f"""\
---
library_name: softbio
pipeline_tag: {config.pipeline_tag}
license: other
license_name: training-data-terms
---

# {name}

{summary}

```python
import softbio

result = softbio.load("{name}").predict("crop.jpg")
{usage}
```

## Use and limits

For research, teaching and audits of attribute recognition. It is not for identifying, tracking or
making decisions about people.

It learned from {data.title}. Credit for the data and its labels: {data.credit}.
The data's terms apply to these weights: **{data.terms}**.{licence}{pretrained}{parents}

{limits}

## Training

| | |
|---|---|
| Backbone | `{config.architecture.backbone}` |
{table}

`config.json` holds the whole recipe.

## Results

{results}
"""


def _describe_parents(config: Config) -> str:
    if not config.parents:
        return ""
    items = "\n".join(
        f"- `{parent.name}`, which learned from {parent.data.name}: **{parent.data.terms}**. "
        f"Credit: {parent.data.credit}."
        + (f" Part of that is **model-labelled**, by `{parent.teacher}`." if parent.teacher else "")
        for parent in config.parents
    )
    return f"\n\nIts weights derive from these models, whose terms apply too:\n\n{items}"


def format_gender_table(rows: Mapping[str, AttributeScores]) -> str:
    """Tabulate accuracy on women and on men. ``rows`` holds scores of the "male" attribute."""
    return format_markdown_table(
        ["", "Women right", "Men right", "AUC", "ECE"],
        (
            [
                name,
                *map(format_percent, (scores.specificity, scores.recall, scores.auc, scores.ece)),
            ]
            for name, scores in rows.items()
        ),
    )


def format_group_tables(by_group: Mapping[str, Mapping[str, GroupScores]]) -> str:
    """Tabulate each group column of a report's ``by_group``."""
    tables = []
    for title, groups in by_group.items():
        columns = {"Gender right": "gender_accuracy"}
        if any(scores.band_accuracy is not None for scores in groups.values()):
            columns["Age in the right band"] = "band_accuracy"
        rows = (
            [
                name,
                f"{scores.faces:,}",
                *(format_rate(getattr(scores, key), scores.faces) for key in columns.values()),
            ]
            for name, scores in groups.items()
        )
        tables.append(format_markdown_table([title, "Faces", *columns], rows))
    return "\n\n".join(tables)


def format_rate(fraction: float, count: int) -> str:
    """Format ``fraction`` of ``count`` trials in percent, with its 95% Wilson interval."""
    return "{} ({} to {})".format(*map(format_percent, compute_wilson_interval(fraction, count)))


def describe_calibration(config: ModelConfig) -> dict[str, str]:
    calibration = config.calibration
    is_scaled = any(slope != 1 for slope in calibration.slope)
    return {
        "Probabilities": "Platt scaling per attribute" if is_scaled else "the network's own",
        "Default thresholds": f"`{calibration.rule}`",
        "Calibrated on": f"{calibration.pictures:,} {calibration.fitted_on} pictures"
        if calibration.fitted_on
        else "nothing yet",
    }
