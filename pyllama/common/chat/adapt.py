"""Rewrites a conversation so that a template shows all of it."""

import hashlib
import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from pyllama.common.chat.capabilities import Capabilities
from pyllama.common.chat.fields import Json
from pyllama.common.chat.request import REASONING_KEYS, Conversation
from pyllama.common.chat.syntaxes import HERMES, Syntax, as_json
from pyllama.common.chat.tool_capabilities import ToolCapabilities

_EXAMPLE = {"id": "a1b2c3d4e", "function": {"name": "function_name", "arguments": {"argument_name": "value"}}}
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")


def adapted(chat: Conversation, capabilities: Capabilities, native: ToolCapabilities | None) -> Conversation:
    messages = [_with_aliases(message, capabilities) for message in chat.messages]
    tools = chat.tools
    if native:
        messages = _for_template(messages, native)
    elif tools or not capabilities.has_results or any("tool_calls" in message for message in messages):
        messages = _spelled_out(messages)
    if tools and not (native and native.lists_tools):
        messages, tools = _with_rule(messages, _tool_rule(tools, native.syntax if native else HERMES)), []
    if not capabilities.has_system:
        messages = _as_user(messages, "system")
    elif not capabilities.has_many_systems:
        opening = list(takewhile(lambda message: message["role"] == "system", messages))
        merged = [opening[0] | {"content": _joined(*(message["content"] for message in opening))}] if opening else []
        messages = merged + _as_user(messages[len(opening) :], "system")
    return Conversation(messages, tools, chat.variables)


def completed(tools: Sequence[Json]) -> list[Json]:
    """Fill in the fields of tools that OpenAI lets a client leave out, but some templates need."""
    functions = [{"description": "", **{k: v for k, v in t["function"].items() if v is not None}} for t in tools]
    for function in functions:
        schema = {"type": "object", "properties": {}, "required": []} | function.get("parameters", {})
        described = {k: {"description": "", **v} if isinstance(v, dict) else v for k, v in schema["properties"].items()}
        function["parameters"] = schema | {"properties": described}
    return [{"type": "function", "function": function} for function in functions]


def _with_aliases(message: Json, capabilities: Capabilities) -> Json:
    """Templates differ in their names for a role and for reasoning."""
    if message["role"] == "developer":
        return message | {"role": "system"}
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    # Harmony shows the content beside a call as the reasoning, and refuses to have both.
    if reasoning is None or (capabilities.has_channels and message["content"] and "tool_calls" in message):
        return message
    return dict.fromkeys(REASONING_KEYS, reasoning) | message


def _tool_rule(tools: Sequence[Json], syntax: Syntax) -> str:
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    return (
        f"You are good at calling functions, and you have these:\n<tools>\n{listing}\n</tools>\n\n"
        "If no function fits, or you have its result, answer in words. "
        f"Otherwise the output MUST be in exactly this format:\n{syntax.write([_EXAMPLE])}"
    )


def _with_rule(messages: list[Json], rule: str) -> list[Json]:
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": rule}, *messages]
    return [first | {"content": _joined(first["content"], rule)}, *messages[1:]]


def _joined(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def _as_user(messages: list[Json], role: str) -> list[Json]:
    """Messages of that role join the user's beside them, because many templates insist that roles alternate."""
    result = []
    for _, group in groupby(messages, lambda message: message["role"] in (role, "user")):
        run = list(group)
        if any(message["role"] == role for message in run):
            run = [{"role": "user", "content": _joined(*(message["content"] for message in run))}]
        result += run
    return result


def _spelled_out(messages: list[Json]) -> list[Json]:
    result = []
    for message in messages:
        if message["role"] == "tool":
            message = message | {"content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            message = message | {"content": _joined(message["content"], HERMES.write(calls))}
            del message["tool_calls"]
        result.append(message)
    return _as_user(result, "tool")


def _for_template(messages: list[Json], native: ToolCapabilities) -> list[Json]:
    result = []
    for message in messages if native.has_parallel else _one_call_a_turn(messages):
        if native.syntax.id_mark:
            message = _with_short_ids(message)
        if "tool_calls" in message and message["content"] and not native.has_preamble:
            result.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        result.append(native.shaped(message) if "tool_calls" in message else message)
    return result


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call is followed by its own result."""
    turns: list[list[Json]] = []
    turn_of: dict[str, list[Json]] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            later = {"role": "assistant", "content": ""}
            turns += [[(later if index else message) | {"tool_calls": [call]}] for index, call in enumerate(calls)]
            turn_of = {call["id"]: turn for call, turn in zip(calls, turns[-len(calls) :], strict=True)}
        elif message["role"] == "tool" and message["tool_call_id"] in turn_of:
            turn_of[message["tool_call_id"]].append(message)
        else:
            turns.append([message])
            turn_of = {}
    return [message for turn in turns for message in turn]


def _with_short_ids(message: Json) -> Json:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        return call_id if _MISTRAL_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message
