"""Matrix products: the nodes that they become, and the choice of kernel and tile for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyllama.backends.gpu import rowwise, windows
from pyllama.backends.gpu.kernels import matmul, matvec, records
from pyllama.backends.gpu.kernels.blocks import described
from pyllama.backends.gpu.kernels.floats import ALIGNED
from pyllama.backends.gpu.kernels.matmul import Tile
from pyllama.backends.gpu.kernels.records import RECORDS
from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.kernel import Step, Window
from pyllama.backends.gpu.language.matrices import LINES, WARP
from pyllama.backends.gpu.panels import PANEL, goes_in_panels
from pyllama.backends.gpu.tuning import MAX_FUSED, Target
from pyllama.backends.products import Product
from pyllama.ggml import ops
from pyllama.ggml.extent import EXACT_ROWS, batch_size
from pyllama.ggml.ops import SPAN
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import GgmlType, ceil_div, round_up

_HALVES: dict[GgmlType, Element] = {GgmlType.F16: "f16", GgmlType.BF16: "bf16", GgmlType.F8_E4M3: "f16"}
# For tensor cores: the fields of a `Tile` after its element.
_LARGE_SHAPES = ((2, 4, 1, 4, 2, 4, 256), (2, 4, 1, 4, 2, 2, 256), (1, 4, 2, 4, 2, 2, 256), (1, 2, 4, 4, 2, 1, 256))
_STAGING = 24  # a tile's results that cost as much as staging one of its lines or tokens
_MAX_STAGED_BYTES = 48 << 10  # of a matvec's group
_STAGED_STEP = 256  # spans, so that few widths need kernels of their own
_IN_FLIGHT = 128  # weights that a thread of a quantized matvec asks for at once, at the least


class RecordFormat(NamedTuple):
    """How activations are kept for a matrix."""

    element: Element  # for tiles
    min_tiled: int = 0  # rows of activations

    def is_tiled(self, rows: int, target: Target) -> bool:
        return rows >= self.min_tiled and batch_size(rows) > max(EXACT_ROWS, target.tuning.max_untiled)

    def element_for(self, rows: int, target: Target) -> Element:
        return self.element if self.element == "s8" or self.is_tiled(rows, target) else "f32"


@dataclass(frozen=True)
class Encode(Op):
    """Rows to the records of records.py. With `norm`, the sources are the norm's."""

    encoding: RecordFormat
    norm: ops.Norm | None


@dataclass(frozen=True)
class FusedProduct(Product):
    """After a product's sources come any indices of the rows of x that it takes, and then the vectors of any norm.

    Without an `encoding`, x has floats, and each group rounds them for itself.
    """

    gathers: bool = False
    norm: ops.Norm | None = None
    encoding: RecordFormat | None = None


class InputFuser:
    """Joins a product with the gather and the norm before it, or gives it records that its neighbours share."""

    def __init__(self, target: Target) -> None:
        self._target, self._encoded = target, dict[tuple[Tensor, RecordFormat], Tensor]()

    def __call__(self, node: Tensor, op: Product) -> Tensor:
        x, matrix, *rest = node.sources
        if gathers := op.by_expert and isinstance(x.op, ops.GetRows) and x.sources[0].base.buffer is None:
            x, indices = x.sources
            rest.append(indices)
        norm, (raw, *vectors) = (x.op, x.sources) if isinstance(x.op, ops.Norm) else (None, (x,))
        fused = FusedProduct(**vars(op), gathers=gathers)
        if batch_size(node.shape[0]) <= MAX_FUSED:
            return Tensor(node.shape, node.type, replace(fused, norm=norm), (raw, matrix, *rest, *vectors))
        run = self._target.tuning.min_tiled_run * matrix.shape[0] * op.by_expert
        encoding = RecordFormat(self._element(matrix), ceil_div(run * int(x.shape[0]), int(node.shape[0])))
        if norm or encoding.element != "f32" or x.shape[1] % ALIGNED:  # otherwise the floats are their own records
            x = self._encode(x, Encode(encoding, norm), (raw, *vectors))
        return Tensor(node.shape, node.type, replace(fused, encoding=encoding), (x, matrix, *rest))

    def _element(self, matrix: Tensor) -> Element:
        if goes_in_panels(matrix):
            return "s8"
        half = _HALVES.get(matrix.type)
        return half if half and half in self._target.features.matrix_elements else "f32"

    def _encode(self, x: Tensor, op: Encode, sources: tuple[Tensor, ...]) -> Tensor:
        element = op.encoding.element
        # Only those change with the rows.
        encoding = op.encoding if element in _HALVES.values() else RecordFormat(element)
        if (x, encoding) not in self._encoded:
            shape = (x.shape[0], RECORDS[element].row_bytes(x.shape[1]))
            self._encoded[x, encoding] = Tensor(shape, GgmlType.I8, replace(op, encoding=encoding), sources)
        return self._encoded[x, encoding]


