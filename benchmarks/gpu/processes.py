"""Runs child processes within a budget of time. Only they touch the device, so its faults cannot end the run."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
NO_TIME = "no time was left"

_USUAL_BUDGET = 560  # seconds. Under a larger one, each limit grows in proportion.
_MIN_SECONDS = 5  # of the budget; with less left, no child is started
_DYING_SECONDS = 5  # a process that is stuck in a driver may outlive its killing


class Finished(NamedTuple):
    stdout: str = ""
    stderr: str = ""
    failure: str = ""
    is_cut_short: bool = False  # by the end of the budget, and so by no fault of its own

    @property
    def records(self) -> list[dict[str, Any]]:
        """The lines of standard output that are JSON objects."""
        found = []
        for line in self.stdout.splitlines():
            if line.startswith("{"):
                with suppress(ValueError):  # such as a line that a crash cut off
                    found.append(json.loads(line))
        return found


def _kill_tree(process: subprocess.Popen) -> None:
    with suppress(psutil.Error):
        own = psutil.Process(process.pid)
        for one in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):
                one.kill()


def _failure(status: int, stderr: str) -> str:
    if "\nTimeout (" in f"\n{stderr}":  # faulthandler's heading
        return "hung"
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    lines = stderr.strip().splitlines() or [f"exit status {status}"]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1]).strip()


class Processes:
    """Each child's command and output are added to `log`. Several threads may run children at once."""

    def __init__(self, seconds: float, log: Path) -> None:
        self._started, self._log, self.scale = time.monotonic(), log, max(seconds / _USUAL_BUDGET, 1.0)
        self._deadline, self._lock = self._started + seconds, threading.Lock()
        log.write_bytes(b"")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def stop(self) -> None:
        """End the budget now, and with it the children that are running."""
        self._deadline = time.monotonic()

    def _wait(self, process: subprocess.Popen, until: float) -> int | None:
        """The exit status, or None if it had to be killed."""
        try:
            while (left := min(until, self._deadline) - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(min(left, 0.2))
        finally:
            if process.poll() is None:
                _kill_tree(process)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_DYING_SECONDS)
        return None

    def run(self, title: str, command: Sequence[object], limit: float) -> Finished:
        words, limit, started = list(map(str, command)), limit * self.scale, time.monotonic()
        if self._deadline - started < _MIN_SECONDS:
            return Finished(failure=NO_TIME, is_cut_short=True)
        print(f"[{self.elapsed:4.0f} s] {title}\n", end="", file=sys.stderr, flush=True)
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # it need not be installed
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
        # Files, because a pipe stays open for as long as any descendant lives.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment)
            except OSError as error:
                return Finished(failure=str(error))
            status = self._wait(process, started + limit)
            out.seek(0), err.seek(0)
            done = Finished(out.read().decode(errors="replace"), err.read().decode(errors="replace"))
        if status != 0 and time.monotonic() >= self._deadline:
            done = done._replace(failure=NO_TIME, is_cut_short=True)
        elif status != 0:
            failure = f"hung, or took over {limit:.0f} s" if status is None else _failure(status, done.stderr)
            done = done._replace(failure=failure)
        heading = f"==== {title}: {done.failure or 'done'}, in {time.monotonic() - started:.1f} s"
        with self._lock, self._log.open("a", encoding="utf-8") as log:
            log.write(f"{heading}\n$ {shlex.join(words)}\n{done.stderr}{done.stdout}\n")
        return done

    def run_items(
        self, title: str, command: Sequence[object], count: int, limit: float
    ) -> Iterator[tuple[Finished, list[dict[str, Any]]]]:
        """Each attempt of a child that prints a record for each of `count` items, from the one in its last argument.

        If it dies, the item that it had reached gets a record with the `failure`, and a new child takes the rest. All
        of them share the `limit`, and items beyond that get no record.
        """
        start, end = 0, time.monotonic() + limit * self.scale
        while start < count and (left := end - time.monotonic()) > 0:
            done = self.run(title, [*command, start], left / self.scale)
            records, is_late = done.records, done.is_cut_short or time.monotonic() >= end
            if not is_late and start + len(records) < count:
                records.append({"failure": done.failure or "ended early"})
            yield done, records
            start = count if is_late else start + len(records)
