"""Rewrites a panel's worth of weights: as a panel of the same size, or unpacked for a batch of tokens."""

from collections.abc import Iterator

from llvmlite import ir

from pyllama.backends.cpu.kernels.blocks import BlockReader, PanelReader, RowsReader, blocks_of
from pyllama.backends.cpu.kernels.common import clear_bytes, copy_bytes, lanes, share
from pyllama.backends.cpu.simd.bridge import kernel, scalar, staged
from pyllama.backends.cpu.simd.forms import to_half
from pyllama.backends.cpu.simd.values import Value, store, target
from pyllama.backends.cpu.specs import PANEL_FORMATS, Unpacked, Weights
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants import FileFormat, Format, Plain, Quant
from pyllama.ggml.quants.codec import streaming_items
from pyllama.ggml.quants.packing import converted


def stored_row_bytes(spec: Weights, columns: Value) -> Value:
    return columns // spec.type.block_size * spec.type.block_bytes


def stream_block(spec: Weights, described: Format, panel: Value, offset: Value, columns: Value) -> BlockReader:
    """A reader of stored weights, which knows where those that follow are."""
    n_lanes, row_bytes = target().lanes, stored_row_bytes(spec, columns)
    reader = (
        PanelReader(described, panel, offset) if spec.in_panels else RowsReader(described, panel, offset, row_bytes)
    )
    # A file's rows are all read at once, so there what follows is the same share of the next panel.
    distance = target().prefetch_bytes if spec.in_panels else n_lanes * row_bytes
    reader.upcoming = panel + offset * n_lanes + distance
    return reader


def stream(spec: Weights, panel: Value, columns: Value) -> Iterator[tuple[BlockReader, Value, Value]]:
    for described, column, offset in blocks_of(spec.described, columns):
        yield stream_block(spec, described, panel, offset, columns), column, offset


def _interleave(spec: Weights, panel: Value, columns: Value, out: Value) -> None:
    for block, _, offset in stream(spec, panel, columns):
        block.fetch_ahead(0, 1)
        source, to = block.described, PANEL_FORMATS[spec.type]
        if isinstance(source, FileFormat) and isinstance(to, FileFormat) and source is not to:
            items = converted(block, source, to)
            for item, (at, size) in streaming_items(to).items():
                store(out + (offset + at) * target().lanes, items[item].to(ir.IntType(8 * size)))
        else:
            for item, (at, _size) in streaming_items(source).items():
                store(out + (offset + at) * target().lanes, block.field(*item))


@staged
def interleave(spec: Weights, panel: Value, columns: Value, out: Value) -> None:
    _interleave(spec, panel, columns, out)


def _as_halves(spec: Weights, panel: Value, columns: Value, out: Value) -> None:
    for block, column, _ in stream(spec, panel, columns):
        block.fetch_ahead(0, 1)
        plain = block.described
        assert isinstance(plain, Plain)
        for index in range(plain.weights):
            store(out + 2 * (column + index) * target().lanes, to_half(plain.value(block, index)))


@staged
def unpack(spec: Weights, panel: Value, columns: Value, out: Value) -> None:
    """Write a panel of `Unpacked` spans. Floats are only laid out as a panel, those of 8 bits as F16."""
    quant = spec.described
    if not isinstance(quant, Quant):
        return (_interleave if spec.unpacked is quant else _as_halves)(spec, panel, columns, out)
    unpacked = Unpacked(quant)
    fields = {"codes": quant.codes, "scales": quant.scale, "offsets": quant.offset}
    for block, column, _ in stream(spec, panel, columns):
        for span in range(quant.weights // SPAN):
            block.fetch_ahead(span, quant.weights // SPAN)
            offset = (column // SPAN + span) * unpacked.nbytes
            for (field, index), (at, _size) in streaming_items(unpacked).items():
                value = fields[field](block, span * unpacked.fields[field].count + index)
                store(out + (offset + at) * target().lanes, value)
    return None


@staged
def row_bytes(spec: Weights, columns: Value) -> Value:
    return stored_row_bytes(spec, columns)


@staged
def in_panels(spec: Weights) -> int:
    return int(spec.in_panels)


@scalar
def whole_panel(matrix: int, rows: int, columns: int, index: int, spare: int) -> int:
    """The address of a panel. A file's last rows are copied to `spare` and padded, so that no read passes them."""
    panel_bytes, rows_left = lanes() * row_bytes(columns), rows - index * lanes()
    panel = matrix + index * panel_bytes
    if rows_left >= lanes() or (rows_left > 0 and in_panels()):
        return panel
    clear_bytes(spare, panel_bytes)
    copy_bytes(panel, spare, max(rows_left, 0) * row_bytes(columns))
    return spare


@kernel
def repack(task: int, scratch: int, matrix: int, rows: int, columns: int, per_task: int, out: int) -> None:
    for index in share(task, per_task, (rows + lanes() - 1) // lanes()):
        panel = whole_panel(matrix, rows, columns, index, scratch)
        interleave(panel, columns, out + index * lanes() * row_bytes(columns))
