"""Assemble a Hugging Face Space, and upload it."""

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from huggingface_hub import HfApi, SpaceHardware
from huggingface_hub.utils import validate_repo_id
from PIL import Image

import softbio
from softbio.errors import SoftbioError, summarise_error
from softbio.export.page_options import PASSWORD_VARIABLE, parse_pair, parse_tab_names
from softbio.files import to_safe_filename
from softbio.imaging.read import read_image
from softbio.models.catalog import SHIPPED_MODELS, is_shipped, locate_model
from softbio.models.config import ModelConfig
from softbio.models.model_io import (
    CONFIG_FILE,
    MODEL_FILES,
    read_config,
    read_weights,
    serialize_config,
)
from softbio.resources import get_bundled_path

type Visibility = Literal["private", "protected", "public"]

PLAN_NOTICE = (
    "A Gradio Space on a CPU needs a paid plan: PRO, or Team or Enterprise for an organisation. "
    "A free account in good standing can host two on ZeroGPU: pass --zerogpu."
)

_CARD_PATH = Path(__file__).with_name("space_card.md")
_EXAMPLES_DIRECTORY = "class-examples"
# ZeroGPU runs only the versions of Python and torch that it lists.
_ZEROGPU_PYTHON = "3.12.12"
_ZEROGPU_PINS = {"torch": "2.8.0", "torchvision": "0.23.0"}
# Remote files from an earlier upload, which each upload replaces.
_DELETE_PATTERNS = [
    f"{name}/**"
    for name in ("softbio", "weights", "models", "assets", "evidence", _EXAMPLES_DIRECTORY)
]
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class SpaceOptions:
    #: Custom models to include. Only their ``MODEL_FILES`` are copied.
    models: Sequence[str] = ()
    #: Whether to pin Python, torch and torchvision to versions that ZeroGPU supports.
    zerogpu: bool = False
    #: Custom example paths by label.
    examples: Mapping[str, Path] = field(default_factory=dict)
    pair: str = ""
    tabs: str = ""
    #: It is stored as a Space secret, and in no file.
    password: str | None = field(default=None, repr=False)


def describe_access(visibility: Visibility, has_password: bool) -> str:
    """Return who can open the app and who can read the files of a Space."""
    members = "the Space's owner (or the members of its organisation)"
    app_users = f"Only {members}" if visibility == "private" else "Anyone"
    file_readers = "Anyone" if visibility == "public" else f"Only {members}"
    return (
        f"{app_users} can open the app, {'with the' if has_password else 'without a'} password.\n"
        f"{file_readers} can read its files on the Hub, including examples and models"
        f"{', without the password' if has_password else ''}."
    )


def check_space_name(space: str) -> None:
    try:
        validate_repo_id(space)
        is_valid = "/" in space
    except ValueError:
        is_valid = False
    if not is_valid:
        raise SoftbioError(f"Invalid Space name {space!r}. Use the format USER/SPACE.")


