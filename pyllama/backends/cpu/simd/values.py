"""Scalars and vectors in generated code, with Python's operators.

Float operations are never reassociated or contracted, so the order written is the order run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from llvmlite import ir

from pyllama.backends.cpu.isa import Isa

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()


@dataclass(frozen=True)
class Trace:
    """The routine that is being generated."""

    builder: ir.IRBuilder
    isa: Isa


current_trace: ContextVar[Trace] = ContextVar("current_trace")


def builder() -> ir.IRBuilder:
    return current_trace.get().builder


def target() -> Isa:
    return current_trace.get().isa


def shaped(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def bits_of(element: ir.Type) -> int:
    return int(element.width) if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element]


def _operator(on_integers: str, on_floats: str = "", *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = alike(other, self) if swap else alike(self, other)
        return Value(getattr(builder(), on_floats if self.is_float else on_integers)(left.raw, right.raw))

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def compare(self: Value, other: Operand) -> Value:
        left, right = alike(self, other)
        emit = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(emit(sign, left.raw, right.raw))

    return compare


class Value:
    """Numbers and scalars are broadcast as needed. `>>` shifts in zeros. Comparisons with NaN are false."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.element: ir.Type = raw.type.element if is_vector else raw.type
        self.lanes: int | None = raw.type.count if is_vector else None
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", swap=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__, __le__, __ge__ = _comparison("<"), _comparison(">"), _comparison("<="), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.raw) if self.is_float else builder().neg(self.raw))

    def __abs__(self) -> Value:
        """Of float32."""
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time: use `when` or `where`")

    def __len__(self) -> int:
        return self.lanes or 1

    def __getitem__(self, lane: int) -> Value:
        return Value(builder().extract_element(self.raw, I32(lane)))

    def with_lane(self, lane: int, value: Value) -> Value:
        return Value(builder().insert_element(self.raw, value.raw, I32(lane)))

    def pick(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """The given lanes of this vector followed by `more`."""
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(builder().shuffle_vector(self.raw, (self if more is None else more).raw, mask))

    def splat(self, lanes: int) -> Value:
        return constant(0, self.element, 1).with_lane(0, self).pick([0] * lanes)

    def view(self, element: ir.Type) -> Value:
        """The same bits, as elements of another type."""
        lanes = len(self) * bits_of(self.element) // bits_of(element)
        return self.cast(shaped(element, None if self.lanes is None and lanes == 1 else lanes))

    def cast(self, kind: ir.Type) -> Value:
        return Value(builder().bitcast(self.raw, kind))

    def to(self, element: ir.Type, *, signed: bool = True) -> Value:
        """The same numbers, in another type. Narrowing an integer keeps its low bits."""
        if element == self.element:
            return self
        wider = bits_of(element) > bits_of(self.element)
        if isinstance(element, ir.IntType):
            name = "fptosi" if self.is_float else "trunc" if not wider else "sext" if signed else "zext"
        else:
            name = "sitofp" if not self.is_float else "fpext" if wider else "fptrunc"
        return Value(getattr(builder(), name)(self.raw, shaped(element, self.lanes)))


Operand = Value | int | float


def constant(number: float, element: ir.Type, lanes: int | None = None) -> Value:
    scalar = element(number if isinstance(element, ir.IntType) else float(number))
    return Value(scalar if lanes is None else ir.VectorType(element, lanes)([scalar] * lanes))


def lane_numbers(lanes: int) -> Value:
    return Value(ir.VectorType(I32, lanes)(list(range(lanes))))


def alike(*operands: Operand) -> list[Value]:
    """The operands in one type. With no Value among them, that is a 64-bit integer."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    element = values[0].element if values else I64
    lanes = next((value.lanes for value in values if value.lanes), None)
    return [
        constant(x, element, lanes) if not isinstance(x, Value) else x.splat(lanes) if lanes and not x.lanes else x
        for x in operands
    ]


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return Value(builder().select(condition.raw, *(value.raw for value in alike(if_true, if_false))))


def maximum(a: Value, b: Operand) -> Value:
    """`a` where either is NaN."""
    return where(a < b, b, a)


def minimum(a: Value, b: Operand) -> Value:
    return where(a > b, b, a)


def join(parts: Sequence[Value]) -> Value:
    """A power of two of vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.pick(range(2 * len(low)), high)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a power of two of lanes to a scalar, by halves."""
    while len(vector) > 1:
        half = len(vector) // 2
        vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
    return vector[0]


def pointer(address: Value) -> ir.Value:
    return builder().inttoptr(address.raw, POINTER)


def load(address: Value, element: ir.Type, lanes: int | None = None) -> Value:
    return Value(builder().load(pointer(address), typ=shaped(element, lanes), align=1))


def store(address: Value, value: Value) -> None:
    builder().store(value.raw, pointer(address), align=1)


def stream(address: Value, value: Value) -> None:
    """A store to whole cache lines that neither reads them first nor keeps them. Other threads see it after `fence`."""
    instruction = builder().store(value.raw, pointer(address), align=64)
    instruction.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))


def fence() -> None:
    if target().machine == "x86_64":
        intrinsic("llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder().fence("seq_cst")


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = builder().module
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def prefetch(address: Value, *, locality: int = 3) -> None:
    """Never faults. Locality 3 asks for the nearest cache, and 2 for the next."""
    intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer(address), I32(0), I32(locality), I32(1))
