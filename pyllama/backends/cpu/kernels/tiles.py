"""The products of two weight panels with a few rows of activations.

A lane is a row of weights, and activations are broadcast, so there are no horizontal sums: each
output adds its terms from the first column to the last. Sums go to `results`, as [token][panel][lane].
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import cast

from pyllama.backends.cpu.kernels.blocks import BlockReader, PanelReader, blocks_of
from pyllama.backends.cpu.kernels.repack import stream_block
from pyllama.backends.cpu.kernels.runs import RunFormat
from pyllama.backends.cpu.simd.bridge import staged
from pyllama.backends.cpu.simd.flow import Var, cases, loop
from pyllama.backends.cpu.simd.forms import PairedDot, fma, start_dot
from pyllama.backends.cpu.simd.values import F32, I32, Value, constant, load, minimum, store, target, where
from pyllama.backends.cpu.specs import Weights, activations_for
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants import Format, Plain, Quant

DIRECT_TILE = 4  # tokens

Read = Callable[[Format, Value, Value], BlockReader]  # a block, by its panel and its offset in a row
Totals = dict[tuple[int, int], Var]  # by token and panel


def _add_floats(
    plain: Plain, blocks: Sequence[BlockReader], rows: Sequence[Value], column: Value, totals: Totals
) -> None:
    for index in range(plain.weights):
        for block in blocks:
            block.fetch_ahead(index, plain.weights)
        weights = [plain.value(block, index) for block in blocks]
        x = [load(row + 4 * (column + index), F32) for row in rows]
        for (token, panel), total in totals.items():
            total.value = fma(weights[panel], x[token], total.value)


def _add_groups(
    quant: Quant, blocks: Sequence[BlockReader], rows: Sequence[Value], column: Value, totals: Totals
) -> None:
    """For each group: total += (scale * Σ(code - zero) * q) * x_scale + offset * (x_scale * Σq)."""
    form, lanes = activations_for(quant, target()), target().lanes
    for group in range(quant.weights // quant.group):
        span, part = divmod(group, SPAN // quant.group)
        spans = [row + (column // SPAN + span) * form.span_bytes for row in rows]
        starts = [load(at + form.zero_term(part), I32) if form.zero else constant(0, I32) for at in spans]
        begin = PairedDot if form.paired else start_dot
        dots = {(token, panel): begin(starts[token].splat(lanes), quant.bits) for token, panel in totals}
        for quad in range(group * quant.group // 4, (group + 1) * quant.group // 4):
            for block in blocks:
                block.fetch_ahead(quad, quant.weights // 4)
            codes = [quant.codes(block, quad) for block in blocks]
            for token, at in enumerate(spans):
                four = load(at + 4 * quad % SPAN, I32)
                for panel in range(len(blocks)):
                    dots[token, panel].add(codes[panel], four)
        scales = [quant.scale(block, group) for block in blocks]
        offsets = [quant.offset(block, group) for block in blocks if quant.has_offset]
        for (token, panel), total in totals.items():
            weighted = dots[token, panel].total().to(F32) * scales[panel]
            total.value = fma(weighted, load(spans[token] + SPAN, F32), total.value)
            if offsets:
                total.value = fma(offsets[panel], load(spans[token] + form.offset_term(part), F32), total.value)


def _multiply(
    described: Format, read: Read, panels: Sequence[Value], columns: Value, rows: list[Value], results: Value
) -> None:
    lanes = target().lanes
    totals = {place: Var(constant(0, F32, lanes)) for place in product(range(len(rows)), range(len(panels)))}
    for block_format, column, offset in blocks_of(described, columns):
        blocks = [read(block_format, panel, offset) for panel in panels]
        if isinstance(block_format, Plain):
            _add_floats(block_format, blocks, rows, column, totals)
        elif isinstance(block_format, Quant) and block_format.period and isinstance(blocks[0], PanelReader):
            run = RunFormat(block_format)
            for readers, first in run.each(cast(list[PanelReader], blocks)):
                _add_groups(run, readers, rows, column + first, totals)
        elif isinstance(block_format, Quant):
            _add_groups(block_format, blocks, rows, column, totals)
    for (token, panel), total in totals.items():
        store(results + 4 * lanes * (2 * token + panel), total.value)


@staged
def multiply_stored(
    spec: Weights, first: Value, second: Value, columns: Value, x: Value, stride: Value, tokens: Value, results: Value
) -> None:
    """Up to DIRECT_TILE tokens, straight from the stored weights. This is bound by memory."""

    def read(described: Format, panel: Value, offset: Value) -> BlockReader:
        return stream_block(spec, described, panel, offset, columns)

    if not spec.has_direct_tiles:  # a panel at a time, or the loop would outgrow the cache of decoded instructions
        for at in loop(0, 2):
            panel = where(at.equals(0), first, second)
            _multiply(spec.described, read, [panel], columns, [x], results + at * 4 * target().lanes)
        return
    size = tokens + tokens.equals(3).to(tokens.element, signed=False)  # one tile fewer to compile
    for count in cases(size, (1, 2, DIRECT_TILE)):
        rows = [x + minimum(tokens - 1, token) * stride for token in range(count)]
        _multiply(spec.described, read, [first, second], columns, rows, results)


@staged
def max_direct_tokens(spec: Weights) -> int:
    return spec.max_direct_tokens


def _batch_tile(spec: Weights) -> int:
    """As many tokens as leave every running sum in a register."""
    if isinstance(spec.described, Quant):
        return 6 if target().registers == 32 else 4
    return 8 if target().registers == 32 else 6


@staged
def batch_tile(spec: Weights) -> int:
    return _batch_tile(spec)


@staged
def unpacked_panel_bytes(spec: Weights, columns: Value) -> Value:
    weights = SPAN if isinstance(spec.described, Quant) else 1
    return columns // weights * spec.staged_row_bytes(weights) * target().lanes


@staged
def multiply_unpacked(
    spec: Weights, first: Value, second: Value, columns: Value, x: Value, stride: Value, tokens: Value, results: Value
) -> None:
    """Up to `batch_tile` tokens, from panels that `unpack` wrote. A short tile repeats its last token."""
    rows = [x + minimum(tokens - 1, token) * stride for token in range(_batch_tile(spec))]
    _multiply(spec.unpacked, PanelReader, [first, second], columns, rows, results)
