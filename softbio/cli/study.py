"""The study commands."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from softbio.cli.options import (
    AllowMissing,
    AsJson,
    Data,
    Ignore,
    Models,
    Overrides,
    Overwrite,
    RecipeSource,
    check_output_path,
    require_extra,
)
from softbio.cli.training import read_recipe_and_dataset
from softbio.errors import ModelError
from softbio.progress import log_message

if TYPE_CHECKING:
    from softbio.data.dataset import Dataset
    from softbio.inference.model import Model
    from softbio.settings import Settings

study = Typer(
    description="Test the papers' claims. Repeat a command to resume it.", no_args_is_help=True
)

OutputDirectory = Annotated[Path, Option("--out", help="The directory for the study's JSON file.")]
WorkDirectory = Annotated[Path, Option(help="The directory for the study's training runs.")]
DataRoot = Annotated[
    Path, Option("--data", help="A dataset, or a directory of them named peta, celeba and utkface.")
]
Control = Annotated[
    str | None, Option(help="The shallowest model, trained with another seed, to compare with.")
]
Cases = Annotated[int, Option(min=5, help="The maximum number of heatmaps per attribute.")]
_OUTPUT_DIRECTORY = Path("evidence")
_WORK_DIRECTORY = Path("studies")


@study.command()
def depth(
    data: DataRoot,
    model: Models = None,
    cases: Cases = 40,
    control: Control = None,
    seeds: Annotated[int, Option(min=3, help="Small runs to estimate seed variance.")] = 5,
    overrides: Overrides = None,
    output_directory: OutputDirectory = _OUTPUT_DIRECTORY,
    work: WorkDirectory = _WORK_DIRECTORY,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Compare the PETA networks: accuracy, use of context, and heatmap faithfulness."""
    with require_extra("train"):
        from softbio.inference.loading import load_models
        from softbio.models.catalog import PETA
        from softbio.reporting.evidence import depth as depth_report
        from softbio.reporting.evidence.heatmaps import build_heatmaps_conclusion
        from softbio.studies.depth import run_depth_study

    check_output_path(path := output_directory / "depth.json", overwrite)
    models = load_models(model or PETA.models)
    signatures = {(loaded.config.task, *loaded.heatmap_names) for loaded in models}
    if len(models) < 2 or len(signatures) > 1:
        raise ModelError("Give two or more models with the same attributes, shallowest first.")
    (dataset,) = _read_datasets(data, [PETA.recipe])
    record = run_depth_study(
        models, dataset, work, cases, seeds, overrides or (), _load_control(control)
    )
    families = {depth_report.get_family_name(record.shipped): record.shipped}
    sections = (
        depth_report.build_depth_conclusion(families, record.seeds),
        build_heatmaps_conclusion(families),
    )
    _save_record(
        record, path, "\n\n".join(section.markdown for section in sections if section), as_json
    )


