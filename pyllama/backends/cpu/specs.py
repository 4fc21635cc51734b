"""What the planner and the kernels agree on: compile-time options, and the layouts that follow from them.

Sizes that vary between calls are run-time arguments, and never appear here.
"""

from typing import Literal, NamedTuple

from pyllama.backends.cpu.isa import Isa
from pyllama.ggml.ops import SPAN, Activation
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, hadamard_size
from pyllama.ggml.quants import FORMATS, FileFormat, Plain, Quant
from pyllama.ggml.quants.description import Block, Field, Real, Word, words
from pyllama.ggml.quants.linear import RegroupedQ2_0, RegroupedQ6_K
from pyllama.ggml.types import GgmlType

CACHE_LINE = 64  # bytes
LINE_FLOATS = CACHE_LINE // 4  # two threads should not both write one line
TASKS_PER_THREAD = 4  # enough to even out a slow thread; each costs a contended atomic
RESULT_BYTES = 4096  # of scratch, for the sums of one matmul tile
LIMIT_SUMS, LIMIT_TERMS = 12, 8  # of the loop that measures peak arithmetic
ENCODER_VECTORS = 1280  # of scratch, for encoding one block
ATTENTION_CHUNK = 256  # cells that share a softmax maximum; part of what fixes the order of sums
ATTENTION_ROWS = 6  # query rows that share each load of keys and values
GATHER_RUN = 16  # gathered keys that are transposed together; no vector has more lanes
DELTA_BLOCK = 32  # tokens that the delta rule prepares at once
DELTA_NUMBERS = 16  # floats that precede a prepared token's key and query
PANEL_FORMATS = FORMATS | {GgmlType.Q2_0: RegroupedQ2_0(), GgmlType.Q6_K: RegroupedQ6_K()}


class ActivationFormat(NamedTuple):
    """A row of activations as 8-bit spans, with the sums that one family of weight formats needs.

    A span is 32 int8 values, their float32 scale, and then for each group of weights
    `-zero * sum` as int32 (if `zero`) and `scale * sum` as float32 (if `has_offset`).
    With `paired`, the int32 is two int16: the part for the first two bytes of every four, then that for the others.
    The K formats get a scale a span too. llama.cpp's one for 256 values saves a multiply, but suffers from outliers.
    """

    group: int
    zero: int
    has_offset: bool
    paired: bool

    @property
    def group_bytes(self) -> int:
        return 4 * (bool(self.zero) + self.has_offset)

    @property
    def span_bytes(self) -> int:
        return SPAN + 4 + SPAN // self.group * self.group_bytes

    def zero_term(self, group: int) -> int:
        return SPAN + 4 + group * self.group_bytes

    def offset_term(self, group: int) -> int:
        return self.zero_term(group + 1) - 4


def signed_shift(quant: Quant, isa: Isa) -> int:
    """What is taken from each code before it is multiplied. Only VNNI multiplies full unsigned bytes safely."""
    return 128 if quant.bits == 8 and isa.dot in ("maddubs", "sdot") else 0


def activations_for(quant: Quant, isa: Isa) -> ActivationFormat:
    zero = quant.zero - signed_shift(quant, isa)
    largest_half_sum = quant.group // 2 * max(zero, 2**quant.bits - 1 - zero) * 127
    paired = isa.dot == "maddubs" and zero > 0 and largest_half_sum < 2**15
    return ActivationFormat(quant.group, zero, quant.has_offset, paired)


