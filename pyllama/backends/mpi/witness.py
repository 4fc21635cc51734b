"""Names a rank that is killed, as by the system for want of memory. Not every launcher does."""

import os
import subprocess
from contextlib import suppress


class Witness:
    """A shell that speaks if its input ends without a line. A launcher that ends the rank ends this too, in silence."""

    def __init__(self, name: str) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        if os.name == "posix":
            script, text = (
                'trap "" INT; read line || printf "%s\\n" "$0" >&2',
                f"pyllama: error: {name} died, so the job ends",
            )
            with suppress(OSError):
                self._shell = subprocess.Popen(["/bin/sh", "-c", script, text], stdin=subprocess.PIPE)

    def dismiss(self) -> None:
        if self._shell:
            self._shell.communicate(b"\n")
