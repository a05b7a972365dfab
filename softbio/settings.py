"""The base of everything that is stored as JSON or TOML and validated when it is read."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Immutable; a misspelt key or a value that is not finite is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
