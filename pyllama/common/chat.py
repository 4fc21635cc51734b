"""Turns chat messages into the tokens of a prompt."""

import re
from collections.abc import Sequence

from pyllama.core.chat_template import ChatTemplate, Message
from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.core.tokenizer.vocab import Vocab, as_text

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PRIVATE_USE = range(0xF0000, 0x110000)


class ChatFormat:
    """Control tokens that are spelled out in a message stay text, unless `special_in_messages`."""

    def __init__(self, vocab: Vocab, template: str, *, special_in_messages: bool = False) -> None:
        self._vocab, self._source, self._template = vocab, template, ChatTemplate(template)
        self._special_in_messages = special_in_messages

    def tokens(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, and the start of the assistant's turn. BOS comes once, whoever adds it."""
        vocab = self._vocab
        messages, restore = self._disguise(messages)
        names = {f"{role}_token": vocab.texts[t] for role, t in vocab.roles.tokens.items() if t != NO_TOKEN}
        fragments = vocab.split_special(
            self._template.render(messages, True, tools=None, documents=None, **names), parse_control=True
        )
        tokens = vocab.encode_fragments(f.translate(restore) if isinstance(f, str) else f for f in fragments)
        return [vocab.bos, *tokens] if vocab.add_bos and tokens[:1] != [vocab.bos] else tokens

    def _disguise(self, messages: Sequence[Message]) -> tuple[Sequence[Message], dict[int, str]]:
        """Swap the first letter of each control token in a message for one that occurs nowhere else.

        The template's own control tokens can then be cut out, and the letters put back.
        """
        contents = "\n".join(as_text(message["content"]) for message in messages)
        found = [] if self._special_in_messages else self._vocab.control_texts_in(contents)
        if not found:
            return messages, {}
        taken = set(contents + self._source)
        unused = (chr(point) for point in _PRIVATE_USE if chr(point) not in taken)
        masks = dict(zip({text[0] for text in found}, unused, strict=False))
        first_letters = re.compile(f"(?={'|'.join(map(re.escape, found))})(?s:.)")
        disguised = [{**m, "content": first_letters.sub(lambda match: masks[match[0]], m["content"])} for m in messages]
        return disguised, {ord(mask): letter for letter, mask in masks.items()}
