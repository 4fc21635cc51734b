"""Learns how a template takes tools and calls, by rendering small chats with it."""

import json
import logging
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from pyllama.common.chat.capabilities import RESULT, capabilities_of
from pyllama.common.chat.fields import Json
from pyllama.common.chat.syntax.description import Syntax, as_json
from pyllama.common.chat.syntax.learn_calls import Unlearnable, learn_calls
from pyllama.common.chat.syntax.learn_layout import layout_of
from pyllama.common.chat.syntax.probes import CALL, CONTENT, FUNCTIONS, PURPOSE, VALUES, Prober
from pyllama.common.chat.syntax.written import ANY_NAME_MARKERS, HARMONY, UNWRITTEN_CALLS
from pyllama.common.chat.templates import variables_of
from pyllama.owner import owned_cache

log = logging.getLogger(__name__)


class ToolCapabilities(NamedTuple):
    """How a chat template takes tools and calls, and the syntax in which its model writes them."""

    syntax: Syntax
    lists_tools: bool
    no_content: str | None = ""  # the content of a message that only calls
    wants_text: bool = False  # arguments must be JSON text
    has_parallel: bool = True
    has_preamble: bool = True  # calls are still shown if there is content too
    writes_calls: bool = True  # or else they have to be written into the content

    def shaped(self, message: Json) -> Json:
        """A message with calls."""
        calls = message["tool_calls"]
        if not self.writes_calls:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": (message["content"] or "") + self.syntax.write(calls)}
        if self.wants_text:
            calls = [
                c | {"function": c["function"] | {"arguments": as_json(c["function"]["arguments"])}} for c in calls
            ]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


def tool_capabilities_of(template: str, variables: Json | None = None) -> ToolCapabilities | None:
    """Learn a template's tool calling, which its variables may change. None if it has no syntax of its own."""
    read = {name: value for name, value in (variables or {}).items() if name in variables_of(template)}
    read.pop("enable_thinking", None)
    return _learnt(template, json.dumps(read, sort_keys=True))


@owned_cache(64)
def _learnt(template: str, variables: str) -> ToolCapabilities | None:
    listing = Prober(template, variables, has_tools=True)
    prompt = listing.whole_prompt()
    lists_tools = PURPOSE in prompt
    for names_in_ids, wants_text, no_content in product((False, True), (False, True), (None, "")):
        prober = Prober(template, variables, wants_text, no_content, names_in_ids, lists_tools)
        text, has_result, _ = prober.turn(CALL, then=RESULT).partition(RESULT["content"])
        if not has_result or (no_content is None and "None" in text):
            continue
        with suppress(Unlearnable):
            return ToolCapabilities(
                _syntax(prober, text),
                lists_tools,
                no_content,
                wants_text,
                has_parallel=FUNCTIONS[1] in prober.turn(CALL, CALL, then=RESULT),
                has_preamble=VALUES[0] in prober.turn(CALL, content=CONTENT, then=RESULT),
            )
    if not lists_tools:
        return None
    syntax = next((syntax for sign, syntax in UNWRITTEN_CALLS.items() if sign in prompt), None)
    if syntax and capabilities_of(template).has_results:
        return ToolCapabilities(_with_names(syntax), True, writes_calls=False)
    log.warning("the chat template takes tools, but does not show how a call is written, so Hermes's syntax is used")
    return None


def _syntax(prober: Prober, turn: str) -> Syntax:
    """`turn` has one call."""
    if capabilities_of(prober.template).has_channels:
        if f"to=functions.{FUNCTIONS[0]}" in turn and json.dumps(CALL).replace(" ", "") in turn.replace(" ", ""):
            return HARMONY
        raise Unlearnable
    syntax = learn_calls(prober, layout_of(prober.template))
    # A template that prints an object of arguments as Python does was meant to be given their JSON.
    if repr(CALL) in turn and as_json(CALL) in prober._replace(wants_text=True).turn(CALL):
        raise Unlearnable
    return _with_names(syntax)


def _with_names(syntax: Syntax) -> Syntax:
    return syntax._replace(takes_any_name=any(marker in syntax.opening + syntax.start for marker in ANY_NAME_MARKERS))