@study.command()
def replicate(
    data: DataRoot,
    backbone: Annotated[
        list[str] | None,
        Option(help="A timm model. Repeat it, shallowest first. Default: ResNet18, 34 and 50."),
    ] = None,
    split: Annotated[
        Literal["test", "validation"],
        Option(help="Where to score. Choose settings on validation, which trains on train alone."),
    ] = "test",
    cases: Cases = 40,
    control: Control = None,
    overrides: Overrides = None,
    output_directory: OutputDirectory = _OUTPUT_DIRECTORY,
    work: WorkDirectory = _WORK_DIRECTORY,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Train plain ResNets on PETA under the depth paper's protocol, and compare with its rows."""
    with require_extra("train"):
        from softbio.models.catalog import PETA
        from softbio.reporting.evidence.replication import REPLICATED, build_replication_section
        from softbio.studies.replication import BACKBONES, read_benchmark, run_replication_study

    name = "replication.json" if split == "test" else "replication-validation.json"
    check_output_path(path := output_directory / name, overwrite)
    directory = data / PETA.recipe if (data / PETA.recipe).is_dir() else data
    record = run_replication_study(
        read_benchmark(directory, split),
        split,
        backbone or BACKBONES,
        work,
        cases,
        overrides or (),
        _load_control(control),
    )
    _save_record(
        record, path, build_replication_section({REPLICATED: record}, {}).markdown, as_json
    )


@study.command()
def distance(
    data: Annotated[
        Path, Option("--data", help="A directory that contains ccp, or the models' own dataset.")
    ],
    model: Models = None,
    output_directory: OutputDirectory = _OUTPUT_DIRECTORY,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Compare a shallow and a deep body model at simulated distances. Default: the people pair."""
    with require_extra("train"):
        from softbio.inference.loading import load_models
        from softbio.models.catalog import PEOPLE
        from softbio.reporting.evidence.depth_distance import build_depth_distance_conclusion
        from softbio.studies.depth_distance import read_test_images, run_distance_study

    check_output_path(path := output_directory / "distance.json", overwrite)
    models = load_models(model or PEOPLE.compared_models)
    signatures = {(loaded.config.subject, *loaded.config.attributes) for loaded in models}
    if len(models) != 2 or len(signatures) > 1 or models[0].config.subject != "body":
        raise ModelError(
            f"--model is {', '.join(loaded.name for loaded in models)}, expected two body models "
            "with the same attributes, the shallower first."
        )
    record = run_distance_study(models, read_test_images(data, models[0]))
    _save_record(record, path, build_depth_distance_conclusion(record).markdown, as_json)


@study.command()
def ablation(
    data: DataRoot,
    overrides: Overrides = None,
    output_directory: OutputDirectory = _OUTPUT_DIRECTORY,
    work: WorkDirectory = _WORK_DIRECTORY,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Train each paper's variants on one small budget: on PETA, on UTKFace, or on both."""
    with require_extra("train"):
        from softbio.reporting.evidence.ablation_and_folds import build_ablation_section
        from softbio.studies.ablation import PLANS, run_ablation_study

    datasets = {
        output_directory / f"ablation-{dataset.kind}.json": dataset
        for dataset in _read_datasets(data, PLANS)
    }
    for path in datasets:
        check_output_path(path, overwrite)
    for path, dataset in datasets.items():
        record = run_ablation_study(dataset, work, overrides or ())
        _save_record(record, path, build_ablation_section(record).markdown, as_json)


@study.command()
def folds(
    data: Data,
    recipe: RecipeSource = None,
    fold_count: Annotated[int, Option("--folds", min=2, max=20, help="The number of folds.")] = 5,
    faces: Annotated[
        int | None, Option(min=50, help="The size of a random subset of faces to use.")
    ] = None,
    overrides: Overrides = None,
    output_directory: OutputDirectory = _OUTPUT_DIRECTORY,
    work: WorkDirectory = _WORK_DIRECTORY,
    overwrite: Overwrite = False,
    allow_missing: AllowMissing = False,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Cross-validate an age recipe: means, 95% intervals, and a paired test of near against far."""
    with require_extra("train"):
        from softbio.reporting.evidence.ablation_and_folds import build_folds_section
        from softbio.studies.folds import run_folds_study

    check_output_path(path := output_directory / "folds.json", overwrite)
    training_recipe, dataset = read_recipe_and_dataset(
        recipe, overrides or [], data, allow_missing, ignore
    )
    source = Path(recipe).name if recipe else dataset.kind
    record = run_folds_study(
        training_recipe, source, overrides or (), dataset, work, fold_count, faces
    )
    _save_record(record, path, build_folds_section(record).markdown, as_json)


@study.command()
def curves(
    data: DataRoot,
    output_directory: OutputDirectory = _OUTPUT_DIRECTORY,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Measure the shipped models' reliability, thresholds, range and errors per group."""
    with require_extra("train"):
        from softbio.data import read_for_model
        from softbio.inference.loading import load_models
        from softbio.models.catalog import FAMILIES, PEOPLE
        from softbio.reporting.evidence.records import Curves
        from softbio.studies.curves import add_curves

    check_output_path(path := output_directory / "curves.json", overwrite)
    record = Curves(attribute_models={}, age_models={})
    if (data / "ccp").is_dir():
        for model in load_models(PEOPLE.compared_models):
            add_curves(record, model, read_for_model(data, model.config))
    for dataset in _read_datasets(data, [family.recipe for family in FAMILIES]):
        for model in load_models(
            [name for family in FAMILIES if family.recipe == dataset.kind for name in family.models]
        ):
            add_curves(record, model, dataset)
    if not (names := [*record.attribute_models, *record.age_models]):
        raise ModelError(f"No shipped model learned from {data}. Give PETA, CelebA or UTKFace.")
    _save_record(record, path, f"Measured {', '.join(names)}.", as_json)


@study.command()
def report(
    evidence: Annotated[
        Path | None, Option(help="A directory of studies' JSON files. Default: the shipped one.")
    ] = None,
) -> None:
    """Print every study's findings as Markdown. docs/results.md is this command's output."""
    from softbio.reporting.evidence.findings import Evidence

    print(Evidence.from_directory(evidence).markdown)


def _read_datasets(root: Path, kinds: Iterable[str]) -> "list[Dataset]":
    from softbio.data import read_dataset

    return list(
        map(read_dataset, [root / kind for kind in kinds if (root / kind).is_dir()] or [root])
    )


def _load_control(source: str | None) -> "Model | None":
    from softbio.inference.loading import load_models

    return load_models(source)[0] if source else None


def _save_record(record: "Settings", path: Path, summary: str, as_json: bool) -> None:
    from softbio.files import write_atomically

    with write_atomically(path) as temporary_path:
        temporary_path.write_text(f"{record.model_dump_json()}\n", "utf-8")
    log_message(f"Wrote {path}.")
    print(record.model_dump_json() if as_json else summary)
