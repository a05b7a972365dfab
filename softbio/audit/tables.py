"""Format an audit's metrics as table rows, console text, JSON, CSV and LaTeX."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from softbio.audit.statistics import ERROR_RATES, METRICS
from softbio.files import write_atomically
from softbio.reporting.batch_output import escape_formula
from softbio.reporting.markdown import format_markdown_table, format_percent

if TYPE_CHECKING:
    from softbio.audit.results import Audit

type Table = tuple[list[str], list[list[str]]]

_SLICE_KEYS = ("model", "attribute", "by", "slice")
_IMAGE_COUNTS = ("pictures", "positives")
# By the name of the table in ``Audit``, the columns that are displayed.
_COLUMNS = {
    "overall": ("model", "mean_accuracy", "accuracy", "precision", "recall", "f1"),
    "differences": (*_SLICE_KEYS, "pictures", "metric", "difference", "verdict"),
    "attributes": ("model", "attribute", *_IMAGE_COUNTS, *METRICS),
    "ages": ("model", "by", "slice", "pictures", "mae", "bias", "coverage", "verdict"),
    "slices": (*_SLICE_KEYS, *_IMAGE_COUNTS, "balanced_accuracy", *ERROR_RATES, "verdict"),
    "gaps": ("model", "attribute", "by", "rate", "highest", "lowest", "gap"),
}
# The headings that are not the capitalised column name.
_HEADINGS = {
    "mean_accuracy": "mA",
    "auc": "AUC",
    "ece": "Calibration error",
    "missed_rate": "Missed",
    "false_alarm_rate": "False alarms",
    "mae": "Mean error",
    "highest": "Highest in",
    "lowest": "Lowest in",
    "verdict": "",
}


def format_heading(column: str) -> str:
    return _HEADINGS.get(column, column.replace("_", " ").capitalize())


def format_interval(value: float, low: float, high: float) -> str:
    """Format the fraction ``value`` and its bounds ``low`` and ``high`` as percentages.

    >>> format_interval(0.5, 0.251, 0.749)
    '50.0 (25 to 75)'
    """
    if math.isnan(value):
        return "-"
    return f"{format_percent(value)} ({100 * low:.0f} to {100 * high:.0f})"


def format_table(name: str, table: pd.DataFrame) -> Table:
    """Return the header and cells of ``table``, which has rows of ``Audit``'s table ``name``."""
    columns = _COLUMNS[name]
    rows = [[_format_cell(row, column) for column in columns] for row in table.to_dict("records")]
    return list(map(format_heading, columns)), rows


def select_main_differences(audit: "Audit") -> pd.DataFrame:
    """Return the overall differences, and those of the slices that have a verdict."""
    return audit.differences.query("by == '' or verdict != ''")


def iter_tables(audit: "Audit") -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yield the title, header and rows of each table. Slices are the requested and worse ones."""
    average = "attributes" if audit.labels.dataset.source.is_custom else "pictures, except mA"
    listed = ["", "age band", *audit.column_slices]
    ages, slices = (
        table[table.by.isin(listed) | (table.verdict == "worse")]
        for table in (audit.ages, audit.slices)
    )
    baseline = audit.scores[0].model.name
    for title, name, table in (
        (f"Differences from {baseline}, in points", "differences", select_main_differences(audit)),
        (f"Overall, in percent, averaged over {average}", "overall", audit.overall),
        ("Age, in years, with the coverage of its interval in percent", "ages", ages),
        ("Attributes, in percent", "attributes", audit.attributes),
        ("Widest gaps between groups, in points", "gaps", audit.gaps),
        ("Slices, in percent", "slices", slices),
    ):
        if len(table):
            yield title, *format_table(name, table)


def format_summary(audit: "Audit") -> str:
    """Format the findings and tables of ``audit`` for the terminal."""
    blocks = [audit.summary]
    for scores in filter(lambda scores: scores.attributes, audit.scores):
        overall = audit.score_overall(scores)
        blocks.append(
            f"{scores.model.name}, thresholds {scores.model.rule}: "
            f"mA {format_percent(overall.mean_accuracy)}, "
            f"F1 {format_percent(overall.f1)}, ECE {format_percent(overall.ece)}"
        )
    for title, header, rows in iter_tables(audit):
        blocks += [title, format_markdown_table(header, rows)]
    return "\n\n".join([*blocks, "Brackets hold 95% intervals."])


def to_json_fields(audit: "Audit", split: str) -> dict[str, Any]:
    """Return the first model's scores in the model report format, and all models' audit tables."""
    first = audit.scores[0]
    return {
        "data": audit.labels.dataset.source.title,
        "split": split,
        "thresholds": first.model.rule,
        "summary": audit.summary,
        "all": audit.score_overall(first).model_dump() if first.attributes else None,
        **{name: json.loads(getattr(audit, name).to_json(orient="records")) for name in _COLUMNS},
        "unmatched": audit.unmatched,
        "notes": audit.notes,
    }


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write ``table`` with its text escaped, so that a spreadsheet evaluates none of it."""
    table = table.rename(columns=escape_formula)
    text_columns = {
        name: table[name].map(escape_formula)
        for name in table.select_dtypes(exclude=["number", "bool"])
    }
    with write_atomically(path) as temporary_path:
        table.assign(**text_columns).to_csv(temporary_path, index=False)


def list_table_paths(directory: Path) -> list[Path]:
    return [directory / f"{name}.{suffix}" for name in _COLUMNS for suffix in ("csv", "tex")]


def write_tables(audit: "Audit", directory: Path) -> None:
    """Write each non-empty table as CSV at full precision, and as formatted booktabs LaTeX."""
    for name in _COLUMNS:
        if len(table := getattr(audit, name)):
            write_csv(table, directory / f"{name}.csv")
            header, rows = format_table(name, table)
            # Braces keep a row's leading "[" or "*" from being read as an option of the line break.
            styler = pd.DataFrame(rows, columns=header).style.hide()
            latex = styler.format("{{{}}}", escape="latex").to_latex(hrules=True)
            with write_atomically(directory / f"{name}.tex") as temporary_path:
                temporary_path.write_text(latex, "utf-8")


def _format_cell(row: Mapping[str, Any], column: str) -> str:
    if column in _IMAGE_COUNTS:
        return f"{row[column]:,}"
    if column in ("metric", "rate"):  # A gap's metric is headed "Rate".
        return "Mean error, years" if row["metric"] == "mae" else format_heading(row["metric"])
    if column == "difference":
        scale = 1 if row["metric"] == "mae" else 100
        return _format_decimals(*(scale * row[key] for key in (column, "low", "high")))
    if f"{column}_low" in row:
        interval = row[column], row[f"{column}_low"], row[f"{column}_high"]
        return (_format_decimals if column in ("mae", "bias") else format_interval)(*interval)
    if isinstance(value := row[column], str):
        return value
    return "-" if pd.isna(value) else format_percent(value)


def _format_decimals(value: float, low: float, high: float) -> str:
    return f"{value:.1f}" if math.isnan(low) else f"{value:.1f} ({low:.1f} to {high:.1f})"
