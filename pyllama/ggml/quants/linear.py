"""The formats whose levels are evenly spaced."""

from collections.abc import Callable

from pyllama.ggml.quants.description import (
    HALF,
    Arithmetic,
    Block,
    CodePart,
    FileFormat,
    Word,
    byte,
    joined,
    nibbles,
    spread,
    whole_field,
    words,
)


def _bit_pairs(block: Block, field: str, quad: int) -> Word:
    """Each 32 bytes of the field hold four runs of 32 weights, in successive pairs of bits."""
    return block.word(field, quad // 32 * 8 + quad % 8) >> quad // 8 % 4 * 2 & 0x03030303


def _single_bits(block: Block, field: str, quad: int) -> Word:
    """The 32 bytes of the field hold eight runs of 32 weights, in successive bits."""
    return block.word(field, quad % 8) >> quad // 8 & 0x01010101


class Q8_0(FileFormat):
    """Signed bytes."""

    weights, fields = 32, {"d": HALF, "qs": words(8)}
    bits, zero = 8, 128

    def codes(self, block: Block, quad: int) -> Word:
        return block.word("qs", quad) ^ 0x80808080


class Q4_0(FileFormat):
    """Byte i holds weight i in its low nibble, and weight i + 16 in its high one."""

    weights, fields = 32, {"d": HALF, "qs": words(4)}
    bits, zero = 4, 8

    def codes(self, block: Block, quad: int) -> Word:
        return nibbles(block.word("qs", quad % 4), quad // 4)


class Q4_1(Q4_0):
    """Q4_0's nibbles, counted up from a minimum."""

    fields = {"d": HALF, "dmin": HALF, "qs": words(4)}
    zero, has_offset = 0, True


class Q5_0(Q4_0):
    """Q4_0's nibbles, with the fifth bit of weight i in bit i of `qh`."""

    fields = {"d": HALF, "qh": words(1), "qs": words(4)}
    bits, zero = 5, 16

    def codes(self, block: Block, quad: int) -> Word:
        return super().codes(block, quad) | spread(block.word("qh"), 4 * quad, to=4)


class Q5_1(Q5_0):
    """Q5_0's codes, counted up from a minimum."""

    fields = {"d": HALF, "dmin": HALF, "qh": words(1), "qs": words(4)}
    zero, has_offset = 0, True


class Q2_K(FileFormat):
    """Each group has a byte of `scales`: its multiple in the low nibble, and its minimum in the high one."""

    weights, fields = 256, {"scales": words(4), "qs": words(16), "d": HALF, "dmin": HALF}
    group, bits, has_offset, multiples = 16, 2, True, range(16)

    def codes(self, block: Block, quad: int) -> Word:
        return _bit_pairs(block, "qs", quad)

    def multiple(self, block: Block, group: int) -> Word:
        return byte(block.word("scales", group // 4), group % 4) & 0xF

    def minimum(self, block: Block, group: int) -> Word:
        return byte(block.word("scales", group // 4), group % 4) >> 4


class Q3_K(FileFormat):
    """The first two words of `scales` hold the low nibbles of the multiples, and the third their top bit pairs."""

    weights, fields = 256, {"hmask": words(8), "qs": words(16), "scales": words(3), "d": HALF}
    group, bits, zero, multiples = 16, 3, 4, range(-32, 32)

    def codes(self, block: Block, quad: int) -> Word:
        return _bit_pairs(block, "qs", quad) | _single_bits(block, "hmask", quad) << 2

    def multiple(self, block: Block, group: int) -> Word:
        low = nibbles(block.word("scales", group // 4 % 2), group // 8)
        return byte(low | (block.word("scales", 2) >> group // 4 * 2 & 0x03030303) << 4, group % 4)


class Q4_K(FileFormat):
    """Each 32 bytes of `qs` hold one group in their low nibbles and the next in their high ones."""

    weights, fields = 256, {"d": HALF, "dmin": HALF, "scales": words(3), "qs": words(32)}
    bits, has_offset, multiples = 4, True, range(64)
    period: int | None = 64

    def codes(self, block: Block, quad: int) -> Word:
        group = quad // 8
        return nibbles(block.word("qs", group // 2 * 8 + quad % 8), group % 2)

    def multiple(self, block: Block, group: int) -> Word:
        return self._six_bits(block, 0, group)

    def minimum(self, block: Block, group: int) -> Word:
        return self._six_bits(block, 1, group)

    def _six_bits(self, block: Block, which: int, group: int) -> Word:
        """Word `which` has groups 0 to 3 in its low six bits, and above them the top two bits of groups 4 to 7."""
        word = block.word("scales", which)
        four = word & 0x3F3F3F3F if group < 4 else nibbles(block.word("scales", 2), which) | word >> 2 & 0x30303030
        return byte(four, group % 4)


class Q5_K(Q4_K):
    """Q4_K, with a fifth bit in `qh`."""

    fields = {"d": HALF, "dmin": HALF, "scales": words(3), "qh": words(8), "qs": words(32)}
    bits, period = 5, None

    def codes(self, block: Block, quad: int) -> Word:
        return super().codes(block, quad) | _single_bits(block, "qh", quad) << 4


class Q6_K(FileFormat):
    """Each 64 bytes of `ql` hold 64 weights in their low nibbles, and the next 64 in their high ones."""

    weights, fields = 256, {"ql": words(32), "qh": words(16), "scales": words(4), "d": HALF}
    group, bits, zero, multiples = 16, 6, 32, range(-128, 128)

    def codes(self, block: Block, quad: int) -> Word:
        low = nibbles(block.word("ql", quad // 32 * 16 + quad % 16), quad // 16 % 2)
        return low | _bit_pairs(block, "qh", quad) << 4

    def multiple(self, block: Block, group: int) -> Word:
        return byte(block.word("scales", group // 4) ^ 0x80808080, group % 4)


class RegroupedQ6_K(Q6_K):
    """Q6_K's numbers, quicker to unpack. No file has this layout.

    A group is three words, whose low six bits are its first three quads, and whose top bit pairs make the fourth.
    """

    fields, period = {"qs": words(48), "scales": words(4), "d": HALF}, 32

    def codes(self, block: Block, quad: int) -> Word:
        first, place = quad // 4 * 3, quad % 4
        if place < 3:
            return block.word("qs", first + place) & 0x3F3F3F3F
        low, middle, high = (block.word("qs", first + at) >> 6 - 2 * at & 0x03030303 << 2 * at for at in range(3))
        return low | middle | high


class TQ2_0(FileFormat):
    """Weights of -1, 0 or 1, in two bits each."""

    weights, fields = 256, {"qs": words(16), "d": HALF}
    bits, zero, levels = 2, 1, range(-1, 2)

    def codes(self, block: Block, quad: int) -> Word:
        return _bit_pairs(block, "qs", quad)


class TQ1_0(TQ2_0):
    """Weights of -1, 0 or 1. A byte is a fraction of 256, whose first digits in base 3 are their codes.

    Each of three runs of words gives its first digits to successive weights, then its second digits, and so on.
    """

    fields = {"qs": words(13), "d": HALF}
    _RUNS = ((range(8), 5), (range(8, 12), 5), (range(12, 13), 4))
    _PLACES = [(word, digit) for run, digits in _RUNS for digit in range(digits) for word in run]  # of each quad

    def codes(self, block: Block, quad: int) -> Word:
        word, digit = self._PLACES[quad]
        return block.once(self._tripled, word, digit)[0]

    def _tripled(self, block: Block, word: int, digit: int) -> tuple[Word, Word]:
        return block.triple_bytes(block.once(self._tripled, word, digit - 1)[1] if digit else block.word("qs", word))

    def code_parts(self) -> dict[str, CodePart]:
        return {"fractions": whole_field("qs", 13)}

    def code_part(self, name: str, index: int, code: Callable[[int], Word], to: Arithmetic) -> Word:
        quads = [(quad, digit) for quad, (word, digit) in enumerate(self._PLACES) if word == index]
        numbers = [sum(code(4 * quad + at) * 3 ** (4 - digit) for quad, digit in quads) for at in range(4)]
        return joined([(number * 256 + 242) // 243 for number in numbers], 8)


class Q2_0(FileFormat):
    """Weights of -1, 0, 1 or 2. Byte i holds quad i, in successive pairs of bits."""

    weights, fields = 64, {"d": HALF, "qs": words(4)}
    bits, zero = 2, 1

    def codes(self, block: Block, quad: int) -> Word:
        twice = byte(block.word("qs", quad // 4), quad % 4) * 0x1001
        return (twice | twice << 6) & 0x03030303


class RegroupedQ2_0(Q2_0):
    """Q2_0's numbers, quicker to unpack: a word holds four quads in successive pairs of bits. No file has this."""

    def codes(self, block: Block, quad: int) -> Word:
        return block.word("qs", quad // 4) >> quad % 4 * 2 & 0x03030303


class Q1_0(FileFormat):
    """Bit i is set where weight i is `d`, and clear where it is `-d`."""

    weights, fields = 128, {"d": HALF, "qs": words(4)}
    bits, zero, levels = 2, 1, (-1, 1)

    def codes(self, block: Block, quad: int) -> Word:
        return spread(block.word("qs", quad // 8), quad % 8 * 4, to=1)
