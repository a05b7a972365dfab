"""Containers for evidence text and tables, and number formatting for them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from softbio.evaluation.uncertainty import Estimate
from softbio.models.catalog import FAMILIES
from softbio.reporting.evidence.metrics import FRACTION, Unit


@dataclass(frozen=True)
class Section:
    title: str
    #: Paragraphs of Markdown.
    text: list[str]
    #: Markdown tables by caption.
    tables: dict[str, str]

    @property
    def body(self) -> str:
        tables = (f"**{caption}**\n\n{table}" for caption, table in self.tables.items())
        return "\n\n".join([*self.text, *tables])

    @property
    def markdown(self) -> str:
        return f"## {self.title}\n\n{self.body}"


@dataclass(frozen=True)
class Conclusion:
    """A question, its one-sentence answer, and the supporting sections."""

    question: str
    #: Plain text, not Markdown, since it can contain user-supplied names.
    sentence: str
    sections: list[Section]

    @property
    def details(self) -> str:
        return "\n\n".join(f"### {section.title}\n\n{section.body}" for section in self.sections)

    @property
    def markdown(self) -> str:
        return f"## {self.question}\n\n{self.sentence}\n\n{self.details}"


def format_estimate(estimate: Estimate, sign: str = "", unit: Unit = FRACTION) -> str:
    value, low, high = (unit.format_value(number, sign) for _, number in estimate)
    return value if estimate.low == estimate.high != 0 else f"{value} ({low} to {high})"


def join_names(names: Sequence[str]) -> str:
    """Join ``names`` with commas and a final "and".

    >>> join_names(["a", "b", "c"])
    'a, b and c'
    """
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_range(values: Iterable[float], sign: str = "") -> str:
    """Format the minimum and maximum of the fractions ``values`` in percentage points.

    >>> format_range([0.012, -0.003], "+"), format_range([0.4])
    ('-0.3 to +1.2', '40.0')
    """
    ordered = [FRACTION.format_value(value, sign) for value in sorted(values)]
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))


def get_backbone_name(model: str) -> str:
    """Return the backbone's display name for ``model``, a shipped or timm model name.

    >>> get_backbone_name("peta-resnet18"), get_backbone_name("resnet34.tv_in1k")
    ('ResNet18', 'ResNet34')
    """
    variants = {
        f"{family.recipe}-{variant}": variant for family in FAMILIES for variant in family.variants
    }
    return re.sub(r"^resnet(\d+)(\.\w+)?$", r"ResNet\1", variants.get(model, model))
