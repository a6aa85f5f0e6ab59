"""What sections are made of: their base classes, and the kinds of value that a key takes."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _not_huge(value: float) -> float:
    if abs(value) > 10**18:
        raise ValueError("should be within the limit of 10^18")
    return value


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


NUMBER = BeforeValidator(_no_truth_value)
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
OFF = BeforeValidator(lambda value: "off" if value is False else value)  # as YAML 1.1 reads it
_DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
DTYPE = BeforeValidator(lambda value: _DTYPE_NAMES.get(value, value) if isinstance(value, str) else value)

Auto = Literal["auto"]
NOT_HUGE = AfterValidator(_not_huge)  # Such a number still fits 64 bits.
Count = Annotated[int, Field(ge=1), NUMBER, NOT_HUGE]
Whole = Annotated[int, Field(ge=0), NUMBER, NOT_HUGE]
Positive = Annotated[float, Field(gt=0), NUMBER]
NotNegative = Annotated[float, Field(ge=0), NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), NUMBER]
Text = Annotated[str, Field(min_length=1)]
Regex = Annotated[str, AfterValidator(_regex)]


class Section(BaseModel):
    """A group of keys. It is frozen, and an unknown key in it is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class AppSection(Section):
    """The base class of an app's own config section. It is a pydantic model with a default for each key."""

    # Whether a change to one of its keys keeps a run from resuming.
    changes_result: ClassVar[bool] = True

    def for_trial(self) -> Self:
        """Return the section as the parity check and a dry run should use it: quick, and writing nothing."""
        return self


def sections_in(annotation: Any) -> list[type[Section]]:
    """Return the section classes that a key's type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def keys_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, type[Section], str]]:
    """Yield every dotted key, with the section that declares it and its name there."""
    for name, field in section.model_fields.items():
        yield prefix + name, section, name
        for inner in sections_in(field.annotation):
            yield from keys_of(inner, f"{prefix}{name}.")
