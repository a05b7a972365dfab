"""Present a report of any task: as a model card, a summary line, tables or JSON."""

from typing import Any, Protocol

from softbio.models.config import Config
from softbio.models.report import AnyReport
from softbio.reporting import ages, attributes, masks
from softbio.tasks import TaskName


class Presenter[TaskConfig, TaskReport](Protocol):
    """A module that formats one task's reports."""

    def render_card(self, name: str, config: TaskConfig, report: TaskReport) -> str: ...
    def summarise_report(
        self, config: TaskConfig, report: TaskReport
    ) -> tuple[dict[str, Any], str]: ...
    def format_report(self, config: TaskConfig, report: TaskReport, detailed: bool) -> str: ...
    def get_json_fields(self, config: TaskConfig, report: TaskReport) -> dict[str, Any]: ...


PRESENTERS: dict[TaskName, Presenter[Any, Any]] = {
    "attributes": attributes,
    "age": ages,
    "segmentation": masks,
}


def render_model_card(name: str, config: Config, report: AnyReport) -> str:
    """Return the README of a model directory, using the presenter for ``config.task``."""
    return PRESENTERS[config.task].render_card(name, config, report)
