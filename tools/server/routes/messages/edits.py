"""The Messages API's context management: edits that clear old thinking and old tool results from a chat."""

import logging
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from pyllama.common.chat import ChatPrompt

from ...body import Fields
from ...errors import Json
from ...options import Count
from ..transcript import Typed, without_reasoning

log = logging.getLogger("pyllama.server")

CLEARED = "[This result was cleared to save space]"


class _Amount(Typed):
    value: Count = 0


class _Trigger(_Amount):
    type: Literal["input_tokens", "tool_uses"]


class _Edit(Typed):
    def applied(self, messages: list[Json], n_tokens: int) -> tuple[list[Json], Json | None]:
        """The edited messages, and what to report if any changed. `n_tokens` is their prompt's length."""
        raise NotImplementedError

    def is_worthwhile(self, cleared_tokens: int) -> bool:
        return True


class _ClearThinking(_Edit):
    keep: Literal["all"] | _Amount = Field(default_factory=lambda: _Amount(type="thinking_turns", value=1))

    def applied(self, messages: list[Json], n_tokens: int) -> tuple[list[Json], Json | None]:
        if self.keep == "all" or self.keep.type == "all":
            return messages, None
        messages, turns = without_reasoning(messages, self.keep.value)
        return messages, {"cleared_thinking_turns": turns} if turns else None


class _ClearToolUses(_Edit):
    trigger: _Trigger = Field(default_factory=lambda: _Trigger(type="input_tokens", value=100_000))
    keep: _Amount = Field(default_factory=lambda: _Amount(type="tool_uses", value=3))
    clear_at_least: _Amount | None = None
    clear_tool_inputs: bool | list[str] = False
    exclude_tools: list[str] = []

    def applied(self, messages: list[Json], n_tokens: int) -> tuple[list[Json], Json | None]:
        results = [at for at, message in enumerate(messages) if message["role"] == "tool"]
        older, excluded = results[: max(len(results) - self.keep.value, 0)], set(self.exclude_tools)
        cleared = [at for at in older if messages[at]["name"] not in excluded]
        if not cleared or (len(results) if self.trigger.type == "tool_uses" else n_tokens) <= self.trigger.value:
            return messages, None
        inputs, edited = self.clear_tool_inputs, messages.copy()
        names = set(inputs) if isinstance(inputs, list) else set()
        emptied = {messages[at]["tool_call_id"] for at in cleared if inputs is True or messages[at]["name"] in names}
        for at in cleared:
            edited[at] = messages[at] | {"content": CLEARED}
        for at, message in enumerate(messages[: cleared[-1]]):
            if calls := message.get("tool_calls"):
                calls = [_without_arguments(call) if call["id"] in emptied else call for call in calls]
                edited[at] = message | {"tool_calls": calls}
        return edited, {"cleared_tool_uses": len(cleared)}

    def is_worthwhile(self, cleared_tokens: int) -> bool:
        return not self.clear_at_least or cleared_tokens >= self.clear_at_least.value


def _without_arguments(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": {}}}


_EDITS: dict[str, type[_Edit]] = {
    "clear_thinking_20251015": _ClearThinking,
    "clear_tool_uses_20250919": _ClearToolUses,
}


class ContextManagement(Fields):
    edits: Annotated[list[Json], Field(max_length=8)] = []  # each may render the prompt again

    def prompt(
        self, messages: list[Json], prepare: Callable[[list[Json]], ChatPrompt]
    ) -> tuple[ChatPrompt, list[Json]]:
        """The prompt of the edited messages, and the API's `applied_edits`."""
        prompt, reports = prepare(messages), []
        for at, data in enumerate(self.edits):
            kind = str(data.get("type"))
            if kind not in _EDITS:
                log.warning("a context-management edit of type %r is ignored", kind[:60])
                continue
            edit = _EDITS[kind].parse(data, f"context_management.edits[{at}]")
            edited, report = edit.applied(messages, len(prompt.tokens))
            if report is None:
                continue
            shorter = prepare(edited)
            if edit.is_worthwhile(cleared := max(len(prompt.tokens) - len(shorter.tokens), 0)):
                messages, prompt = edited, shorter
                reports.append({"type": kind, **report, "cleared_input_tokens": cleared})
        return prompt, reports
