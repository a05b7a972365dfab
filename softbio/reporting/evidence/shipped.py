"""The shipped models' configs and reports."""

from collections.abc import Mapping
from typing import Any

from softbio.models.catalog import SHIPPED_MODELS, Family
from softbio.models.model_io import read_config, read_report
from softbio.resources import get_bundled_path

#: By model: its config and its report.
type Reports = Mapping[str, tuple[Any, Any]]


def read_reports() -> Reports:
    directories = (get_bundled_path("weights") / name for name in SHIPPED_MODELS)
    configs = {directory: read_config(directory) for directory in directories if directory.exists()}
    return {
        directory.name: (config, read_report(directory, config))
        for directory, config in configs.items()
    }


def get_family_reports(reports: Reports, family: Family) -> dict[str, Any]:
    """Return the reports of the models in ``family``, by name."""
    return {name: reports[name][1] for name in family.models if name in reports}
