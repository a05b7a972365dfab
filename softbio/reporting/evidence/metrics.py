"""The unit and direction of each metric that ablations and folds store."""

from typing import NamedTuple


class Unit(NamedTuple):
    """How a stored value is displayed."""

    #: The factor from a stored value to a displayed one.
    scale: int
    decimals: int
    #: The plural noun for a difference of two values.
    difference_name: str

    def format_value(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None else f"{value * self.scale:{sign}z.{self.decimals}f}"


FRACTION = Unit(scale=100, decimals=1, difference_name="points")
YEARS = Unit(scale=1, decimals=2, difference_name="years")


class Metric(NamedTuple):
    """A metric, optionally under a test condition such as "unseen" or "10 m"."""

    name: str
    unit: Unit = FRACTION
    is_lower_better: bool = False
    condition: str = ""

    @classmethod
    def from_key(cls, key: str) -> "Metric":
        """Return the metric stored as ``key``. Raise ``ValueError`` if its name is unknown."""
        name, _, condition = key.partition(", ")
        if name not in METRICS:
            raise ValueError(f"unknown metric {name!r}, expected one of {list(METRICS)}")
        return METRICS[name]._replace(condition=condition)

    @property
    def key(self) -> str:
        """The metric's key in a study's JSON."""
        return f"{self.name}, {self.condition}" if self.condition else self.name


METRICS = {
    metric.name: metric
    for metric in (
        Metric("mA"),
        Metric("F1"),
        Metric("Gender"),
        Metric("Coverage"),
        Metric("MAE", YEARS, is_lower_better=True),
    )
}
