"""One request being served: what a route's handler is given, and what it gives back."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from pyllama.common.generation import Job, ReplyChunk
from pyllama.errors import ComputeError
from pyllama.owner import cache_owner

from .errors import HttpError, Json, invalid, shutting_down
from .logs import log_entry
from .service import Service
from .slow_queue import NeedsSlowQueueError, slow_queue
from .worker import Subscription

T = TypeVar("T")

# Few, because each thread that wants the GIL delays the event loop and the engine.
_preparers = ThreadPoolExecutor(2, "pyllama-prepare")
_uses_slow_queue = ContextVar("is_slow_queue", default=False)


def use_slow_queue() -> None:
    """From now on the calling task's `run_in_thread` uses the slow queue, which ordinary requests do not wait in."""
    _uses_slow_queue.set(True)


async def run_in_thread(work: Callable[[], T]) -> T:
    """Run work off the event loop. It is for what grows with the request, such as parsing or tokenizing."""
    loop = asyncio.get_running_loop()
    if not _uses_slow_queue.get():
        with suppress(NeedsSlowQueueError):
            return await loop.run_in_executor(_preparers, copy_context().run, work)
    return await loop.run_in_executor(slow_queue, copy_context().run, work)


@dataclass(frozen=True)
class Events:
    """A streamed reply. Once it has begun, a failure is sent as the event that `on_error` makes."""

    source: AsyncIterator[bytes]
    on_error: Callable[[HttpError], bytes]


class Call:
    """One HTTP request, with its JSON body in `data`. Its jobs are cancelled when it ends, for any reason."""

    def __init__(self, service: Service, request: Request, data: Any) -> None:
        self.service, self.request, self.data = service, request, data
        self._jobs = log_entry(request.scope).jobs
        cache_owner.set(service.client)  # for the rest of this request's task

    def _start(self, jobs: Sequence[Job], is_streamed: bool, with_progress: bool = False) -> Subscription:
        self._jobs += jobs
        self.service.worker.start(subscription := Subscription(jobs, is_streamed, with_progress))
        return subscription

    async def finish(self, jobs: Sequence[Job]) -> None:
        """Run the jobs to their ends. Raises if one fails."""
        changed = self._start(jobs, is_streamed=False).changed
        while True:
            await changed.wait()
            changed.clear()
            if sum(map(_has_ended, jobs)) == len(jobs):  # looks at each, so that any failure raises at once
                return

    async def stream(
        self, jobs: Sequence[Job], with_progress: bool = False
    ) -> AsyncIterator[tuple[int, ReplyChunk | None]]:
        """Run the jobs, and yield each chunk with its job's index, and None once that job ends. Raises if one fails.

        `with_progress` adds empty chunks during prefill.
        """
        subscription, running = self._start(jobs, True, with_progress), dict(enumerate(jobs))
        while running:
            await subscription.changed.wait()
            subscription.changed.clear()
            for index, job in list(running.items()):
                had_ended = bool(job.reply.finish_reason)  # first, or a last chunk could be missed
                if subscription.has_progress(job):
                    yield index, ReplyChunk("", [], [])
                while job.chunks:
                    yield index, job.chunks.popleft()
                    if job.chunks:  # writing seldom waits, so a backlog would keep the event loop to itself
                        await asyncio.sleep(0)
                if had_ended and _has_ended(job):
                    del running[index]
                    yield index, None

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()


def _has_ended(job: Job) -> bool:
    if job.reply.finish_reason in ("cancelled", "failed"):
        error, loras = job.reply.error, job.params.adapters.loras if job.params.adapters else ()
        if type(error) is ComputeError and any(abs(scale) > 1 for _, scale in loras):
            raise invalid("lora", f"with these scales, {error}")
        raise error or shutting_down()
    return job.reply.finish_reason is not None


RouteResult = Json | list[Any] | Events | Response
Handler = Callable[[Call], Awaitable[RouteResult]]


def in_thread(work: Callable[[Call], RouteResult]) -> Handler:
    """Make a handler of a function that only computes."""
    return lambda call: run_in_thread(lambda: work(call))


class PreparedReply(NamedTuple):
    """A request's jobs, which have not started, and the two ways to answer with them."""

    jobs: Sequence[Job]
    is_streamed: bool
    events: Events
    whole: Callable[[], RouteResult]  # once the jobs have ended


def generating(prepare: Callable[[Call], PreparedReply]) -> Handler:
    """Make a handler of a function that reads a request and makes its jobs."""

    async def handle(call: Call) -> RouteResult:
        reply = await run_in_thread(lambda: prepare(call))
        if reply.is_streamed:
            return reply.events
        await call.finish(reply.jobs)
        return await run_in_thread(reply.whole)

    return handle
