"""The server's log: a line for each request, without its text, and no warning twice."""

import logging
import re
import time
from dataclasses import dataclass, field
from functools import lru_cache
from http import HTTPStatus
from itertools import count
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyllama.common.generation import Job

from .errors import HttpError

log = logging.getLogger("pyllama.server")

_ENTRY = "pyllama.log"  # in a request's scope
_KEPT_WARNINGS = 4096


@dataclass
class LogEntry:
    """What became of a request."""

    status: int = 0  # as it was sent
    is_whole: bool = False
    error: HttpError | None = None  # a stream can fail after its status
    jobs: list[Job] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [_status(self.status)] if self.status else []
        if self.error and self.error.status != self.status:
            parts.append(f"then {_status(self.error.status)}")
        if self.error and (name := re.match(r"\w+(\[\d+\])?", self.error.field or "")):
            parts.append(f"in {name[0]}")  # the message, or a deeper key, could quote the request
        if self.jobs:
            prompt = sum(len(job.prompt) for job in self.jobs)
            cached = sum(job.reply.cached_tokens for job in self.jobs)
            generated = sum(len(job.reply.tokens) for job in self.jobs)
            parts.append(f"{prompt} prompt tokens ({cached} cached), {generated} generated")
        return ", ".join(parts if self.is_whole else [*parts, "the connection closed early"])


def _status(code: int) -> str:
    return f"{code} {HTTPStatus(code).phrase}"


def log_entry(scope: Scope) -> LogEntry:
    entry: LogEntry = scope.setdefault(_ENTRY, LogEntry())
    return entry


class RequestLog:
    """Logs each request once it has ended. The query is left out, since it may hold a key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry, started = log_entry(scope), time.perf_counter()

        async def noting(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            entry.is_whole = "body" in message and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            path, seconds = quote(scope["path"][:200]), time.perf_counter() - started
            log.info("%s %s: %s, %.3f s", scope["method"][:20], path, entry, seconds)
            del scope[_ENTRY]  # an idle connection keeps its last scope


def warn_only_once() -> None:
    """Drop a warning that was given lately, since a client sends the same fields with each request."""
    times_given = lru_cache(_KEPT_WARNINGS)(lambda _: count())

    def is_new(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or next(times_given(hash(record.getMessage()))) == 0

    for handler in logging.getLogger("pyllama").handlers:
        handler.addFilter(is_new)
