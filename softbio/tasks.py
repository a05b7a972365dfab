"""The kinds of model. Each layer maps these names to its own classes or modules."""

from typing import Literal

TaskName = Literal["attributes", "age", "segmentation"]
