"""What the tools print besides their results: progress, logs and errors, all on standard error."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from pyllama.errors import LlamaError
from pyllama.progress import Progress

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 5
_FRAME_SECONDS = 1 / 25
_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Reporter(logging.Handler):
    """Shows progress as a bar on a terminal, and otherwise as an occasional line."""

    def __init__(self) -> None:
        super().__init__()
        self._task = ""
        self._printed_at: dict[str, float] = {}  # by task, since compiling may interrupt another again and again
        self._bar: rich.progress.Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if not isinstance(record.msg, Progress):
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            print(prefix + self.format(record), file=sys.stderr)
        elif sys.stderr.isatty():
            self._draw(record.msg)
        elif self._is_due(record.msg):
            self._printed_at[record.msg.task] = time.monotonic()
            print(record.msg, file=sys.stderr)

    def _is_due(self, progress: Progress) -> bool:
        last = self._printed_at.get(progress.task)
        return last is None or (bool(progress.total) and time.monotonic() > last + _SECONDS_BETWEEN_LINES)

    def _draw(self, progress: Progress) -> None:
        import rich.console
        import rich.progress as bars

        if self._bar is None or progress.task != self._task:
            self.clear()
            columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn())
            console = rich.console.Console(file=sys.stderr)
            self._bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=False)
            self._bar.add_task(progress.task, total=progress.total)
            self._bar.start()
            self._task = progress.task
        self._bar.update(self._bar.task_ids[0], completed=progress.done)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


_reporter = _Reporter()


def note(text: str) -> None:
    _reporter.clear()
    print(text, file=sys.stderr)


def write(text: str) -> None:
    """To standard output at once, in UTF-8 and with its line ends as they are, whatever the locale."""
    _reporter.clear()
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()


def stream(chunks: Iterable[str]) -> None:
    """Write chunks as they come, but no oftener than a screen is drawn: each write wakes its reader on a busy core."""
    held, written_at = "", 0.0
    try:
        for chunk in chunks:
            held += chunk
            if time.monotonic() >= written_at + _FRAME_SECONDS:
                text, held, written_at = held, "", time.monotonic()
                write(text)
    finally:
        write(held)


def run_tool(name: str, verbose: bool, work: Callable[[], None]) -> int:
    """The exit status. A failure is one line, or a traceback if `verbose`."""
    logger = logging.getLogger("pyllama")
    logger.addHandler(_reporter)
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    logging.getLogger("pyllama.progress").setLevel(logging.INFO)
    try:
        work()
    except LlamaError as error:
        if verbose:
            raise
        note(f"{name}: error: {' '.join(str(error).splitlines())}")
        return 1
    except KeyboardInterrupt:
        note("")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return _BROKEN_PIPE
    except OSError as error:  # a full disk behind standard output, say
        note(f"{name}: error: {error}")
        return 1
    finally:
        _reporter.clear()
        logger.removeHandler(_reporter)
    return 0
