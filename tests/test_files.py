import ntpath
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from softbio.files import list_files, to_relative_path, write_atomically


def test_list_files_follows_symlinks_and_skips_cycles(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (root := tmp_path / "photos").mkdir()
    for name in ("photos/a.jpg", "photos/.hidden.jpg", "elsewhere/b.jpg"):
        (tmp_path / name).touch()
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(root)
    assert list_files(root) == [root / "a.jpg", root / "linked" / "b.jpg"]


def test_failed_atomic_write_keeps_existing_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_list_files_lookup_count_is_linear_in_depth(tmp_path, monkeypatch):
    depth = 100
    (leaf := tmp_path.joinpath(*"d" * depth)).mkdir(parents=True)
    (leaf / "a.jpg").touch()
    monkeypatch.setattr(os, "lstat", lstat := Mock(wraps=os.lstat))
    assert list_files(tmp_path) == [leaf / "a.jpg"]
    assert 0 < lstat.call_count < 2 * depth + len(tmp_path.parts) ** 2


def test_relative_path_is_absolute_across_drives(tmp_path, monkeypatch):
    assert to_relative_path(tmp_path / "a.jpg", tmp_path / "labels") == Path("../a.jpg")
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/a.jpg", "D:/labels"))
    assert to_relative_path(tmp_path / "a.jpg", tmp_path / "labels") == tmp_path / "a.jpg"
