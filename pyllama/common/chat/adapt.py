"""Rewrites a conversation so that a template shows all of it."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from pyllama.common.chat import repairs
from pyllama.common.chat.capabilities import TOOLS, Capabilities, capabilities_of, probed
from pyllama.common.chat.fields import Json
from pyllama.common.chat.repairs import OF_CALLS, OF_ROLES, OF_TURNS, Messages, Repair, as_user, joined, sample
from pyllama.common.chat.request import REASONING_KEYS, Conversation
from pyllama.common.chat.syntax.description import Syntax, as_json
from pyllama.common.chat.syntax.written import HERMES
from pyllama.common.chat.tool_capabilities import ToolCapabilities

ALL_REPAIRS = frozenset(OF_CALLS + OF_ROLES + OF_TURNS)
_EXAMPLE = {"id": "a1b2c3d4e", "function": {"name": "function_name", "arguments": {"argument_name": "value"}}}


def adapted(
    chat: Conversation, capabilities: Capabilities, native: ToolCapabilities | None, needed: Collection[Repair]
) -> Conversation:
    """The conversation in the template's roles and fields, with the `needed` repairs."""

    def repaired(messages: Messages, table: Sequence[Repair]) -> Messages:
        for repair in table:
            messages = repair.apply(messages) if repair in needed else messages
        return messages

    messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in chat.messages]
    tools = chat.tools
    if native:
        messages = repaired(messages, [repairs.IN_ORDER]) if native.has_parallel else repairs.one_call_a_turn(messages)
        messages = messages if native.has_preamble else repairs.preambles_apart(messages)
        messages = repaired(messages, [*OF_CALLS, repairs.NAMES_LOOKED_UP])
    elif tools or not capabilities.has_results or any("tool_calls" in message for message in messages):
        messages = _spelled_out(repairs.results_in_order(messages))
    if tools and not (native and native.lists_tools):
        messages, tools = _with_rule(messages, _tool_rule(tools, native.syntax if native else HERMES)), []
    messages = repaired(messages if capabilities.has_system else as_user(messages, "system"), OF_ROLES + OF_TURNS)
    messages = [_with_reasoning(message, capabilities) for message in messages]
    if native:
        messages = [native.shaped(message) if "tool_calls" in message else message for message in messages]
    return Conversation(messages, tools, chat.variables)


@lru_cache(maxsize=32)
def repairs_for(template: str, has_tools: bool, native: ToolCapabilities | None) -> frozenset[Repair]:
    """The repairs that help this template with their samples. With tools, some templates take another path."""
    capabilities = capabilities_of(template)

    def shown(messages: Messages, needed: Collection[Repair]) -> str:
        chat = adapted(Conversation(messages, TOOLS * has_tools, {}), capabilities, native, needed)
        return probed(template, capabilities, chat.messages, chat.tools, more={"enable_thinking": True})

    def failures(samples: Sequence[str], needed: Collection[Repair]) -> int:
        """Count the texts that these samples lose."""
        prompts = [(shown(messages, needed), texts) for messages, texts in map(sample, samples)]
        return sum(text not in prompt for prompt, texts in prompts for text in texts)

    if failures(["u a u"], ()):  # it is not meant to show a whole history
        return frozenset(repairs.OF_SYSTEMS)
    # A sample may need other repairs too, and one repair may do another's job. So the mildest are tried first, with
    # all those of calls in place, and these are weighed twice.
    of_calls = OF_CALLS if native else ()
    needed = set(of_calls)
    for repair in (*OF_TURNS, *reversed(OF_ROLES), *of_calls, *of_calls):
        needed.discard(repair)
        if (lost := failures(repair.samples, needed)) and failures(repair.samples, needed | {repair}) < lost:
            needed.add(repair)
    if capabilities.has_channels:  # there it is reasoning; as an answer, it would teach the model to stop before calls
        needed.discard(repairs.PREAMBLES_APART)
    if native and native.syntax.has_ids and "[TOOL_CALLS]" in template:  # even one that does not check them
        needed.add(repairs.SHORT_IDS)
    (*head, first, second), _ = sample("u cc r r")
    swapped = [first | {"tool_call_id": second["tool_call_id"]}, second | {"tool_call_id": first["tool_call_id"]}]
    if shown([*head, *swapped], needed) in ("", shown([*head, first, second], needed)):  # only its place tells
        needed.add(repairs.IN_ORDER)
    plain, named = (shown([*head, first | name, second], needed) for name in ({}, {"name": "Name1"}))
    if "Name1" in named and named.replace("Name1", head[-1]["tool_calls"][0]["function"]["name"]) == plain:
        needed.add(repairs.NAMES_LOOKED_UP)  # it would find the same name itself
    return frozenset(needed)


def _with_reasoning(message: Json, capabilities: Capabilities) -> Json:
    """Templates differ in where they look for reasoning."""
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if reasoning is None:
        return message
    # Harmony shows the content beside a call as the reasoning, and refuses to have both.
    if capabilities.has_channels and message["content"] and "tool_calls" in message:
        message, reasoning = message | {"content": ""}, joined(reasoning, message["content"])
        return message | dict.fromkeys(REASONING_KEYS, reasoning)
    return dict.fromkeys(REASONING_KEYS, reasoning) | message


def _tool_rule(tools: Sequence[Json], syntax: Syntax) -> str:
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    return (
        f"You are good at calling functions, and you have these:\n<tools>\n{listing}\n</tools>\n\n"
        "If no function fits, or you have its result, answer in words. "
        f"Otherwise the output MUST be in exactly this format:\n{syntax.write([_EXAMPLE])}"
    )


def _with_rule(messages: Messages, rule: str) -> Messages:
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": rule}, *messages]
    return [first | {"content": joined(first["content"], rule)}, *messages[1:]]


def _spelled_out(messages: Messages) -> Messages:
    result = []
    for message in messages:
        if message["role"] == "tool":
            message = message | {"content": repairs.tagged_result(message)}
        elif calls := message.get("tool_calls"):
            message = message | {"content": joined(message["content"], HERMES.write(calls))}
            del message["tool_calls"]
        result.append(message)
    return as_user(result, "tool")
