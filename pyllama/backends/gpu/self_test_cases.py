"""Small graphs that reach the kernels of a usual model, and their comparison with NumPy's results."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pyllama.ggml import Backend, GgmlType, Graph, ReferenceBackend, Tensor, constant, index_input, ops
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility, attention, store_keys, store_values
from pyllama.ggml.ops.candidate_ops import top_candidates
from pyllama.ggml.ops.paged import PagedCache, runs_of
from pyllama.ggml.tensor import placeholder
from pyllama.ggml.types import Array

_TOLERANCE = 4e-3  # of a result's largest value; a cache holds F16
_WIDTH, _ROWS, _HEAD_WIDTH, _PAGES = 512, 80, 64, 4
_SUBNORMAL_SCALE = 1.2e-4  # half of the F16 numbers below it are subnormal, as many scales in real files are


class _OperandMaker:
    """Makes a case's tensors. Every backend gets the same values."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.rng = backend, np.random.default_rng(0)
        self.feeds: dict[Tensor, Array] = {}
        self.stores: list[Tensor] = []
        self.states: list[Tensor] = []

    def _fed(self, tensor: Tensor, values: Array) -> Tensor:
        self.feeds[tensor] = values
        return tensor

    def floats(self, *shape: int) -> Tensor:
        return self._fed(placeholder(shape), self.rng.standard_normal(shape, np.float32))

    def activations(self, tokens: int) -> Tensor:
        """Rows that lose nothing when they are rounded to 8 bits."""
        codes = self.rng.integers(-127, 128, (tokens, _WIDTH))
        codes[:, ::32] = 127
        return self._fed(placeholder(codes.shape), codes / 64)

    def indices(self, values: ArrayLike, limit: int) -> Tensor:
        return self._fed(index_input(np.shape(values), limit), np.asarray(values))

    def matrix(self, type: GgmlType, rows: int) -> Tensor:
        """Of F16, or of a format whose blocks start with two F16 scales."""
        if type == GgmlType.F16:
            data = (self.rng.standard_normal((rows, _WIDTH)) * _WIDTH**-0.5).astype(np.float16).view(np.uint8)
        else:
            data = self.rng.integers(0, 256, (rows, _WIDTH // type.block_size, type.block_bytes), np.uint8)
            scales = self.rng.uniform(0, _SUBNORMAL_SCALE, (*data.shape[:2], 2))
            data[..., :4] = scales.astype(np.float16).view(np.uint8)
        tensor = constant(data.reshape(rows, -1), type)
        return next(self._backend.load([tensor], {tensor}))

    def state(self, *shape: int) -> Tensor:
        self.states.append(self._backend.zeros(shape, GgmlType.F32))
        return self.states[-1]

    def cache(self, *, transposed: bool) -> Tensor:
        """Two heads of keys, or of values."""
        page = (_HEAD_WIDTH, PAGE_CELLS) if transposed else (PAGE_CELLS, _HEAD_WIDTH)
        tensor, cells = self._backend.zeros((_PAGES, 2, *page), GgmlType.F16), _PAGES * PAGE_CELLS
        values = self.rng.standard_normal((cells, 2, _HEAD_WIDTH), np.float32)
        PagedCache(tensor, transposed=transposed).write_floats(runs_of(range(cells)), values)
        return tensor


def _matmul(make: _OperandMaker, type: GgmlType) -> list[Tensor]:
    matrix = make.matrix(type, _ROWS)
    return [ops.matmul(make.activations(tokens), matrix) for tokens in (1, 8, 70)]


def _norm(make: _OperandMaker) -> list[Tensor]:
    return [ops.rms_norm(make.floats(3, _WIDTH), make.floats(_WIDTH), 1e-5)]


def _rope_and_stores(make: _OperandMaker) -> list[Tensor]:
    """As a layer begins."""
    x = ops.rms_norm(make.floats(1, _WIDTH), make.floats(_WIDTH), 1e-5)
    table, cell_ids = (
        ops.rope_table(make.indices([77], 2**31), make.floats(_HEAD_WIDTH // 2), 1.0),
        make.indices([131], 256),
    )
    q, k, v = (ops.matmul(x, make.matrix(GgmlType.F16, 2 * _HEAD_WIDTH)).reshape(1, 2, _HEAD_WIDTH) for _ in range(3))
    q, k = (ops.rope(heads, table, interleaved=True) for heads in (q, k))
    make.stores += [
        store_keys(make.cache(transposed=True), k, cell_ids),
        store_values(make.cache(transposed=False), v, cell_ids),
    ]
    return [q]


def _attention(make: _OperandMaker) -> list[Tensor]:
    keys, values, results = make.cache(transposed=True), make.cache(transposed=False), []
    for last in (np.arange(200, 201), np.arange(110, 180)):
        tables = make.indices([[2, 0, 3, 1]], _PAGES)
        sees = Visibility(tables, make.indices(0 * last, 1), make.indices(last, _PAGES * PAGE_CELLS))
        results.append(attention(make.floats(len(last), 4, _HEAD_WIDTH), keys, values, sees, 0.125))
    return results


def _routing(make: _OperandMaker) -> list[Tensor]:
    logits = make.floats(3, 24)
    chosen = expert_ops.top_k(logits, 4)
    experts, _, places = expert_ops.sort_choices(chosen)
    outputs, scores = ops.get_rows(make.floats(24, 32), experts), expert_ops.softmax(logits)
    return [expert_ops.mix_experts(outputs, places, scores, chosen, expert_ops.MixExperts(True, 1.0))]


def _top_candidates(make: _OperandMaker) -> list[Tensor]:
    """Logits and columns are compared apart, since the second are far larger."""
    found = top_candidates(make.floats(2, 1500), make.state(2, 1500), 2, 16).reshape(2, 32)
    return [ops.columns(found, 0, 16), ops.columns(found, 16, 32)]


_CASES: dict[str, Callable[[_OperandMaker], list[Tensor]]] = {
    "Q4_K matmul": partial(_matmul, type=GgmlType.Q4_K),
    "F16 matmul": partial(_matmul, type=GgmlType.F16),
    "RMS norm": _norm,
    "RoPE and cache stores": _rope_and_stores,
    "attention": _attention,
    "expert routing": _routing,
    "top candidates": _top_candidates,
}


def _runs(backend: Backend, build: Callable[[_OperandMaker], list[Tensor]]) -> Iterator[list[Array]]:
    """Two runs' results, with the caches that they wrote. Drivers replay a plan by other means than at first."""
    outputs = build(make := _OperandMaker(backend))
    program = backend.compile(Graph(outputs, make.stores))
    negated = {tensor: -values if values.dtype.kind == "f" else values for tensor, values in make.feeds.items()}
    for feeds in (make.feeds, negated):
        results = program.run(feeds)
        caches = [store.sources[0].storage.read().view(np.float16) for store in make.stores]
        yield [*results, *caches, *(state.numpy() for state in make.states)]


def _is_close(found: Array, expected: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max())


def wrong_cases(backend: Backend) -> Iterator[str]:
    for name, build in _CASES.items():
        runs = zip(_runs(backend, build), _runs(ReferenceBackend(), build), strict=True)
        if not all(all(map(_is_close, found, expected)) for found, expected in runs):
            yield name
