"""The state of the Evidence tab."""

from typing import NotRequired, TypedDict


class EvidenceState(TypedDict):
    #: The model and the attribute of the reliability panel.
    model: str | None
    attribute: str | None
    #: Whether the user selected ``attribute``. The browser sets it.
    is_attribute_selected: NotRequired[bool]
    #: The threshold rule. Empty selects the model's default. Only a link sets it.
    rule: str
    #: In percent. None selects the model's threshold.
    threshold: float | None
    #: The controls of the depth and the groups cards, which exist only if their studies do.
    family: NotRequired[str]
    measure: NotRequired[str]
    errors_of: NotRequired[str]
