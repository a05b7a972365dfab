"""The work directory and checkpoint of an unfinished run."""

import io
import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from softbio.data.dataset import Dataset
from softbio.errors import RecipeError
from softbio.files import write_atomically
from softbio.models.config import ParentModel


def get_work_directory(output_directory: Path) -> Path:
    output_directory = output_directory.resolve()
    return output_directory.with_name(f"{output_directory.name}.training")


def hash_inputs(parents: Sequence[ParentModel], dataset: Dataset) -> dict[str, Any]:
    """Return the hashes of ``dataset`` and ``parents``, a run's inputs besides its recipe."""
    return {
        "data": dataset.compute_fingerprint(),
        "parent weights": [parent.weights_sha256 for parent in parents],
    }


def register_run(work_directory: Path, identity: dict[str, Any]) -> None:
    """Store ``identity`` in ``work_directory``.

    Raise ``RecipeError`` if the directory has a checkpoint with a different identity.
    """
    record_path = work_directory / "run.json"
    if record_path.exists():
        stored_identity = json.loads(record_path.read_text("utf-8"))
        changed_keys = [key for key in identity if stored_identity.get(key) != identity[key]]
        if changed_keys and Checkpoint(work_directory).path.exists():
            raise RecipeError(
                f"{work_directory} contains an unfinished run with different "
                f"{', '.join(changed_keys)}. Repeat its command to resume it, choose another "
                "--out, or pass --restart to discard it."
            )
    with write_atomically(record_path) as temporary_path:
        temporary_path.write_text(json.dumps(identity, indent=1), "utf-8")


class Checkpoint:
    """The last saved state of a run."""

    def __init__(self, work_directory: Path) -> None:
        self.path = work_directory / "checkpoint.pt"

    def save(self, state: dict[str, Any]) -> None:
        # torch's own file writer reports a full disk as a RuntimeError without an errno.
        torch.save(state, buffer := io.BytesIO())
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise RecipeError(
                f"Checkpoint {self.path} is corrupt. Pass --restart to discard it."
            ) from error
        return state
