"""Renders the probe chats from whose differences a template's syntax is learnt."""

import json
from typing import Any, NamedTuple

from pyllama.common.chat.capabilities import QUESTION, RESULT, capabilities_of, probed
from pyllama.common.chat.fields import Json
from pyllama.common.chat.request import REASONING_KEYS
from pyllama.common.chat.syntax.description import as_json

THOUGHT, CONTENT, PURPOSE = "Zthought", "Zcontent", "Zpurpose"
FUNCTIONS, KEYS, IDS = ("Zfirst", "Zsecond"), ("Zka", "Zkb"), ("Zidfirst1", "Zidsecond")
VALUES = ("Zva", "Zvb")
CALL = {KEYS[0]: VALUES[0]}  # the arguments of the plainest call
EOS = "<|Zeos|>"
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Prober(NamedTuple):
    """A template, and the shapes in which it takes a message with calls. Renderings begin after the user's text."""

    template: str
    variables: str = "{}"  # as JSON
    wants_text: bool = False
    no_content: str | None = ""
    names_in_ids: bool = False  # as Kimi's templates need, which print only a call's id
    has_tools: bool = False  # even in chats with no calls

    def whole_prompt(self, **more: Any) -> str:
        return self._rendered([], [{}] * self.has_tools, True, more)

    def prompt(self, **more: Any) -> str:
        return _after_question(self.whole_prompt(**more))

    def turn(self, *calls: Json, content: str = "", thought: str = "", then: Json | None = None) -> str:
        """The assistant's turn, with a call for each object of arguments. Empty if the template refuses it."""
        ids = [f"functions.{name}:{at}" for at, name in enumerate(FUNCTIONS)] if self.names_in_ids else IDS
        made = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": self._shaped(arguments)}}
            for call_id, name, arguments in zip(ids, FUNCTIONS, calls, strict=False)
        ]
        message: Json = {"role": "assistant", "content": content or (self.no_content if calls else "")}
        message |= {"tool_calls": made} if made else {}
        later = [then] if then else []
        if then is RESULT:
            later = [RESULT | {"tool_call_id": ids[at], "name": FUNCTIONS[at]} for at in range(len(made))]
        with_thought = message | dict.fromkeys(REASONING_KEYS, thought)
        listed = list(calls) or [{}] * self.has_tools
        # A few templates insist on reasoning, though it be empty.
        text = "" if thought else self._rendered([message, *later], listed, False, {})
        return _after_question(text or self._rendered([with_thought, *later], listed, False, {}))

    def _shaped(self, arguments: Json) -> Json | str:
        return as_json(arguments) if self.wants_text else arguments

    def _rendered(self, messages: list[Json], calls: list[Json], prompt: bool, more: Json) -> str:
        tools = [_tool(name, arguments) for name, arguments in zip(FUNCTIONS, calls, strict=False)]
        variables = {"enable_thinking": True} | json.loads(self.variables) | {"eos_token": EOS} | more
        return probed(self.template, capabilities_of(self.template), [QUESTION, *messages], tools, prompt, variables)


def _tool(name: str, arguments: Json) -> Json:
    properties = {key: _schema(value) for key, value in (arguments or {KEYS[0]: ""}).items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": PURPOSE, "parameters": parameters}}


def _schema(value: Any) -> Json:
    schema: Json = {"type": _TYPES.get(type(value), "null"), "description": "A key"}
    if isinstance(value, dict):
        return schema | {"properties": {k: _schema(v) for k, v in value.items()}, "additionalProperties": _schema("")}
    return schema | ({"items": _schema(value[0])} if isinstance(value, list) else {})


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION["content"])[2]
