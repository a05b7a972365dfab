"""Paths of the bundled resources and of the cache."""

import os
from pathlib import Path


def get_bundled_path(name: str) -> Path:
    """Return the path of ``name`` in the checkout's root, or of its copy in a wheel.

    pyproject.toml lists the files that a wheel bundles.
    """
    package = Path(__file__).parent
    return (package / "bundled" if (package / "bundled").is_dir() else package.parent) / name


def get_cache_directory() -> Path:
    """Return the cache directory for pseudo-labels and face landmarks, common to all runs."""
    return Path(os.environ.get("SOFTBIO_CACHE") or Path.home() / ".cache" / "softbio")
