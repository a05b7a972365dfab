"""The app and models commands."""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from softbio.cli.options import AsJson, Models
from softbio.errors import ModelError
from softbio.progress import log_message
from softbio.reporting.markdown import format_markdown_table

Examples = Annotated[
    Path | None, Option(metavar="DIR", help="Offer this directory's images as the examples.")
]
Pair = Annotated[
    str, Option(metavar="MODEL,MODEL", help="The two models that the page opens with.")
]
Tabs = Annotated[str, Option(metavar="TAB,...", help="The tabs to show, in order. Default: all.")]

_DATA_COLUMN_WIDTH = 32


def app(
    model: Models = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1, outside a Space.")] = None,
    port: Annotated[int | None, Option(help="Default: the first free one from 7860.")] = None,
    open_browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
    evidence: Annotated[Path | None, Option(help="Show your own studies' JSON files.")] = None,
    examples: Examples = None,
    pair: Pair = "",
    tabs: Tabs = "",
) -> None:
    """Serve the page, with the shipped models, those in ./models and any --model.

    Set SOFTBIO_PASSWORD to require a password.
    """
    from softbio.ui.server import launch

    launch(model or [], host, port, open_browser, evidence, examples=examples, pair=pair, tabs=tabs)


def models(as_json: AsJson = False) -> None:
    """List the shipped models and your own, with their scores on unseen people."""
    from softbio.models.catalog import list_models
    from softbio.models.model_io import read_config, read_report, read_weights
    from softbio.reporting.card import PRESENTERS

    entries = []
    rows = []
    for name, directory in list_models().items():
        entry: dict[str, Any] = {"name": name, "folder": str(directory)}
        entries.append(entry)
        try:
            report = read_report(directory, config := read_config(directory))
            read_weights(directory, config)
        except ModelError as error:
            entry["error"] = str(error)
            log_message(f"Warning: {error}")
            continue
        metrics, headline = PRESENTERS[config.task].summarise_report(config, report)
        entry |= config.summary_fields | {"data": config.data.title, "task": config.task} | metrics
        data_name = textwrap.shorten(config.data.name, _DATA_COLUMN_WIDTH, placeholder=" ...")
        rows.append([name, *map(str, config.summary_fields.values()), data_name, headline])
    header = ["Model", "Subject", "Attributes", "Data", "Scores"]
    print(json.dumps(entries) if as_json else format_markdown_table(header, rows))
