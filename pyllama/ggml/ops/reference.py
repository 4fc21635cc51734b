"""What each op means, in plain NumPy. Slow, and the standard for every other backend."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from pyllama.errors import UnsupportedError
from pyllama.ggml import ops
from pyllama.ggml.buffer import Buffer, HostBuffer
from pyllama.ggml.graph import Feeds, Graph, checked_feed
from pyllama.ggml.ops import attention_ops, expert_ops, scan_ops, stream_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Attention, StoreCells
from pyllama.ggml.ops.candidate_ops import TopCandidates, checked_rows
from pyllama.ggml.ops.paged import PagedCache, runs_of
from pyllama.ggml.ops.pooling_ops import SoftmaxPool
from pyllama.ggml.ops.scan_ops import LENGTH_EPSILON, DeltaRule
from pyllama.ggml.tensor import Add, Mul, Reshape, Tensor, host_zeros, on_host
from pyllama.ggml.types import NUMPY_TYPES, Array, Floats, GgmlType, Shape, ceil_div

_ACTIVATIONS: dict[ops.Activation, Callable[[Array], Array]] = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / np.sqrt(2)),
    "tanh": np.tanh,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sqrt_softplus": lambda x: np.sqrt(np.logaddexp(x, 0)),
    "signed_sqrt": lambda x: np.sign(x) * np.sqrt(np.maximum(np.abs(x), ops.MIN_SQRT_INPUT)),
    "log": lambda x: np.log(np.maximum(x, ops.MIN_LOG_INPUT)),
    "exp": lambda x: np.exp(np.minimum(x, 88)),
}


def evaluate(node: Tensor, value: Callable[[Tensor], Array]) -> Array:
    """The value of `node`, from those of its sources. Arithmetic is float64."""
    if isinstance(node.op, Attention):
        return _attention(node.op, node.sources, value).astype(np.float32)
    if isinstance(node.op, attention_ops.SparseAttention):
        return _sparse_attention(node.op, node.sources, value).astype(np.float32)
    if isinstance(node.op, attention_ops.IndexScores):
        return _index_scores(node.op, node, value)
    args = [value(source) for source in node.sources]
    if isinstance(node.op, Reshape):
        return args[0].reshape(node.shape)
    if isinstance(node.op, ops.AddColumnSquares):
        sums = args[0].reshape(-1, node.shape[-1])
        which = args[2] if args[2:] else np.zeros(len(args[1]), int)
        sums += np.eye(len(sums))[which].T @ np.square(args[1], dtype=np.float64)
        return args[0]
    if isinstance(node.op, TopCandidates):
        n_rows, _, k = checked_rows(node).shape
        args[1][:n_rows] = logits = args[0][:n_rows]
        columns = np.lexsort((-logits, ~np.isnan(logits)))[:, :k]
        return np.stack([np.take_along_axis(logits, columns, 1), columns], 1).astype(np.float32)
    if isinstance(node.op, scan_ops.Scan):
        rows, then = _run_scan(node.op, args), node.op.then if isinstance(node.op, scan_ops.CausalConv) else None
        return (_ACTIVATIONS[then](rows) if then else rows).reshape(node.shape).astype(NUMPY_TYPES[node.type])
    wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in args]
    return _compute(node, wide).astype(NUMPY_TYPES[node.type])


def _compute(node: Tensor, args: Sequence[Array]) -> Array:
    x, *rest = args
    result: Array
    match node.op:
        case Add():
            result = x + rest[0]
        case Mul():
            result = x * rest[0]
        case ops.Matmul() if len(rest) == 2:
            result = np.stack([rest[0][expert] @ row for row, expert in zip(x, rest[1], strict=True)])
        case ops.Matmul():
            result = x @ rest[0].T
        case ops.GetRows():
            result = x[rest[0]]
        case ops.Columns(start):
            result = x[..., start : start + node.shape[-1]]
        case ops.Concat():
            result = np.concatenate([x, rest[0]], axis=-1)
        case ops.Affine(factor, shift, low, high):
            result = np.clip(x * factor + shift, low, high)
        case ops.Activate(function):
            result = _ACTIVATIONS[function](x) * (rest[0] if rest else 1)
        case ops.Norm(epsilon, centered):
            x = x - x.mean(-1, keepdims=True) if centered else x
            result = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * rest[0] + sum(rest[1:])
        case ops.RopeTable(magnitude, lag):
            angles = np.maximum(x - lag, 0)[:, None] * rest[0]
            result = magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        case ops.Rope(interleaved, trailing):
            result = _rope(x, rest[0], interleaved, trailing)
        case attention_ops.TopBlocks(ratio, block, local):
            result = np.zeros(node.shape, np.int32)
            for chosen, scores, last in zip(result, x, rest[0], strict=True):
                ranked = scores[:, : ceil_div((last + 1) // ratio, block)].copy()
                ranked[:, ::-1][:, :local] = attention_ops.HIGHEST_SCORE
                best = (-ranked).argsort(kind="stable")[:, : node.shape[2]]
                chosen[:, : best.shape[1]] = np.sort(best)
        case expert_ops.Softmax():
            result = _softmax(x)
        case expert_ops.SparseMixer(margin):
            own, other, order = x[:, :, None], x[:, None, :], np.arange(x.shape[1])
            is_above = (other > own) | ((other == own) & (order < order[:, None]))
            is_out = is_above | (own - other > margin * np.maximum(np.abs(other), own))
            result = 1 / np.exp(np.where(is_out, -np.inf, other - own)).sum(-1)
        case expert_ops.ArgTopK(groups):
            result = _top_k(np.nan_to_num(x, nan=1e30).clip(-1e30, 1e30), node.shape[1], groups)
        case expert_ops.ToIndices():
            result = np.nan_to_num(x).clip(0, node.limit - 1)
        case expert_ops.SortChoices(part):
            order = x.ravel().argsort(kind="stable")
            parts = {"experts": x.ravel()[order], "tokens": order // x.shape[1], "places": order.argsort()}
            result = parts[part].reshape(node.shape)
        case expert_ops.MixExperts(normalize, scale):
            weights = np.take_along_axis(rest[1], rest[2], axis=1)
            total = np.maximum(weights.sum(1, keepdims=True), expert_ops.MIN_TOTAL) if normalize else 1
            result = np.einsum("tk,tkd->td", weights * scale / total, x[rest[0]])
        case stream_ops.MixStreams(has_matrix, has_update):
            result = rest[0].reshape(*rest[0].shape[:-1][:1], -1, x.shape[1]) @ x if has_matrix else x
            result = result + rest[-1][..., None] * rest[-2][:, None] if has_update else result.reshape(node.shape)
        case stream_ops.StreamGates() | stream_ops.Sinkhorn():
            logits = (x * rest[0][node.op.part] + rest[1])[:, node.op.part * node.op.streams :]
            result = _stream_weights(node.op, logits[:, : node.shape[1]])
        case _:
            raise UnsupportedError(f"{node} has no reference")
    return result


def _rope(x: Array, table: Array, interleaved: bool, trailing: bool) -> Array:
    pairs = table.shape[2]
    cos, sin = table[:, :1], table[:, 1:]
    first = np.arange(pairs) * (2 if interleaved else 1) + (x.shape[2] - 2 * pairs if trailing else 0)
    second = first + (1 if interleaved else pairs)
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    result: Array = weights / weights.sum(-1, keepdims=True)
    return result


def _stream_weights(op: stream_ops.StreamGates | stream_ops.Sinkhorn, logits: Array) -> Array:
    if isinstance(op, stream_ops.StreamGates):
        return _ACTIVATIONS["sigmoid"](logits) * op.factor + op.shift
    matrix = _softmax(logits.clip(-op.limit, op.limit).reshape(-1, op.streams, op.streams)) + op.epsilon
    for axis in ([2, 1] * op.iterations)[1:]:
        matrix /= matrix.sum(axis, keepdims=True) + op.epsilon
    return (matrix.swapaxes(1, 2) if op.transposed else matrix).reshape(logits.shape)


def _top_k(scores: Array, k: int, groups: expert_ops.Groups) -> Array:
    grouped = scores.reshape(len(scores), groups.number, -1)
    ranks = (-np.sort(grouped)[..., -groups.best :].sum(-1)).argsort(kind="stable").argsort()
    kept = np.where(ranks[..., None] < groups.kept, grouped, -np.inf).reshape(scores.shape)
    return (-kept).argsort(kind="stable")[:, :k]


def _bias(weights: Array, token: int, distances: Array) -> Array:
    """(heads, cells)."""
    if weights.ndim == 3:
        back = (-distances).clip(0, weights.shape[2] - 1)
        return np.where(back == -distances, weights[token][:, back], 0)
    if weights.ndim == 1:
        return -np.outer(weights, np.abs(distances))
    reach = len(weights) // 2
    terms: Array = weights[distances.clip(-reach, reach) + reach].T
    return terms


def _attention(op: Attention, sources: Sequence[Tensor], value: Callable[[Tensor], Array]) -> Array:
    keys, values = PagedCache(sources[1], transposed=True), PagedCache(sources[2], transposed=False)
    queries, (tables, table, last) = value(sources[0]).astype(np.float64) * op.scale, map(value, sources[3:6])
    first, sinks = op.optional(sources)
    starts = np.minimum(value(first) if first else 0, last)
    extra = np.broadcast_to(value(sinks) if sinks else -np.inf, queries.shape[:2])
    rows = []
    for token, (query, pages, start, stop) in enumerate(zip(queries, tables[table], starts, last + 1, strict=True)):
        page, cell = np.divmod(np.arange(start, stop), PAGE_CELLS)
        seen = runs_of(pages[page] * PAGE_CELLS + cell)
        scores = np.einsum("hgd,chd->hgc", query.reshape(keys.heads, -1, keys.width), keys.read_floats(seen))
        if bias := op.bias(sources):
            distances = value(bias.cell_positions)[table[token], start:stop] - value(bias.query_positions)[token]
            scores += _bias(value(bias.weights), token, distances).reshape(scores.shape)
        scores = op.soft_cap * np.tanh(scores / op.soft_cap) if op.soft_cap else scores
        weights = _softmax(np.concatenate([scores, extra[token].reshape(keys.heads, -1, 1)], axis=-1))[..., :-1]
        rows.append(np.einsum("hgc,chd->hgd", weights, values.read_floats(seen)).ravel())
    return np.stack(rows)


def _rows_at(cache: Tensor, pages: Array, items: Array, ratio: int = 1) -> Array:
    """Those cells or entries of a sequence, from a cache that is laid out as values: (items, heads, width)."""
    page, cell = np.divmod((items + 1) * ratio - 1, PAGE_CELLS)
    rows = (pages[page] * PAGE_CELLS + cell) // attention_ops.entry_stride(ratio)
    if not len(rows):
        return np.zeros((0, *cache.shape[1::2]))
    return PagedCache(cache, transposed=False).read_floats(runs_of(rows)).astype(np.float64)


def _index_scores(op: attention_ops.IndexScores, node: Tensor, value: Callable[[Tensor], Array]) -> Array:
    queries, (tables, table, last) = value(node.sources[0]), map(value, node.sources[2:5])
    (weights, within), result = op.optional(node.sources), np.zeros(node.shape, np.int32)
    for token, (query, pages, count) in enumerate(zip(queries, tables[table], (last + 1) // op.ratio, strict=True)):
        entries = np.arange(count)
        scores = query @ _rows_at(node.sources[1], pages, entries, op.ratio)[:, 0].T
        scores = value(weights)[token, None] @ np.maximum(scores, 0) if weights else scores
        ranks = np.sign(scores).astype(np.int32) * np.abs(scores).astype(np.float32).view(np.int32)
        if within:
            ranks[:, ~np.isin(entries // op.within_block, value(within)[token])] = attention_ops.LOWEST_SCORE
        if count:
            result[token, :, : ceil_div(count, op.block)] = np.maximum.reduceat(ranks, entries[:: op.block], axis=1)
    return result


def _sparse_attention(
    op: attention_ops.SparseAttention, sources: Sequence[Tensor], value: Callable[[Tensor], Array]
) -> Array:
    queries, (tables, table, last) = value(sources[0]).astype(np.float64) * op.scale, map(value, sources[3:6])
    (first, sinks), blocks, entries = op.optional(sources), op.blocks(sources), op.entries(sources)
    kv_heads, starts = sources[1].shape[1], np.minimum(value(first) if first else 0, last)
    extra = (value(sinks) if sinks else np.full(queries.shape[1], -np.inf)).reshape(kv_heads, -1, 1)
    result = np.zeros((len(queries), kv_heads, extra.shape[1], sources[2].shape[3]))
    for token, head in np.ndindex(result.shape[:2]):
        stop = int(last[token]) + 1
        cells, whole = np.arange(int(starts[token]), stop), np.arange(stop // op.ratio)
        chosen = whole
        if blocks:
            chosen = whole[np.isin(whole // op.block, value(blocks)[token, head % blocks.shape[1]])]
        if blocks and not entries:
            cells = cells[np.isin(cells // op.ratio, chosen) | (op.tail & (cells // op.ratio == len(whole)))]
        keys, values = (_rows_at(cache, tables[table[token]], cells)[:, head] for cache in sources[1:3])
        if entries:
            more = _rows_at(entries.cache, value(entries.tables)[table[token]], chosen, op.ratio)[:, 0]
            keys = values = np.concatenate([keys, more])
        if len(keys):
            scores = queries[token].reshape(kv_heads, -1, keys.shape[1])[head] @ keys.T
            result[token, head] = _softmax(np.concatenate([scores, extra[head]], axis=-1))[:, :-1] @ values
    return result.reshape(len(queries), -1)


def _causal_conv(op: scan_ops.CausalConv, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    x, weight, *bias = sources
    window = np.concatenate([state, x[at, None]])
    return (window[:: op.dilation] * weight.T).sum(axis=0) + sum(bias), window[1:]


def _softmax_pool(op: SoftmaxPool, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    values, scores, cells, *bias = sources
    place, running = int(cells[at]) % op.ratio, state.reshape(-1, 3, state.shape[1])
    if place == 0:
        running = np.concatenate([running[1:], np.zeros_like(running[:1])])
    peak, total, weighted = running.swapaxes(0, 1)
    value, score = (row.reshape(peak.shape)[::-1] for row in (values[at], scores[at] + (bias[0][place] if bias else 0)))
    peak = np.where(total == 0, -np.inf, peak)
    highest = np.maximum(peak, score)
    old, new = np.exp(peak - highest), np.exp(score - highest)
    total, weighted = total * old + new, weighted * old + value * new
    return weighted[0] / total[0], np.stack([highest, total, weighted], axis=1).reshape(state.shape)


def _ssm_scan(op: scan_ops.SsmScan, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    x, steps, rates, b, c, skip = sources

    def by_channel(shared: Array) -> Array:
        return shared.repeat(x.shape[1] // len(shared), axis=0)

    strips, size, strip = state.shape
    step, h = by_channel(steps[at])[:, None], state.swapaxes(1, 2).reshape(-1, size)
    h = h * np.exp(step * by_channel(rates)) + step * x[at, :, None] * by_channel(b[at])
    y = (h * by_channel(c[at])).sum(axis=1) + by_channel(skip) * x[at]
    return y, h.reshape(strips, strip, size).swapaxes(1, 2)


def _wkv_scan(op: scan_ops.WkvScan, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    r, k, v, decay, *erase = (source[at, :, :, None] for source in sources)
    new = decay * state + k * v.swapaxes(1, 2)
    if erase:
        new -= erase[1] * (erase[0] * state).sum(axis=1, keepdims=True)
    return (r * (new if erase else state)).sum(axis=1), new


def _delta_rule(op: DeltaRule, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    *parts, log_decay, rate = (source[at] for source in sources)
    qkv = np.concatenate(parts) if len(parts[0]) == op.n_keys else parts[0]
    qk, v = qkv[: 2 * op.n_keys].reshape(2, op.key_heads, -1), qkv[2 * op.n_keys :].reshape(op.value_heads, 1, -1)
    qk = qk / np.sqrt((qk * qk).sum(-1, keepdims=True) + LENGTH_EPSILON)
    q, k = qk[:, np.arange(op.value_heads) // op.run % op.key_heads, None]
    s = state.swapaxes(1, 2).reshape(op.value_heads, op.key_width, -1) * np.exp(log_decay).reshape(len(v), -1, 1)
    s += k.swapaxes(1, 2) * rate[:, None, None] * (v - k @ s)
    return q @ s / np.sqrt(op.key_width), s.reshape(state.swapaxes(1, 2).shape).swapaxes(1, 2)


def _ngram_hash(op: scan_ops.NgramHash, at: int, state: Array, tokens: Array) -> tuple[Array, Array]:
    kept, heads = state.shape
    window = np.vstack([np.full(heads, tokens[at] - op.separator), state])
    products = (window + op.separator).astype(np.uint64) * np.array(op.multipliers, np.uint64)[:, None]
    hashes = np.bitwise_xor.accumulate(products)[np.arange(heads) // (heads // kept) + 1, np.arange(heads)]
    sizes, offsets = np.array([op.sizes, op.offsets], np.uint64)
    return hashes % sizes + offsets, window[:-1] * (tokens[at] != op.separator or not op.resets)


# A rule takes the op, the token's index, its state, and the whole of each source. It gives a row and the next state.
_SCAN_RULES: dict[type[scan_ops.Scan], Callable[..., tuple[Array, Array]]] = {
    scan_ops.CausalConv: _causal_conv,
    SoftmaxPool: _softmax_pool,
    scan_ops.SsmScan: _ssm_scan,
    scan_ops.WkvScan: _wkv_scan,
    DeltaRule: _delta_rule,
    scan_ops.NgramHash: _ngram_hash,
}


def _run_scan(op: scan_ops.Scan, args: Sequence[Array]) -> Array:
    """Writes the states, in place."""
    *sources, states, starts, ends = args
    sources, rows = [source.astype(np.float64) for source in sources], []
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        row, states[end] = _SCAN_RULES[type(op)](op, at, states[start].astype(np.float64), *sources)
        rows.append(row)
    return np.stack(rows)


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def run(self, feeds: Feeds) -> list[Floats]:
        values = {tensor: checked_feed(tensor, feeds) for tensor in self._graph.inputs}

        def value(tensor: Tensor) -> Array:
            return values[tensor] if tensor in values else tensor.base.numpy().reshape(tensor.shape)

        for node in self._graph.nodes:
            if isinstance(node.op, StoreCells):
                cache, x, cell_ids = node.sources
                PagedCache(cache, transposed=node.op.transposed).write_floats(runs_of(value(cell_ids)), value(x))
            else:
                values[node] = evaluate(node, value)
        return [value(output).copy() for output in self._graph.outputs]


class ReferenceBackend:
    name = "Reference"

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        return map(on_host, tensors)

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        return host_zeros(shape, type)

    def holds(self, buffer: Buffer) -> bool:
        return isinstance(buffer, HostBuffer)

    def supports(self, node: Tensor) -> bool:
        return True

    def compile(self, graph: Graph) -> ReferenceProgram:
        return ReferenceProgram(graph)
