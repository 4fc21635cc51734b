"""Learns how a template writes tools and calls, by rendering small chats with it."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from pyllama.common.chat.capabilities import QUESTION, RESULT, TOOLS, Capabilities, capabilities_of, probed
from pyllama.common.chat.fields import Json
from pyllama.common.chat.syntaxes import HARMONY, SYNTAXES, Syntax, as_json


class ToolCapabilities(NamedTuple):
    """How a chat template writes tools and calls, if it has a syntax that pyllama knows."""

    syntax: Syntax
    lists_tools: bool
    no_content: str | None  # the content of a message that only calls
    wants_text: bool  # arguments must be JSON text
    has_parallel: bool = True
    has_preamble: bool = True  # calls are still shown if there is content too

    def shaped(self, message: Json) -> Json:
        """A message with calls."""
        calls = message["tool_calls"]
        if self.wants_text:
            calls = [
                c | {"function": c["function"] | {"arguments": as_json(c["function"]["arguments"])}} for c in calls
            ]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


@lru_cache(maxsize=16)
def tool_capabilities_of(template: str) -> ToolCapabilities | None:
    """Detect a template's tool calling. None if calls and results have to be written into ordinary messages."""
    capabilities = capabilities_of(template)
    lists_tools = "Purpose1" in probed(template, capabilities, [QUESTION], TOOLS)
    calls = [_call("value1", "123456789"), _call("value2", "987654321")]

    def shown(tools: ToolCapabilities, count: int, content: str = "") -> str:
        calling = tools.shaped({"role": "assistant", "content": content, "tool_calls": calls[:count]})
        results = [RESULT | {"tool_call_id": call["id"]} for call in calls[:count]]
        text = probed(template, capabilities, [QUESTION, calling, *results], TOOLS if lists_tools else None)
        return _squeezed(text.partition(QUESTION["content"])[2])

    for wants_text, no_content in product((False, True), (None, "")):
        tools = ToolCapabilities(HARMONY, lists_tools, no_content, wants_text)
        text = shown(tools, 1)
        if "Result1" not in text or (no_content is None and "None" in text.partition("Result1")[0]):
            continue
        if syntax := _syntax_in(text, calls[0], capabilities):
            has_parallel, has_preamble = "value2" in shown(tools, 2), "value1" in shown(tools, 1, "Preamble1")
            return tools._replace(syntax=syntax, has_parallel=has_parallel, has_preamble=has_preamble)
    return None


def _call(value: str, call_id: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _syntax_in(text: str, call: Json, capabilities: Capabilities) -> Syntax | None:
    if capabilities.has_channels:
        return HARMONY if f"{HARMONY.start}probe" in text and '{"key":"value1"}' in text else None
    # DeepSeek-R1's template leaves out the closing after a single call.
    return next((s for s in SYNTAXES if s.hint + _squeezed(s.write([call]).removesuffix(s.closing)) in text), None)
