"""Simplifies the tools that a template cannot show. Only the prompt changes: the grammar keeps the real schemas."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from pyllama.common.chat.capabilities import QUESTION, capabilities_of, probed
from pyllama.common.chat.fields import MAX_DEPTH, Json
from pyllama.common.chat.syntax.description import as_json
from pyllama.lru import LruCache
from pyllama.owner import OwnedCache, owned_cache

MAX_INLINED = 2000  # schemas that one tool's references may expand to
_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_OBJECT: Json = {"type": "object"}
_DETAILED: Json = {"type": "string", "description": "Detail1"}
_BOOLEAN_SCHEMAS: dict[bool, Json] = {True: {}, False: {"not": {}}}
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default", "title", "name")
_MARK = re.compile(r"mark(\d+)x")

# The changed tools, if any, and their size.
_FITTED: OwnedCache[tuple[list[Json], int]] = OwnedCache(LruCache(32, max_size=1 << 23, size_of=lambda one: one[1]))


def fitted(template: str, tools: list[Json]) -> list[Json]:
    """The tools, each changed as little as makes the template take it and show all its parameters."""

    def make() -> tuple[list[Json], int]:
        given = [_with_nothing_hidden(template, tool) for tool in tools]
        result = list(map(_with_note, _taken(template, given)[0], _hidden_parts(template, given)))
        return ([], 0) if result == tools else (result, len(as_json(result)))

    return _FITTED.get_or_make([template, tools], make)[0] or tools


def _taken(template: str, tools: list[Json]) -> tuple[list[Json], str]:
    """The tools in forms that the template takes, and its text for them."""
    if text := _shown(template, tools):
        return tools, text
    tools = [next((one for one in _simpler(tool) if _shown(template, [one])), tool) for tool in tools]
    return tools, _shown(template, tools)


def _hidden_parts(template: str, tools: list[Json]) -> list[Json]:
    """For each tool, the parameters and other keywords that hold a property which the template does not name.

    A name can be in the text by chance, so the tools are rendered with a numbered mark in place of each.
    """
    places: list[tuple[str, int, str, str | None]] = []  # a mark's name, its tool, and the keyword and parameter above

    def marked(schema: Json, *place: Any) -> Json:
        schema = _with_children(schema, lambda child: marked(child, *place))
        if not isinstance(own := schema.get("properties"), dict):
            return schema
        first = len(places)
        places.extend((name, *place) for name in own)
        return schema | {"properties": {f"mark{at}x": one for at, one in enumerate(own.values(), first)}}

    def marked_tool(at: int, tool: Json) -> Json:
        if not isinstance(schema := tool["function"].get("parameters"), dict):
            return tool
        result = schema.copy()
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                parts = [marked({key: {name: one}}, at, key, name)[key] for name, one in value.items()]
                result[key] = {mark: one for part in parts for mark, one in part.items()}
            elif key not in _DEFINITIONS or not _hides_definitions(template):  # or they are noted already
                result |= marked({key: value}, at, key, None)
        return tool | {"function": tool["function"] | {"parameters": result}}

    text = _taken(template, [marked_tool(at, tool) for at, tool in enumerate(tools)])[1]
    seen = set(_MARK.findall(text))
    hidden: list[Json] = [{} for _ in tools]
    for number, (name, at, key, parameter) in enumerate(places if text else ()):
        if str(number) not in seen or (name in _KEYWORDS and _hides_parameter(template, name)):
            schema = tools[at]["function"]["parameters"]
            if parameter is None:
                hidden[at] |= {one: schema[one] for one in ("$ref", key) if one in schema}
            else:
                hidden[at].setdefault(key, {})[parameter] = schema[key][parameter]
    return hidden


def _with_note(tool: Json, schema: Json) -> Json:
    """The tool, with a part of its schema in its description."""
    function = tool["function"]
    more = {"description": _noted(function.get("description"), "JSON Schema", schema)} if schema else {}
    return tool | {"function": function | more}


def _shown(template: str, tools: list[Json]) -> str:
    return probed(template, capabilities_of(template), [QUESTION], tools)


def _simpler(tool: Json) -> Iterator[Json]:
    """Forms of a tool, from its own to one with no schema. What a form leaves out goes into a description."""
    yield tool
    function = {"description": ""} | {key: value for key, value in tool["function"].items() if value is not None}
    given = function.get("parameters")
    schema = {"type": "object", "properties": {}, "required": []} | (given if isinstance(given, dict) else {})
    for change in (_described, _with_text_default):
        schema = _mapped(schema, change)
        yield _tool(function | {"parameters": schema})
    for depth in (MAX_DEPTH, 1, 0):
        plain = _plain(schema | {"type": "object", "description": function["description"]}, depth)
        yield _tool({"name": function["name"], "description": plain.pop("description"), "parameters": plain})


def _tool(function: Json) -> Json:
    return {"type": "function", "function": function}


def _mapped(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Change each schema that this one holds, at any depth."""
    return _with_children(schema, lambda child: change(_mapped(child, change)))


def _with_children(schema: Json, change: Callable[[Json], Json]) -> Json:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    result = schema.copy()
    for key, value in schema.items():
        if key in ("properties", "patternProperties", *_DEFINITIONS) and isinstance(value, dict):
            result[key] = {name: changed(one) for name, one in value.items()}
        elif key in ("items", "prefixItems", "additionalProperties", *_UNIONS):
            result[key] = changed(value)
    return result


def _described(schema: Json) -> Json:
    return schema if isinstance(schema.get("description"), str) else schema | {"description": ""}


