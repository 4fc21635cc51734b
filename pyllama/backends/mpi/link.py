"""Carries messages between ranks, and ends the job if one stalls.

MPI's blocking calls spin, and cannot be given a time limit. So one thread makes every call, and only those that return
at once. It naps between them for a share of the time that it has waited, which bounds the delay and the work.
"""

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from mpi4py import MPI

from pyllama.backends.mpi.wire import WORD, Message, pack, unpack
from pyllama.backends.mpi.witness import Witness

WORK_TIMEOUTS = 20  # that one command may take

_SHORTEST_NAP, _LONGEST_NAP = 50e-6, 20e-3
_NAP_SHARE, _NAP_SHARE_WHEN_DUE = 1 / 32, 1 / 16
_BEATS = 8  # in one timeout
_LONGEST_STEP = 0.5  # seconds; any more between two polls was this rank's own stop, not another's silence


class Team(NamedTuple):
    comm: MPI.Comm
    names: Sequence[str]  # of all ranks
    timeout: float
    witness: Witness


class Link:
    """`deliver` takes each message, on the link's thread, with its sender."""

    def __init__(self, team: Team, deliver: Callable[[int, Message], None]) -> None:
        self._comm, self.names, self.timeout, self._witness = team
        self.rank, self._deliver = team.comm.Get_rank(), deliver
        self.traffic: Counter[str] = Counter()  # messages and bytes, without heartbeats
        self._peers = list(range(1, len(self.names))) if self.rank == 0 else [0]
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._sending: list[tuple[MPI.Request, bytes]] = []
        self._receiving: deque[tuple[MPI.Request, int, bytearray]] = deque()  # delivered in this order
        self._clock = self._last_beat = 0.0
        self._heard = dict.fromkeys(self._peers, 0.0)
        self._deadlines: dict[str, float] = {}  # by what to say then
        self._n_waiting, self._is_closing, self._eager_since = 0, False, 0.0
        self._last_wait = self._due = 0.0  # a token's wait is much like the one before
        self._bell, self._news = threading.Event(), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="pyllama-mpi", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, rank: int, message: Message) -> None:
        self._outbox.append((rank, pack(message)))
        self._eager_since = time.monotonic()
        self._bell.set()

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Until a delivery has made it true."""
        with self._news:
            if is_ready():
                return
            try:
                self._n_waiting += 1
                self._eager_since = started = time.monotonic()
                self._due = started + self._last_wait
                self._bell.set()
                self._news.wait_for(is_ready)
                if (waited := time.monotonic() - started) > _SHORTEST_NAP / _NAP_SHARE:
                    self._last_wait = waited
            finally:
                self._n_waiting -= 1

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

    def part_from(self, rank: int) -> None:
        """Call this as its last message is delivered."""
        del self._heard[rank]

    def hush(self) -> None:
        """Call this before sending a last message, so that no heartbeat follows it."""
        self._peers = []

    def close(self) -> None:
        """Returns once all is sent. A rank that has not parted by then is still reported."""
        self._is_closing = True
        self._bell.set()
        self._thread.join()

    def fail(self, rank: int, what: str) -> NoReturn:
        print(f"pyllama: error: {self.names[rank]} {what}, so the job ends", file=sys.stderr, flush=True)
        self._witness.dismiss()
        time.sleep(0.1)  # some launchers drop what they have not passed on yet
        self._comm.Abort(1)
        os._exit(1)

    def _run(self) -> None:
        try:
            before = time.monotonic()
            while not self._is_closing or self._heard or self._outbox or self._sending:
                self._bell.clear()
                now = time.monotonic()
                self._clock, before = self._clock + min(now - before, _LONGEST_STEP), now
                self._keep_watch()
                self._send()
                self._receive()
                self._bell.wait(min(max(self._nap(), _SHORTEST_NAP), _LONGEST_NAP))
        except Exception as error:  # noqa: BLE001 - with this thread gone, every rank would wait for ever
            self.fail(self.rank, f"cannot reach the others ({type(error).__name__}: {error})")

    def _nap(self) -> float:
        if not (self._n_waiting or self._sending or self._receiving or self._is_closing):
            return _LONGEST_NAP
        now = time.monotonic()
        return min((now - self._eager_since) * _NAP_SHARE, abs(now - self._due) * _NAP_SHARE_WHEN_DUE)

    def _keep_watch(self) -> None:
        for rank, heard in self._heard.items():
            if self._clock > heard + self.timeout:
                self.fail(rank, f"has not answered for {self.timeout:g} seconds")
        for what, deadline in list(self._deadlines.items()):
            if self._clock > deadline:
                self.fail(self.rank, what)
        if self._clock > self._last_beat + self.timeout / _BEATS:
            self._last_beat = self._clock
            for rank in self._peers:
                self._post(rank, b"")

    def _post(self, rank: int, data: bytes) -> None:
        self._sending.append((self._comm.Isend([data, MPI.UINT64_T], rank), data))

    def _send(self) -> None:
        while self._outbox:
            rank, data = self._outbox.popleft()
            self.traffic.update(sent=1, bytes_sent=len(data))
            self._post(rank, data)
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
            if data:
                self.traffic.update(received=1, bytes_received=len(data))
                with self._news:
                    self._deliver(sender, unpack(data))
                    self._news.notify_all()
