"""What the parser and the grammar need to know of a function's JSON Schema."""

from collections.abc import Callable
from typing import Any

from pyllama.common.chat.request import Json

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
ANY_TYPE = frozenset([*_TYPES.values(), "object"])
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAME_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_MOST_REFERENCES = 32
_MOST_ALTERNATIVES = 256
_HARD_KEYWORDS = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties", "format"),
    *("dependencies", "dependentRequired", "dependentSchemas", "pattern", "minProperties", "multipleOf"),
)


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object")


def resolved(schema: Any, root: Json) -> Json:
    """With its local $ref, or its lone allOf, followed."""
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, dict):
            break
        if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            keyword, target = "allOf", parts[0]
        elif _refers_locally(schema):
            keyword, target = "$ref", root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        else:
            return schema
        schema = target | {k: v for k, v in schema.items() if k != keyword} if isinstance(target, dict) else None
    return {}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Schemas of one type each, or of none, that together allow what this one does. Past the limit, anything."""
    found: list[Json] = []
    waiting = [schema]
    for steps_left in range(_MOST_ALTERNATIVES, 0, -1):
        if not waiting:
            return found
        if len(waiting) > steps_left:
            break
        schema = resolved(waiting.pop(0), root)
        keyword = next((k for k in ("anyOf", "oneOf", "enum", "type") if isinstance(schema.get(k), list)), None)
        rest = {k: v for k, v in schema.items() if k != keyword}
        if keyword in ("anyOf", "oneOf"):
            waiting += [rest | part if isinstance(part, dict) else rest for part in schema[keyword]]
        elif keyword == "type":
            waiting += [rest | {"type": str(name)} for name in schema["type"]]
        elif keyword == "enum" or "const" in schema:
            found += [{"type": type_of(v), "const": v} for v in schema[keyword]] if keyword else [_constant(schema)]
        else:
            found.append(schema)
    return [{}]


def _constant(schema: Json) -> Json:
    return {"type": type_of(schema["const"]), "const": schema["const"]}


def types_of(schema: Any, root: Json) -> frozenset[str]:
    names = frozenset(str(option.get("type")).replace("integer", "number") for option in alternatives(schema, root))
    return names if names <= ANY_TYPE else ANY_TYPE


def properties_of(root: Json) -> Json:
    properties = resolved(root, root).get("properties")
    return properties if isinstance(properties, dict) else {}


def closed(root: Json) -> Json:
    """A function takes the arguments that it lists and no others, unless its schema says so."""
    is_plain = "properties" in root and not root.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    if is_plain and set(map(str, root.get("required", ()))) <= root["properties"].keys():
        return {"additionalProperties": False, **root}
    return root


def standing_alone(schema: Any, root: Json) -> Any:
    """A schema whose references point into `root`, as a document of its own."""
    moved = _moved(schema)
    return schema if moved == schema else {**moved, "$defs": {"root": _moved(_reached(schema, root))}}


def _reached(schema: Any, root: Json) -> Json:
    """The definitions that its references lead to, or all of `root` if one leads elsewhere."""
    found: dict[str, Json] = {"$defs": {}, "definitions": {}}
    waiting = _references(schema)
    while waiting:
        _, section, name, *_ = f"{waiting.pop()}//".split("/")
        if section not in found or not isinstance(root.get(section), dict) or name not in root[section]:
            return root
        if name not in found[section]:
            found[section][name] = root[section][name]
            waiting += _references(root[section][name])
    return found


def _references(schema: Any) -> list[str]:
    found: list[str] = []

    def note(part: Json) -> Json:
        found.extend([part["$ref"]] if _refers_locally(part) else [])
        return part

    _changed(schema, note)
    return found


def _refers_locally(schema: Json) -> bool:
    return str(schema.get("$ref")).startswith("#")


def _moved(value: Any) -> Any:
    def move(schema: Json) -> Json:
        moved = {"$ref": "#/$defs/root" + schema["$ref"][1:]} if _refers_locally(schema) else {}
        return {k: v for k, v in schema.items() if k != "$id"} | moved

    return _changed(value, move)


def loosened(root: Json) -> Json:
    """Without the keywords that a grammar cannot always enforce."""

    def loosen(schema: Json) -> Json:
        return {"anyOf" if k == "oneOf" else k: v for k, v in schema.items() if k not in _HARD_KEYWORDS}

    return dict(_changed(root, loosen))


def _changed(value: Any, change: Callable[[Json], Json], holds_names: bool = False) -> Any:
    """With `change` made to every schema in it."""
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    if holds_names:
        return {name: _changed(schema, change) for name, schema in value.items()}
    return change({k: v if k in _DATA_KEYWORDS else _changed(v, change, k in _NAME_KEYWORDS) for k, v in value.items()})
