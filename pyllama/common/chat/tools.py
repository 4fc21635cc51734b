"""Checks a request's tools, tool choice and response format, which together constrain its reply."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast, get_args

from pyllama.common.chat import custom_tools
from pyllama.common.chat.fields import Json, function_name, plain, typed
from pyllama.errors import FieldError

log = logging.getLogger(__name__)

ToolChoiceMode = Literal["none", "auto", "required"]

_CALLABLE = ("function", "custom")
_SCHEMA_KEYWORDS = {"type", "enum", "const", "$ref", "$schema", "anyOf", "oneOf", "allOf", "properties", "required"}
_SCHEMA_KEYWORDS |= {"additionalProperties", "patternProperties", "items", "prefixItems", "pattern", "format"}


class ReplyConstraints(NamedTuple):
    """What the request's tools and response format allow the reply to be."""

    functions: dict[str, Json]  # the schema of each one's arguments
    choice: ToolChoiceMode
    parallel: bool
    schema: Json | None  # of an answer
    lenient: Collection[str] = ()  # of the functions
    names: Sequence[str] = ()  # of all the tools, in the request's order; empty for one that is left out
    is_strict: bool = False  # the answer's schema is refused unless all of it can be enforced
    custom: Collection[str] = ()  # the functions that stand for custom tools


def not_strict(tools: Sequence[Any]) -> list[str]:
    """The names of the functions that do not say `strict`, for `lenient_tools`."""
    return [str(one["name"]) for one in map(_unchecked, tools) if "name" in one and not one.get("strict")]


def with_functions(tools: Sequence[Any] | None, functions: Sequence[Any] | None) -> list[Any]:
    """A request's tools, followed by those of its older `functions` that are not among them."""
    given = list(tools or ())
    older = [{"type": "function", "function": function} for function in functions or ()]
    names = {str(one["name"]) for one in map(_unchecked, given) if "name" in one}
    return given + [tool for tool in older if str(_unchecked(tool).get("name")) not in names]


def _unchecked(tool: Any) -> Mapping[str, Any]:
    """A function's fields, in a tool that may be malformed."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def leave_out(kind: str) -> None:
    """Warn that a tool is not offered to the model."""
    log.warning("a tool of type %r cannot be run here, and is left out", kind[:60])


def checked_tools(
    given: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None,
    parallel: bool,
    response_format: Mapping[str, Any] | None,
    lenient_tools: Collection[str],
) -> tuple[list[Json], ReplyConstraints]:
    """Check these fields of a ChatRequest. Returns the tools for the template, and what the reply may be."""
    tools, names, custom, lenient = [], [], set(), frozenset(lenient_tools)
    functions: dict[str, Json] = {}
    for index, tool in enumerate(typed(plain(given or [], "tools"), list, "tools")):
        kind, fields, where = _unwrapped(tool, f"tools[{index}]")
        if kind not in _CALLABLE:
            leave_out(kind)
            names.append("")
            continue
        if (name := function_name(fields, where)) in functions:
            raise FieldError(f"{where}.name", f"is taken: there are two tools named {name!r}")
        if kind == "custom":
            function, functions[name] = custom_tools.as_function(fields, where)
            custom.add(name)
        else:
            function, functions[name] = _function(fields, where, name in lenient)
        tools.append({"type": "function", "function": function})
        names.append(name)
    choice, allowed, is_named = _choice(plain(tool_choice or "auto", "tool_choice"), functions)
    functions = {name: schema for name, schema in functions.items() if name in allowed}
    if choice == "required" and not functions:
        raise FieldError("tool_choice", "is 'required', but there are no tools that can be called")
    schema, is_strict = _answer_schema(plain(response_format, "response_format"))
    choice, parallel = choice if functions else "none", parallel and not is_named
    return tools, ReplyConstraints(
        functions, choice, parallel, schema, lenient | custom, names, is_strict, custom=frozenset(custom)
    )


def _unwrapped(entry: Any, where: str) -> tuple[str, Json, str]:
    """The type of a tool or of a reference to one, its fields, and their place.

    Chat Completions nests the fields under the type's name. Some clients send the Responses API's flat shape there too.
    """
    kind = typed(typed(entry, dict, where).get("type") or "function", str, f"{where}.type")
    if kind not in _CALLABLE or (kind not in entry and "name" in entry):
        return kind, {key: value for key, value in entry.items() if key != "type"}, where
    return kind, typed(entry.get(kind), dict, f"{where}.{kind}"), f"{where}.{kind}"


def _function(function: Json, where: str, is_lenient: bool) -> tuple[Json, Json]:
    """A function as the template is given it, and the schema that its arguments are held to."""
    typed(function.get("description") or "", str, f"{where}.description")
    function.pop("defer_loading", None)  # or a template could hide it, and nothing here would reveal it
    if given := function.get("parameters"):
        if isinstance(given, dict) and (listed := given.get("properties")) and not isinstance(listed, dict):
            note = f"(Parameters: {json.dumps(listed, ensure_ascii=False)})"  # the model may yet make sense of them
            function["description"] = f"{function.get('description') or ''} {note}".lstrip()
        function["parameters"] = _object_schema(given, f"{where}.parameters", is_lenient)
    elif given is not None:
        function["parameters"] = {}  # PHP and Lua write an empty object as []
    return function, {"type": "object", **(function["parameters"] if given else {"properties": {}})}


def _object_schema(schema: Any, where: str, is_lenient: bool) -> Json:
    """The schema of a function's arguments, which are an object whatever it says. Only a strict one is refused."""
    if not isinstance(schema, dict):
        _tolerate(FieldError(where, f"must be an object, not {type(schema).__name__}"), is_lenient)
        return {"type": "object"}
    if (kind := schema.get("type", "object")) != "object":
        if not (isinstance(kind, list) and "object" in kind):
            _tolerate(FieldError(where, "must describe an object"), is_lenient)
        schema["type"] = "object"
    for key, empty in (("properties", {}), ("required", [])):
        if not isinstance(schema.get(key, empty), type(empty)):
            _tolerate(FieldError(f"{where}.{key}", f"must be {'a list' if empty == [] else 'an object'}"), is_lenient)
            if key == "properties" and schema[key] != []:  # which arguments it meant is not known
                schema["additionalProperties"] = True
            schema[key] = empty
    return schema


