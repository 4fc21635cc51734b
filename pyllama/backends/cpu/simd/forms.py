"""The operations whose best form depends on the instruction set."""

from abc import ABC, abstractmethod

from llvmlite import ir

from pyllama.backends.cpu.simd.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    alike,
    builder,
    constant,
    intrinsic,
    target,
    where,
)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c` in float32, rounded once except in the portable form."""
    a, b, c = alike(a, b, c)
    if target().is_portable:
        return a * b + c
    suffix = f"v{a.lanes}f32" if a.lanes else "f32"
    return Value(intrinsic(f"llvm.fma.{suffix}", a.raw.type, a.raw, b.raw, c.raw))


def from_half(bits: Value) -> Value:
    """float32 from the int16 bits of an F16."""
    if not target().is_portable:
        return bits.view(F16).to(F32)
    # Without the instruction LLVM calls a runtime library, which a cached kernel cannot count on.
    wide = bits.to(I32, signed=False)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, *alike(224 << 23, 112 << 23, wide)[:2])
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return (where(magnitude < 0x400, subnormal, normal) | (wide & 0x8000) << 16).view(F32)


def to_half(x: Value) -> Value:
    """The int16 bits of the nearest F16, ties to even."""
    if not target().is_portable:
        return x.to(F16).view(I16)
    bits = x.view(I32)
    magnitude = bits & 0x7FFFFFFF
    normal = magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000  # at 0.5, a float's step is F16's smallest
    finite = where(magnitude >= 143 << 23, 0x7C00, where(magnitude < 113 << 23, subnormal, normal))
    return (where(magnitude > 0x7F800000, 0x7E00, finite) | bits >> 16 & 0x8000).to(I16)


def spin_hint() -> None:
    if target().machine == "x86_64":
        intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif target().machine == "aarch64":
        intrinsic("llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


def pin(value: Value) -> Value:
    """Keep `value` in a register here. Without this LLVM reorders integer sums and spills."""
    kind = ir.FunctionType(value.raw.type, [value.raw.type])
    register = {"x86_64": "v", "aarch64": "w"}.get(target().triple.partition("-")[0])
    if register is None:
        return value
    return Value(builder().asm(kind, "", f"={register},0", [value.raw], side_effect=True))


class Dot(ABC):
    """An exact int32 sum, in each lane, of products of codes (unsigned) and activations (-127 to 127)."""

    def __init__(self, start: Value, bits: int) -> None:
        self.sum, self.bits = start, bits

    @abstractmethod
    def add(self, codes: Value, activations: Value) -> None:
        """Each int32 lane of `codes` has four bytes. The scalar `activations` has the four for every lane."""

    def total(self) -> Value:
        return self.sum


class _VnniDot(Dot):
    def add(self, codes: Value, activations: Value) -> None:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * len(codes)}"
        operands = (self.sum.raw, codes.raw, activations.splat(len(codes)).raw)
        self.sum = pin(Value(intrinsic(name, self.sum.raw.type, *operands)))


class _MaddubsDot(Dot):
    """Sums pairs of products in 16 bits for as long as they are sure to fit."""

    def __init__(self, start: Value, bits: int) -> None:
        super().__init__(start, bits)
        self._pending: Value | None = None
        self._adds_left = self._capacity = max(1, 32767 // (2 * (2**bits - 1) * 127))

    def add(self, codes: Value, activations: Value) -> None:
        unsigned, signed = codes.view(I8), activations.splat(len(codes)).view(I8)
        if self.bits == 8:  # see signed_shift: |code - 128| * ±activation fits, as 2 * 128 * 127 < 2**15
            centered = (codes ^ 0x80808080).view(I8)
            unsigned = where(centered < 0, -centered, centered)
            signed = Value(intrinsic("llvm.x86.avx2.psign.b", signed.raw.type, signed.raw, centered.raw))
        pairs = Value(intrinsic("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), unsigned.raw, signed.raw))
        self._pending = pairs if self._pending is None else pin(self._pending + pairs)
        self._adds_left -= 1
        if self._adds_left == 0:
            self.total()

    def total(self) -> Value:
        if self._pending is not None:
            ones = constant(1, I16, 16).raw
            wide = intrinsic("llvm.x86.avx2.pmadd.wd", self.sum.raw.type, self._pending.raw, ones)
            self.sum, self._pending, self._adds_left = pin(self.sum + Value(wide)), None, self._capacity
        return self.sum


class PairedDot(_MaddubsDot):
    """Stays in 16 bits to the end, from a start that is two int16. Sums may wrap on the way if the last ones fit."""

    def __init__(self, start: Value, bits: int) -> None:
        super().__init__(constant(0, I32, len(start)), bits)
        self._pending, self._adds_left = start.view(I16), -1


class _SdotDot(Dot):
    """Both sides are signed, which codes of under eight bits are as they stand."""

    def add(self, codes: Value, activations: Value) -> None:
        signed = codes ^ 0x80808080 if self.bits == 8 else codes  # see signed_shift
        operands = (self.sum.raw, signed.view(I8).raw, activations.splat(len(codes)).view(I8).raw)
        self.sum = Value(intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", self.sum.raw.type, *operands))


class _PortableDot(Dot):
    """Widens even and odd bytes to 16 bits, in the pattern that LLVM knows as a multiply-add of pairs."""

    def add(self, codes: Value, activations: Value) -> None:
        unsigned, signed = codes.view(I16), activations.splat(len(codes)).view(I16)
        for code, top in ((unsigned & 0xFF, signed << 8), (unsigned >> 8, signed)):
            activation = Value(builder().ashr(top.raw, constant(8, I16, top.lanes).raw))
            products = code.to(I32) * activation.to(I32)
            self.sum += products.pick(range(0, len(products), 2)) + products.pick(range(1, len(products), 2))


def start_dot(start: Value, bits: int) -> Dot:
    forms: dict[str, type[Dot]] = {"vnni": _VnniDot, "maddubs": _MaddubsDot, "sdot": _SdotDot, "portable": _PortableDot}
    return forms[target().dot](start, bits)
