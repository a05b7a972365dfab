"""The export and deploy commands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from softbio.cli.options import (
    AsJson,
    ModelSource,
    Overwrite,
    Thresholds,
    check_output_path,
    require_extra,
)
from softbio.cli.serving import Examples, Pair, Tabs
from softbio.errors import SoftbioError
from softbio.progress import log_message


def export(
    model: ModelSource,
    output_path: Annotated[
        Path | None, Option("--out", "-o", help="Default: MODEL.onnx, here.")
    ] = None,
    thresholds: Thresholds = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a model as ONNX, with its calibration, and report its size and speed."""
    with require_extra("export", ", on Python 3.14"):
        import onnxscript  # noqa: F401 - Fail early: torch imports it only during export.

        from softbio.export.costs import measure_costs
        from softbio.export.onnx_graph import to_onnx
        from softbio.files import to_safe_filename, write_atomically
        from softbio.inference.loading import load

    loaded_model = load(model, thresholds=thresholds).require_attributes()
    output_path = output_path or Path(f"{to_safe_filename(loaded_model.name)}.onnx")
    check_output_path(output_path, overwrite)
    log_message(f"Exporting {loaded_model.name}.")
    costs = measure_costs(loaded_model, graph := to_onnx(loaded_model))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(graph)
    if as_json:
        print(json.dumps({"model": loaded_model.name, "file": str(output_path), **asdict(costs)}))
        return
    print(
        f"Wrote {output_path}: {costs.parameters / 1e6:.1f} million parameters, "
        f"{costs.gflops:.2f} GFLOPs.\n"
        f"Frames a second here: {costs.onnx_fps:.0f} in ONNX Runtime, {costs.predict_fps:.0f} in "
        f"PyTorch. Their probabilities differ by {costs.largest_difference:.0e} at most."
    )


def deploy(
    space: Annotated[str, Argument(help="The Space, as USER/SPACE.")],
    model: Annotated[
        list[str] | None, Option("--model", "-m", help="A model of your own to include.")
    ] = None,
    examples: Examples = None,
    pair: Pair = "",
    tabs: Tabs = "",
    public: Annotated[bool, Option("--public", help="Let everyone see it.")] = False,
    protected: Annotated[
        bool, Option("--protected", help="Let everyone use its app, but not see its files.")
    ] = False,
    zerogpu: Annotated[bool, Option("--zerogpu", help="Run it on ZeroGPU hardware.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Update a Space that exists.")] = False,
    dry_run: Annotated[
        Path | None, Option(metavar="DIR", help="Only write the Space's files, to this directory.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Put the app on a private Hugging Face Space.

    Set SOFTBIO_PASSWORD to require a password, which is stored as a Space secret.
    """
    from softbio.export import page_options
    from softbio.export import space as spaces

    spaces.check_space_name(space)
    if public and protected:
        raise SoftbioError("--public and --protected are mutually exclusive. Pass one.")
    visibility: spaces.Visibility = "public" if public else "protected" if protected else "private"
    options = spaces.SpaceOptions(
        model or (),
        zerogpu,
        page_options.list_examples(examples),
        pair,
        tabs,
        page_options.read_password(),
    )
    if dry_run:
        spaces.assemble_space(dry_run, options)
        fields, text = {"folder": str(dry_run)}, f"Wrote {dry_run}. Nothing was uploaded."
        has_password = bool(options.password)
    else:
        url, has_password = spaces.deploy_space(space, options, visibility, overwrite)
        fields, text = {"url": url}, f"Deployed, {visibility}: {url}"
    if not zerogpu:
        log_message(spaces.PLAN_NOTICE)
    if as_json:
        access = {"visibility": visibility, "password": has_password}
        print(json.dumps({"space": space, **fields, **access, "examples": list(options.examples)}))
        return
    print(text, spaces.describe_access(visibility, has_password), sep="\n")
    if options.examples:
        print("It publishes these examples, without EXIF data:")
        print("\n".join(f"  {path.name}" for path in options.examples.values()))
    else:
        print("It publishes only the shipped examples.")
