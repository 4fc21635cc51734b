"""A chat request in OpenAI's shapes, and the one checked form that the rest of the package works on."""

import json
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from pyllama.common.chat.custom_tools import as_function_call
from pyllama.common.chat.fields import Json, function_of, plain, typed
from pyllama.common.chat.images import ImageSource, mark
from pyllama.common.chat.tools import ReplyConstraints, checked_tools
from pyllama.errors import ArgumentError, FieldError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS: tuple[Effort, ...] = get_args(Effort)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_RESERVED = ("messages", "tools", "add_generation_prompt")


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
    reasoning: bool | None = None  # switches thinking on or off
    parse_reasoning: bool = True  # if false, reasoning stays in the content
    continue_final_message: bool = False  # the reply goes on from the assistant's last message
    lenient_tools: Collection[str] = ()  # whose schemas are followed in part, if they cannot be in full
    reasoning_effort: Effort | None = None  # "none" switches thinking off; the others, on if nothing else says


class Conversation(NamedTuple):
    """What the template is given. Content is a string, with marks for images; a call's arguments are an object."""

    messages: list[Json]
    tools: list[Json]
    variables: Json


def thinks(request: ChatRequest, reasoning: bool | None, arguments: Mapping[str, Any]) -> bool | None:
    """Whether the model is to think, given a server's `reasoning` and template variables. None if nobody says."""
    own = _own_variables(request)
    effort = {**arguments, **own}.get("reasoning_effort")
    switches = (  # the first that is set decides
        request.reasoning,
        False if own.get("reasoning_effort") == "none" else None,
        own.get("enable_thinking"),
        reasoning,
        False if effort == "none" else None,
        arguments.get("enable_thinking"),
        True if effort in EFFORTS else None,
    )
    return next((one for one in switches if isinstance(one, bool)), None)


def with_defaults(request: ChatRequest, reasoning: bool | None, arguments: Mapping[str, Any]) -> ChatRequest:
    """The request, with a server's `reasoning` and template variables where it is silent."""
    merged = {**arguments, **_own_variables(request)}
    return replace(request, arguments=merged, reasoning=thinks(request, reasoning, arguments))


def checked(request: ChatRequest) -> tuple[Conversation, ReplyConstraints, list[ImageSource]]:
    for name in ("parallel_tool_calls", "add_generation_prompt", "parse_reasoning", "continue_final_message"):
        typed(getattr(request, name), bool, name)
    tools, constraints = checked_tools(
        request.tools, request.tool_choice, request.parallel_tool_calls, request.response_format, request.lenient_tools
    )
    images: list[ImageSource] = []
    return Conversation(_messages(request.messages, images), tools, _variables(request)), constraints, images


def _variables(request: ChatRequest) -> Json:
    variables: Json = typed(plain(request.arguments or {}, "arguments"), dict, "arguments")
    if taken := [name for name in _RESERVED if name in variables]:
        raise FieldError(f"arguments.{taken[0]}", "cannot be set, because the request gives it")
    if request.reasoning is not None:
        typed(request.reasoning, bool, "reasoning")
    typed(variables.get("enable_thinking", True), bool, "arguments.enable_thinking")  # "false" would turn it on
    request = replace(request, arguments=variables)
    asked = thinks(request, None, {})
    return _own_variables(request) | ({} if asked is None else {"enable_thinking": asked})


def _own_variables(request: ChatRequest) -> Json:
    """Its `arguments` and its effort. They override any effort but "none"."""
    given = dict(request.arguments or {})
    if (effort := request.reasoning_effort) is None:
        return given
    if effort not in EFFORTS:
        raise FieldError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}, not {effort!r:.40}")
    return given | {"reasoning_effort": effort} if effort == "none" else {"reasoning_effort": effort} | given


