"""llama-cli's chat."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from pyllama.common.chat import ChatFormat, ChatPrompt, ChatRequest, ReplyParser
from pyllama.errors import ArgumentError, ContextFullError, LlamaError

from ..console import note
from .session import Session

_HELP = "Ctrl-C stops a reply. /clear forgets the chat, /regen answers again, and /exit or Ctrl-D leaves."
_IMAGE_HELP = "\n/image PATH adds an image to your next message."

Messages = list[dict[str, Any]]
Content = str | list[dict[str, Any]]


def _answer(parser: ReplyParser, texts: Iterator[str]) -> Iterator[str]:
    """The reply without its reasoning, which goes to standard error."""
    is_thinking = False
    for text in chain(texts, [None]):
        for delta in parser.push(text or "", last=text is None):
            thought, content = delta.get("reasoning_content") or "", delta.get("content") or ""
            if thought:
                print("" if is_thinking else "[Start thinking]\n", thought, sep="", end="", file=sys.stderr, flush=True)
                is_thinking = True
            if content and is_thinking:
                note("\n[End thinking]\n")
                is_thinking = False
            yield content


class Chat:
    """`request` has the opening messages, and the options for every turn."""

    def __init__(self, session: Session, format: ChatFormat, request: ChatRequest) -> None:
        self._session, self._format, self._request = session, format, request
        self._turns: Messages = []  # the user's and the model's, by turns
        self._attached: list[str] = []  # images, as data URLs, for the next message

    def run(self, text: str | None, images: Sequence[str]) -> None:
        session = self._session
        if session.keyboard:
            asked = f"\n\n> {text}" if text and session.args.display_prompt else ""
            note(_HELP + _IMAGE_HELP * bool(session.engine.image_cache) + asked)
        self._attached = list(images)
        content = None if text is None else self._content(text)
        while (content := self._next_message() if content is None else content) is not None:
            try:
                self._answer(content)
            except ContextFullError as error:
                if not session.keyboard:
                    raise
                unsent = "" if isinstance(content, str) else " The message's images were not kept."
                note(f"error: {error}. Write less, or /clear the chat.{unsent}")
            else:
                if session.args.single_turn:
                    return
            content = None

    def _content(self, text: str) -> Content:
        """A new message, which takes the images that were waiting."""
        attached, self._attached = [{"type": "image_url", "image_url": url} for url in self._attached], []
        return [*attached, {"type": "text", "text": text}] if attached else text

    def _next_message(self) -> Content | None:
        while keyboard := self._session.keyboard:
            note("")
            text = keyboard.read("> ")
            if text is None or (command := text.strip()) == "/exit":
                break
            if command == "/regen" and self._turns:
                *self._turns, asked, _ = self._turns
                content: Content = asked["content"]
                return content
            if command.split(maxsplit=1)[:1] == ["/image"]:
                self._attach(command.removeprefix("/image").strip())
            elif command not in ("", "/clear", "/regen"):
                return self._content(text)
            elif command == "/clear":
                self._turns, self._attached = [], []
        return None

    def _attach(self, text: str) -> None:
        try:
            if not (cache := self._session.engine.image_cache):
                raise ArgumentError("this model has no vision projector: name its file with --mmproj")
            from .images import pasted_paths, read_image  # Pillow is slow to import

            urls = {}
            for path in pasted_paths(text):
                urls[path], image = read_image(path)
                cache.scaled(urls[path], decoded=image)  # the projector may refuse its shape
        except LlamaError as error:
            note(f"error: {error}")
        else:
            self._attached += urls.values()
            note(f"Added {', '.join(urls)} to your next message.")

    def _prompt(self, turns: Messages) -> ChatPrompt:
        return self._format.prepare(replace(self._request, messages=[*self._request.messages, *turns]))

    def _answer(self, content: Content) -> None:
        session, turns = self._session, [*self._turns, {"role": "user", "content": content}]
        prompt = self._prompt(turns)
        while session.params.n_keep is not None and len(prompt.tokens) >= session.engine.max_seq_len and len(turns) > 1:
            turns = turns[2 * max(1, len(turns) // 4) :]  # the older half, so that it is seldom prefilled again
            prompt = self._prompt(turns)
        parser = prompt.parser()
        job = session.reply(prompt.tokens, chat=prompt, present=partial(_answer, parser))
        session.close(job)
        self._turns = [*turns, parser.message()]
