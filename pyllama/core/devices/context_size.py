"""The size of a context that was given none: the model's training context, or as much of it as memory allows.

On the CPU that follows from total memory, and not from what is free, so one machine always chooses alike. It is
arithmetic alone, because building a graph to measure it would slow every start.
"""

import logging
import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pyllama.core.devices.placement import MIN_CONTEXT, ContextBudget, is_remote
from pyllama.core.memory.kv_cache import reaches_of, window_cells
from pyllama.core.memory.snapshots import MAX_LASTING
from pyllama.core.model import Model
from pyllama.core.positions.rope import LONG_FACTORS
from pyllama.files import StrPath
from pyllama.ggml.backend import Device, limits_of
from pyllama.ggml.gguf.shards import shard_names
from pyllama.ggml.ops.attention_ops import PAGE_CELLS

log = logging.getLogger(__name__)

_STEP = 256  # tokens
_SYSTEM_SHARE, _MIN_SYSTEM_BYTES = 4, 512 << 20  # of memory, for other programs and for Python itself
_SMALL_SHARE, _USEFUL_SHARE = 16, 4  # of memory, that any cache may take, and that one of a useful size may
_CELL_RECORD_BYTES = 256  # the Python objects of a cell and its token
_LIVE_ACTIVATIONS = 12  # rows of the widest kind for each token, with the arenas that were outgrown
_LIVE_SCORES = 4  # likewise of an indexer's scores, whose rows are as wide as a page table, which widens by doubling


class Neighbours(NamedTuple):
    """The other users of the CPU's memory, which a context's default size must allow for."""

    nbytes: int = 0  # such as a projector's weights
    token_bytes: int = 0  # for each token of the context, such as its logits
    has_second_cache: bool = False  # a second cache as large, on devices too: a draft model's, or one for embeddings
    restored_bytes: int = 0  # of a saved state that it must hold


def file_bytes(files: Iterable[StrPath | None]) -> int:
    """The size of files that are yet to be loaded, with all their shards. One that is missing counts nothing."""
    parts = [part for file in files if file for part in shard_names(os.fspath(file))]
    return sum(os.path.getsize(part) for part in parts if os.path.isfile(part))


def _is_in_ram(site: Device | None) -> bool:
    return site is None or limits_of(site).is_unified


class HostFootprint:
    """The most bytes of the CPU's memory that a model and its context come to take, also on devices that share it."""

    def __init__(self, model: Model, budget: ContextBudget) -> None:
        architecture, placed, types = model.architecture, model.placement, budget.cache_types
        self._model, self._budget, self._n_sequences = model, budget, max(budget.n_seq_max, 1)
        reaches = reaches_of(architecture.attentions)
        self._window = max(reaches.values(), default=0)
        cells: Counter[bool] = Counter()  # by whether the layer has a window
        largest = 0
        for layer, reach in reaches.items():
            own, site = architecture.attentions[layer], placed.of_cache(layer)
            types.require_fit(own)
            size = types.cell_bytes(own)
            if _is_in_ram(site) or not (budget.offload_kqv or is_remote(site)):
                cells[bool(reach)] += size
                cells[False] += types.entry_bytes(own)
                largest = max(largest, size)
        self.cell_bytes, self._window_cell_bytes = cells[False], cells[True]
        self._mtp_cell_bytes = largest if budget.has_mtp_layer else 0
        shapes = [
            shape for (layer, _), shape in architecture.state_shapes.items() if _is_in_ram(placed.of_states(layer))
        ]
        self._states = 4 * sum(map(math.prod, shapes)) * (1 + (3 + MAX_LASTING) * self._n_sequences)
        tensors = [tensor for name, tensor in model.tensors.items() if _is_in_ram(placed.tensors.get(name))]
        mtp_tensors = model.unread.values() if budget.has_mtp_layer else ()
        self.weights = sum(tensor.nbytes for tensor in [*tensors, *mtp_tensors])
        hp = model.hparams
        self._widest = max(hp.n_ff, hp.qkv_rows, 4 * hp.n_embd) if any(map(_is_in_ram, placed.layers)) else 0
        indexers = [own.indexer for own in architecture.attentions.values() if own.indexer and self._widest]
        self._index_ratio = min((own.ratio for own in indexers), default=0)

    def cache(self, n_ctx: int) -> int:
        """With every sequence's part-filled pages, and all the snapshots that it may keep."""
        n_windowed, spare = n_ctx, 2 * self._n_sequences * PAGE_CELLS
        if not self._budget.swa_full:
            held = window_cells(self._window, self._budget.n_ubatch)
            n_windowed = min((2 + MAX_LASTING) * held * self._n_sequences, n_ctx)
        whole = (n_ctx + spare) * (self.cell_bytes + self._mtp_cell_bytes + _CELL_RECORD_BYTES)
        return whole + (n_windowed + spare) * self._window_cell_bytes + self._states

    def scratch(self, n_ctx: int) -> int:
        """An encoder computes each text at once. Logits are in the arena, and then in a copy."""
        if not self._model.architecture.has_memory:
            return 4 * n_ctx * _LIVE_ACTIVATIONS * self._widest
        scores = _LIVE_SCORES * n_ctx // self._index_ratio if self._index_ratio else 0
        each = _LIVE_ACTIVATIONS * self._widest + scores + 2 * self._model.hparams.n_vocab
        return 4 * min(self._budget.n_ubatch, n_ctx) * each

    def total(self, n_ctx: int) -> int:
        return self.weights + self.cache(n_ctx) + self.scratch(n_ctx)


