"""Chat prompts in llama.cpp's built-in formats."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyllama.core.chat.builtin_templates import BUILTIN_TEMPLATES
from pyllama.core.chat.template_detection import detect_template
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import ArgumentError, TemplateError


@dataclass(slots=True)
class llama_chat_message:
    role: str | bytes
    content: str | bytes


def llama_chat_apply_template(tmpl: str | bytes | None, chat: Sequence[llama_chat_message], add_ass: bool) -> str:
    """The prompt for a chat, with the start of the assistant's turn if `add_ass`.

    `tmpl` is a built-in name, None for chatml, or a Jinja template, which is not run but matched to a built-in format.
    """
    builtin = detect_template("chatml" if tmpl is None else as_text(tmpl))
    if builtin is None:
        raise TemplateError(f"the template is none of the built-in ones, which are: {', '.join(BUILTIN_TEMPLATES)}")
    if not isinstance(chat, Sequence) or not all(isinstance(message, llama_chat_message) for message in chat):
        raise ArgumentError("chat must be a sequence of llama_chat_message")
    return builtin.render([(as_text(message.role), as_text(message.content)) for message in chat], bool(add_ass))


def llama_chat_builtin_templates() -> list[str]:
    """The names that llama_chat_apply_template takes."""
    return list(BUILTIN_TEMPLATES)
