"""Loads kernels from object code that is cached on disk, and compiles those that are missing."""

import ctypes
import hashlib
import json
import logging
import os
import struct
import sys
import threading
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from pyllama import progress
from pyllama.backends.code_files import digest_of, read_sealed, write_sealed
from pyllama.backends.cpu.isa import Isa, target_machine
from pyllama.files import cache_folder
from pyllama.ggml import quants

log = logging.getLogger(__name__)

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class ObjectCode(NamedTuple):
    parameters: dict[str, str]  # each name, and "int" or "float"
    code: bytes


class Kernel(NamedTuple):
    """A native `void (int64 arguments[], int64 task, int64 scratch)`."""

    address: int
    parameters: dict[str, str]

    def pack(self, **arguments: float) -> list[int]:
        if arguments.keys() != self.parameters.keys():
            raise TypeError(f"a kernel takes {list(self.parameters)}, not {list(arguments)}")
        return [
            int(arguments[name]) if kind == "int" else struct.unpack("q", struct.pack("d", arguments[name]))[0]
            for name, kind in self.parameters.items()
        ]


def kernel_sources() -> list[Path]:
    """All that kernels are built from, with the modules that they take constants from."""
    here, formats = Path(__file__).parent, Path(quants.__file__).parent
    sources = [here / "control.py", here / "isa.py", here / "specs.py", here.parent / "activations.py"]
    sources.append(formats.parent / "types.py")
    for folder in (here / "simd", here / "kernels", formats, formats.parent / "ops"):
        sources += folder.rglob("*.py")
    return sources


@cache
def _source_digest() -> str:
    return digest_of(kernel_sources())


def _read(path: Path) -> ObjectCode | None:
    header, _, code = (read_sealed(path) or b"").partition(b"\n")
    return ObjectCode(json.loads(header), code) if code else None


def object_code(name: str, spec: Hashable, isa: Isa) -> tuple[str, ObjectCode]:
    """A kernel's symbol and its code: from the cache, or else compiled into it."""
    key = (name, spec, isa, isa.triple, llvmlite.__version__, _source_digest())
    symbol = f"{name.partition('.')[2]}_{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
    path = cache_folder() / "kernels" / f"{symbol}.bin"
    built = _read(path)
    if built is None:
        progress.report(f"Compiling kernels for this CPU ({isa.name}); they are kept for next time")
        log.debug("compiling %s for %s", name, spec)
        built = _compile(name, spec, isa, symbol)
        write_sealed(path, json.dumps(built.parameters).encode() + b"\n" + built.code)
    return symbol, built


def _provide_stack_probe() -> None:
    """On Windows, a function whose frame passes a page first calls this. It is all that a kernel needs from outside."""
    if sys.platform == "win32":
        llvm.add_symbol("__chkstk", ctypes.cast(ctypes.windll.ntdll["__chkstk"], ctypes.c_void_p).value)


class KernelLibrary:
    """The kernels of one instruction set. They stay loaded until the process ends."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        with _lock:
            _provide_stack_probe()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
        self._engine.close = lambda: None  # workers may still be spinning in this code as the interpreter exits

    @cache  # noqa: B019 - a library lasts as long as the process
    def get(self, name: str, spec: Hashable = None) -> Kernel:
        """`name` is "module.function" in the kernels package, and `spec` its compile-time options."""
        symbol, built = object_code(name, spec, self.isa)
        with _lock:
            if not self._engine.get_function_address(symbol):  # another thread may have been quicker
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(built.code))
                self._engine.finalize_object()
            return Kernel(self._engine.get_function_address(symbol), built.parameters)


def _compile(name: str, spec: Hashable, isa: Isa, symbol: str) -> ObjectCode:
    """On a thread of its own: Ctrl-C in the midst of numba would leave it broken for the rest of the process."""
    from concurrent.futures import ThreadPoolExecutor

    def work() -> ObjectCode:
        with _lock:
            from pyllama.backends.cpu.simd.build import build

            return ObjectCode(*build(name, spec, isa, symbol))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@cache
def kernel_library(isa: Isa) -> KernelLibrary:
    return KernelLibrary(isa)
