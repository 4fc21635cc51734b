"""Run-time numbers, and their operators. Python's own numbers mix with them, and are folded as the kernel is traced."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pyllama.backends.gpu.language.routine import BOOL, F32, I32, PAIR, QUAD, TRACER, U32, Node, Type, threads

Operand: TypeAlias = "Value | float"

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_IDENTITIES = {"+": 0, "-": 0, "|": 0, "^": 0, "<<": 0, ">>": 0, "*": 1, "/": 1}


def _operator(sign: str, *, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    return (lambda self, other: _binary(sign, other, self)) if reflected else lambda *both: _binary(sign, *both)


class Value(Node):
    """Both sides of an operator have one type. `//` and `%` are for numbers that are not negative."""

    __slots__ = ()
    type: Type

    __add__, __sub__, __mul__, __truediv__, __and__, __or__, __xor__ = (_operator(sign) for sign in "+-*/&|^")
    __lshift__, __rshift__, __lt__, __le__, __gt__, __ge__, equals, differs = (
        _operator(sign) for sign in ("<<", ">>", *_COMPARISONS)
    )
    __radd__, __rsub__, __rmul__, __rtruediv__, __rand__, __ror__, __rxor__, __rlshift__ = (
        _operator(sign, reflected=True) for sign in (*"+-*/&|^", "<<")
    )

    def __floordiv__(self, other: "Value | int") -> "Value":
        is_shift = isinstance(other, int) and other.bit_count() == 1
        return self >> other.bit_length() - 1 if is_shift and isinstance(other, int) else _binary("/", self, other)

    def __rfloordiv__(self, other: int) -> "Value":
        return _binary("/", other, self)

    def __mod__(self, other: "Value | int") -> "Value":
        return self & other - 1 if isinstance(other, int) and other.bit_count() == 1 else _binary("%", self, other)

    def __neg__(self) -> "Value":
        return pure("negate", self.type, self)

    def __invert__(self) -> "Value":
        return pure("not" if self.type == BOOL else "invert", self.type, self)

    def __abs__(self) -> "Value":
        return pure("abs", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python; use `when` or `where`")

    def to(self, type: Type) -> "Value":
        """The same number in another type. A float is truncated."""
        if self.type == BOOL:
            return where(self, literal(1, type), 0)
        return self if type == self.type else pure("convert", type, self)

    def view(self, type: Type) -> "Value":
        """The same bits as another type."""
        source = self.arguments[0] if self.op == "bitcast" else self
        return source if type == source.type else pure("bitcast", type, source)

    @property
    def words(self) -> list["Value"]:
        """The U32 parts of a quad, a pair, or a single word."""
        if self.op == "quad":
            return list(self.arguments)
        count = {QUAD: 4, PAIR: 2}.get(self.type)
        return [pure("part", U32, self, part) for part in "xyzw"[:count]] if count else [self]

    @property
    def floats(self) -> list["Value"]:
        return [word.view(F32) for word in self.words]


def pure(op: str, type: Type, *arguments: Any) -> Value:
    """A value that follows from its arguments alone."""
    tracer, key = TRACER.get(), (op, type, *arguments)
    if (value := tracer.known(key)) is None:
        tracer.add(value := Value(op, type, *arguments))
        tracer.remember(key, value)
    return value  # type: ignore[no-any-return]


def ordered(op: str, type: Type, *arguments: Any) -> Value:
    """A value that depends on when it is computed."""
    TRACER.get().add(value := Value(op, type, *arguments))
    return value


def statement(op: str, *arguments: Any) -> None:
    TRACER.get().add(Node(op, None, *arguments))


def literal(number: Operand, type: Type | None = None) -> Value:
    """A Python number as a value, by default an I32 or an F32. A value is only checked against `type`."""
    if isinstance(number, Value):
        if type not in (None, number.type):
            raise TypeError(f"a value of type {number.type.name} is used as {type}")
        return number
    type = type or (BOOL if isinstance(number, bool) else F32 if isinstance(number, float) else I32)
    if type != F32 and isinstance(number, float):
        raise TypeError(f"{number} is used as {type.name}")
    return pure("literal", type, float(number) if type == F32 else int(number) % 2**32 if type == U32 else int(number))


def alike(*operands: Operand) -> list[Value]:
    type = next((one for one in operands if isinstance(one, Value)), literal(operands[0])).type
    return [literal(one, type) for one in operands]


def _binary(sign: str, left: Operand, right: Operand) -> Value:
    if sign in ("<<", ">>"):
        a, b = literal(left), right.to(U32) if isinstance(right, Value) else literal(right, U32)
    else:
        a, b = alike(left, right)
    if a.op == "literal" and sign in ("+", "*", "&", "|", "^"):
        a, b = b, a
    if b.op == "literal":
        [number] = b.arguments
        if number == _IDENTITIES.get(sign) or (a.type, sign, number) == (BOOL, "&", 1):
            return a
        if number == 0 and sign in ("*", "&") and a.type != F32:
            return b
        if sign == a.op == "+" and a.type == I32 and a.arguments[1].op == "literal":
            return _binary("+", a.arguments[0], a.arguments[1].arguments[0] + number)
    return pure(sign, BOOL if sign in _COMPARISONS else a.type, a, b)


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """Both sides are computed."""
    a, b = alike(if_true, if_false)
    if isinstance(condition, bool):
        return a if condition else b
    return a if a is b else pure("where", a.type, literal(condition, BOOL), a, b)


def minimum(*operands: Operand) -> Value:
    """Of two. What a NaN gives is not defined."""
    a, b = alike(*operands)
    return pure("min", a.type, a, b)


def maximum(*operands: Operand) -> Value:
    """Of two. What a NaN gives is not defined."""
    a, b = alike(*operands)
    return pure("max", a.type, a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`. C compilers are told to fuse nothing else, so two kernels can be written to give the same bits."""
    return pure("fma", F32, *(literal(one, F32) for one in (a, b, c)))


def ceil_div(count: Value, size: Value | int) -> Value:
    return (count + (size - 1)) // size


def quad(parts: Sequence[Value]) -> Value:
    """The bits of up to four 32-bit values, and then zeros."""
    return pure("quad", QUAD, *(one.view(U32) for one in parts), *[literal(0, U32)] * (4 - len(parts)))


def zero(type: Type) -> Value:
    if type in (PAIR, QUAD):
        return quad([]) if type == QUAD else pure("pair", PAIR, literal(0, U32), literal(0, U32))
    return literal(0, type)


def thread() -> Value:
    """The thread's number in its group."""
    return pure("thread", I32)


def group() -> Value:
    """The group's number."""
    own = TRACER.get().group
    return own if isinstance(own, Value) else pure("group", I32)


def item() -> Value:
    """The thread's number among all."""
    return group() * threads() + thread()
