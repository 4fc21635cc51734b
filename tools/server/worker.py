"""The engine's thread, and how the event loop's tasks hand it work."""

import asyncio
import logging
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pyllama.common.generation import Engine, Job
from pyllama.common.generation.prefix_cache import Slot
from pyllama.core.running.steps import Steps

from .errors import shutting_down

log = logging.getLogger("pyllama.server")

T = TypeVar("T")

_SIGNAL_SECONDS = 0.5  # on Windows a signal does not end a wait, and its handler runs only afterwards


@dataclass
class ServerTotals:
    """The counters behind /metrics, since the start. A job counts once it has ended."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    prompt_seconds: float = 0.0
    generated_tokens: int = 0
    generation_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    longest: int = 0  # sequence
    batches: int = 0
    n_jobs: int = 0  # jobs, summed over batches

    def add(self, job: Job) -> None:
        reply = job.reply
        if reply.prompt_seconds:
            self.prompt_tokens += len(job.prompt) - reply.cached_tokens
            self.cached_tokens += reply.cached_tokens
            self.prompt_seconds += reply.prompt_seconds
            self.generated_tokens += len(reply.tokens)
            self.generation_seconds += reply.decoding_seconds
            self.drafted += reply.drafted
            self.accepted += reply.accepted
            self.longest = max(self.longest, len(job.tokens))


@dataclass(eq=False)
class Subscription:
    """A request's wait for its jobs: `changed` is set when one ends and, if `is_streamed`, when one has text."""

    jobs: Sequence[Job]
    is_streamed: bool
    with_progress: bool = False  # also after each batch of prefill
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def has_progress(self, job: Job) -> bool:
        return self.with_progress and job.reply.slot >= 0 and not job.reply.prompt_seconds


def _wake(subscriptions: set[Subscription]) -> None:
    for subscription in subscriptions:
        subscription.changed.set()


class Worker:
    """The loop that steps the engine, and runs others' work between batches. Only its thread changes the context."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.totals = engine, ServerTotals()
        self.is_stopping = False
        self.has_lost_model = False  # one of its files was changed in place
        self.last_jobs: dict[int, Job] = {}  # by the slot that each ended in
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # safe in a signal handler
        self._subscribed: dict[Job, Subscription] = {}

    def start(self, subscription: Subscription) -> None:
        def submit() -> None:
            self._subscribed |= dict.fromkeys(subscription.jobs, subscription)
            self.engine.submit(*subscription.jobs)

        self._post(submit)

    async def do(self, work: Callable[[], T], slot: Slot | None = None, once: Callable[[], bool] = lambda: True) -> T:
        """Call `work` between two batches, when `slot` is free and `once` holds, unless the caller has been cancelled.

        `once` must hold when no job is running. No job starts while only it is waited for.
        """
        future: Future[Any] = Future()

        def is_due() -> bool:
            if slot and slot.job:
                return False
            is_ready = once()
            self.engine.scheduler.is_held |= not is_ready
            return is_ready

        def call() -> None:
            if not (future.cancelled() or self.is_stopping or is_due()):
                self._inbox.put(call)
            elif future.set_running_or_notify_cancel():
                try:
                    if self.is_stopping:
                        raise shutting_down()
                    future.set_result(work())
                except Exception as error:  # noqa: BLE001 - it is raised in the caller
                    future.set_exception(error)

        self._post(call)
        result: T = await asyncio.wrap_future(future)
        return result

    async def do_steps(self, steps: Steps[T], around: Callable[[], AbstractContextManager[object]]) -> T:
        """Run each step inside `around`, with a batch and others' work between them, until the caller is cancelled."""

        def step() -> list[T]:
            with around():
                try:
                    next(steps)
                except StopIteration as end:
                    return [end.value]
            return []

        try:
            while not (results := await self.do(step)):
                pass
            return results[0]
        finally:
            self._inbox.put(steps.close)

    def _post(self, task: Callable[[], None]) -> None:
        if self.is_stopping:
            raise shutting_down()
        self._inbox.put(task)

    def stop(self) -> None:
        """Stop, from any thread or a signal handler. Every job is cancelled, and `run` returns within a batch."""
        self.is_stopping = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        while not (self.is_stopping and self._inbox.empty() and not self._subscribed):
            scheduler = self.engine.scheduler
            is_idle, scheduler.is_held = not (scheduler.running or scheduler.waiting), False
            for _ in range(max(self._inbox.qsize(), is_idle)):  # not those that arrive meanwhile, so batches go on
                self._next_task()()
            if self.is_stopping:
                self.engine.cancel_all()
            self._step()
            self._report()

    def _next_task(self) -> Callable[[], None]:
        while True:
            with suppress(queue.Empty):
                return self._inbox.get(timeout=_SIGNAL_SECONDS)

    def _step(self) -> None:
        try:
            n_jobs = self.engine.step()
        except Exception as error:  # the server must outlive any one batch
            log.exception("a batch failed")
            for job in self.engine.scheduler.running or self._subscribed:
                job.end("failed", error)
            return
        self.totals.batches += bool(n_jobs)
        self.totals.n_jobs += n_jobs

    def _report(self) -> None:
        if any(job.reply.finish_reason or job.is_cancelled for job in self._subscribed):
            # Now, so that a client that has its reply sees its slot free, and what waits for the slot gets it first.
            self.engine.scheduler.retire(self.engine.epoch)
        changed = {
            subscription
            for job, subscription in self._subscribed.items()
            if job.reply.finish_reason or (subscription.is_streamed and job.chunks) or subscription.has_progress(job)
        }
        for job in [job for job in self._subscribed if job.reply.finish_reason]:
            self.totals.add(job)
            self.last_jobs[job.reply.slot] = job
            del self._subscribed[job]
        if changed:
            with suppress(RuntimeError):  # the loop has closed
                next(iter(changed)).loop.call_soon_threadsafe(_wake, changed)
