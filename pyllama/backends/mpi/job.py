"""Joins an MPI job, and leaves it."""

import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpi4py import MPI

import pyllama
from pyllama.backends.mpi import copies
from pyllama.backends.mpi.channel import Channel
from pyllama.backends.mpi.link import Team
from pyllama.backends.mpi.rank_device import RankDevice, RankOptions
from pyllama.backends.mpi.remote import Rank
from pyllama.backends.mpi.watchdog import Watchdog
from pyllama.backends.mpi.worker import RankWorker
from pyllama.errors import ArgumentError, LlamaError, UnsupportedError
from pyllama.ggml.backend import Device
from pyllama.ggml.gguf.shards import Shards

_GREETING_BYTES = 2048
_GRACE_SECONDS = 3  # for rank 0 to end the job in good order, when a launcher sends SIGTERM to every rank


def _gathered(comm: MPI.Comm, **own: Any) -> list[dict[str, Any]]:
    """From every rank. mpi4py's own way would pickle it."""
    texts = bytearray(comm.Get_size() * _GREETING_BYTES)
    comm.Allgather(json.dumps(own).encode().ljust(_GREETING_BYTES), texts)
    return [json.loads(texts[at : at + _GREETING_BYTES]) for at in range(0, len(texts), _GREETING_BYTES)]


def _brief(text: str) -> str:
    """So that a greeting fits, even in JSON's escapes."""
    return text if len(json.dumps(text)) <= _GREETING_BYTES // 3 else _brief(text[: len(text) * 3 // 4])


class MpiJob:
    """One rank's part in an MPI job. Every rank makes one, together. If any cannot, all raise the same error."""

    def __init__(self, options: RankOptions, timeout: float) -> None:
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise UnsupportedError("MPI is not running: this program has not started it, or has finalized it")
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise UnsupportedError("MPI must be started with at least MPI_THREAD_SERIALIZED")
        comm = MPI.COMM_WORLD.Dup()
        self.rank: int = comm.Get_rank()
        self._pid = os.getpid()
        greetings = _gathered(comm, host=_brief(MPI.Get_processor_name()), version=pyllama.__version__, timeout=timeout)
        hosts = [greeting["host"] for greeting in greetings]
        self.names = [f"rank {rank} on {host}" for rank, host in enumerate(hosts)]
        for name, greeting in zip(self.names, greetings, strict=True):
            if greeting["version"] != greetings[0]["version"]:
                raise UnsupportedError(
                    f"{name} has pyllama {greeting['version']}, and rank 0 {greetings[0]['version']}"
                )
        try:
            self.own = RankDevice(options, hosts[: self.rank].count(hosts[self.rank]))
            own: dict[str, Any] = {
                "description": _brief(self.own.description),
                "pool": self.own.pool and _brief(self.own.pool),
                "is_gpu": self.own.device is not None,
            }
        except Exception as error:  # noqa: BLE001 - a driver may raise anything, and the others are waiting
            own = {"failure": _brief(str(error) if isinstance(error, LlamaError) else repr(error))}
        reports = _gathered(comm, **own)
        for name, report in zip(self.names, reports, strict=True):
            if "failure" in report:
                raise ArgumentError(f"{name}: {report['failure']}")
        if self.own.pool:
            pools = [(host, report["pool"]) for host, report in zip(hosts, reports, strict=True)]
            self.own.n_sharing = pools.count(pools[self.rank])
        self._team = Team(comm, self.names, greetings[0]["timeout"], Watchdog(self.names[self.rank]))
        self.channel: Channel | None = None
        self.others: list[Rank] = []
        if self.rank == 0 and len(hosts) > 1:
            self.channel = Channel(self._team)
            described = [f"{name}: {report['description']}" for name, report in zip(self.names, reports, strict=True)]
            self.others = [Rank(self.channel, at, described[at], reports[at]["is_gpu"]) for at in range(1, len(hosts))]
            self.channel.link.start()

    def serve(self) -> None:
        """On any rank but the first. Returns when that one ends the job."""
        worker = RankWorker(self._team, self.own)
        handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            handlers[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)  # what it means is for rank 0 to say
            handlers[signal.SIGTERM] = signal.signal(
                signal.SIGTERM, lambda *_: worker.link.fail_after(_GRACE_SECONDS, "was told to stop")
            )
        worker.link.start()
        worker.serve()
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def free_memory(self) -> dict[Device | None, int]:
        """Of each rank's device, in order. None is this rank's CPU."""
        return {self.own.device: self.own.memory().free} | {other: other.memory().free for other in self.others}

    @contextmanager
    def sharing(self, file: Shards, *, use_mmap: bool, repack: bool) -> Iterator[None]:
        """Meanwhile each other rank has its copy of the file open, and loads this one's tensors from that."""
        assert self.channel
        fields: dict[str, Any] = {
            "paths": [os.path.abspath(shard.path) for shard in file.files],
            "digest": copies.digest(file.tensors),
        }
        answers = [
            self.channel.tell(one.rank, "open", use_mmap=use_mmap, repack=repack, **fields) for one in self.others
        ]
        for other, answer in zip(self.others, answers, strict=True):
            self.channel.keep_for(answer, other.rank, answer.number)
            other.in_files.update({tensor.storage: (answer.number, name) for name, tensor in file.tensors.items()})
        try:
            for answer in answers:
                answer.get()
            yield
        finally:
            for other in self.others:
                for tensor in file.tensors.values():
                    other.in_files.pop(tensor.storage, None)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child is no rank
            return
        if self.channel:
            self.channel.close()
        self._team.watchdog.dismiss()
