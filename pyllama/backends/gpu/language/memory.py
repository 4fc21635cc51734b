"""Buffers, which are read and written by index: WGSL has no pointers into storage, and no 64-bit integers."""

from dataclasses import dataclass

from pyllama.backends.gpu.language.flow import loop, when
from pyllama.backends.gpu.language.routine import F32, I32, OFFSET, PAIR, QUAD, TRACER, U32, Storage, Type, features
from pyllama.backends.gpu.language.values import Operand, Value, literal, ordered, pure, statement
from pyllama.ggml.types import Array, round_up

_LINE_BYTES = 128  # of a cache


class Buffer:
    """Untyped bytes from some offset on. Each access must be aligned to its size, and nothing checks its bounds."""

    def __init__(self, storage: Storage, offset: Value | None = None) -> None:
        self.storage, self.offset = storage, offset

    def at(self, index: Operand, nbytes: Operand) -> "Buffer":
        """The same bytes from `index * nbytes` on. That product may pass 2**31, unlike an index."""
        offset = pure("offset", OFFSET, literal(index, I32), literal(nbytes, I32))
        return Buffer(self.storage, offset if self.offset is None else pure("+", OFFSET, self.offset, offset))

    def pieces(self, size: int) -> "Elements":
        """Of 1, 2, 4, 8 or 16 bytes. The first three are read as a U32, and pairs cannot be written."""
        return Elements(self, size, {8: PAIR, 16: QUAD}.get(size, U32))

    @property
    def floats(self) -> "Elements":
        return Elements(self, 4, F32)

    @property
    def ints(self) -> "Elements":
        return Elements(self, 4, I32)

    @property
    def words(self) -> "Elements":
        return self.pieces(4)

    @property
    def quads(self) -> "Elements":
        return self.pieces(16)

    def place(self, index: Operand, size: int, *, writes: bool = False) -> tuple[Storage, Value | None, Value, int]:
        """The first arguments of a node that accesses element `index`."""
        storage = self.storage
        (storage.writes if writes else storage.reads).add(size)
        if storage.space == "global" and not storage.is_constant:
            TRACER.get().wait()
        return storage, self.offset, literal(index, I32), size


@dataclass(frozen=True)
class Elements:
    """A buffer as an array of one type."""

    buffer: Buffer
    size: int
    type: Type

    def __getitem__(self, index: Operand) -> Value:
        if self.size > 4:
            return ordered("load", self.type, *self.buffer.place(index, self.size))
        return ordered("load", U32, *self.buffer.place(index, self.size)).view(self.type)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """Bytes and 16-bit words take the low bits of a U32. Neighbours may be other threads'."""
        typed = literal(value, self.type)
        bits = typed if self.size > 4 else typed.view(U32)
        statement("store", *self.buffer.place(index, self.size, writes=True), bits)


def shared(name: str, nbytes: int) -> Buffer:
    """A group's own memory, which starts with anything in it. One name gives the same bytes."""
    storage = TRACER.get().routine.shared.setdefault(name, Storage(name, "shared"))
    storage.nbytes = max(storage.nbytes, round_up(nbytes, 16))
    return Buffer(storage)


def table(words: Array) -> Elements:
    """Constant U32 values that are compiled into the kernel."""
    tables = TRACER.get().routine.tables
    storage = next((known for known in tables if known.words is words), None)
    if storage is None:
        tables.append(storage := Storage(f"table{len(tables)}", "table", words.nbytes, True, words))
    return Buffer(storage).words


def copy_async(to: Buffer, to_quad: Operand, source: Buffer, source_quad: Operand) -> None:
    """Start copying 16 bytes to shared memory. They are there after `wait_for_copies` and a barrier."""
    if features().async_copy:
        statement("copy_async", *to.place(to_quad, 16, writes=True), *source.place(source_quad, 16))
    else:
        to.quads[to_quad] = source.quads[source_quad]


def prefetch(buffer: Buffer, nbytes: Operand, member: Value, team: int) -> None:
    """A team of threads asks for a buffer's first bytes, a multiple of 16, to be brought into the last cache.

    That cache sees every write, so this need not wait for the kernel before.
    """
    start = buffer.storage, buffer.offset
    if features().bulk_prefetch:
        with when(member.equals(0)):
            statement("bulk_prefetch", *start, literal(nbytes, I32))
    elif features().prefetch:
        for at in loop("line", member * _LINE_BYTES, nbytes, team * _LINE_BYTES):
            statement("prefetch", *start, at)


def wait_for_copies() -> None:
    if features().async_copy:
        statement("wait_for_copies")
