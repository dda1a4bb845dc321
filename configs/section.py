"""What the sections of a configuration are made of."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _with_exponent(value: Any) -> Any:
    """So that a count can be typed as 1e6."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value) else value


PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_with_exponent)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_with_exponent)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
