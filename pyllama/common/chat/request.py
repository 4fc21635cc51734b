"""A chat request in OpenAI's shapes, and the one checked form that the rest of the package works on."""

import json
import re
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast, get_args

from pyllama.common.chat.images import ImageSource, has_marks, mark
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import ArgumentError, FieldError

Json = dict[str, Any]
ToolChoiceMode = Literal["none", "auto", "required"]

MAX_DEPTH = 100
FUNCTION_NAME = re.compile(r"[\w.:/-]{1,128}")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_RESERVED = ("messages", "tools", "add_generation_prompt")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


@dataclass(frozen=True)
class ChatRequest:
    """A chat in OpenAI's shapes: messages, tools, and the options that decide its prompt."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = ()
    tool_choice: str | Mapping[str, Any] | None = "auto"
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    arguments: Mapping[str, Any] | None = field(default_factory=dict)  # more variables for the template
    add_generation_prompt: bool = True
    reasoning: bool | None = None  # sets enable_thinking
    parse_reasoning: bool = True  # if false, reasoning stays in the content
    continue_final_message: bool = False  # the reply goes on from the assistant's last message
    lenient_tools: Collection[str] = ()  # whose schemas are followed in part, if they cannot be in full


class Conversation(NamedTuple):
    """What the template is given. Content is a string, with marks for images; a call's arguments are an object."""

    messages: list[Json]
    tools: list[Json]
    variables: Json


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


def checked(request: ChatRequest) -> tuple[Conversation, ReplyConstraints, list[ImageSource]]:
    for name in ("parallel_tool_calls", "add_generation_prompt", "parse_reasoning", "continue_final_message"):
        _typed(getattr(request, name), bool, name)
    tools = _typed(_plain(request.tools or [], "tools"), list, "tools")
    names = list(functions := _functions(tools))
    choice, parallel = request.tool_choice or "auto", request.parallel_tool_calls
    if isinstance(choice, Mapping):
        name = _name(_typed(_plain(choice, "tool_choice").get("function"), dict, "tool_choice.function"), "tool_choice")
        if name not in functions:
            raise FieldError("tool_choice", f"names {name!r}, which is not among the tools")
        functions, choice, parallel = {name: functions[name]}, "required", False
    if choice not in get_args(ToolChoiceMode):
        raise FieldError("tool_choice", f"must be 'none', 'auto', 'required' or a function, not {choice!r}")
    if choice == "required" and not functions:
        raise FieldError("tool_choice", "is 'required', but there are no tools")
    schema, is_strict = _answer_schema(_plain(request.response_format, "response_format"))
    lenient = frozenset(request.lenient_tools)
    constraints = ReplyConstraints(
        functions, cast(ToolChoiceMode, choice) if functions else "none", parallel, schema, lenient, names, is_strict
    )
    images: list[ImageSource] = []
    return Conversation(_messages(request.messages, images), tools, _variables(request)), constraints, images