def _with_text_default(schema: Json) -> Json:
    """Templates join an enum's or a union's default to their text."""
    is_joined = "default" in schema and any(key in schema for key in ("enum", *_UNIONS))
    return schema | {"default": _as_text(schema["default"])} if is_joined else schema


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _noted(description: Any, label: str, more: Json) -> str:
    return " ".join(text for text in (_as_text(description or ""), f"({label}: {as_json(more)})" * bool(more)) if text)


def _plain(given: Any, depth: int) -> Json:
    """A schema with one type, a description, and only what that type needs, down to `depth` levels."""
    rest = given.copy() if isinstance(given, dict) else {}
    description, kind = rest.pop("description", ""), _type_of(rest)
    result: Json = {"type": kind}
    if rest.get("type") == kind:
        del rest["type"]
    if kind == "object":
        own = rest.pop("properties") if depth and isinstance(rest.get("properties"), dict) else {}
        required = rest.pop("required") if depth and isinstance(rest.get("required"), list) else []
        result["properties"] = {name: _plain(one, depth - 1) for name, one in own.items()}
        result["required"] = [name for name in required if isinstance(name, str) and name in own]
    elif kind == "array":
        result["items"] = _plain(rest.pop("items") if depth and isinstance(rest.get("items"), dict) else {}, depth - 1)
    elif isinstance(values := rest.get("enum"), list) and values and all(isinstance(one, str) for one in values):
        result["enum"] = rest.pop("enum")
    return result | {"description": _noted(description, "JSON Schema", rest)}


def _type_of(schema: Json) -> str:
    """The first type that a schema allows."""
    types, values = schema.get("type"), schema.get("enum", [schema.get("const")])
    found = [*types] if isinstance(types, list) else [types]
    for options in map(schema.get, _UNIONS):
        found += [one.get("type") for one in options if isinstance(one, dict)] if isinstance(options, list) else []
    found += [_TYPES.get(type(value)) for value in values] if isinstance(values, list) else []
    found += ["object" * ("properties" in schema), "array" * ("items" in schema)]
    return next((str(one) for one in found if one in _TYPES.values()), "string")


def _with_nothing_hidden(template: str, tool: Json) -> Json:
    """Some templates leave out what references point to, a schema with no type, or one that is `true`."""
    function = tool["function"]
    if not isinstance(schema := function.get("parameters"), dict):
        return tool
    notes: Json = {}
    if (definitions := {key: schema[key] for key in _DEFINITIONS if key in schema}) and _hides_definitions(template):
        schema, is_whole = _inlined(schema)
        notes |= {} if is_whole else definitions
    if "type" not in schema and _hides_untyped(template):
        schema = {"type": "object"} | schema
    own = schema.get("properties")
    if isinstance(own, dict) and any(isinstance(one, bool) for one in own.values()) and _hides_booleans(template):
        own = {name: _BOOLEAN_SCHEMAS[one] if isinstance(one, bool) else one for name, one in own.items()}
        schema = schema | {"properties": own}
    return _with_note(tool | {"function": function | {"parameters": schema}}, notes)


def _inlined(root: Json) -> tuple[Json, bool]:
    """The schema with its references replaced, and whether all were: a cycle stays, as does what passes the limit."""
    left, is_whole = MAX_INLINED, True

    def inlined(schema: Json, path: tuple[Any, ...]) -> Json:
        nonlocal left, is_whole
        left -= any(path)
        if (reference := schema.get("$ref")) is not None:
            target = _target(root, reference)
            if target is not None and reference not in path and left > 0 and len(path) < MAX_DEPTH // 2:
                return inlined(target | {k: v for k, v in schema.items() if k != "$ref"}, (*path, reference))
            is_whole = False
        return _with_children(schema, lambda child: inlined(child, (*path, None)))

    schema = inlined({key: value for key, value in root.items() if key not in _DEFINITIONS}, ())
    if left <= 0 or len(as_json(schema)) > 16 * len(as_json(root)):  # or a long description is used many times
        return root, False
    return (schema if is_whole else root | schema), is_whole


def _target(root: Json, reference: Any) -> Json | None:
    found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", reference) if isinstance(reference, str) else None
    if not found or not isinstance(definitions := root.get(found[1]), dict):
        return None
    target = definitions.get(unquote(found[2]).replace("~1", "/").replace("~0", "~"))
    return target if isinstance(target, dict) else None


def _hides(template: str, properties: Json, beside: Json = _OBJECT) -> bool:
    """Whether a template takes a tool with these parameters, and leaves out their detail."""
    parameters = {"properties": properties, "required": []} | beside
    text = _shown(template, [_tool({"name": "probe", "description": "", "parameters": parameters})])
    return bool(text) and "Detail1" not in text


@lru_cache(maxsize=16)
def _hides_untyped(template: str) -> bool:
    return _hides(template, {"Detail1": _DETAILED}, {})


@lru_cache(maxsize=16)
def _hides_booleans(template: str) -> bool:
    return _hides(template, {"Detail1": True})


@lru_cache(maxsize=16)
def _hides_definitions(template: str) -> bool:
    reference = {"$ref": "#/$defs/Key", "type": "string", "description": ""}
    return _hides(template, {"key": reference}, _OBJECT | {"$defs": {"Key": _DETAILED | {"enum": ["Detail1"]}}})


@owned_cache(256)
def _hides_parameter(template: str, name: str) -> bool:
    """Whether a template leaves out a property for its name, among the parameters or inside one."""

    def hides(name: str) -> list[bool]:
        inner = _OBJECT | {"properties": {name: _DETAILED}, "description": ""}
        outer = inner, {"type": "array", "items": inner, "description": ""}
        return [_hides(template, own) for own in ({name: _DETAILED}, *({"key": one} for one in outer))]

    return any(own and not other for own, other in zip(hides(name), hides("key"), strict=True))
