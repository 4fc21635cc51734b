"""Ways to look through a JSON Schema."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from pyllama.errors import GrammarError

Node = dict[str, Any]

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
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def refuse(path: str, problem: str) -> NoReturn:
    raise GrammarError(f"the JSON Schema cannot be used at {path:.200}: {problem}")


def as_node(schema: Any, path: str) -> Node:
    """A schema whose keywords have values of the right kinds. True and false are spelled as objects."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if not isinstance(schema, dict):
        refuse(path, f"expected a schema, which is an object or a boolean, but found {schema!r:.80}")
    for key in _COUNTS:
        if isinstance(schema.get(key), float) and schema[key].is_integer():  # to JSON Schema, 2.0 is an integer
            schema[key] = int(schema[key])
    wrong = [key for key, value in schema.items() if not isinstance(value, _SHAPES.get(key, object))]
    if not wrong and not all(name in _TYPES for name in listed(schema.get("type", []))):
        wrong = ["type"]
    if not wrong and not all(isinstance(name, str) for name in schema.get("required", [])):
        wrong = ["required"]
    if wrong:
        refuse(path, f"{wrong[0]!r} cannot be {schema[wrong[0]]!r:.80}")
    return schema


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def resolve(document: Any, reference: str, path: str) -> Node:
    """Nothing is ever fetched."""
    if reference != "#" and not reference.startswith("#/"):
        refuse(path, f"'$ref' must point into this schema, as '#/$defs/name' does, but is {reference!r:.200}")
    found = document
    for step in unquote(reference).split("/")[1:]:
        children = {str(at): each for at, each in enumerate(found)} if isinstance(found, list) else found
        key = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(children, dict) or key not in children:
            refuse(path, f"'$ref' points to {reference!r:.200}, which does not exist")
        found = children[key]
    return as_node(found, reference)


def parts(document: Any, node: Node, path: str, through: Iterable[str] = ("allOf",)) -> Iterator[Node]:
    """The node, and those that `$ref` and the keywords in `through` apply to the same value."""
    stack, seen = [node], set()
    while stack:
        yield (part := stack.pop())
        stack += reversed([as_node(each, f"{path}/{key}") for key in through for each in part.get(key, [])])
        if "$ref" in part and part["$ref"] not in seen:
            seen.add(part["$ref"])
            stack.append(resolve(document, part["$ref"], path))