class Unpacked(Quant):
    """One span of another format, with a byte for each code and float32 scales: quick to read many times."""

    weights = SPAN

    def __init__(self, source: Quant) -> None:
        self.group, self.bits, self.zero, self.has_offset = source.group, source.bits, source.zero, source.has_offset
        groups = Field(4, SPAN // source.group)
        self.fields = {"codes": words(SPAN // 4), "scales": groups} | ({"offsets": groups} if self.has_offset else {})

    def codes(self, block: Block, quad: int) -> Word:
        return block.word("codes", quad)

    def scale(self, block: Block, group: int) -> Real:
        return block.single("scales", group)

    def offset(self, block: Block, group: int) -> Real:
        return block.single("offsets", group)


class Weights(NamedTuple):
    """A matrix's type, and whether it is in panels or in the file's rows."""

    type: GgmlType
    in_panels: bool

    @property
    def described(self) -> Plain | FileFormat:
        return (PANEL_FORMATS if self.in_panels else FORMATS)[self.type]

    @property
    def has_direct_tiles(self) -> bool:
        """Whether several tokens can be multiplied at once straight from the stored weights.

        Wide blocks are slow to compile, so only the usual formats with them do that.
        """
        return self.type.block_size < 256 or self.type in (GgmlType.Q4_K, GgmlType.Q5_K, GgmlType.Q6_K)

    @property
    def max_direct_tokens(self) -> int:
        """Beyond this, a matmul gains from unpacking its weights first."""
        return 12 if self.has_direct_tiles else 1

    @property
    def unpacked(self) -> Plain | Unpacked:
        """The format to which it is unpacked in scratch for a batch of tokens."""
        described = FORMATS[GgmlType.F16 if self.type == GgmlType.F8_E4M3 else self.type]
        return Unpacked(described) if isinstance(described, Quant) else described

    def staged_row_bytes(self, columns: int) -> int:
        """The size of an unpacked row."""
        return columns // self.unpacked.weights * self.unpacked.nbytes


class EncodeSpec(NamedTuple):
    type: GgmlType
    has_importance: bool


class RowwiseSpec(NamedTuple):
    """A pass over rows that may normalize them, and may then quantize them."""

    normalize: bool
    centered: bool
    quantize: ActivationFormat | None


class ElementwiseSpec(NamedTuple):
    """`function(x)`, and then `combine` with y. With neither, a copy."""

    function: Activation | None
    combine: Literal["add", "mul"] | None
    by_row: bool = False  # y has one number for each row


class RopeSpec(NamedTuple):
    pairs: int
    width: int
    interleaved: bool
    trailing: bool = False


class ConvolutionSpec(NamedTuple):
    width: int
    has_bias: bool
    then: Activation | None
    dilation: int = 1


class DeltaSpec(NamedTuple):
    strip: int  # columns of a state that the delta rule takes together
    by_channel: bool

    @property
    def vectors(self) -> int:
        """Of a key's width, in a prepared token."""
        return 4 if self.by_channel else 2


class NgramSpec(NamedTuple):
    multipliers: tuple[int, ...]
    separator: int
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    resets: bool = True


class SsmSpec(NamedTuple):
    strip: int  # channels that an SSM scan takes together
    own_rates: int  # that each channel has; 0 if its head has one for all


class WkvSpec(NamedTuple):
    width: int
    erases: bool


class PoolSpec(NamedTuple):
    overlaps: bool
    has_bias: bool


class MixSpec(NamedTuple):
    has_matrix: bool
    has_update: bool


class SinkhornSpec(NamedTuple):
    streams: int
    transposed: bool


class CellSpec(NamedTuple):
    width: int
    transposed: bool
    type: GgmlType = GgmlType.F16

    @property
    def row_bytes(self) -> int:
        return self.type.nbytes(self.width)

    @property
    def mixed(self) -> int:
        return hadamard_size(self.type, self.width, transposed=self.transposed)


class AttentionSpec(NamedTuple):
    key_width: int
    value_width: int
    key_type: GgmlType = GgmlType.F16
    value_type: GgmlType = GgmlType.F16
    # In sparse attention, the caches that its F32 head pages are gathered from: keys, and any values of their own.
    gathered: tuple[CellSpec, ...] = ()

    @property
    def keys(self) -> CellSpec:
        return CellSpec(self.key_width, transposed=True, type=self.key_type)

    @property
    def values(self) -> CellSpec:
        return CellSpec(self.value_width, transposed=False, type=self.value_type)

    @property
    def partial_bytes(self) -> int:
        """An unnormalized output, with its softmax maximum and sum."""
        return 4 * (self.value_width + 16)

    @property
    def row_bytes(self) -> int:
        """Scratch for one query row: the query, and its partial so far."""
        return 4 * self.key_width + self.partial_bytes

    @property
    def tile_bytes(self) -> int:
        """Scratch for a tile of rows within one chunk: their scores, their partials, and any Q4_0 head page as Q8_0."""
        widens = GgmlType.Q4_0 in (self.key_type, self.value_type)
        head_page = PAGE_CELLS * GgmlType.Q8_0.nbytes(max(self.value_width, SPAN)) if widens else 0
        return ATTENTION_ROWS * (4 * ATTENTION_CHUNK + self.partial_bytes) + head_page

    @property
    def gather_bytes(self) -> int:
        """Scratch for a gathered page: the number of each cell's row, the keys transposed, and each cache's rows."""
        widths = 1, self.key_width + GATHER_RUN, *(cells.width for cells in self.gathered), 1
        return 4 * PAGE_CELLS * sum(widths)
