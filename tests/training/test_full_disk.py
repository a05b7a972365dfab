"""A full disk ends training with an error message, and leaves no partial file."""

import errno
import os
from pathlib import Path

import pytest


@pytest.mark.parametrize("pattern", ["partial-*.npy", "partial-*-checkpoint.pt"])
def test_train_reports_full_disk(cli, toy_data, toy_recipe, tmp_path, monkeypatch, pattern):
    open_file = Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if mode == "wb" and path.match(pattern):
            path.touch()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_file(path, mode, *arguments, **options)

    (work_directory := tmp_path / "run.training").mkdir()
    (work_directory / "partial-1-checkpoint.pt").touch()
    monkeypatch.setattr(Path, "open", open_on_full_disk)
    arguments = ["--data", toy_data, "--recipe", toy_recipe, "--checkpoint-seconds", 0]
    assert "The disk is full" in cli("train", *arguments, "--out", tmp_path / "run").error
    assert not list(work_directory.glob("partial-*"))
