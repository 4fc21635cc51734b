"""Assistant prefill: the reply continues the assistant's last message, where a new turn would begin."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.chat.request import REASONING_KEYS, Conversation
from pyllama.common.chat.syntax.description import ReplyForm
from pyllama.core.chat.budget import TemplateLimitError
from pyllama.errors import ArgumentError, FieldError, TemplateError

RenderChat = Callable[[Conversation, bool], str]  # with the start of the assistant's turn, or without


def earlier(chat: Conversation) -> Conversation:
    """The chat without the message that is continued."""
    return chat._replace(messages=chat.messages[:-1])


def require_continuable(messages: list[Json]) -> None:
    where = f"messages[{len(messages) - 1}]"
    if messages[-1]["role"] != "assistant":
        raise ArgumentError(f"continue_final_message needs the assistant's message last, but {where} is not")
    if "tool_calls" in messages[-1]:
        raise FieldError(where, "calls tools, so it cannot be continued")
    if len(messages) == 1:
        raise FieldError(where, "cannot be continued, because no message comes before it")


class Prefill(NamedTuple):
    """The assistant's message that the reply continues. `turn` is the form that a new turn would have."""

    turn: ReplyForm
    reasoning: str
    content: str
    is_answering: bool
    has_tags: bool  # the caller wrote the reasoning's tags, and the layout around them

    @classmethod
    def of(cls, message: Json, turn: ReplyForm) -> "Prefill | None":
        """Read the last message as a prefill. None if there is nothing that this template could continue."""
        content, think_tags = message["content"], turn.layout.think_tags if turn.begins_in != "answer" else None
        if (
            think_tags
            and think_tags.start
            and not turn.layout.has_sections
            and content.lstrip().startswith(think_tags.start)
        ):
            reasoning, end, content = content.lstrip().removeprefix(think_tags.start).partition(think_tags.end)
            return cls(turn, reasoning, content, bool(end), True)
        reasoning = next((message[key] for key in REASONING_KEYS if key in message), "")
        if content or (reasoning and think_tags):
            return cls(turn, reasoning, content, bool(content), False)
        return None

    @property
    def form(self) -> ReplyForm:
        return self.turn._replace(begins_in="answer" if self.is_answering else "reasoning", continues=True)

    def added_to(self, chat: Conversation) -> Conversation:
        """Put the prefill's text among the chat's messages, so that control tokens in it stay text too."""
        message = {"role": "assistant", "content": self.content}
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return chat._replace(messages=[*chat.messages, message | reasoning])

    def text(self, chat: Conversation, render: RenderChat) -> str:
        """Render the prompt. The template writes an answer itself, unless it would lose reasoning or an opening."""
        opening, message = render(earlier(chat), True), chat.messages[-1]
        if self.is_answering and not self.has_tags:
            whole = _up_to_end_of_content(chat, render)
            reasoning = message.get("reasoning_content", "").strip() if self.turn.reasoning.tags else ""
            if whole.startswith(opening) and reasoning in whole[len(opening) :]:
                return whole
        return self._with_reasoning(opening, message.get("reasoning_content", "")) + str(message["content"])

    def _with_reasoning(self, opening: str, reasoning: str) -> str:
        turn, layout = self.turn, self.turn.layout
        if turn.begins_in == "answer":
            return opening
        answer_start = "".join(layout.answer_starts[:1])
        if layout.think_tags is None or not (turn.begins_in or reasoning or self.has_tags):
            return opening + _spaced(opening, answer_start)
        start, end = layout.think_tags
        if not turn.begins_in:
            opening += _spaced(opening, start)
        elif self.has_tags and reasoning[:1].isspace():
            opening = opening.rstrip()
        end += layout.header
        return opening + reasoning + (end + _spaced(end, answer_start)) * self.is_answering


def _spaced(text: str, markup: str) -> str:
    """Markup that is to follow a text, with a space if two words would run together."""
    return " " * (text[-1:].isalnum() and markup[:1].isalnum()) + markup


def _up_to_end_of_content(chat: Conversation, render: RenderChat) -> str:
    """Empty if the template refuses. The mark also keeps it from trimming the content's end."""
    last, mark = chat.messages[-1], secrets.token_hex(16)
    marked = chat._replace(messages=[*chat.messages[:-1], last | {"content": last["content"] + mark}])
    try:
        text, found, _ = render(marked, False).partition(mark)
    except TemplateLimitError:
        raise
    except TemplateError:
        return ""
    return text if found else ""
