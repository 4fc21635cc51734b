"""Run-time variables, loops and branches. Python's own `for` and `if` unroll and choose as the kernel is traced."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyllama.backends.gpu.language.routine import BOOL, I32, TRACER, Node, Type
from pyllama.backends.gpu.language.values import Operand, Value, literal, ordered, statement


class Var:
    """A value that changes in a run-time loop or branch. A list of them is an array in registers."""

    def __init__(self, name: str, initial: Operand, type: Type | None = None) -> None:
        first = literal(initial, type)
        self._declaration = Node("var", first.type, name, first)
        TRACER.get().add(self._declaration)

    @property
    def value(self) -> Value:
        assert self._declaration.type
        return ordered("get", self._declaration.type, self._declaration)

    @value.setter
    def value(self, new: Operand) -> None:
        statement("set", self._declaration, literal(new, self._declaration.type))


def loop(name: str, start: Operand, stop: Operand, step: Operand = 1, *, unroll: int = 0) -> Iterator[Value]:
    """`for i in loop("i", ...)` is a run-time `range`: the body is traced once. `unroll` is a hint; 1 forbids it."""
    index = Value("index", I32, name)
    with TRACER.get().block(Node("loop", None, index, *(literal(one, I32) for one in (start, stop, step)), unroll)):
        yield index


@contextmanager
def forever() -> Iterator[None]:
    """Repeat the body until `stop_if`."""
    with TRACER.get().block(Node("forever", None)):
        yield


def stop_if(condition: Value) -> None:
    """Leave the innermost loop."""
    statement("stop_if", literal(condition, BOOL))


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with TRACER.get().block(Node("if", None, literal(condition, BOOL))):
            yield


@contextmanager
def otherwise() -> Iterator[None]:
    """Follows a `when` at once."""
    with TRACER.get().block(Node("else", None)):
        yield


def cases(value: Value, count: int) -> Iterator[int]:
    """Trace the body for each number below `count`, to run when `value` is that number. A tree of tests chooses."""

    def among(start: int, stop: int) -> Iterator[int]:
        if stop - start == 1:
            yield start
            return
        middle = (start + stop) // 2
        with when(value < middle):
            yield from among(start, middle)
        with otherwise():
            yield from among(middle, stop)

    return among(0, count)


def barrier() -> None:
    """Wait for the whole group, and see what it has written to shared memory. Every thread must come here."""
    statement("barrier")
