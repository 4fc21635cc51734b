"""The one table of op cases that every backend runs against the reference."""

import ctypes
import mmap
import sys
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import get_args

import numpy as np

from pyllama.ggml import GgmlType, Graph, ReferenceBackend, constant, index_input, ops, placeholder
from pyllama.ggml.ops import attention_ops, expert_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, PositionBias, StoreCells, Visibility, store_keys, store_values
from pyllama.ggml.ops.expert_ops import Groups, MixExperts
from pyllama.ggml.ops.paged import PagedCache, runs_of
from pyllama.ggml.quants import FORMATS, Quant
from tests.support import scan_cases, sparse_cases, stream_cases, top_candidates

QUANTS = [type for type, described in FORMATS.items() if isinstance(described, Quant)]


def fenced(data):
    """A copy of the bytes that ends at a page which cannot be touched, so that reading past it is a crash."""
    if sys.platform == "win32":
        return data
    size = -(-data.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    region = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(region.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = region[size - data.nbytes : size].view(data.dtype).reshape(data.shape)
    copy[...] = data
    return copy


def random_rows(rng, type, rows, columns, fill=None):
    """Encoded rows in which every bit varies, except that floats are kept moderate. `fill` fixes the other bytes."""
    if type == GgmlType.F8_E4M3:
        codes = rng.integers(0, 256, (rows, columns), np.uint8)
        return codes - (codes & 0x7F == 0x7F)  # no NaN
    if type not in QUANTS:
        values = rng.standard_normal((rows, columns), np.float32)
        bf16 = (values.view(np.uint32) >> 16).astype(np.uint16)
        return {"F32": values, "F16": values.astype(np.float16), "BF16": bf16}[type.name].view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // type.block_size, type.block_bytes), np.uint8)
    if fill is not None:
        blocks[...] = fill
    for (name, _), (offset, _) in FORMATS[type].items().items():
        if name in ("d", "dmin"):
            halves = rng.uniform(-0.02, 0.02, (*blocks.shape[:2], 1)).astype(np.float16)
            blocks[..., offset : offset + 2] = halves.view(np.uint8)
    if type == GgmlType.MXFP4:
        blocks[..., 0] = rng.integers(116, 124, blocks.shape[:2])
    if type == GgmlType.IQ1_M:  # the top nibble of its F16 scale
        blocks[..., -1] = blocks[..., -1] & 0x8F | 0x20
    return blocks.reshape(rows, -1)


@dataclass
class Case:
    """What a case builds with. The same seed gives each backend the same values."""

    backend: object
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    feeds: dict = field(default_factory=dict)
    state: list = field(default_factory=list)

    def floats(self, *shape, values=None):
        tensor = placeholder(shape)
        self.feeds[tensor] = self.rng.standard_normal(shape, np.float32) if values is None else values
        return tensor

    def activations(self, tokens, columns):
        """Rows that 8-bit spans hold exactly, so that quantized products can be checked as tightly as any."""
        if columns % 32:
            return self.floats(tokens, columns)
        codes = self.rng.integers(-127, 128, (tokens, columns // 32, 32))
        codes[..., 5] = self.rng.choice([-127, 127], codes.shape[:2])
        scales = 2.0 ** self.rng.integers(-9, -5, (*codes.shape[:2], 1))
        return self.floats(tokens, columns, values=(codes * scales).reshape(tokens, columns))

    def indices(self, values, limit):
        tensor = index_input(np.shape(values), limit)
        self.feeds[tensor] = np.array(values)
        return tensor

    def vector(self, width):
        return next(self.backend.load([constant(fenced(self.rng.standard_normal(width, np.float32)))]))

    def matrix(self, type, rows, columns, fill=None, count=None):
        data = random_rows(self.rng, type, rows * (count or 1), columns, fill)
        tensor = constant(fenced(data.reshape(count, rows, -1) if count else data), type)
        return next(self.backend.load([tensor], {tensor}))

    def cache(self, values, type, transposed):
        """From (pages, cells, heads, width)."""
        pages, cells, heads, width = values.shape
        tensor = self.backend.zeros((pages, heads, *((width, cells) if transposed else (cells, width))), type)
        PagedCache(tensor, transposed=transposed).write_floats(runs_of(range(pages * cells)), np.concatenate(values))
        self.state.append(tensor)
        return tensor

    def graph(self, build):
        nodes = build(self)
        stores = [node for node in nodes if isinstance(node.op, StoreCells)]
        return Graph([node for node in nodes if node not in stores], stores)


def assert_as_reference(build, results, state):
    reference = Case(ReferenceBackend())
    expected = reference.backend.compile(reference.graph(build)).run(reference.feeds)
    for at, (result, correct) in enumerate(zip(results, expected, strict=True)):
        tolerance = 5e-6 * np.abs(correct).max()
        np.testing.assert_allclose(result, correct, rtol=0, atol=tolerance, equal_nan=False, err_msg=f"result {at}")
    for result, correct in zip(state, reference.state, strict=True):
        assert result.tobytes() == correct.storage.read().tobytes()


def width_for(type):
    return 2 * type.block_size + (0 if type in QUANTS else 43)


def matmul(c, type):
    """Rows that leave panels part full or empty, and token counts on each side of every tile size."""
    matrices = [c.matrix(type, rows, width_for(type)) for rows in (1, 16, 37, 131)]
    return [ops.matmul(c.activations(n, width_for(type)), m) for n in (1, 2, 3, 4, 7, 13, 31) for m in matrices]


def large_matmul(c, type):
    """More than one tile of tokens and of rows, and rows long enough to be shared among threads."""
    shapes = ((1, 40, 8704), (3, 40, 6400), (11, 40, 6400), (40, 35, 1280), (135, 70, 768))
    return [ops.matmul(c.activations(tokens, width), c.matrix(type, rows, width)) for tokens, rows, width in shapes]


def extreme_floats(c, type):
    """Activations with every bit in use, which are far beyond F16's range at either end."""
    matrix = c.matrix(type, 40, 96)
    return [
        ops.matmul(c.floats(20, 96, values=c.rng.standard_normal((20, 96)) * size), matrix) for size in (1e-12, 1, 1e12)
    ]


def normed_matmul(c):
    """Rows that a norm turns to ones of either sign, and weights that then make them exact in 8-bit spans."""
    results = []
    for tokens, width in ((1, 64), (11, 1056)):
        signs = c.rng.permuted(np.resize([1.0, -1.0], (tokens, width)), axis=1)
        weight, bias = c.rng.integers(-60, 61, (2, width)) / 64
        weight[5::32], bias[5::32], peaks = 0, 127 / 64, np.resize(np.eye(32)[5], width) * 127 / 64
        vectors = [c.floats(width, values=values) for values in (weight + peaks, weight, bias)]
        x, off_center = (c.floats(tokens, width, values=4 * signs + shift) for shift in (0, 3))
        for normed in (ops.rms_norm(x, vectors[0], 0), ops.layer_norm(off_center, *vectors[1:], 0)):
            results.append(ops.matmul(normed, c.matrix(GgmlType.Q4_1, 16, width)))
    return results


def matmul_extremes(c, type):
    """The largest codes and multiples against the largest activations, where 16-bit sums would overflow."""
    width = width_for(type)
    matrices = [c.matrix(type, 16, width, fill) for fill in (0x00, 0x7F, 0x80, 0xFF)]
    rows = [np.resize([[1.0], [-1.0]], (n, 1)) * np.full(width, 127.0) for n in (2, 14)]
    return [ops.matmul(c.floats(*x.shape, values=x), matrix) for x in rows for matrix in matrices]


def matmul_with_what_follows(c, type):
    width, results = width_for(type), []
    for tokens in (1, 15):
        x = c.activations(tokens, width)

        def product(x=x):
            return ops.matmul(x, c.matrix(type, 41, width))

        shared = product()
        results += [
            product() + c.vector(41) + c.floats(tokens, 41),
            c.floats(tokens, 41) + product() + c.vector(41),
            product() + c.vector(41) + c.vector(41),
            ops.activate(product(), "silu", product()),
            ops.activate(product(), "gelu", product()) + c.floats(tokens, 41),
            shared + shared,
        ]
    return results


def expert_matmul(c, type):
    """Runs on each side of every tile size, in and out of order, for stacks that fill their panels and that do not."""
    width, results = width_for(type), []
    for rows, runs in product(
        (48, 37), ([(4, 1)], [(0, 1), (2, 3), (0, 1), (4, 5)], [(0, 13), (1, 1), (3, 12), (4, 50)])
    ):
        experts = c.indices([expert for expert, count in runs for _ in range(count)], 5)
        x = c.activations(experts.size, width)
        gate, up, down = (expert_ops.expert_matmul(x, c.matrix(type, rows, width, count=5), experts) for _ in range(3))
        results += [ops.activate(gate, "silu", up), down + c.floats(experts.size, rows)]
    return results


def to_indices(c):
    values = np.resize([0, 1, 2.9, 6, 7, 1e20, -3, -np.inf, np.inf, np.nan, 4], (3, 19))
    chosen = expert_ops.to_indices(c.floats(3, 19, values=values), 7)
    return [ops.get_rows(c.floats(7, 2), chosen.reshape(-1))]


def routing(c):
    """The rows of `y` show every index. Some scores are tied, infinite or NaN."""
    results = []
    for tokens, count, k, groups in (
        (1, 4, 4, None),
        (70, 61, 3, None),
        (9, 24, 4, Groups(6, 2, 2)),
        (9, 24, 8, Groups(3, 1, 1)),
    ):
        ranked = c.rng.integers(-9, 9, (tokens, count)) / 4
        ranked[0, :3], ranked[-1, 1:] = (np.inf, np.nan, 7), -np.inf
        scores, chosen = (
            expert_ops.softmax(c.floats(tokens, count)),
            expert_ops.top_k(c.floats(tokens, count, values=ranked), k, groups),
        )
        experts, rows, places = expert_ops.sort_choices(chosen)
        y = ops.get_rows(c.floats(count, 21), experts) * ops.get_rows(c.floats(tokens, 21), rows)
        mixtures = (
            expert_ops.mix_experts(y, places, scores, chosen, MixExperts(normal, 2.5)) for normal in (False, True)
        )
        close = c.floats(tokens, count, values=c.rng.integers(-30, 30, (tokens, count)) / 8)
        results += [scores, y, *mixtures, expert_ops.sparse_mixer(close, 0.25)]
    return results


def mixture(c, scoring):
    """A whole layer of experts, from its norm to its residual. The sigmoid's choice has a bias."""
    results, weight = [], c.vector(32)
    router, up, down = c.matrix(GgmlType.F32, 6, 32), *(c.matrix(GgmlType.F16, 32, 32, count=6) for _ in range(2))
    for tokens in (1, 3, 20):
        x = c.floats(tokens, 32)
        normed = ops.rms_norm(x, weight, 1e-5)
        logits = ops.affine(ops.matmul(normed, router), 0.25)
        scores = expert_ops.softmax(logits) if scoring == "softmax" else ops.activate(logits, "sigmoid")
        chosen = expert_ops.top_k(scores if scoring == "softmax" else scores + c.vector(6), 2)
        experts, rows, places = expert_ops.sort_choices(chosen)
        hidden = expert_ops.expert_matmul(ops.get_rows(normed, rows), up, experts)
        y = expert_ops.expert_matmul(hidden, down, experts)
        results.append(x + expert_ops.mix_experts(y, places, scores, chosen, MixExperts(True, 1.0)))
    return results


def get_rows(c, type):
    return [ops.get_rows(c.matrix(type, 37, width_for(type)), c.indices([36, 0, 17, 17, 5], 37))]


def computed_operands(c):
    x, y = c.floats(5, 24), c.floats(19, 24)
    return [ops.matmul(x + x, y * y), ops.get_rows(y + y, c.indices([18, 2], 19))]


def elementwise(c):
    x, y, row = c.floats(300, 67), c.floats(300, 67), c.vector(67)
    heads = x.reshape(100, 3, 67)
    column = c.floats(300, 1)
    more = [x * column, ops.matmul(x, c.floats(67, 67)) + column, ops.concat(heads, c.floats(100, 3, 5))]
    more += [ops.affine(x, 0.3), ops.affine(heads, -2, 1, low=-1, high=2)]
    return [*more, x + y, x * y, x + row, heads * row, row + row, ops.columns(x, 3, 50), ops.columns(heads, 66, 67)]


def activations(c, function):
    values = np.concatenate([np.linspace(-12, 12, 195), [-1e4, -100, -0.0, 100, 1e4]]).reshape(4, 50)
    x, small = c.floats(4, 50, values=values), c.floats(3, 37)
    return [ops.activate(x, function), ops.activate(small, function), ops.activate(small, function, c.floats(3, 37))]


def norms(c):
    results = []
    for shape in ((1, 7), (9, 576), (5, 3, 83)):
        x, width = c.floats(*shape), shape[-1]
        off_center = c.floats(*shape, values=c.rng.standard_normal(shape) + 3)
        results += [
            ops.rms_norm(x, c.vector(width), 1e-5),
            ops.rms_norm(x, c.vector(width), 0.5),
            ops.rms_norm(c.floats(*shape, values=np.zeros(shape)), c.vector(width), 1e-5),
            ops.layer_norm(off_center, c.vector(width), c.vector(width), 1e-5),
            ops.layer_norm(x, c.vector(width), None, 0.5),
        ]
    return results


def rope(c, interleaved, pairs, width, trailing=False):
    frequencies = c.floats(pairs, values=10000.0 ** (-np.arange(pairs) / pairs))
    table = ops.rope_table(c.indices([0, 1, 77, 4095, 1_000_000], 2**31), frequencies, 1.25)
    x = c.floats(5, 3, width)
    if not trailing:
        return [table, ops.rope(x, table, interleaved=interleaved)]
    earlier = ops.rope_table(table.sources[0], frequencies, lag=3)
    return [earlier, ops.rope(x, earlier, interleaved=interleaved, trailing=True)]


def prepared_heads(c):
    """Heads that are cut from wider rows, normed and turned. Some frequencies are large, tiny, zero or negative."""
    frequencies = c.floats(8, values=np.array([1, 2000, 3.7, 0.1, 1e-7, 1e-30, 0, -0.3]))
    table, results = ops.rope_table(c.indices([5, 70_000, 1_000_003], 2**31), frequencies), []
    for start, width in ((32, 16), (3, 21)):
        heads = ops.columns(c.floats(3, 96), start, start + 2 * width).reshape(3, 2, width)
        normed = ops.layer_norm(heads, c.vector(width), c.vector(width), 1e-5)
        results += [ops.rope(x, table, interleaved=False) for x in (heads, normed)]
    return results


def hard_cells(rng, width):
    """Six cells of two heads, with ties, subnormals, the largest F16, a peak of both signs, and blocks of zeros."""
    values = rng.standard_normal((6, 2, width), np.float32)
    values[0, 0, :10] = [1e-8, 3e-8, 6e-5, -2e-7, 1 + 2**-11, 1 + 3 * 2**-11, 65519, -0.0, 1 + 2**-8, 1 + 3 * 2**-8]
    values[1, 0, :7] = [127, 0.5, -0.5, 1.5, -2.5, 0.5 - 2**-25, 126.5]
    values[2, :, :6] = [[8, -8, 0.5, -0.5, 7.5, -7.5], [-8, 8, 1.5, -1.5, 7.5, -7.5]]
    values[3] *= [[0], [1e-30]]
    return values


def store_cells(c, width, type=GgmlType.F16):
    x, cell_ids = c.floats(6, 2, width, values=hard_cells(c.rng, width)), c.indices([0, 63, 64, 191, 7, 130], 192)
    keys, values = (c.cache(np.ones((3, PAGE_CELLS, 2, width)), type, transposed) for transposed in (True, False))
    return [store_keys(keys, x, cell_ids), store_values(values, x, cell_ids)]


def column_squares(c):
    """Each vector of sums is added to twice. The largest is divided among tasks."""
    results = []
    for rows, width in ((1, 7), (5, 64), (150, 203)):
        sums = next(c.backend.load([constant(fenced(c.rng.random(width, np.float32)))]))
        results.append(ops.add_column_squares(ops.add_column_squares(sums, c.floats(rows, width)), c.floats(2, width)))
        stack = next(c.backend.load([constant(fenced(c.rng.random((4, width), np.float32)))]))
        results.append(ops.add_column_squares(stack, c.floats(rows, width), c.indices(c.rng.integers(1, 4, rows), 4)))
    return results


def attention(c, heads, kv_heads, key_width, value_width, types=(GgmlType.F16, GgmlType.F16), scale=0.3):
    """Two sequences on shuffled pages. Every cell that no query sees holds NaN."""
    lengths, pages = (601, 70), 13
    order = c.rng.permutation(pages)
    tables = np.stack([order[:10], np.resize(order[10:12], 10)])
    keys, values = (np.full((pages, PAGE_CELLS, kv_heads, width), np.nan) for width in (key_width, value_width))
    for table, length in zip(tables, lengths, strict=True):
        page, cell = np.divmod(np.arange(length), PAGE_CELLS)
        keys[table[page], cell] = c.rng.standard_normal((length, kv_heads, key_width))
        values[table[page], cell] = c.rng.standard_normal((length, kv_heads, value_width))
    keys, values = c.cache(keys, types[0], transposed=True), c.cache(values, types[1], transposed=False)
    results = []
    for queries in ([(0, 600)], [(1, 0), (1, 69), (0, 3), (1, 63), (1, 64)], [(0, i) for i in (*range(240, 290), 9)]):
        table, last = zip(*queries, strict=True)
        sees = Visibility(c.indices(tables, pages), c.indices(table, 2), c.indices(last, 10 * PAGE_CELLS))
        results.append(attention_ops.attention(c.floats(len(last), heads, key_width), keys, values, sees, scale))
    return results


def windowed_attention(c, window):
    """With a soft cap and sinks. In each batch, every cell that no query sees holds NaN."""
    order, results = c.rng.permutation(12), []
    for last in ([700], [0, 3, 511, 512], range(250, 330)):
        first, last = np.maximum(np.array(last) - window + 1, 0), np.array(last)
        cells = np.arange(12 * PAGE_CELLS)[:, None]
        is_seen = ((first <= cells) & (cells <= last)).any(axis=1).reshape(12, PAGE_CELLS, 1, 1)[order.argsort()]
        keys, values = (
            c.cache(np.where(is_seen, c.rng.standard_normal((12, PAGE_CELLS, 2, 64)), np.nan), GgmlType.F16, transposed)
            for transposed in (True, False)
        )
        first += 5 * (window == 1)  # beyond the last, which is seen all the same
        sees = Visibility(c.indices([order], 12), c.indices(0 * last, 1), *(c.indices(i, 768) for i in (last, first)))
        for options in ({}, {"soft_cap": 2.0, "sinks": c.vector(4)}):
            results.append(attention_ops.attention(c.floats(len(last), 4, 64), keys, values, sees, 0.3, **options))
    return results


def extreme_queries(c):
    """Far beyond F16's range at either end, with a scale that undoes it."""
    keys, values = (c.cache(c.rng.standard_normal((1, PAGE_CELLS, 2, 64)), GgmlType.F16, t) for t in (True, False))
    sees = Visibility(c.indices([[0]], 1), c.indices([0] * 20, 1), c.indices(range(40, 60), PAGE_CELLS))
    queries = {size: c.floats(20, 6, 64, values=c.rng.standard_normal((20, 6, 64)) * size) for size in (2**-30, 2**30)}
    return [attention_ops.attention(own, keys, values, sees, 0.3 / size) for size, own in queries.items()]


def biased_attention(c):
    """Two sequences whose positions repeat and skip. Queries see cells after their own, and beyond the reach."""
    order, results = c.rng.permutation(24).reshape(2, 12), []
    keys, values = (
        c.cache(c.rng.standard_normal((24, PAGE_CELLS, 2, 64)), GgmlType.F16, transposed)
        for transposed in (True, False)
    )
    cells = c.rng.integers(0, 3, (2, 12 * PAGE_CELLS)).cumsum(axis=1) + np.array([[0], [2**30]])
    for queries in ([(1, 700, 700)], [(0, 0, 0), (1, 3, 70), (0, 511, 512)], [(1, i, 299) for i in range(240, 290)]):
        table, own, last = np.array(queries).T
        sees = Visibility(c.indices(order, 24), c.indices(table, 2), c.indices(last, 768))
        positions = c.indices(cells[table, own], 2**31), c.indices(cells, 2**31)
        for weights, options in (
            (c.floats(6, values=2.0 ** -np.arange(6)), {}),
            (c.floats(41, 6), {}),
            (c.floats(1, 6), {"soft_cap": 2.0, "sinks": c.vector(6)}),
            (c.floats(len(last), 6, 37), {"sinks": c.floats(len(last), 6)}),
        ):
            bias = PositionBias(weights, *positions)
            results.append(
                attention_ops.attention(c.floats(len(last), 6, 64), keys, values, sees, 0.3, bias=bias, **options)
            )
    return results


CASES = {
    **{
        f"{case.__name__}-{type.name}": partial(case, type=type)
        for case, types in (
            (matmul, FORMATS),
            (get_rows, FORMATS),
            (matmul_extremes, QUANTS),
            (large_matmul, (GgmlType.F8_E4M3,)),
            (large_matmul, (GgmlType.F16, GgmlType.BF16, GgmlType.F32, GgmlType.Q8_0, GgmlType.Q4_K)),
            (matmul_with_what_follows, (GgmlType.F16, GgmlType.Q4_0)),
            (expert_matmul, (GgmlType.F16, GgmlType.Q8_0, GgmlType.MXFP4, GgmlType.Q6_K)),
        )
        for type in types
    },
    "normed_matmul": normed_matmul,
    **{f"extreme_floats-{type.name}": partial(extreme_floats, type=type) for type in (GgmlType.F16, GgmlType.BF16)},
    "computed_operands": computed_operands,
    "elementwise": elementwise,
    **{function: partial(activations, function=function) for function in get_args(ops.Activation)},
    "routing": routing,
    "to_indices": to_indices,
    **{f"mixture-{name}": partial(mixture, scoring=name) for name in ("softmax", "sigmoid")},
    "top_candidates": top_candidates.op_case,
    "prepared_heads": prepared_heads,
    **scan_cases.CASES,
    **sparse_cases.CASES,
    **stream_cases.CASES,
    "norms": norms,
    "rope-interleaved": partial(rope, interleaved=True, pairs=32, width=64),
    "rope-interleaved-partial": partial(rope, interleaved=True, pairs=5, width=24),
    "rope-trailing": partial(rope, interleaved=True, pairs=5, width=24, trailing=True),
    "rope-halves-partial": partial(rope, interleaved=False, pairs=20, width=80),
    "store_cells-64": partial(store_cells, width=64),
    "store_cells-20": partial(store_cells, width=20),
    **{
        f"store_cells-{name}-{width}": partial(store_cells, width=width, type=GgmlType[name])
        for name, width in (("F32", 20), ("BF16", 20), ("Q8_0", 96), ("Q8_0", 128), ("Q4_0", 32), ("Q4_0", 192))
    },
    "column_squares": column_squares,
    **{f"attention-window-{width}": partial(windowed_attention, window=width) for width in (1, 21, 300)},
    "attention-extreme-queries": extreme_queries,
    "attention-biased": biased_attention,
    "attention-grouped": partial(attention, heads=6, kv_heads=2, key_width=64, value_width=64),
    "attention-ungrouped": partial(attention, heads=2, kv_heads=2, key_width=64, value_width=64),
    "attention-wide": partial(attention, heads=11, kv_heads=1, key_width=576, value_width=512, scale=0.1),
    "attention-unequal-widths": partial(attention, heads=5, kv_heads=1, key_width=20, value_width=72),
    **{
        f"attention-{k}-{v}": partial(
            attention, heads=4, kv_heads=2, key_width=widths[0], value_width=widths[1], types=(GgmlType[k], GgmlType[v])
        )
        for k, v, *widths in (
            ("Q8_0", "Q4_0", 128, 96),
            ("Q4_0", "Q8_0", 96, 128),
            ("BF16", "F32", 20, 24),
            ("F32", "BF16", 24, 20),
        )
    },
}
