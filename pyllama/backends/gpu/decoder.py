"""Writes the C that decodes a format from its panels, by running the format's description on symbols."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pyllama.backends.gpu.panels import PANEL, places
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants import FORMATS, Quant
from pyllama.ggml.quants.description import Memory, Real, Word, byte, joined
from pyllama.ggml.types import Array, GgmlType

_PIECE_TYPES = {16: "uint4", 8: "uint2", 4: "u32", 2: "u16", 1: "u8"}
_EACH_BYTE = 0x01010101


def _operator(sign: str, *, reflected: bool = False) -> Callable[["_Symbol", Any], "_Symbol"]:
    def apply(self: "_Symbol", other: Any) -> "_Symbol":
        if not isinstance(other, _Symbol):
            other = f"{float(other)!r}f" if self.type == "float" else f"{other:#x}u"
        return self.block.let(self.type, f"{other} {sign} {self}" if reflected else f"{self} {sign} {other}")

    return apply


class _Symbol:
    """A variable of the C code."""

    def __init__(self, block: "_SymbolicBlock", type: str, name: str) -> None:
        self.block, self.type, self.name = block, type, name

    def __str__(self) -> str:
        return self.name

    def __neg__(self) -> "_Symbol":
        return self.block.let(self.type, f"-{self}")

    __add__, __sub__, __mul__, __and__, __or__, __xor__, __lt__ = map(_operator, "+-*&|^<")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __radd__, __rsub__, __rmul__, __ror__ = (_operator(sign, reflected=True) for sign in "+-*|")


class _SymbolicBlock(Memory):
    """A `description.Block` that notes a statement for each value. `tables` gathers the lookup tables."""

    def __init__(self, type: GgmlType, read: Callable[[int, int], str], tables: list[Array]) -> None:
        super().__init__()
        self._read = read
        self._places, self._fields, self._tables = places(type), FORMATS[type].fields, tables
        self._known: dict[str, _Symbol] = {}

    @property
    def statements(self) -> list[str]:
        return [f"const {symbol.type} {symbol} = {text};" for text, symbol in self._known.items()]

    def let(self, type: str, text: str) -> _Symbol:
        return self._known.setdefault(text, _Symbol(self, type, f"v{len(self._known)}"))

    def word(self, field: str, index: int = 0) -> Word:
        (start, size, within), item_bytes = self._places[field, index], self._fields[field].item_bytes
        read = self._read(start, size)
        word = self.let("u32", f"{self.let(_PIECE_TYPES[size], read)}.{'xyzw'[within // 4]}" if size > 4 else read)
        return word if item_bytes == min(size, 4) else word >> within % 4 * 8 & (1 << 8 * item_bytes) - 1

    def half(self, field: str, index: int = 0) -> Real:
        return self.from_half_bits(self.word(field, index))

    def single(self, field: str, index: int = 0) -> Real:
        return self.from_bits(self.word(field, index))

    def real(self, integer: Word) -> Real:
        return self.let("float", f"(float)(int){integer}")

    def from_bits(self, bits: Word) -> Real:
        return self.let("float", f"as_float({bits})")

    def from_half_bits(self, bits: Word) -> Real:
        return self.let("float", f"from_half({bits})")

    def where(self, condition: Word, if_true: Word, if_false: Word) -> Word:
        return self.let("u32", f"{condition} ? {if_true} : {if_false}")

    def pick_bytes(self, word: Word, which: Sequence[int | None]) -> Word:
        if len(set(which)) == 1 and which[0] is not None:
            return byte(word, which[0]) * _EACH_BYTE
        return joined([0 if index is None else byte(word, index) for index in which], 8)

    def triple_bytes(self, word: Word) -> tuple[Word, Word]:
        even, odd = (word & 0x00FF00FF) * 3, (word >> 8 & 0x00FF00FF) * 3
        return even >> 8 & 0x00FF00FF | odd & 0xFF00FF00, even & 0x00FF00FF | odd << 8 & 0xFF00FF00

    def translate(self, indices: Word, table: Sequence[int]) -> Word:
        words = ", ".join(f"{joined(table[at : at + 4], 8):#x}u" for at in range(0, 16, 4))
        return self.let("u32", f"translate({indices}, {words})")

    def lookups(self, table: Array, words: Sequence[Word], bits: int = 32) -> Callable[[int], Word]:
        if not any(table is known for known in self._tables):
            self._tables.append(table)
        name = f"table{[table is known for known in self._tables].index(True)}"
        return lambda at: self.let("u32", f"{name}[{words[at * bits // 32] >> at * bits % 32 & (1 << bits) - 1}]")


def _span_statements(described: Quant, block: _SymbolicBlock, span: int) -> list[str]:
    results = []
    for quad in range(SPAN // 4):
        codes = described.codes(block, span * SPAN // 4 + quad)
        if described.zero:  # no byte carries, since `code - zero` fits a signed one
            codes = codes + (128 - described.zero) * _EACH_BYTE ^ 128 * _EACH_BYTE
        results.append(f"w.codes[{quad}] = {codes};")
    for own, group in enumerate(range(span * SPAN // described.group, (span + 1) * SPAN // described.group)):
        offset = described.offset(block, group) if described.has_offset else "0.0f"
        results.append(f"w.scales[{own}] = {described.scale(block, group)}, w.offsets[{own}] = {offset};")
    return block.statements + results


def _from_memory(start: int, size: int) -> str:
    return f"((GLOBAL const {_PIECE_TYPES[size]} *)(block + {PANEL * start}))[lane]"


def _from_registers(start: int, size: int) -> str:
    return f"block->piece{start}"


def _span_function(head: str, type: GgmlType, read: Callable[[int, int], str], tables: list[Array]) -> list[str]:
    described, lines = FORMATS[type], [f"FUNCTION Span {head} {{", "Span w;", "switch (span) {"]
    assert isinstance(described, Quant)
    for span in range(described.weights // SPAN):
        statements = _span_statements(described, _SymbolicBlock(type, read, tables), span)
        lines += [f"case {span}: {{" if span else "default: {", *statements, "break; }"]
    return [*lines, "}", "return w;", "}"]


@cache
def decoder_source(type: GgmlType) -> str:
    """A `Span` is 32 weights of a lane's block as signed bytes, with a scale and an offset for each group.

    `decode_span` reads only the pieces that one span needs. `read_block` asks for all of them at once, which keeps
    the memory busy, and `unpack_span` then takes each span from those.
    """
    described, pieces = FORMATS[type], {start: size for start, size, _ in places(type).values()}
    assert isinstance(described, Quant)
    tables: list[Array] = []
    functions = [
        *_span_function("decode_span(GLOBAL const u8 *block, int lane, int span)", type, _from_memory, tables),
        *_span_function("unpack_span(const Block *block, int span)", type, _from_registers, tables),
        "FUNCTION Block read_block(GLOBAL const u8 *block, int lane) {",
        f"const Block whole = {{{', '.join(_from_memory(*piece) for piece in pieces.items())}}};",
        "return whole;",
        "}",
    ]
    declarations = [
        f"#define BLOCK_BYTES {type.block_bytes}",
        f"#define BLOCK_SPANS {described.weights // SPAN}",
        f"#define GROUPS {SPAN // described.group}",
        f"#define HAS_OFFSET {int(described.has_offset)}",
        *(f"TABLE u32 table{at}[] = {{{', '.join(map(hex, table.tolist()))}}};" for at, table in enumerate(tables)),
        "typedef struct { u32 codes[8]; float scales[GROUPS], offsets[GROUPS]; } Span;",
        "typedef struct {",
        *(f"{_PIECE_TYPES[size]} piece{start};" for start, size in pieces.items()),
        "} Block;",
    ]
    return "\n".join(declarations + functions)
