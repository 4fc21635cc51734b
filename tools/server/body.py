"""From a request's bytes to checked fields. Each refusal names the field."""

import json
import logging
import math
import re
from typing import Annotated, Any, NoReturn, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails

from .errors import HttpError, invalid

log = logging.getLogger("pyllama.server")

MAX_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]").search
_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} deep"

FieldPath = tuple[str | int, ...]


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]  # JSON does not tell 5.0 from 5


def field_name(place: FieldPath) -> str:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in place)
    return name.removeprefix(".").encode(errors="replace").decode() or "the body"


def decoded(raw: bytes) -> Any:
    """Parse a body as JSON. An empty one is an empty object."""
    try:
        data = json.loads(raw) if raw.strip() else {}
    except RecursionError:
        raise HttpError(400, _TOO_DEEP) from None
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None
    _check(data, ())
    return data


def _check(value: Any, place: FieldPath) -> None:
    """Refuse what Python's parser lets through, and nothing after it could take."""
    if isinstance(value, str):
        if _SURROGATE(value):
            raise invalid(field_name(place), "the text has a lone surrogate")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise invalid(field_name(place), "a number must be finite")
    elif isinstance(value, dict | list):
        if len(place) >= MAX_DEPTH:
            raise invalid(field_name(place[:1]), _TOO_DEEP)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str):
                _check(key, place)
            if type(item) is not int:  # lists of tokens are long
                _check(item, (*place, key))


def _stop_at_first_fault(schema: Any) -> None:
    """Or a list of a million wrong items would make as many errors, in gigabytes, and keep the GIL meanwhile."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key != "default"]
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_fault(part)


class Fields(BaseModel):
    """The base of request bodies. Types are strict, null stands for the default, and an unknown field is logged."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True, protected_namespaces=())

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def model_post_init(self, _: Any) -> None:
        for name in list(self.model_extra or ())[:8]:
            log.warning("the field %r is unknown, and is ignored", name[:60])

    @classmethod
    def parse(cls, data: Any, within: str = "") -> Self:
        """Check `data`, or refuse it by field. `within` is the field that holds it, unless it is the whole body."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            _refuse(data, error.errors(include_url=False), within)

    def refuse(self, *names: str) -> None:
        """Refuse these options if they are set: they would change the result, and are not supported."""
        for name in names:
            if getattr(self, name):
                raise invalid(name, "this is not supported")


def _place(data: Any, error: ErrorDetails) -> FieldPath:
    """pydantic's path, less the names that it gives to the members of a union."""
    place: list[str | int] = []
    for at, part in enumerate(error["loc"], 1):
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            place.append(part)
            data = data[part]  # type: ignore[index]
        elif error["type"] == "missing" and at == len(error["loc"]):
            place.append(part)
    return tuple(place)


def _refuse(data: Any, found: list[ErrorDetails], within: str) -> NoReturn:
    """A union fails once for each member. The one that got furthest into the data is the one that was meant."""
    places = [(_place(data, error), error) for error in found[:64]]
    first = places[0][0]
    place = max((place for place, _ in places if place[: len(first)] == first), key=len)
    problems = [_problem(error) for other, error in places if other == place]
    raise invalid(f"{within}.{field_name(place)}".removeprefix("."), ", or ".join(dict.fromkeys(problems)))


def _problem(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "should be an object"
    return (
        error["msg"].removeprefix("Input ").removeprefix("Value error, ").replace("Field required", "is required")[:300]
    )
