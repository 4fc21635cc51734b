"""Runs a route's handler for as long as its client stays."""

import asyncio
import logging
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyllama.errors import LlamaError, ModelFileError

from .body import decoded
from .call import Call, Events, Handler, run_in_thread, use_slow_queue
from .encoding import encoded, is_large
from .errors import HttpError, as_http_error, dialect_of, shutting_down
from .logs import log_entry
from .service import Service
from .settings import Access

log = logging.getLogger("pyllama.server")

CLIENT = "pyllama.client"  # in a request's scope, once its key has been checked

_SMALL_BODY = 4096  # bytes, which are parsed sooner than another thread would take them
_LARGE_BODY = 256 << 10  # bytes, which can take seconds to tokenize
_PING_SECONDS = 15  # a long prompt can outlast a client's patience with silence
_REFUSAL_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 503: {"retry-after": "1"}}
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


@dataclass
class ServerState:
    access: Access
    service: Service | None = None  # until the model has loaded
    posts: int = 0  # being served


def refusal(error: HttpError, scope: Scope) -> Response:
    log_entry(scope).error = error
    body = encoded(error.body(dialect_of(scope["path"])))
    return Response(body, error.status, _REFUSAL_HEADERS.get(error.status), "application/json")


def _reported(error: Exception, service: Service) -> HttpError:
    found = as_http_error(error)
    if found.status == 500:
        log.error("a request failed: %s", error, exc_info=None if isinstance(error, LlamaError) else error)
    service.worker.has_lost_model |= isinstance(error, ModelFileError)
    return found


class Endpoint:
    """The ASGI app of one path: reads the body, calls the route's handler, and sends its JSON or events."""

    def __init__(self, state: ServerState, handlers: dict[str, Handler]) -> None:
        self._state, self._handlers = state, handlers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, is_post = self._state, scope["method"] == "POST"
        state.posts += is_post
        try:
            if state.service is None:
                raise HttpError(503, "Loading model")
            if state.service.worker.is_stopping:
                raise shutting_down()
            if is_post and state.posts > state.access.max_requests:
                raise HttpError(503, f"the queue is full: {state.access.max_requests} requests are being served")
            request = Request(scope, receive)
            body = await self._body(request)
            service = state.service.for_client(scope.get(CLIENT, ""))
            tasks = [asyncio.create_task(self._serve(service, request, body, send)), asyncio.ensure_future(receive())]
            try:  # after the body, all that can be received is that the client has left
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        except HttpError as error:
            await refusal(error, scope)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            state.posts -= is_post

    async def _body(self, request: Request) -> bytes:
        access, body = self._state.access, bytearray()
        too_large = HttpError(
            413, f"the body is larger than the limit of {access.max_body_bytes} bytes (--max-body-size)"
        )
        if int(request.headers.get("content-length", 0)) > access.max_body_bytes:
            raise too_large
        try:
            async with asyncio.timeout(access.timeout):
                async for part in request.stream():
                    body += part
                    if len(body) > access.max_body_bytes:
                        raise too_large
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {access.timeout} seconds") from None
        return bytes(body)

    async def _serve(self, service: Service, request: Request, body: bytes, send: Send) -> None:
        if len(body) > _LARGE_BODY:
            use_slow_queue()
        with closing(Call(service, request, None)) as call:
            try:
                call.data = decoded(body) if len(body) < _SMALL_BODY else await run_in_thread(lambda: decoded(body))
                outcome = await self._handlers[request.method.replace("HEAD", "GET")](call)
                if isinstance(outcome, dict | list):
                    text = await run_in_thread(partial(encoded, outcome)) if is_large(outcome) else encoded(outcome)
                    outcome = Response(text, media_type="application/json")
            except Exception as error:  # noqa: BLE001 - every failure gets an answer
                outcome = refusal(_reported(error, service), request.scope)
            if isinstance(outcome, Events):
                await _send_events(outcome, call, send)
            else:
                await outcome(request.scope, request.receive, send)


async def _send_events(events: Events, call: Call, send: Send) -> None:
    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    async def ping() -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(_PING_SECONDS)
                await write(b":\n\n")

    headers = [(name.encode(), value.encode()) for name, value in _STREAM_HEADERS.items()]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    pinger, last = asyncio.create_task(ping()), b""
    try:
        async for data in events.source:
            await write(data)
    except Exception as error:  # noqa: BLE001 - every failure gets an answer
        log_entry(call.request.scope).error = failure = _reported(error, call.service)
        last = events.on_error(failure)
    finally:
        pinger.cancel()
    await write(last, more=False)