def _messages(given: Any, images: list[ImageSource]) -> list[Json]:
    messages: list[Json] = typed(plain(given, "messages"), list, "messages")
    if not messages:
        raise FieldError("messages", "is empty")
    unanswered: OrderedDict[str, None] = OrderedDict()  # of the last calls
    for index, message in enumerate(messages):
        role = typed(message, dict, where := f"messages[{index}]").get("role")
        if role not in _ROLES:
            raise FieldError(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {role!r:.40}")
        if role != "assistant" and "content" not in message:
            raise FieldError(f"{where}.content", "is missing")
        if role == "assistant" and isinstance(message.get("content"), list):
            _take_thoughts(message, f"{where}.content", images)
        message["content"] = _text(message.get("content"), f"{where}.content", images)
        for key in [key for key, value in message.items() if value is None]:  # templates ask only if a key is there
            del message[key]
        for key in ("name", "tool_call_id", *REASONING_KEYS):
            typed(message.get(key, ""), str, f"{where}.{key}")
        if calls := _calls(message, index):
            message["tool_calls"], unanswered = calls, OrderedDict.fromkeys(call["id"] for call in calls)
        if role in ("tool", "function"):
            message["role"] = "tool"
            message["tool_call_id"] = message.get("tool_call_id") or next(iter(unanswered), f"call_{index}")
            unanswered.pop(message["tool_call_id"], None)
    return messages


def _take_thoughts(message: Json, where: str, images: list[ImageSource]) -> None:
    """Move reasoning out of the content, where Mistral's clients put it."""
    thoughts, rest = [], []
    for index, part in enumerate(message["content"]):
        if isinstance(part, dict) and part.get("type") == "thinking":
            thoughts.append(_text(part.get("thinking"), f"{where}[{index}].thinking", images))
        else:
            rest.append(part)
    if thoughts:
        message |= {"content": rest, "reasoning_content": message.get("reasoning_content") or "\n".join(thoughts)}


def _text(content: Any, where: str, images: list[ImageSource]) -> str:
    """Its images are added to `images`. A line end parts two texts, but not a text and an image."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise FieldError(where, f"must be a string or a list of parts, not {content!r:.40}")
    pieces, last = [], None
    for index, part in enumerate(content):
        kind = typed(part, dict, field := f"{where}[{index}]").get("type")
        if kind == "tool_reference":  # every tool is in the prompt already, so its name is enough
            kind, part = "text", {"text": typed(part.get("name"), str, f"{field}.name")}
        if kind in ("text", "refusal"):
            pieces.append("\n" * (last in ("text", "refusal")) + typed(part.get(kind), str, f"{field}.{kind}"))
        elif kind == "image_url":
            url = given.get("url") if isinstance(given := part.get("image_url"), dict) else given
            pieces.append(mark(len(images)))
            images.append(ImageSource(typed(url, str, f"{field}.image_url.url"), field))
        else:
            raise FieldError(f"{field}.type", f"must be 'text' or 'image_url', not {kind!r:.40}")
        last = kind
    return "".join(pieces)


def _calls(message: Json, position: int) -> list[Json]:
    """Takes them out of the message, in today's form or the older function_call."""
    older = [{"function": message.pop("function_call")}] if "function_call" in message else []
    calls = typed(message.pop("tool_calls", None) or older, list, field := f"messages[{position}].tool_calls")
    if calls and message["role"] != "assistant":
        raise FieldError(field, "is not allowed: only the assistant can call tools")
    return [_call(call, f"{field}[{index}]", f"call_{position}_{index}") for index, call in enumerate(calls)]


def _call(call: Any, where: str, default_id: str) -> Json:
    function = function_of(call := as_function_call(call, where), where)
    if not (name := typed(function.get("name"), str, f"{where}.function.name")):
        raise FieldError(f"{where}.function.name", "is empty")
    return {
        "id": typed(call.get("id") or default_id, str, f"{where}.id"),
        "type": "function",
        "function": {"name": name, "arguments": _arguments(function.get("arguments"))},
    }


def _arguments(given: Any) -> Json:
    """Templates need an object, but a model may have written anything, or have been cut short."""
    value = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError, ArgumentError):
            value = plain(json.loads(given.strip() or "{}"), "arguments")
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": given}
