"""Load the study records and the shipped models' reports, and derive their conclusions."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from softbio.errors import DataError
from softbio.reporting.evidence import depth, distance, groups, heatmaps, records, trust
from softbio.reporting.evidence.depth_distance import DepthDistance, build_depth_distance_conclusion
from softbio.reporting.evidence.glossary import find_terms
from softbio.reporting.evidence.replication import (
    REPLICATED,
    REPLICATED_LONGER,
    build_papers_conclusion,
)
from softbio.reporting.evidence.section import Conclusion
from softbio.reporting.evidence.shipped import Reports, read_reports
from softbio.resources import get_bundled_path

_PAGE_HEADER = """\
# Results

`softbio study report` writes this page from `evidence/*.json` and the models' `metrics.json`, which
hold every further figure. [Methods](methods.md) gives the command behind each, and the model cards
in [`weights/`](../weights) add each threshold rule, attribute and group.
[Terms](#terms) are explained last."""


@dataclass(frozen=True)
class Evidence:
    """The shipped models' reports, and each study's record: None if it has not been run."""

    reports: Reports
    photos: records.PhotoScores | None
    depth: records.Depth | None
    replication: records.Replication | None
    #: The deepest network alone, with a larger training budget.
    long_replication: records.Replication | None
    curves: records.Curves | None
    folds: records.Folds | None
    ablations: list[records.Ablation]
    depth_distance: DepthDistance | None

    @classmethod
    def from_directory(cls, directory: Path | None = None) -> "Evidence":
        directory = directory or get_bundled_path("evidence")
        if not directory.is_dir():
            raise DataError(
                f"Evidence directory {directory} not found. Pass the output directory of a study."
            )
        ablations = (
            records.read_record(path, records.Ablation)
            for path in sorted(directory.glob("ablation-*.json"))
        )
        return cls(
            read_reports(),
            records.read_record(directory / "photos.json", records.PhotoScores),
            records.read_record(directory / "depth.json", records.Depth),
            records.read_record(directory / "replication.json", records.Replication),
            records.read_record(directory / "replication-long.json", records.Replication),
            records.read_record(directory / "curves.json", records.Curves),
            records.read_record(directory / "folds.json", records.Folds),
            list(filter(None, ablations)),
            records.read_record(directory / "distance.json", DepthDistance),
        )

    @property
    def families(self) -> dict[str, records.DepthGroup]:
        """Each set of networks that differ only in depth."""
        study_group = self.depth.shipped if self.depth else None
        candidates = {
            depth.PEOPLE: self.photos.depth if self.photos else None,
            **({depth.get_family_name(study_group): study_group} if study_group else {}),
            depth.PLAIN: self.replication.depth if self.replication else None,
        }
        return {name: group for name, group in candidates.items() if group}

    @property
    def replications(self) -> dict[str, records.Replication]:
        """The replication records by label. The first is compared with the paper's headline."""
        candidates = {REPLICATED_LONGER: self.long_replication, REPLICATED: self.replication}
        return {label: record for label, record in candidates.items() if record}

    @property
    def seeds(self) -> records.Seeds | None:
        return self.depth.seeds if self.depth else None

    @property
    def conclusions(self) -> dict[str, Conclusion]:
        """The conclusion of each topic that has data, in display order."""
        reports, families = self.reports, self.families
        candidates = {
            "trust": trust.build_trust_conclusion(reports, self.photos),
            "depth": depth.build_depth_conclusion(families, self.seeds),
            "heatmaps": heatmaps.build_heatmaps_conclusion(families),
            "distance": distance.build_distance_conclusion(reports, self.curves, self.folds),
            "depth-distance": (
                build_depth_distance_conclusion(self.depth_distance)
                if self.depth_distance
                else None
            ),
            "groups": groups.build_groups_conclusion(reports, self.curves),
            "papers": build_papers_conclusion(reports, self.replications, self.ablations),
        }
        return {key: conclusion for key, conclusion in candidates.items() if conclusion}

    @property
    def markdown(self) -> str:
        conclusions = self.conclusions.values()
        blocks = [f"**{conclusion.question}** {conclusion.sentence}" for conclusion in conclusions]
        blocks += [
            f"## {conclusion.question}\n\n{conclusion.details}" for conclusion in conclusions
        ]
        text = "\n\n".join(blocks)
        terms = "\n".join(
            f"- **{term}**: {definition}" for term, definition in find_terms(text).items()
        )
        wrapped = (
            block if "\n" in block else _wrap_paragraph(block) for block in text.split("\n\n")
        )
        return "\n\n".join([_PAGE_HEADER, *wrapped, "## Terms", terms])


def _wrap_paragraph(paragraph: str) -> str:
    return textwrap.fill(paragraph, 100, break_long_words=False, break_on_hyphens=False)
