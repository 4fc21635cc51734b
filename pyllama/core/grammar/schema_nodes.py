"""Ways to look through a JSON Schema."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from pyllama.core.grammar.guidance import processor_time
from pyllama.errors import GrammarError

Node = dict[str, Any]

MAX_SECONDS = 10.0  # of processor time
LONGEST_PATH = 200  # characters that a message shows
MAX_ITEMS = 100_000
PLACE = "$place"  # the key under which a rewritten node has its path in the schema as given
BRANCHING = ("anyOf", "oneOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("allOf", *BRANCHING, "prefixItems", "required", "enum"), list),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(_COUNTS, int),
    "type": (str, list),
}
_NULLABLE = ("format", "pattern", "multipleOf", "minProperties", "propertyNames")
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


class Deadline:
    """References and the pairs of a `oneOf` can make the work on a short schema quadratic, or worse."""

    def __init__(self) -> None:
        self._end = processor_time() + MAX_SECONDS

    def check(self) -> None:
        if processor_time() > self._end:
            raise GrammarError(f"the JSON Schema is too complex: reading it takes more than {MAX_SECONDS:g} seconds")


def refuse(path: str, problem: str) -> NoReturn:
    raise GrammarError(f"the JSON Schema cannot be used at {path[:LONGEST_PATH]}: {problem}")


class LeftOut:
    """The keywords of a schema that no grammar can enforce. Unless `lenient`, the first one is refused."""

    def __init__(self, lenient: bool) -> None:
        self.lenient = lenient
        self.problems: list[str] = []

    def add(self, path: str, problem: str) -> None:
        if not self.lenient:
            refuse(path, problem)
        cause, _, _ = problem.partition(": ")  # the rest may quote the schema, and these are logged
        self.problems.append(f"at {path[:LONGEST_PATH]}, {cause}")


def as_node(schema: Any, path: str) -> Node:
    """A schema whose keywords have values of the right kinds. True and false are spelled as objects."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if not isinstance(schema, dict):
        refuse(path, f"expected a schema, which is an object or a boolean, but found {schema!r:.80}")
    if wrong := malformed(schema):
        refuse(path, f"{wrong[0]!r} cannot be {schema[wrong[0]]!r:.80}")
    return schema


def malformed(schema: Node) -> list[str]:
    """The keywords whose values are of the wrong kind, once those that are only spelled oddly have been changed."""
    for key in _NULLABLE:
        if key in schema and schema[key] is None:  # how typed clients write a field that is not set
            del schema[key]
    for key in _COUNTS:
        if isinstance(schema.get(key), float) and schema[key].is_integer():  # to JSON Schema, 2.0 is an integer
            schema[key] = int(schema[key])
    return [key for key, value in schema.items() if key in _SHAPES and not _is_well_formed(key, value)]


def _is_well_formed(key: str, value: Any) -> bool:
    if not issubclass(type(value), _SHAPES[key]):
        return False
    if isinstance(value, bool):
        return key.startswith("exclusive")  # in draft 4
    if key == "type":
        return all(name in TYPES for name in listed(value))
    if key == "required":
        return all(isinstance(name, str) for name in value)
    return bool(value > 0 if key == "multipleOf" else key not in _COUNTS or value >= 0)


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def resolve(document: Any, reference: str, path: str) -> Node:
    return as_node(pointed_to(document, reference, path), reference)


def pointed_to(document: Any, reference: str, path: str) -> Any:
    """What a `$ref` points to. Nothing is ever fetched."""
    if reference != "#" and not reference.startswith("#/"):
        refuse(path, f"'$ref' must point into this schema, as '#/$defs/name' does, but is {reference!r:.200}")
    found = document
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list) and re.fullmatch("0|[1-9][0-9]{0,8}", key) and int(key) < len(found):
            found = found[int(key)]
        elif isinstance(found, dict) and key in found:
            found = found[key]
        else:
            refuse(path, f"'$ref' points to {reference!r:.200}, which does not exist")
    return found


def parts(document: Any, node: Node, path: str, through: Iterable[str] = ("allOf",)) -> Iterator[Node]:
    """The node, and those that `$ref` and the keywords in `through` apply to the same value."""
    stack, seen = [node], set()
    while stack:
        yield (part := stack.pop())
        stack += reversed([as_node(each, f"{path}/{key}") for key in through for each in part.get(key, [])])
        if "$ref" in part and part["$ref"] not in seen:
            seen.add(part["$ref"])
            stack.append(resolve(document, part["$ref"], path))
