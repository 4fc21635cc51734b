"""An HTTP connection that gives up on a stalled client. uvicorn's own waits for ever."""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger("pyllama.server")

_CHECKS = 4  # in each timeout


class Connection(H11Protocol):
    """Is cut once the client has spent `timeout` seconds on a request's headers, or without reading its reply."""

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._interval, self._stalls = timeout / _CHECKS, 0
        self._unsent = 0  # bytes, at the last check

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._interval, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._stalls = 0
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._stalls = 0
        super().resume_writing()

    def _check(self) -> None:
        if self.scheme == "https" and self.transport.is_closing():
            return  # asyncio limits how long that takes, and such a transport may no longer be asked anything
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        is_serving = self.cycle is not None and not self.cycle.response_complete
        is_idle = self.timeout_keep_alive_task is not None  # which has a time limit of its own
        is_stalled = self._unsent >= before if self._unsent else not (is_serving or is_idle)
        self._stalls = self._stalls + 1 if is_stalled else 0
        if self._stalls > _CHECKS:
            log.info("a connection timed out: its %s", "reply was not read" if self._unsent else "request never ended")
            self.transport.abort()  # closing would wait for the unsent bytes
        else:
            self._timer = self.loop.call_later(self._interval, self._check)
