"""What every kind of request shares: how its JSON is checked, and the sampling fields."""

import difflib
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, ValidationError

from lcattn.engine.frontend.params import SAMPLING_FIELDS

_LIKE_A_TYPO = 0.85
_WORDS = {"dictionary": "object", "valid ": "", "a object": "an object", "a integer": "an integer"}

NoEffect = Annotated[Any, "no effect"]
"""A field that cannot change an answer, such as a label or a hint about billing."""


class OnlyOff:
    """Marks a field that is not supported, and is accepted at the values that ask for nothing."""

    def __init__(self, *off: Any) -> None:
        self.off = off


def _number(value: Any) -> Any:
    """A table saved as JSON may write 64 as "64"."""
    is_number = isinstance(value, str) and re.fullmatch(r"-?\d{1,20}(\.\d+)?", value)
    return (float(value) if "." in value else int(value)) if is_number else value


def _whole(value: Any) -> Any:
    """Or it may write 64.0."""
    value = _number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


Real = Annotated[float, BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_whole)]
_T = TypeVar("_T")  # pydantic 2.9 cannot read a `type` statement with a parameter.
Many = Annotated[list[_T], pydantic.Field(fail_fast=True)]
"""An error for each of millions of entries would take far more memory than the body."""


class Fields(pydantic.BaseModel):
    """A JSON object. A null field counts as absent, and an unknown one is refused."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)
    other_way: ClassVar[str] = ""  # to deal with an unknown field

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """Raises ValueError, with the first field that is wrong and its rule."""
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            raise ValueError(cls._explain(errors.errors()[0])) from None

    @classmethod
    def off_values(cls) -> dict[str, tuple[Any, ...]]:
        """Each unsupported field, with the values at which it is accepted."""
        marks = ((name, x) for name, field in cls.model_fields.items() for x in field.metadata)
        return {name: mark.off for name, mark in marks if isinstance(mark, OnlyOff)}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        names = [field.alias or name for name, field in cls.model_fields.items()]
        # A misspelt name may be the cause of a missing one, so it comes first.
        if (unknown := next((x for x in given if x not in names), None)) is not None:
            known = [x for x in names if x not in cls.off_values()]
            close = difflib.get_close_matches(str(unknown)[:80], known, 1, _LIKE_A_TYPO)
            way = (
                f"did you mean {close[0]}?"
                if close
                else f"it is not supported; use {', '.join(known)}."
            )
            raise ValueError(f"unknown field {unknown!r:.80}; {way} {cls.other_way}".rstrip())
        for name, off in cls.off_values().items():
            if name in given and given[name] not in off:
                raise unsupported(name, given[name])
        return given

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = ".".join(map(str, error["loc"]))
        if error["type"] == "value_error":
            return str(error["ctx"]["error"])
        if error["type"] == "missing":
            return f"it has no {name}, which is required"
        rule = error["msg"].replace("Input should", "must")
        for old, new in _WORDS.items():
            rule = rule.replace(old, new)
        return f"{name}={error['input']!r:.60} {rule}"


def unsupported(name: str, value: Any, way: str = "leave it out") -> ValueError:
    return ValueError(f"{name}={value!r:.60} is not supported; {way}")


_JSON_TYPES: dict[Any, Any] = {
    int: Whole,
    int | None: Whole,
    float | None: Real,
    bool: bool,
    str | None: str,
    Sequence[int] | None: Many[Whole],
}
_ALL_FIELDS: Any = {x.name: (_JSON_TYPES.get(x.type, Any) | None, None) for x in SAMPLING_FIELDS}
_SamplingFields: Any = pydantic.create_model("_SamplingFields", __base__=Fields, **_ALL_FIELDS)


class SamplingFields(_SamplingFields):
    """Those of `SamplingParams`, which checks their ranges, as clients spell them."""

    logprobs: Annotated[Any, BeforeValidator(_whole)] = None

    def sampling(self) -> dict[str, Any]:
        """The arguments of `SamplingParams` that the request sets."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _ALL_FIELDS.keys()}
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:
            given |= {"top_p": 1.0, "temperature": 0.0}
        if self.seed == -1:  # Many clients ask for a fresh seed so.
            del given["seed"]
        elif self.seed is not None and -(2**63) <= self.seed < 0:
            given["seed"] = self.seed + 2**64
        if self.stop == "":
            given["stop"] = []
        if self.logprobs is False:
            given["logprobs"] = None
        return given