def assemble_space(directory: Path, options: SpaceOptions) -> None:
    """Write the files of a Space to ``directory``, which must be empty or absent."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SoftbioError(f"{directory} is not empty. Pass a new directory to --dry-run.")
    sources = {Path("weights", name): get_bundled_path("weights") / name for name in SHIPPED_MODELS}
    for name, source in map(locate_model, options.models):
        if not is_shipped(source):
            target = Path("models", to_safe_filename(name))
            if sources.setdefault(target, source).resolve() != source.resolve():
                raise SoftbioError(f"Two models are named {name}. Rename one model directory.")
    configs = {}
    for target, source in sources.items():
        read_weights(source, config := read_config(source))
        if isinstance(config, ModelConfig):
            configs[target.name] = config
    launch_arguments = {
        "examples": options.examples and _EXAMPLES_DIRECTORY,
        "pair": parse_pair(options.pair, configs),
        "tabs": options.tabs and parse_tab_names(options.tabs),
        "require_password": bool(options.password),
    }
    _write_examples(directory / _EXAMPLES_DIRECTORY, options.examples)
    ignore = shutil.ignore_patterns("__pycache__", "bundled", ".*")
    shutil.copytree(Path(softbio.__file__).parent, directory / "softbio", ignore=ignore)
    for tree in ("assets", "evidence"):
        shutil.copytree(get_bundled_path(tree), directory / tree, ignore=ignore)
    for target, source in sources.items():
        (directory / target).mkdir(parents=True)
        for file in MODEL_FILES:
            shutil.copyfile(source / file, directory / target / file)
        # A config in an older format may hold absolute paths, which read_config removes.
        (directory / target / CONFIG_FILE).write_bytes(serialize_config(read_config(source)))
    for file in ("LICENSE", "weights/LICENSE.md"):
        shutil.copyfile(get_bundled_path(file), directory / file)
    arguments = ", ".join(f"{key}={value!r}" for key, value in launch_arguments.items() if value)
    script = get_bundled_path("app.py").read_text("utf-8")
    (directory / "app.py").write_text(script.replace("launch()", f"launch({arguments})"), "utf-8")
    card = _CARD_PATH.read_text("utf-8")
    requirements = get_bundled_path("requirements.txt").read_text("utf-8")
    if options.zerogpu:
        card = re.sub(r"(?m)^python_version:.*", f'python_version: "{_ZEROGPU_PYTHON}"', card)
        for package, version in _ZEROGPU_PINS.items():
            requirements = re.sub(rf"(?m)^{package}>=.*", f"{package}=={version}", requirements)
    (directory / "README.md").write_text(card, "utf-8")
    (directory / "requirements.txt").write_text(requirements, "utf-8")


def _write_examples(directory: Path, examples: Mapping[str, Path]) -> None:
    """Encode the pixels of ``examples`` anew, which drops all metadata. Photos become JPEG."""
    for path in examples.values():
        read_image(path)  # Fail before any file is written.
    for label, path in examples.items():
        directory.mkdir(parents=True, exist_ok=True)
        suffix = ".png" if path.suffix.lower() == ".png" else ".jpg"
        Image.fromarray(read_image(path)).save(
            directory / f"{label}{suffix}", quality=_JPEG_QUALITY
        )


def deploy_space(
    space: str, options: SpaceOptions, visibility: Visibility, overwrite: bool
) -> tuple[str, bool]:
    """Create ``space``, or update it if ``overwrite`` is set.

    Return its URL and whether it has a password, which may be that of an earlier deployment.
    """
    with tempfile.TemporaryDirectory(prefix="softbio-space-") as directory:
        assemble_space(Path(directory), options)
        try:
            _upload_space(hub := HfApi(), space, Path(directory), visibility, options, overwrite)
            has_password = bool(options.password) or PASSWORD_VARIABLE in hub.get_space_secrets(
                space
            )
        except SoftbioError:
            raise
        except Exception as error:  # The Hub client's errors share no base class.
            raise SoftbioError(
                f"{space} could not be deployed ({summarise_error(error)}). Check the connection, "
                f"and run `hf auth login` with a token that has write access. {PLAN_NOTICE}"
            ) from error
    return f"https://huggingface.co/spaces/{space}", has_password


def _upload_space(
    hub: HfApi,
    space: str,
    directory: Path,
    visibility: Visibility,
    options: SpaceOptions,
    overwrite: bool,
) -> None:
    hardware = SpaceHardware.ZERO_A10G if options.zerogpu else None
    current_visibility = visibility
    if exists := hub.repo_exists(space, repo_type="space"):
        if not overwrite:
            raise SoftbioError(f"{space} exists. Choose another name, or pass --overwrite.")
        # A protected Space counts as private, although anyone can use its app.
        info = hub.space_info(space, expand=["private", "visibility"])
        current_visibility = getattr(info, "visibility", None) or (
            "private" if info.private else "public"
        )
        if current_visibility not in ("private", visibility):
            raise SoftbioError(
                f"{space} is {current_visibility}, so anyone can use its app. "
                f"Pass --{current_visibility} to keep that visibility, or change it on the Hub "
                "first."
            )
    else:
        hub.create_repo(
            space,
            repo_type="space",
            space_sdk="gradio",
            visibility=visibility,
            space_hardware=hardware,
        )
    if options.password:
        hub.add_space_secret(space, PASSWORD_VARIABLE, options.password)
    hub.upload_folder(
        repo_id=space,
        repo_type="space",
        folder_path=directory,
        delete_patterns=_DELETE_PATTERNS,
        commit_message=f"Deploy softbio {softbio.__version__}",
    )
    if exists and hardware:
        hub.request_space_hardware(space, hardware)
    if current_visibility != visibility:
        hub.update_repo_settings(space, repo_type="space", visibility=visibility)
