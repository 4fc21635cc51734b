"""What a kernel's Python leaves behind: typed nodes in nested blocks, and the storage that they touch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Literal

from pyllama.backends.gpu.language.features import Features
from pyllama.ggml.types import Array


class Type(Enum):
    BOOL = "bool"
    I32 = "i32"
    U32 = "u32"
    F32 = "f32"
    PAIR = "pair"  # of U32
    QUAD = "quad"  # of U32
    OFFSET = "offset"  # in bytes, as wide as a buffer is long


BOOL, I32, U32, F32, PAIR, QUAD, OFFSET = Type


class Node:
    """An operation. Its arguments are nodes, storage, or constants. Without a type, it is a statement."""

    __slots__ = ("arguments", "body", "op", "origin", "type")

    def __init__(self, op: str, type: Type | None, *arguments: Any) -> None:
        self.op, self.type, self.arguments = op, type, arguments
        self.body: list[Node] | None = None  # of a loop or a branch
        self.origin = ""  # the Python function that wrote it


@dataclass(eq=False)
class Storage:
    """Untyped bytes. `reads` and `writes` gather the sizes of the accesses."""

    name: str
    space: Literal["global", "shared", "table"]
    nbytes: int = 0  # unless global
    is_constant: bool = False  # no kernel writes it, so it can be read before the last kernel has ended
    words: Array | None = None  # of a table
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    writes_halves: bool = False  # by `store_half`
    code: ClassVar[str] = "Q"  # of its address, as the struct module has it


@dataclass(frozen=True)
class Scalar:
    name: str
    type: Type

    @property
    def code(self) -> str:
        """Its type, as the struct module has it."""
        return "f" if self.type == F32 else "i"


@dataclass(eq=False)
class Routine:
    """A traced kernel. A launch has an argument for each of the `parameters`."""

    name: str
    threads: int  # in a group
    features: Features
    parameters: list[Storage | Scalar] = field(default_factory=list)
    shared: dict[str, Storage] = field(default_factory=dict)
    tables: list[Storage] = field(default_factory=list)
    body: list[Node] = field(default_factory=list)
    registers: int = 128  # that a thread may take. Fewer leave room for more threads, which hide the memory's latency.

    @property
    def shared_bytes(self) -> int:
        return sum(storage.nbytes for storage in self.shared.values())


class Tracer:
    """Appends nodes to the innermost open block. A pure one is reused wherever it is in scope."""

    def __init__(self, routine: Routine) -> None:
        self.routine, self.group = routine, Node("group", I32)
        self._blocks: list[list[Node]] = [routine.body]
        self._known: list[dict[tuple[Any, ...], Any]] = [{}]
        self._waits_in: list[Node] | None = None

    def add(self, node: Node) -> None:
        frame = sys._getframe(1)
        while frame.f_back and (frame.f_globals["__package__"] == __package__ or frame.f_code.co_name[0] == "<"):
            frame = frame.f_back
        node.origin = frame.f_code.co_qualname.rpartition("<locals>.")[2]
        self._blocks[-1].append(node)

    def known(self, key: tuple[Any, ...]) -> Any:
        for scope in self._known:
            if key in scope:
                return scope[key]
        return None

    def remember(self, key: tuple[Any, ...], node: Node) -> None:
        self._known[-1][key] = node

    @contextmanager
    def block(self, node: Node) -> Iterator[None]:
        node.body = []
        self._blocks.append(node.body)
        self._known.append({})
        yield
        self._blocks.pop()
        self._known.pop()
        self._blocks[-1].append(node)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Within this, every thread waits once for the kernel before: as late as it can, and outside any branch."""
        self._waits_in = self._blocks[-1] if self.routine.features.dependent_launch else None
        yield
        self.wait()

    def wait(self) -> None:
        if self._waits_in is not None:
            self._waits_in.append(Node("wait_for_previous", None))
            self._waits_in = None


TRACER: ContextVar[Tracer] = ContextVar("tracer")


def features() -> Features:
    """Those of the device that the kernel is being written for."""
    return TRACER.get().routine.features


def allow_registers(count: int) -> None:
    """For a kernel whose threads hold many values, where a compiler can be told."""
    routine = TRACER.get().routine
    routine.registers = max(routine.registers, count)


def threads() -> int:
    """The size of the kernel's groups."""
    return TRACER.get().routine.threads