def encode(node: Tensor, op: Encode, target: Target) -> Step:
    (x, *vectors), element = node.sources, op.encoding.element_for(node.shape[0], target)
    source = rowwise.rows_of(x, x.shape[1], op.norm, vectors, target)
    return rowwise.in_teams(records.encode, x.shape[0], x.shape[1], target, x=source, out=node, element=element)


def _slices(matrix: Tensor, target: Target) -> int:
    """That share a quantized row in a short pass, if most have work. The batch has no say, as they set the bits."""
    slices = 8 if matrix.shape[-1] // matrix.type.block_size >= 6 else 4
    return min(target.tuning.slices or slices, target.features.threads // WARP)


def _tiles(element: Element, tokens: int, slices: int, threads: int, registers: int) -> Iterator[Tile]:
    """The best first, and then those that take less shared memory."""
    while warps := threads // WARP:
        if slices == 1 and tokens > 2 * LINES and warps > 1:
            yield Tile(element, warps // 2, 2, 1, 2, 2, 2, registers)
        yield Tile(element, max(warps // slices, 1), 1, min(slices, warps), 2, 2, 1, registers)
        threads //= 2


def _large_tiles(element: Element, lines: int, tokens: int, target: Target) -> list[Tile]:
    """For tensor cores. The best first: larger tiles stage less, but may leave units idle in the last round."""

    def time(tile: Tile) -> float:
        rounds = ceil_div(ceil_div(lines, tile.lines) * ceil_div(tokens, tile.tokens), target.units)
        return rounds * (tile.lines * tile.tokens + _STAGING * (tile.lines + tile.tokens))

    tiles = [Tile(element, *shape) for shape in _LARGE_SHAPES]
    return sorted((tile for tile in tiles if tile.threads <= target.features.threads), key=time)


def _tile(node: Tensor, op: FusedProduct, all_rows: int, target: Target) -> Tile | None:
    (x, matrix, *_), tokens, features = node.sources, node.shape[0], target.features
    if not op.encoding:
        return None
    element = op.encoding.element
    if not op.encoding.is_tiled(x.shape[0], target):
        # Only integer products are the same by either kernel, and only tensor cores repay the staging.
        if (
            element != "s8"
            or element not in features.matrix_elements
            or op.by_expert
            or tokens <= target.tuning.max_untiled
        ):
            return None
        slices = _slices(matrix, target)
        return Tile(element, features.threads // WARP // slices, 1, slices, 2, 1, 1)
    run = tokens // matrix.shape[0] if op.by_expert else tokens
    lines = all_rows * (2 if op.gate else 1)
    is_full = 4 * ceil_div(lines, 8 * LINES) * ceil_div(tokens, 4 * LINES) >= 3 * target.units  # with no slices
    slices = target.tuning.slices or (1 if is_full else 4)
    is_crowded = element == "s8" and described(matrix.type).group < SPAN  # with twice the dots and the scales
    tiles = list(_tiles(element, run, slices, features.threads, 256 if is_crowded else 128))
    if element in features.matrix_elements and run > 3 * LINES and not op.by_expert and not target.tuning.slices:
        tiles[:0] = [one for one in _large_tiles(element, lines, tokens, target) if one.depth <= 2 or not is_crowded]
    return next(tile for tile in tiles if tile.shared_bytes <= features.shared_bytes)


class _Piece(NamedTuple):
    """The part of a product that one launch computes."""

    of: dict[str, Any]  # a kernel's `MatmulOperands`
    x: dict[str, Any]  # and its `Rows`
    tokens: int
    rows: int


def _pieces(node: Tensor, op: FusedProduct, target: Target) -> Iterator[_Piece]:
    """One, unless an operand is larger than a launch can reach."""
    x, matrix, *rest = node.sources
    present = (op.by_expert, op.gate, op.bias, op.residual, op.gathers)
    chosen, second, bias, residual, gather = (rest.pop(0) if is_there else None for is_there in present)
    (tokens, rows), columns, limit = node.shape, matrix.shape[-1], target.features.max_binding
    pitch = RECORDS[op.encoding.element_for(x.shape[0], target)].row_bytes(columns) if op.encoding else 4 * columns
    for token, count in windows.ranges(tokens, max(4 * rows, pitch), limit):
        for part in windows.parts_of(matrix, limit):
            row, height = (0, rows) if chosen else (part.first, part.size)
            results = 4 * (token * rows + row), 4 * ((count - 1) * rows + height)
            of = {
                "matrix": part.of(matrix),
                "second": second and part.of(second),
                "experts": chosen
                and {"chosen": Window(chosen, 4 * token, 4 * count), "nbytes": part.each, "reach": part.reach},
                "gather": gather and Window(gather, 4 * token, 4 * count),
                "bias": bias and Window(bias, 4 * row, 4 * height),
                "residual": residual and Window(residual, *results),
                "out": Window(node, *results),
                "tokens": count,
                "rows": height,
                "columns": columns,
                "out_pitch": rows,
                "type": matrix.type,
                "gate": op.gate,
                "is_aligned": columns % ALIGNED == 0,
            }
            data = x if gather else Window(x, token * pitch, count * pitch)
            yield _Piece(of, rowwise.rows_of(data, columns, op.norm, rest, target, pitch=pitch), count, height)


def _tiled(piece: _Piece, op: FusedProduct, tile: Tile) -> Step:
    groups = ceil_div(piece.tokens, tile.tokens) * ceil_div(piece.rows * (2 if op.gate else 1), tile.lines)
    x, quads = piece.x["data"], piece.x["pitch"] // 16
    return matmul.matmul.in_groups(groups, tile.threads, of=piece.of, x=x, x_quads=quads, tile=tile)


def _together(piece: _Piece, op: FusedProduct, target: Target) -> int:
    """The tokens that share a read of the weights."""
    return 1 if piece.tokens == 1 or op.by_expert else target.tuning.tokens_together if op.encoding else MAX_FUSED


def _plain(piece: _Piece, op: FusedProduct, matrix: Tensor, target: Target) -> Step:
    (features, units, tuning), (rows, columns), together = target, matrix.shape[-2:], _together(piece, op, target)
    threads = features.threads // 2
    is_small = rows < 16 * units and not op.by_expert  # a warp for each row would leave most of the device idle
    team = threads if is_small and columns >= matvec.plain_run(matrix.type) * threads else WARP
    height = 1 if op.gate or is_small else 2
    return matvec.matvec_plain.in_groups(
        ceil_div(piece.tokens, together) * ceil_div(piece.rows * team, threads * height),
        threads,
        of=piece.of,
        x=piece.x,
        together=together,
        team=team,
        height=height,
        depth=tuning.unroll or (1 if together > 1 else 2),
        prefetched=tuning.prefetched_kib * 128,
    )


def _staged_spans(columns: int, turn_spans: int, together: int, threads: int, target: Target) -> int:
    """A whole row's, if they fit."""
    spans, limit = round_up(round_up(columns // SPAN, _STAGED_STEP), turn_spans), target.features.shared_bytes
    while spans > turn_spans and matvec.staged_bytes(together, spans, threads) > min(limit, _MAX_STAGED_BYTES):
        spans -= turn_spans
    return spans


def _streamed(piece: _Piece, op: FusedProduct, matrix: Tensor, all_rows: int, target: Target) -> Step:
    (features, units, tuning), type, together = target, matrix.type, _together(piece, op, target)
    slices, depth = _slices(matrix, target), tuning.unroll or ceil_div(_IN_FLIGHT, type.block_size)
    batches, matrices = ceil_div(piece.tokens, together), 2 if op.gate else 1
    all_threads = batches * matrices * all_rows * slices
    is_large = op.gate or 4 * all_threads >= 3 * units * features.threads  # more rows share the rounding of x
    threads = features.threads if is_large else features.threads // 2
    panels = threads // (PANEL * slices)
    rounds = ceil_div(all_threads, tuning.matvec_groups * units * threads) if tuning.matvec_groups else 1
    stride = ceil_div(ceil_div(piece.rows * matrices, panels * PANEL), rounds)
    turn_bytes, turn_spans = threads * depth * type.block_bytes, slices * depth * type.block_size // SPAN
    shape = matvec.Streaming(
        together,
        slices,
        depth,
        prefetched=ceil_div(tuning.prefetched_kib << 10, turn_bytes),
        staged=0 if op.encoding else _staged_spans(matrix.shape[-1], turn_spans, together, threads, target),
        team=tuning.rounding_team,
    )
    return matvec.matvec.in_groups(batches * stride, threads, of=piece.of, x=piece.x, stride=stride, shape=shape)


def products(nodes: Sequence[Tensor], target: Target) -> Iterator[Step]:
    """For products of one input, which fill the device together."""
    all_rows = sum(node.shape[1] for node in nodes)
    for node in nodes:
        op = node.op
        assert isinstance(op, FusedProduct)
        tile = _tile(node, op, all_rows, target)
        for piece in _pieces(node, op, target):
            if tile:
                yield _tiled(piece, op, tile)
            elif goes_in_panels(matrix := node.sources[1]):
                yield _streamed(piece, op, matrix, all_rows, target)
            else:
                yield _plain(piece, op, matrix, target)
