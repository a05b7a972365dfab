"""The process-wide model cache."""

import shutil

import pytest
from helpers import ROOT

from softbio.errors import BackboneError
from softbio.inference import loading
from softbio.models.model_io import read_config, serialize_config
from softbio.models.siglip import SIGLIP, SiglipArchitecture


def test_siglip_downloads_without_the_shared_lock(tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "tests/formats/4", tmp_path / "model")
    overrides = {"architecture": SiglipArchitecture(backbone=SIGLIP)}
    config = read_config(directory).model_copy(update=overrides)
    (directory / "config.json").write_bytes(serialize_config(config))

    def fail_download():
        raise BackboneError(f"locked={loading._load_lock.locked()}")

    monkeypatch.setattr(loading, "download_encoder", fail_download)
    with pytest.raises(BackboneError, match="locked=False"):
        loading.load_cached("model", directory)
