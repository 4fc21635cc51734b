"""Rows of a table, as floats; and the laying out of panels."""

from pyllama.backends.gpu.kernels.blocks import decode_spans, panel_row
from pyllama.backends.gpu.kernels.floats import element
from pyllama.backends.gpu.kernels.product import Range
from pyllama.backends.gpu.language import F32, Buffer, Int, fma, item, kernel, when
from pyllama.backends.gpu.language.functions import signed_byte
from pyllama.backends.gpu.language.values import quad
from pyllama.backends.gpu.panels import PANEL
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants.description import joined
from pyllama.ggml.types import GgmlType


@kernel
def get_rows(
    table: Buffer, rows: Buffer, out: Buffer, count: Int, columns: Int, reach: Range | None, type: GgmlType
) -> None:
    """A thread for each element of a plain table, and otherwise for each span."""
    width = columns if type.block_size == 1 else columns // SPAN
    with when(item() < count):
        row, at = rows.ints[item() // width], item() % width
        with when(reach is None or reach.has(row)):
            row = reach.within(row) if reach else row
            if type.block_size == 1:
                out.floats[item()] = element(type, table.at(row, columns * type.block_bytes), at)
                return
            spans = type.block_size // SPAN
            pieces = panel_row(type, table, row, width // spans).read_spans(at // spans, at % spans, 1)
            for [(codes, scales, offsets)] in decode_spans(type, pieces, at % spans, 1):
                for number, word in enumerate(codes):
                    group = number * len(scales) // len(codes)
                    levels = [signed_byte(word, index).to(F32) for index in range(4)]
                    values = [fma(x, scales[group], offsets[group]) if offsets else x * scales[group] for x in levels]
                    out.quads[item() * len(codes) + number] = quad(values)


@kernel
def repack(rows: Buffer, order: Buffer, out: Buffer, count: Int, blocks: Int, block_bytes: Int) -> None:
    """Lays whole panels of rows out, a word for each thread.

    `order` says where each byte of a panel's block is in those rows, counting from the block's place in the first.
    """
    words = block_bytes * (PANEL // 4)
    block = item() // words
    with when(item() < count):
        own = rows.at(block // blocks * PANEL * blocks + block % blocks, block_bytes).pieces(1)
        out.words[item()] = joined([own[order.ints[item() % words * 4 + at]] for at in range(4)], 8)