def _plain(value: Any, where: str, depth: int = 0) -> Any:
    """A copy that is made only of JSON's types."""
    if depth > MAX_DEPTH:
        raise FieldError(f"{where[:60]}...", f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        if has_marks(value):  # it can only have been copied from a template's error
            raise FieldError(where, "holds the private-use characters that stand for an image")
        try:
            return as_text(value)
        except ArgumentError as error:
            error.field = where
            raise
    if isinstance(value, Mapping):
        keys = [_plain(_typed(key, str, f"each key of {where}"), where) for key in value]
        return {key: _plain(value[key], f"{where}.{key:.60}", depth + 1) for key in keys}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    if value is None or isinstance(value, int | float):
        return value
    raise FieldError(where, f"must be JSON data, not {type(value).__name__}")


def _typed(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise FieldError(where, f"must be {_KINDS[kind]}, not {value!r:.40}")
    return value


def _name(function: Json, where: str) -> str:
    name: str = _typed(function.get("name"), str, f"{where}.function.name")
    if not FUNCTION_NAME.fullmatch(name):
        raise FieldError(f"{where}.function.name", f"must be 1 to 128 letters, digits or _-.:/, not {name!r:.40}")
    return name


def _function_of(entry: Any, where: str) -> Json:
    if _typed(entry, dict, where).get("type", "function") != "function":
        raise FieldError(f"{where}.type", f"must be 'function', not {entry['type']!r:.40}")
    function: Json = _typed(entry.get("function"), dict, f"{where}.function")
    return function


def _functions(tools: list[Any]) -> dict[str, Json]:
    functions = {}
    for index, tool in enumerate(tools):
        function = _function_of(tool, where := f"tools[{index}]")
        if (name := _name(function, where)) in functions:
            raise FieldError(f"{where}.function.name", f"is taken: there are two tools named {name!r}")
        _typed(function.get("description") or "", str, f"{where}.function.description")
        schema = _typed(function.get("parameters") or {"properties": {}}, dict, f"{where}.function.parameters")
        if schema.get("type", "object") != "object":
            raise FieldError(f"{where}.function.parameters", f"must describe an object, not {schema['type']!r:.40}")
        _typed(schema.get("properties", {}), dict, f"{where}.function.parameters.properties")
        _typed(schema.get("required", []), list, f"{where}.function.parameters.required")
        functions[name] = {"type": "object", **schema}
    return functions


def _answer_schema(form: Any) -> tuple[Json | None, bool]:
    """The schema, and whether it is strict."""
    kind = "text" if form is None else _typed(form, dict, "response_format").get("type")
    if kind == "text":
        return None, False
    if kind == "json_object":
        holder, where = form | {"schema": form.get("schema") or {"type": "object"}}, "response_format"
    elif kind == "json_schema":
        holder = _typed(form.get("json_schema"), dict, where := "response_format.json_schema")
    else:
        raise FieldError("response_format.type", f"must be 'text', 'json_object' or 'json_schema', not {kind!r:.40}")
    schema = _typed(holder.get("schema"), dict, f"{where}.schema")
    return schema, _typed(holder.get("strict") or False, bool, f"{where}.strict")


def _variables(request: ChatRequest) -> Json:
    variables: Json = _typed(_plain(request.arguments or {}, "arguments"), dict, "arguments")
    if taken := [name for name in _RESERVED if name in variables]:
        raise FieldError(f"arguments.{taken[0]}", "cannot be set, because the request gives it")
    if request.reasoning is not None:
        variables["enable_thinking"] = _typed(request.reasoning, bool, "reasoning")
    if "enable_thinking" in variables:  # the string "false" would turn it on
        _typed(variables["enable_thinking"], bool, "arguments.enable_thinking")
    return variables


def _messages(given: Any, images: list[ImageSource]) -> list[Json]:
    messages: list[Json] = _typed(_plain(given, "messages"), list, "messages")
    if not messages:
        raise FieldError("messages", "is empty")
    unanswered: OrderedDict[str, None] = OrderedDict()  # of the last calls
    for index, message in enumerate(messages):
        role = _typed(message, dict, where := f"messages[{index}]").get("role")
        if role not in _ROLES:
            raise FieldError(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {role!r:.40}")
        if role != "assistant" and "content" not in message:
            raise FieldError(f"{where}.content", "is missing")
        message["content"] = _text(message.get("content"), f"{where}.content", images)
        for key in [key for key, value in message.items() if value is None]:  # templates ask only if a key is there
            del message[key]
        for key in ("name", "tool_call_id", *REASONING_KEYS):
            _typed(message.get(key, ""), str, f"{where}.{key}")
        if calls := _calls(message, index):
            message["tool_calls"], unanswered = calls, OrderedDict.fromkeys(call["id"] for call in calls)
        if role in ("tool", "function"):
            message["role"] = "tool"
            unanswered.pop(message.setdefault("tool_call_id", next(iter(unanswered), f"call_{index}")), None)
    return messages


def _text(content: Any, where: str, images: list[ImageSource]) -> str:
    """Its images are added to `images`. A line end parts two texts, but not a text and an image."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise FieldError(where, f"must be a string or a list of parts, not {content!r:.40}")
    pieces, last = [], None
    for index, part in enumerate(content):
        kind = _typed(part, dict, field := f"{where}[{index}]").get("type")
        if kind == "text":
            pieces.append("\n" * (last == "text") + _typed(part.get("text"), str, f"{field}.text"))
        elif kind == "image_url":
            url = given.get("url") if isinstance(given := part.get("image_url"), dict) else given
            pieces.append(mark(len(images)))
            images.append(ImageSource(_typed(url, str, f"{field}.image_url.url"), field))
        else:
            raise FieldError(f"{field}.type", f"must be 'text' or 'image_url', not {kind!r:.40}")
        last = kind
    return "".join(pieces)


def _calls(message: Json, position: int) -> list[Json]:
    """Takes them out of the message, in today's form or the older function_call."""
    older = [{"function": message.pop("function_call")}] if "function_call" in message else []
    calls = _typed(message.pop("tool_calls", None) or older, list, field := f"messages[{position}].tool_calls")
    if calls and message["role"] != "assistant":
        raise FieldError(field, "is not allowed: only the assistant can call tools")
    return [_call(call, f"{field}[{index}]", f"call_{position}_{index}") for index, call in enumerate(calls)]


def _call(call: Any, where: str, default_id: str) -> Json:
    function = _function_of(call, where)
    arguments, field = function.get("arguments") or {}, f"{where}.function.arguments"
    if isinstance(arguments, str):
        try:
            decoded = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise FieldError(field, f"is not JSON: {error}") from None
        arguments = _plain(decoded, field)
    return {
        "id": _typed(call.get("id") or default_id, str, f"{where}.id"),
        "type": "function",
        "function": {"name": _name(function, where), "arguments": _typed(arguments, dict, field)},
    }
