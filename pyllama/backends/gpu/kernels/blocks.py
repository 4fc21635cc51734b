"""Decodes quantized weights from their panels, by running the format's description on run-time values."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pyllama.backends.gpu.language import F32, I32, U32, Buffer, Value, cases, literal, table, where
from pyllama.backends.gpu.language.functions import EACH_BYTE, from_half, translate
from pyllama.backends.gpu.language.values import quad
from pyllama.backends.gpu.panels import PANEL, places
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants import FORMATS, Quant
from pyllama.ggml.quants.description import Memoizing, Real, Word, byte, joined
from pyllama.ggml.types import Array, GgmlType


class Span(NamedTuple):
    """32 weights as eight words of signed bytes, with a scale and any offset for each group."""

    codes: Sequence[Value]
    scales: Sequence[Value]
    offsets: Sequence[Value]


def described(type: GgmlType) -> Quant:
    own = FORMATS[type]
    assert isinstance(own, Quant)
    return own


def piece_sizes(type: GgmlType) -> dict[int, int]:
    return {start: size for start, size, _ in places(type).values()}


class BlockDecoder(Memoizing):
    """A `description.Block` over the pieces that `piece` gives."""

    def __init__(self, type: GgmlType, piece: Callable[[int], Value]) -> None:
        super().__init__()
        self._piece, self._places, self._format = piece, places(type), described(type)

    def span(self, span: int, *, keeps_zero: bool = False) -> Span:
        """With `keeps_zero`, the format's zero is not taken off the codes."""
        own = self._format
        codes = [own.codes(self, span * SPAN // 4 + at) for at in range(SPAN // 4)]
        shift = 8 - own.bits if not keeps_zero and 2 * own.zero == 2**own.bits else 0  # costs less than adding
        if own.zero and not keeps_zero:  # no byte carries, since `code - zero` fits a signed one
            codes = [(word << shift) + (128 - (own.zero << shift)) * EACH_BYTE ^ 128 * EACH_BYTE for word in codes]
        groups = range(span * SPAN // own.group, (span + 1) * SPAN // own.group)
        offsets = [own.offset(self, group) for group in groups if own.has_offset]
        return Span(codes, [own.scale(self, group) * 2.0**-shift for group in groups], offsets)

    def word(self, field: str, index: int = 0) -> Word:
        (start, size, within), item_bytes = self._places[field, index], self._format.fields[field].item_bytes
        word = self._piece(start).words[within // 4]
        return word if item_bytes == min(size, 4) else word >> within % 4 * 8 & (1 << 8 * item_bytes) - 1

    def half(self, field: str, index: int = 0) -> Real:
        return from_half(self.word(field, index))

    def single(self, field: str, index: int = 0) -> Real:
        return self.from_bits(self.word(field, index))

    def real(self, integer: Word) -> Real:
        return integer.view(I32).to(F32)

    def from_bits(self, bits: Word) -> Real:
        return bits.view(F32)

    def from_half_bits(self, bits: Word) -> Real:
        return from_half(bits)

    def where(self, condition: Word, if_true: Word, if_false: Word) -> Word:
        return where(condition, literal(if_true, U32), if_false)

    def pick_bytes(self, word: Word, which: Sequence[int | None]) -> Word:
        if len(set(which)) == 1 and which[0] is not None:
            return byte(word, which[0]) * EACH_BYTE
        return joined([0 if index is None else byte(word, index) for index in which], 8)

    def triple_bytes(self, word: Word) -> tuple[Word, Word]:
        even, odd = (word & 0x00FF00FF) * 3, (word >> 8 & 0x00FF00FF) * 3
        return even >> 8 & 0x00FF00FF | odd & 0xFF00FF00, even & 0x00FF00FF | odd << 8 & 0xFF00FF00

    def translate(self, indices: Word, table: Sequence[int]) -> Word:
        return translate(indices, table)

    def lookups(self, table: Array, words: Sequence[Word], bits: int = 32) -> Callable[[int], Word]:
        return lambda at: _entry(table, words[at * bits // 32] >> at * bits % 32 & (1 << bits) - 1)


def _entry(entries: Array, index: Value) -> Value:
    return table(entries)[index.view(I32)]


class PanelRow(NamedTuple):
    """One row of a matrix in panels."""

    type: GgmlType
    panel: Buffer
    lane: Value

    def _piece(self, block: Value, index: Value | int, size: int) -> Value:
        """`index` is the piece's start over its size."""
        return self.panel.pieces(size)[block * (PANEL * self.type.block_bytes // size) + self.lane + index * PANEL]

    def read_block(self, block: Value) -> list[Value]:
        """Every piece, in the order of `piece_sizes`."""
        return [self._piece(block, start // size, size) for start, size in piece_sizes(self.type).items()]

    def read_spans(self, block: Value, run: Value, count: int) -> list[Value]:
        """The pieces that `decode_spans` needs for the `count` spans from `run * count` on.

        No branch comes between the reads, so they can be waited for later.
        """
        sizes, pieces = piece_sizes(self.type), []
        for starts in _reads(self.type, count):
            size = sizes[starts[0]]
            if len(set(starts)) == 1:
                pieces.append(self._piece(block, starts[0] // size, size))
            else:  # only quads differ, and a block has at most 16
                nibbles = literal(joined([start // size for start in starts], 4), U32)
                pieces.append(self._piece(block, (nibbles >> 4 * run & 15).view(I32), size))
        return pieces


def panel_row(type: GgmlType, matrix: Buffer, row: Value, blocks: Value) -> PanelRow:
    return PanelRow(type, matrix.at(row // PANEL, blocks * (PANEL * type.block_bytes)), row % PANEL)


def _reads(type: GgmlType, count: int) -> list[tuple[int, ...]]:
    """For each read of `read_spans`, the start of the piece that it takes for each run."""
    sizes, needs = piece_sizes(type), list[set[int]]()

    def noted(start: int) -> Value:
        needs[-1].add(start)
        return quad([])

    for span in range(type.block_size // SPAN):
        needs += [set()] * (span % count == 0)
        BlockDecoder(type, noted).span(span)
    reads = [(start,) * len(needs) for start, size in sizes.items() if size < 16]
    quads = [sorted(start for start in own if sizes[start] == 16) or [0] for own in needs]
    return reads + [tuple(own[min(at, len(own) - 1)] for own in quads) for at in range(max(map(len, quads)))]


def decode_spans(type: GgmlType, pieces: Sequence[Value], run: Value, count: int) -> Iterator[list[Span]]:
    """From what `read_spans` gave. The loop's body is traced in a branch for each run of a block."""
    reads = _reads(type, count)
    for case in cases(run, type.block_size // SPAN // count):
        block = BlockDecoder(
            type, {starts[case]: piece for starts, piece in zip(reads, pieces, strict=True)}.__getitem__
        )
        yield [block.span(case * count + at) for at in range(count)]
