"""The ``softbio`` command. Commands import what they need when they run, so help is instant."""

import sys
import warnings
from collections.abc import Callable
from io import TextIOWrapper
from typing import Annotated

import typer

from softbio import __version__
from softbio.cli import (
    crop,
    evaluate,
    explain,
    export,
    importing,
    label,
    predict,
    serving,
    study,
    training,
)
from softbio.errors import SoftbioError

app = typer.Typer(
    description="What networks predict about the people in a photo, and where they looked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Use models": [serving.app, serving.models, predict.predict, explain.explain],
    "Make and measure models": [
        crop.crop,
        label.label,
        training.train,
        training.calibrate,
        evaluate.evaluate,
    ],
    "Export": [export.export, export.deploy],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.command("import", rich_help_panel="Make and measure models")(importing.import_model)
app.add_typer(study.study, name="study", rich_help_panel="Make and measure models")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"softbio {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declare the options that precede a command."""


def main() -> None:
    # Pillow warns from 89 megapixels, and ``read_image`` has its own limit and error message.
    warnings.filterwarnings("ignore", "Image size", module="PIL")
    if isinstance(sys.stdout, TextIOWrapper):  # Its encoding may not cover a file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="softbio")
    except SoftbioError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