def _tolerate(fault: FieldError, is_lenient: bool) -> None:
    if not is_lenient:
        raise fault
    log.warning("%s, so it is not enforced", fault)


def _choice(choice: Any, functions: Collection[str]) -> tuple[ToolChoiceMode, Collection[str], bool]:
    """The mode of `tool_choice`, the functions that it allows, and whether it names the one to call."""
    if not isinstance(choice, dict):
        return _mode(choice, "tool_choice"), functions, False
    if choice.get("type") in get_args(ToolChoiceMode):
        return choice["type"], functions, False
    if choice.get("type") != "allowed_tools":
        if not (name := _chosen(choice, "tool_choice", functions)):
            raise FieldError("tool_choice.type", f"asks for a tool that cannot be run here: {choice['type']!r:.40}")
        return "required", {name}, True
    where = "tool_choice.allowed_tools" if "allowed_tools" in choice else "tool_choice"
    allowed = typed(choice.get("allowed_tools", choice), dict, where)
    entries = enumerate(typed(allowed.get("tools"), list, f"{where}.tools"))
    names = {_chosen(entry, f"{where}.tools[{index}]", functions) for index, entry in entries}
    return _mode(allowed.get("mode") or "auto", f"{where}.mode"), names, False


def _mode(mode: Any, where: str) -> ToolChoiceMode:
    if mode not in get_args(ToolChoiceMode):
        raise FieldError(where, f"must be 'none', 'auto', 'required' or a choice of tools, not {mode!r:.40}")
    return cast(ToolChoiceMode, mode)


def _chosen(entry: Any, where: str, functions: Collection[str]) -> str:
    """The name in a reference to a tool, or "" for one that is left out."""
    kind, fields, place = _unwrapped(entry, where)
    if kind not in _CALLABLE:
        return ""
    if (name := function_name(fields, place)) not in functions:
        raise FieldError(where, f"names {name!r}, which is not among the tools")
    return name


def _answer_schema(form: Any) -> tuple[Json | None, bool]:
    """The schema, and whether it is strict. Each may be in `json_schema`, or beside the type as in llama.cpp."""
    kind = "text" if form is None else typed(form, dict, "response_format").get("type")
    if kind == "text":
        return None, False
    if kind not in ("json_object", "json_schema"):
        raise FieldError("response_format.type", f"must be 'text', 'json_object' or 'json_schema', not {kind!r:.40}")
    inner = typed(form.get("json_schema") or {}, dict, "response_format.json_schema")
    holders = (("response_format.json_schema", inner), ("response_format", form))
    is_strict = any(typed(one.get("strict") or False, bool, f"{where}.strict") for where, one in holders)
    found = [(f"{where}.schema", one["schema"]) for where, one in holders if one.get("schema") is not None]
    if not found and not _SCHEMA_KEYWORDS.isdisjoint(inner):  # it is the schema itself
        return {key: value for key, value in inner.items() if key not in ("name", "strict", "schema")}, is_strict
    if not found and kind == "json_schema":
        where = "response_format.json_schema" + ".schema" * (form.get(kind) is not None)
        raise FieldError(where, "is missing")
    where, schema = found[0] if found else ("", {})
    if schema is True or (schema == {} and kind == "json_schema"):
        return {}, is_strict
    if not isinstance(schema, dict):
        _tolerate(FieldError(where, f"must be an object, not {type(schema).__name__}"), not is_strict)
    return schema if schema and isinstance(schema, dict) else {"type": "object"}, is_strict
