"""The socket, its connections, and the thread that serves HTTP on it."""

import asyncio
import errno
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from pyllama.errors import ArgumentError

log = logging.getLogger("pyllama.server")


_SECONDS_TO_CLOSE = 2  # for clients to take their last bytes
_UNSENT_BYTES = 64 << 10  # that the system takes for a connection; its megabytes would hide a stream that nobody reads
_CHECKS = 4  # in each timeout


class Connection(H11Protocol):
    """An HTTP connection that is cut once the client has spent `timeout` seconds on its headers, or without reading.

    uvicorn's own waits for ever.
    """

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


def is_socket_path(host: str) -> bool:
    return host.endswith(".sock")


def _remove_if_stale(path: str) -> None:
    """Remove the socket of a server that was killed. A live one, and any other kind of file, stays."""
    if Path(path).is_socket() and not os.path.islink(path):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    if (is_unix := is_socket_path(host)) and not hasattr(socket, "AF_UNIX"):
        raise ArgumentError(f"cannot listen on {host}: Python has no Unix sockets on this system; give an address")
    try:
        if is_unix:
            _remove_if_stale(host)
            listener = socket.create_server(host, family=socket.AF_UNIX)
        else:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            listener = socket.create_server(address, family=family, backlog=2048)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
            with suppress(AttributeError, OSError):  # not every system has it
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    except (OSError, UnicodeError) as error:
        reason = "it is in use" if getattr(error, "errno", 0) == errno.EADDRINUSE else error
        raise ArgumentError(f"cannot listen on {host if is_unix else f'{host} port {port}'}: {reason}") from None
    try:
        yield listener
    finally:
        listener.close()
        if is_unix:
            with suppress(OSError):
                os.unlink(host)


def _url(listener: socket.socket, scheme: str) -> str:
    address = listener.getsockname()
    if isinstance(address, str):
        return address
    return f"{scheme}://{f'[{address[0]}]' if ':' in address[0] else address[0]}:{address[1]}"


@contextmanager
def serving(app: ASGIApp, host: str, port: int, tls: tuple[Path, Path] | None, timeout: float) -> Iterator[str]:
    """Serve HTTP on a thread of its own, and give the URL. `tls` is a certificate and its key."""
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=partial(Connection, timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        headers=[("server", "pyllama")],
        timeout_keep_alive=75,  # longer than clients keep theirs, so that they never write to a closing connection
        timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except OSError as error:
        raise ArgumentError(f"cannot use the certificate {certificate} with the key {key}: {error}") from None
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    server = uvicorn.Server(config)
    with _bound(host, port) as listener:
        url = _url(listener, "https" if tls else "http")
        thread = threading.Thread(target=server.run, args=([listener],), name="pyllama-http", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(2 * _SECONDS_TO_CLOSE)
