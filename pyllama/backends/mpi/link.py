"""Carries messages between ranks, and ends the job if one stalls.

MPI's blocking calls spin, and cannot be given a time limit. So one thread makes every call, and only those that return
at once. It naps between them for a share of the time that it has waited, which bounds the delay and the work.
Threads signal each other through bare locks and queues, since an interrupt can leave an Event's own lock taken.
"""

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from mpi4py import MPI

from pyllama.backends.mpi.watchdog import Watchdog
from pyllama.backends.mpi.wire import WORD, WireMessage, pack, unpack

WORK_TIMEOUTS = 20  # that one command may take

_SHORTEST_NAP, _LONGEST_NAP = 50e-6, 20e-3
_NAP_SHARE, _NAP_SHARE_WHEN_DUE = 1 / 32, 1 / 16
_BEATS = 8  # in one timeout
_LONGEST_STEP = 0.5  # seconds; any more between two polls was this rank's own stop, not another's silence
_FAREWELL = bytes(WORD)  # a rank's last message to each of the others; a heartbeat is empty


class Team(NamedTuple):
    comm: MPI.Comm
    names: Sequence[str]  # of all ranks
    timeout: float
    watchdog: Watchdog


class Link:
    """A rank's connection to the others.

    `deliver` takes each message, on the link's thread. Every rank watches every other.
    """

    def __init__(self, team: Team, deliver: Callable[[WireMessage], None]) -> None:
        self._comm, self.names, self.timeout, self._watchdog = team
        self.rank, self._deliver = team.comm.Get_rank(), deliver
        self.traffic: Counter[str] = Counter()  # messages and bytes, without heartbeats
        self._peers = [rank for rank in range(len(self.names)) if rank != self.rank]  # until the farewell
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._sending: list[tuple[MPI.Request, bytes]] = []
        self._receiving: deque[tuple[MPI.Request, int, bytearray]] = deque()  # delivered in this order
        self._clock = self._last_beat = 0.0
        self._heard = dict.fromkeys(self._peers, 0.0)
        self._deadlines: dict[str, float] = {}  # by what to say then
        self._is_closing, self._eager_since = False, 0.0
        self._last_wait = self._due = 0.0  # a token's wait is much like the one before
        # Unlocked means rung. In Python 3.11 SimpleQueue.get can miss a short timeout and wait for ever.
        self._bell = threading.Lock()
        self._waiting: set[SimpleQueue[None]] = set()
        self._thread = threading.Thread(target=self._run, name="pyllama-mpi", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, rank: int, message: WireMessage) -> None:
        self._outbox.append((rank, pack(message)))
        self._eager_since = time.monotonic()
        self._ring()

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Until a delivery has made it true."""
        if is_ready():
            return
        news: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiting.add(news)
            self._eager_since = started = time.monotonic()
            self._due = started + self._last_wait
            self._ring()
            while not is_ready():
                news.get()
            if (waited := time.monotonic() - started) > _SHORTEST_NAP / _NAP_SHARE:
                self._last_wait = waited
        finally:
            self._waiting.discard(news)

    def fail_after(self, seconds: float, what: str) -> None:
        self._deadlines.setdefault(what, self._clock + seconds)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Heartbeats go on while a GPU or a disk hangs, so the work itself has a limit too."""
        seconds = WORK_TIMEOUTS * self.timeout
        self.fail_after(seconds, what := f"has been stuck in one step for {seconds:g} seconds")
        try:
            yield
        finally:
            del self._deadlines[what]

    def close(self) -> None:
        """Returns once every rank has called it. So no message is left for a rank that has stopped listening."""
        self._is_closing = True
        self._ring()
        self._thread.join()

    def give_up(self, what: str) -> None:
        """Ends the job, from any other thread."""
        self.fail_after(0, what)
        self._thread.join()

    def _ring(self) -> None:
        with suppress(RuntimeError):  # it has been rung already
            self._bell.release()

    def _fail(self, rank: int, what: str) -> NoReturn:
        with suppress(OSError, ValueError):  # whatever has become of standard error
            sys.stderr.write(f"pyllama: error: {self.names[rank]} {what}, so the job ends\n")
            sys.stderr.flush()
        self._watchdog.dismiss()
        time.sleep(0.1)  # some launchers drop what they have not passed on yet
        self._comm.Abort(1)
        os._exit(1)

    def _run(self) -> None:
        try:
            before = time.monotonic()
            while self._peers or self._heard or self._sending:
                now = time.monotonic()
                self._clock, before = self._clock + min(now - before, _LONGEST_STEP), now
                self._keep_watch()
                self._send()
                self._receive()
                self._bell.acquire(timeout=min(max(self._nap(), _SHORTEST_NAP), _LONGEST_NAP))
        except Exception as error:  # noqa: BLE001 - with this thread gone, every rank would wait for ever
            self._fail(self.rank, f"cannot reach the others ({type(error).__name__}: {error})")

    def _nap(self) -> float:
        if not (self._waiting or self._sending or self._receiving or self._is_closing):
            return _LONGEST_NAP
        now = time.monotonic()
        return min((now - self._eager_since) * _NAP_SHARE, abs(now - self._due) * _NAP_SHARE_WHEN_DUE)

    def _keep_watch(self) -> None:
        for rank, heard in self._heard.items():
            if self._clock > heard + self.timeout:
                seen = f", as seen from rank {self.rank}" if rank and self.rank else ""
                self._fail(rank, f"has not answered for {self.timeout:g} seconds{seen}")
        for what, deadline in list(self._deadlines.items()):
            if self._clock > deadline:
                self._fail(self.rank, what)
        if self._clock > self._last_beat + self.timeout / _BEATS:
            self._last_beat = self._clock
            for rank in self._peers:
                self._post(rank, b"")

    def _post(self, rank: int, data: bytes) -> None:
        self._sending.append((self._comm.Isend([data, MPI.UINT64_T], rank), data))

    def _send(self) -> None:
        is_closing = self._is_closing  # read first, so that all that was sent before goes first
        while self._outbox:
            rank, data = self._outbox.popleft()
            self.traffic.update(sent=1, bytes_sent=len(data))
            self._post(rank, data)
        while is_closing and self._peers:
            self._post(self._peers.pop(), _FAREWELL)
        if self._sending:
            self._sending = [pending for pending in self._sending if not pending[0].Test()]

    def _probe(self, status: MPI.Status) -> Any:
        """A first probe that finds nothing may still have fetched a message for the next."""
        return self._comm.Improbe(status=status) or self._comm.Improbe(status=status)

    def _receive(self) -> None:
        status = MPI.Status()
        while found := self._probe(status):
            data, sender = bytearray(status.Get_count(MPI.UINT64_T) * WORD), status.Get_source()
            self._receiving.append((found.Irecv([data, MPI.UINT64_T]), sender, data))
            if sender in self._heard:
                self._heard[sender] = self._clock
            if data:
                self._eager_since = time.monotonic()
        while self._receiving and self._receiving[0][0].Test():
            _, sender, data = self._receiving.popleft()
            if data == _FAREWELL:
                del self._heard[sender]
            elif data:
                self.traffic.update(received=1, bytes_received=len(data))
                self._deliver(unpack(data))
                for news in self._waiting.copy():
                    news.put(None)
