"""Checks a request's tools, tool choice and response format, which together constrain its reply."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast, get_args

from pyllama.common.chat.fields import Json, function_name, function_of, plain, typed
from pyllama.errors import FieldError

ToolChoiceMode = Literal["none", "auto", "required"]


class ReplyConstraints(NamedTuple):
    """What the request's tools and response format allow the reply to be."""

    functions: dict[str, Json]  # the schema of each one's arguments
    choice: ToolChoiceMode
    parallel: bool
    schema: Json | None  # of an answer
    lenient: Collection[str] = ()  # of the functions
    names: Sequence[str] = ()  # of all the tools, in the request's order
    is_strict: bool = False  # the answer's schema is refused unless all of it can be enforced


def not_strict(tools: Sequence[Any]) -> list[str]:
    """The names of the functions that do not say `strict`, for `lenient_tools`."""
    functions = [tool.get("function") for tool in tools if isinstance(tool, Mapping)]
    return [str(one.get("name")) for one in functions if isinstance(one, Mapping) and not one.get("strict")]


def checked_tools(
    given: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None,
    parallel: bool,
    response_format: Mapping[str, Any] | None,
    lenient_tools: Collection[str],
) -> tuple[list[Json], ReplyConstraints]:
    """Check these fields of a ChatRequest. Returns the tools for the template, and what the reply may be."""
    tools = typed(plain(given or [], "tools"), list, "tools")
    names = list(functions := _functions(tools))
    choice = tool_choice or "auto"
    if isinstance(choice, Mapping):
        name = function_name(
            typed(plain(choice, "tool_choice").get("function"), dict, "tool_choice.function"), "tool_choice"
        )
        if name not in functions:
            raise FieldError("tool_choice", f"names {name!r}, which is not among the tools")
        functions, choice, parallel = {name: functions[name]}, "required", False
    if choice not in get_args(ToolChoiceMode):
        raise FieldError("tool_choice", f"must be 'none', 'auto', 'required' or a function, not {choice!r}")
    if choice == "required" and not functions:
        raise FieldError("tool_choice", "is 'required', but there are no tools")
    schema, is_strict = _answer_schema(plain(response_format, "response_format"))
    lenient = frozenset(lenient_tools)
    constraints = ReplyConstraints(
        functions, cast(ToolChoiceMode, choice) if functions else "none", parallel, schema, lenient, names, is_strict
    )
    return tools, constraints


def _functions(tools: list[Any]) -> dict[str, Json]:
    functions = {}
    for index, tool in enumerate(tools):
        function = function_of(tool, where := f"tools[{index}]")
        if (name := function_name(function, where)) in functions:
            raise FieldError(f"{where}.function.name", f"is taken: there are two tools named {name!r}")
        typed(function.get("description") or "", str, f"{where}.function.description")
        schema = typed(function.get("parameters") or {"properties": {}}, dict, f"{where}.function.parameters")
        if schema.get("type", "object") != "object":
            raise FieldError(f"{where}.function.parameters", f"must describe an object, not {schema['type']!r:.40}")
        typed(schema.get("properties", {}), dict, f"{where}.function.parameters.properties")
        typed(schema.get("required", []), list, f"{where}.function.parameters.required")
        functions[name] = {"type": "object", **schema}
    return functions


def _answer_schema(form: Any) -> tuple[Json | None, bool]:
    """The schema, and whether it is strict."""
    kind = "text" if form is None else typed(form, dict, "response_format").get("type")
    if kind == "text":
        return None, False
    if kind == "json_object":
        holder, where = form | {"schema": form.get("schema") or {"type": "object"}}, "response_format"
    elif kind == "json_schema":
        holder = typed(form.get("json_schema"), dict, where := "response_format.json_schema")
    else:
        raise FieldError("response_format.type", f"must be 'text', 'json_object' or 'json_schema', not {kind!r:.40}")
    schema = typed(holder.get("schema"), dict, f"{where}.schema")
    return schema, typed(holder.get("strict") or False, bool, f"{where}.strict")
