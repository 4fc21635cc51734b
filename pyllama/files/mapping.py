"""Memory maps of files, which do not end the process when the file is cut.

Reading a mapped page beyond the end of its file raises SIGBUS. The handler here puts zeros in place of that mapping and
marks the file, so the reader runs on to its end, and the check that follows it raises. Python's own handlers cannot do
that, as they run only after the faulting code has gone on. Windows does not let a mapped file be cut.
"""

import ctypes
import mmap
import sys
import weakref

import numpy as np

from pyllama.files.watched import WatchedFile

_mappings: dict["weakref.ref[FileMapping]", int] = {}  # the address of each


class FileMapping(mmap.mmap):
    """All of a file, read-only. What was read from it counts only if `file.check()` then passes."""

    file: WatchedFile


def map_file(file: WatchedFile) -> FileMapping:
    try:
        mapping = FileMapping(file.descriptor, file.stamp.nbytes, access=mmap.ACCESS_READ)
    except ValueError:  # it has been cut already
        file.check()
        raise
    mapping.file = file
    if sys.platform == "linux" or sys.platform == "darwin":
        _mappings[weakref.ref(mapping, _mappings.pop)] = np.frombuffer(mapping, np.uint8).ctypes.data
        _install()
    return mapping


if sys.platform == "linux" or sys.platform == "darwin":
    # From each system's signal.h: SIGBUS, the words of a mask, SA_SIGINFO, and where siginfo_t has si_addr.
    _SIGBUS, _MASK_WORDS, _WITH_INFO, _ADDRESS_AT = (7, 32, 0x4, 16) if sys.platform == "linux" else (10, 1, 0x40, 24)
    _MAP_FIXED = 0x10

    class _Action(ctypes.Structure):
        _fields_ = (
            ("handler", ctypes.c_void_p),
            ("mask", ctypes.c_uint32 * _MASK_WORDS),
            ("flags", ctypes.c_int),
            ("restorer", ctypes.c_void_p),
        )

    _libc = ctypes.PyDLL(None)  # keeps the GIL, so no mapping is freed while it is being replaced
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _libc.mmap.restype = ctypes.c_void_p
    _displaced: list[_Action] = []

    def _blank(address: int) -> bool:
        """Put zeros in place of the mapping that holds `address`, if it is one of ours."""
        for reference, start in _mappings.copy().items():
            if (mapping := reference()) is not None and start <= address < start + len(mapping):
                mapping.file.is_changed = True
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                return bool(_libc.mmap(start, len(mapping), mmap.PROT_READ, flags, -1, 0) == start)
        return False

    def _on_bus_error(number: int, info: int, _context: int) -> None:
        """Runs on the thread that faulted, which was only reading weights, and so holds no lock that Python needs."""
        if not _blank(ctypes.c_size_t.from_address(info + _ADDRESS_AT).value):
            _libc.sigaction(number, ctypes.byref(_displaced.pop() if _displaced else _Action()), None)
            _libc["raise"](number)  # for whoever had the signal before

    _handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(_on_bus_error)
    _action = _Action(handler=ctypes.cast(_handler, ctypes.c_void_p), flags=_WITH_INFO)

    def _install() -> None:
        """At each mapping, since faulthandler or an MPI library may have taken the signal meanwhile."""
        before = _Action()
        _libc.sigaction(_SIGBUS, ctypes.byref(_action), ctypes.byref(before))
        if before.handler != _action.handler:
            _displaced.append(before)
