"""Small processes that speak for a rank when it cannot."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

JOIN_TIMEOUTS = 20  # that the ranks may take to find each other

_ALARM = """
import os, select, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
seconds, rank, text = sys.argv[1:]
if not select.select([0], [], [], float(seconds))[0] and os.getppid() == int(rank):
    try:
        os.write(2, os.fsencode(text))
    finally:
        os.kill(int(rank), signal.SIGKILL)
"""


def _started(*command: str) -> "subprocess.Popen[bytes] | None":
    if os.name == "posix":
        with suppress(OSError):
            return subprocess.Popen(command, stdin=subprocess.PIPE)
    return None


@contextmanager
def joining(timeout: float) -> Iterator[None]:
    """Ends this process if the block takes too long. MPI's start has no time limit, and lets no other thread run."""
    seconds = min(JOIN_TIMEOUTS * timeout, 1e8)
    text = (
        f"pyllama: error: not every rank has joined in {seconds:g} seconds, so the job ends. "
        "Each needs --mpi, or llama_mpi_init, and a network to all the others\n"
    )
    alarm = _started(sys.executable, "-I", "-S", "-c", _ALARM, str(seconds), str(os.getpid()), text)
    try:
        yield
    finally:
        if alarm:
            alarm.communicate(b"\n")


class Watchdog:
    """Names a rank that is killed, as by the system for want of memory. Not every launcher does.

    It is a shell that speaks if its input ends without a line. A launcher that ends the rank ends this too, in silence.
    """

    def __init__(self, name: str) -> None:
        script = 'trap "" INT; read line || printf "%s\\n" "$0" >&2'
        self._shell = _started("/bin/sh", "-c", script, f"pyllama: error: {name} died, so the job ends")

    def dismiss(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            shell.communicate(b"\n")
