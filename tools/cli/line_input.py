"""Reads the user's turns from a terminal."""

import sys
from collections.abc import Callable


def _plain_line(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _edited_line() -> Callable[[str], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    return lambda prompt: session.prompt(prompt)


class LineInput:
    """With `editing` there are history and the usual keys. A backslash at the end of a line continues it."""

    def __init__(self, editing: bool) -> None:
        self._line = _edited_line() if editing else _plain_line

    def read(self, prompt: str) -> str | None:
        """None after Ctrl-D or Ctrl-C."""
        try:
            text = self._line(prompt)
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{self._line('. ')}"
        except (EOFError, KeyboardInterrupt):
            return None
        return text
