"""llama-cli's chat."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from pyllama.common.chat import ChatFormat, ChatPrompt, ChatRequest, ReplyParser
from pyllama.errors import ContextFullError

from .cli_session import Session, Turn
from .console import note

_HELP = "Ctrl-C stops a reply. /clear forgets the chat, /regen answers again, and /exit or Ctrl-D leaves."

Messages = list[dict[str, Any]]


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

    def run(self, text: str | None) -> None:
        session = self._session
        if session.keyboard:
            note(_HELP + (f"\n\n> {text}" if text and session.args.display_prompt else ""))
        while (text := self._next_message() if text is None else text) is not None:
            try:
                self._answer(text)
            except ContextFullError as error:
                if not session.keyboard:
                    raise
                note(f"error: {error}. Write less, or /clear the chat.")
            else:
                if session.args.single_turn:
                    return
            text = None

    def _next_message(self) -> str | None:
        while keyboard := self._session.keyboard:
            note("")
            text = keyboard.read("> ")
            command = "/exit" if text is None else text.strip()
            if command == "/exit":
                break
            if command == "/regen" and self._turns:
                *self._turns, asked, _ = self._turns
                return str(asked["content"])
            if command not in ("", "/clear", "/regen"):
                return text
            if command:
                self._turns = []
        return None

    def _prompt(self, turns: Messages) -> ChatPrompt:
        return self._format.prepare(replace(self._request, messages=[*self._request.messages, *turns]))

    def _answer(self, text: str) -> None:
        session, turns = self._session, [*self._turns, {"role": "user", "content": text}]
        prompt = self._prompt(turns)
        while session.limits.keep is not None and len(prompt.tokens) >= session.engine.room and len(turns) > 1:
            turns = turns[2 * max(1, len(turns) // 4) :]  # the older half, so that it is seldom read again
            prompt = self._prompt(turns)
        parser = prompt.parser()
        constraint = prompt.constraint or session.constraint
        job = session.reply(Turn(prompt.tokens, constraint, "", prompt.stops, prompt.shown, partial(_answer, parser)))
        session.close(job)
        self._turns = [*turns, parser.message()]