def _largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """`most`, or else the last step from `least` that fits, or else `least`."""
    if most <= least or fits(most):
        return most
    sizes = range(least, most, _STEP)
    return sizes[max(bisect_left(sizes, True, key=lambda size: not fits(size)) - 1, 0)]


def _useful_size(model: Model) -> int:
    """LongRoPE chooses its factors by the size of the context. The others would change replies and saved state."""
    rope = model.architecture.rope
    return max(MIN_CONTEXT, rope.original_context + _STEP if rope and LONG_FACTORS in model.tensors else 0)


def _size_on_host(model: Model, budget: ContextBudget, memory: int, beside: Neighbours, most: int) -> int:
    footprint, usable = HostFootprint(model, budget), memory - max(memory // _SYSTEM_SHARE, _MIN_SYSTEM_BYTES)
    n_restored = beside.restored_bytes // max(footprint.cell_bytes, 1)  # at most

    def cache(n_ctx: int) -> int:
        return (1 + beside.has_second_cache) * footprint.cache(n_ctx) + n_ctx * beside.token_bytes

    def fits(n_ctx: int) -> bool:
        if footprint.weights + beside.nbytes + footprint.scratch(n_ctx) + cache(n_ctx) <= usable:
            return True
        # Mapped weights can be read again, and snapshots seldom all exist, so such a model still gets a useful size.
        growth = cache(n_ctx) - cache(0) + (0 if model.architecture.has_memory else footprint.scratch(n_ctx))
        share = _USEFUL_SHARE if n_ctx <= _useful_size(model) else _SMALL_SHARE
        return growth <= memory // share or n_ctx - _STEP < n_restored

    return _largest(_STEP, most, fits)


def fitting_context(
    model: Model, budget: ContextBudget, memory: int, beside: Neighbours, most: int | None = None
) -> int:
    """The training context, or a draft model's `most`, shrunk to fit the devices and `memory` bytes on the CPU."""
    full = size = min(model.hparams.n_ctx_train, most or model.hparams.n_ctx_train)
    where = ""
    if (fitted := _size_on_host(model, budget, memory, beside, size)) < size:
        size, where = fitted, f"{memory / 2**30:.1f} GiB of memory"
    if model.placement.devices:
        from pyllama.core.devices.fitting import cache_fits

        fitted = _largest(
            MIN_CONTEXT, size, lambda n_ctx: cache_fits(model, budget._replace(n_ctx=n_ctx), beside.has_second_cache)
        )
        if fitted < size:
            size, where = fitted, "device memory"
    whose = "the draft model's context" if most else "the context"
    if size < full:
        log.warning("%s holds %d tokens, not the model's %d, to fit %s; -c (n_ctx) sets it", whose, size, full, where)
    else:
        log.info("%s holds %d tokens", whose, size)
    return size
