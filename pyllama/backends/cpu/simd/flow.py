"""Run-time loops and branches in staged routines."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from pyllama.backends.cpu.simd.values import I64, Operand, Value, alike, builder, target


class Var:
    """A value that changes across the turns of a run-time loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.raw.type
        with builder().goto_entry_block():
            self._slot = builder().alloca(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.raw, self._slot)


def stack_slot(kind: ir.Type) -> Value:
    """The address of space for one value."""
    with builder().goto_entry_block():
        return Value(builder().ptrtoint(builder().alloca(kind), I64))


def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """`for i in loop(...)` is a run-time `range`: the body is generated once."""
    first, end = alike(start, stop)
    index = Var(first)
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch((index.value < end).raw, body, after)
    builder().position_at_end(body)
    yield index.value
    index.value += step
    builder().branch(test)
    builder().position_at_end(after)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


def cases(value: Value, options: Iterable[int]) -> Iterator[int]:
    """Generate the body once for each option, to run when `value` is that option."""
    for option in options:
        with when(value.equals(option)):
            yield option


def steps(count: Value, size: int) -> Iterator[tuple[Value, int]]:
    """Cover `range(count)` with (start, length): whole steps of `size`, then single elements."""
    whole = count // size * size
    for start in loop(0, whole, size):
        yield start, size
    for start in loop(whole, count):
        yield start, 1


def vectors(count: Value) -> Iterator[tuple[Value, int]]:
    """Cover `count` floats with (byte offset, lanes)."""
    for start, lanes in steps(count, target().lanes):
        yield 4 * start, lanes


def pieces(count: int, size: int) -> list[tuple[int, int]]:
    """Cover a count known at compile time with (start, length). Only the last may be short."""
    return [(start, min(size, count - start)) for start in range(0, count, size)]
