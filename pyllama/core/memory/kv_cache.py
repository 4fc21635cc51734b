"""The KV cache: paged keys and values, their sliding windows, and recurrent states."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from pyllama.core.batch import Batch
from pyllama.core.memory.kv_pool import KvPool, Zeros, entry_type
from pyllama.core.memory.pages import PageTable
from pyllama.core.memory.snapshots import MAX_LASTING, Snapshots, StatePool
from pyllama.core.memory.windows import WindowPool
from pyllama.core.positions.rope import KShift
from pyllama.core.spec import AttentionConfig, ModelSpec
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml import GgmlType, Tensor
from pyllama.ggml.ops.attention_ops import CELL_TYPES, PAGE_CELLS, entry_stride, store_keys, store_values
from pyllama.ggml.ops.paged import PagedCache
from pyllama.ggml.types import ceil_div

if TYPE_CHECKING:
    from pyllama.core.memory.image_cells import ImageCells

_NARROWEST_TABLE = 8  # pages; tables widen by doubling, so that a growing sequence seldom needs a new plan
_WINDOW_STEP = 256  # llama.cpp rounds a window's cache up to this, and keeps everything if n_ctx is no more


CACHE_TYPES = {type.name.lower(): type for type in CELL_TYPES}  # by the names that -ctk and -ctv take


class CacheTypes(NamedTuple):
    keys: GgmlType = GgmlType.F16
    values: GgmlType = GgmlType.F16

    @classmethod
    def from_numbers(cls, type_k: int, type_v: int) -> Self:
        for field, number in (("type_k", type_k), ("type_v", type_v)):
            if number not in CELL_TYPES:
                name = next((type.name.lower() for type in GgmlType if type == number), repr(number))
                raise UnsupportedError(f"{field} cannot be {name}: the cache's types are {', '.join(CACHE_TYPES)}")
        return cls(GgmlType(type_k), GgmlType(type_v))

    def require_fit(self, layer: AttentionConfig) -> None:
        for field, type, width in (("type_k", self.keys, layer.key_width), ("type_v", self.values, layer.value_width)):
            if width % type.block_size:
                raise UnsupportedError(
                    f"{field} cannot be {type.name.lower()}: this model's heads are {width} wide, "
                    f"which is no multiple of {type.block_size}"
                )

    def cell_bytes(self, layer: AttentionConfig) -> int:
        """Of one token's keys and values."""
        values = 0 if layer.shares_kv else self.values.nbytes(layer.value_width)
        return layer.kv_heads * (self.keys.nbytes(layer.key_width) + values)

    def entry_bytes(self, layer: AttentionConfig) -> int:
        """Of one token's share of the layer's entries."""
        sizes = ((entry_type(name, self.keys).nbytes(own.width), own.ratio) for name, own in layer.entries.items())
        return sum(ceil_div(size, entry_stride(ratio)) for size, ratio in sizes)


@dataclass(frozen=True)
class CacheOptions:
    n_ctx: int
    n_ubatch: int
    n_seq_max: int
    cache_types: CacheTypes
    n_rs_seq: int
    swa_full: bool


@dataclass(slots=True)
class BatchCells:
    """Where a micro-batch's tokens are stored, and what each sees (see Visibility)."""

    cell_ids: list[int]
    tables: list[int]  # row after row
    table_shape: tuple[int, int]
    table: list[int]
    last: list[int]
    first: dict[int, list[int]]  # by window
    own: Sequence[int] = ()  # each token's cell in its sequence, which is its last if it is causal
    windowed: tuple[list[int], list[int]] | None = None  # the cell ids and tables in the windowed layers' pool
    flow: tuple[list[int], list[int]] | None = None  # the sources and targets of a `StateFlow`
    symmetric_last: dict[int, list[int]] | None = None  # by window, in place of `last`
    images: "ImageCells | None" = None


class _Pools(NamedTuple):
    kv_pool: KvPool
    window_pool: WindowPool | None

    def resize(self, n_pages: int, kept: int) -> None:
        self.kv_pool.resize(n_pages, kept)

    def fill_page(self, page: int, cell_ids: Sequence[int]) -> None:
        self.kv_pool.fill_page(page, cell_ids)
        if self.window_pool:
            self.window_pool.fill_page(page, cell_ids)


def reaches_of(attentions: dict[int, AttentionConfig]) -> dict[int, int]:
    """For each layer that keeps keys, the widest window through which they are read, or 0 if some layer reads all."""
    readers: dict[int, list[int]] = {}
    for layer, attention in attentions.items():
        readers.setdefault(layer if attention.source is None else attention.source, []).append(attention.window)
    return {layer: max(windows) if all(windows) else 0 for layer, windows in readers.items()}


def table_width(n_pages: int) -> int:
    """The width of a page table that holds so many."""
    return max(_NARROWEST_TABLE, 1 << (n_pages - 1).bit_length())


def window_cells(window: int, n_ubatch: int) -> int:
    """The cells that a windowed layer holds for one sequence."""
    return ceil_div(window + n_ubatch, _WINDOW_STEP) * _WINDOW_STEP


def _require_apart(positions: list[int]) -> None:
    """Refuse to give two tokens one position, which would make one an image's patch: see image_cells.py."""
    if shared := [at for at, count in Counter(positions).items() if count > 1 and at >= 0]:
        raise ArgumentError(f"two tokens would have position {min(shared)}, which cross-attention does not allow")


class KvCache:
    """A context's memory: the page table, the KV pools behind it, and any recurrent states.

    `pages` records the cells of every model, even a recurrent one. `layers` are those that keep keys of their own.
    """

    def __init__(
        self, model: ModelSpec, cells: Zeros, states: Zeros, options: CacheOptions, n_pages: int | None = None
    ) -> None:
        """With `n_pages`, each pool starts at that size."""
        attentions, types, n_sequences = model.attentions, options.cache_types, options.n_seq_max
        for attention in attentions.values():
            types.require_fit(attention)
        reaches = reaches_of(attentions)
        self.layers = list(reaches)
        self.windows = {attention.window for attention in attentions.values()} - {0}
        self._chunks = {attention.window for attention in attentions.values() if attention.chunked}
        self.symmetric_windows = {attention.window for attention in attentions.values() if attention.is_symmetric}
        whole = {layer: attentions[layer] for layer in reaches if not reaches[layer]}
        entries = {(layer, name): one for layer, own in attentions.items() for name, one in own.entries.items()}
        self.kv_pool = KvPool(whole, cells, types.keys, types.values, entries)
        # An entry then stands for a group of tokens, so each cell must keep its index in its sequence.
        self.groups_cells = any(one.ratio > 1 for one in entries.values())
        self._holds_patches = bool(model.cross_layers)
        self.window_pool: WindowPool | None = None
        self.n_ubatch, window = options.n_ubatch, max(reaches.values(), default=0)
        held = window_cells(window, self.n_ubatch)
        self.trims_windows = bool(window) and not options.swa_full and held < options.n_ctx
        if window:
            windowed = {layer: attentions[layer] for layer in reaches if reaches[layer]}
            own = KvPool(windowed, cells, types.keys, types.values)
            n_cells = min(2 * held * n_sequences, options.n_ctx) if self.trims_windows else options.n_ctx
            self.window_pool = WindowPool(own, window, n_pages or ceil_div(n_cells, PAGE_CELLS) + 2 * n_sequences)
        self.pages = PageTable(options.n_ctx, n_sequences, _Pools(self.kv_pool, self.window_pool), n_pages)
        # A sequence's states are written beside those that are read, and a long batch needs a third.
        self.states = StatePool(model.state_shapes, states, 3 if n_pages else 1 + 3 * n_sequences + MAX_LASTING)
        self.snapshots: Snapshots | None = None  # a plain cache can go on from any cell
        if window or model.state_shapes:
            self.snapshots = Snapshots(self.pages, self.states, options.n_rs_seq if model.state_shapes else 0)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Pages, pages of windows, and recurrent states. When one grows, its pool is in new tensors."""
        return self.pages.n_pages, self.window_pool.kv_pool.n_pages if self.window_pool else 0, self.states.n_states

    def kv_pool_of(self, layer: int) -> KvPool:
        return self.window_pool.kv_pool if self.window_pool and layer not in self.kv_pool.layers else self.kv_pool

    @property
    def keys(self) -> list[PagedCache]:
        return [self.kv_pool_of(layer).keys[layer] for layer in self.layers]

    @property
    def values(self) -> list[PagedCache]:
        return [self.kv_pool_of(layer).values[layer] for layer in self.layers]

    def store(self, layer: int, keys: Tensor, values: Tensor | None, cell_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Add the nodes that write these keys and values, and return the layer's caches after them.

        A layer whose keys are also its values has none to give.
        """
        kv_pool = self.kv_pool_of(layer)
        key_cache, value_cache = kv_pool.keys[layer], kv_pool.values[layer]
        stored = (store_keys if key_cache.transposed else store_values)(key_cache.tensor, keys, cell_ids)
        return stored, store_values(value_cache.tensor, values, cell_ids) if values else stored

    def resumable(self, sequence: int, length: int) -> int:
        """The longest length up to `length` from which the sequence can go on."""
        cells, pool = self.pages.cells(sequence), self.window_pool
        length = min(length, len(cells))
        if not self.snapshots:
            return length
        stops = [0, *self.snapshots.of(sequence)] if self.states.tensors else None
        present = pool.presence(self.pages.pages(sequence)) if pool else b""
        while True:
            longest = pool.resumable(cells, present, length) if pool else length
            length = longest if stops is None else max(stop for stop in stops if stop <= longest)
            if length == longest:
                return length

    def require_resumable(self, sequence: int, length: int) -> None:
        if (longest := self.resumable(sequence, length)) < length:
            raise ArgumentError(
                f"sequence {sequence} cannot go on after {length} tokens, because the states or windows for that are "
                f"no longer kept; it can go on after {longest}"
            )

    def first_position(self, sequence: int) -> int:
        """From here to its last, every layer has the sequence's cells. A state counts as its last cell's."""
        if not (cells := self.pages.cells(sequence)):
            return -1
        if self.states.tensors:
            return cells[-1].position
        pool = self.window_pool
        gap = pool.presence(self.pages.pages(sequence)).rfind(0, 0, len(cells) - 1) if pool else -1
        return cells[gap + 1].position

    def place(self, batch: Batch, causal: bool = True) -> BatchCells:
        """Add a cell for each token of a micro-batch. Unless `causal`, each sees all the cells of its sequence."""
        pages = self.pages
        rows: dict[int, int] = {}
        cell_ids, table, before = [], [], []
        for position, members in zip(batch.positions, batch.sequences, strict=True):
            before.append(pages.length(members[0]))
            cell_ids.append(pages.append(members[0], position))
            table.append(rows.setdefault(members[0], len(rows)))
        last = before if causal else [pages.length(members[0]) - 1 for members in batch.sequences]
        width = table_width(max(last) // PAGE_CELLS + 1)
        height = min(len(cell_ids), pages.n_sequences)
        tables = [0] * (height * width)
        for sequence, row in rows.items():
            own = pages.pages(sequence)
            tables[row * width : row * width + len(own)] = own
        firsts = {window: self._firsts(batch, window) for window in self.windows}
        placed = BatchCells(cell_ids, tables, (height, width), table, last, firsts)
        if self.symmetric_windows:
            placed.symmetric_last = {
                window: last if causal else self._lasts(batch, window) for window in self.symmetric_windows
            }
        placed.own = before
        if self._holds_patches and not batch.n_patches:
            from pyllama.core.memory.image_cells import ImageCells  # which few models need

            sees = np.reshape(tables, (height, width)), np.array(table), np.array(last)
            placed.images = ImageCells.of([pages.cells(sequence) for sequence in rows], *sees)
        if self.snapshots:
            placed.flow = self.snapshots.flow(batch, before)
        if pool := self.window_pool:
            if self.trims_windows:
                pool.keep_only(self.window_pages())
            placed.windowed = [pool.add(cell_id) for cell_id in cell_ids], pool.table(tables)
        first, *others = batch.sequences[0]  # shared tokens have a micro-batch to themselves
        for other in others:
            self.share(first, other, -1, -1)
        return placed

    def _firsts(self, batch: Batch, window: int) -> list[int]:
        starts = (at - (at % window if window in self._chunks else window - 1) for at in batch.positions)
        pairs = zip(starts, batch.sequences, strict=True)
        return [bisect_left(self.pages.cells(members[0]), (start,)) for start, members in pairs]

    def _lasts(self, batch: Batch, window: int) -> list[int]:
        pairs = zip(batch.positions, batch.sequences, strict=True)
        return [bisect_left(self.pages.cells(members[0]), (position + window,)) - 1 for position, members in pairs]

    def window_pages(self) -> set[int]:
        """The pages that windowed layers keep: to decode a micro-batch of last tokens again, or a snapshot's last."""
        assert self.window_pool
        assert self.snapshots
        kept: set[int] = set()
        for sequence in range(self.pages.n_sequences):
            if cells := self.pages.cells(sequence):
                own, spans = self.pages.pages(sequence), [(len(cells) - self.n_ubatch, len(cells))]
                spans += [(length - 1, length) for length in self.snapshots.lengths(sequence)]
                for start, stop in spans:
                    first = self.window_pool.first_seen(cells, max(start, 0))
                    kept.update(own[first // PAGE_CELLS : ceil_div(stop, PAGE_CELLS)])
        return kept

    def can_remove(self, sequence: int, start: int, stop: int) -> bool:
        """Whether the sequence could go on without positions `start` to `stop`."""
        span = self.pages.span(sequence, start, stop)
        if span and span.stop < self.pages.length(sequence):
            return not self.groups_cells
        return not span or self.resumable(sequence, span.start) == span.start

    def copy(self, source: int, destination: int, start: int, stop: int) -> None:
        """As `share`, if the destination can then go on. A state stands for one past, so it loses any other."""
        if source != destination and (span := self.pages.span(source, start, stop)):
            self.require_resumable(source, span.stop)
            if self._holds_patches:
                given, own = self.pages.cells(source)[span.start : span.stop], self.pages.cells(destination)
                _require_apart([*{at for at, _ in set(given) - set(own)}, *{cell.position for cell in own}])
            if self.states.tensors or self.groups_cells:
                common = self.pages.common_length(source, destination)
                if self.groups_cells and common < span.start:
                    raise ArgumentError(
                        f"sequence {destination} lacks the tokens of sequence {source} before position {start}, and "
                        "this model's cache cannot have a hole: it compresses tokens in groups"
                    )
                self.pages.truncate(destination, min(common, span.start))
        self.share(source, destination, start, stop)

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Give `destination` the source's cells from position `start` to `stop`, with their snapshots."""
        self.pages.copy(source, destination, start, stop)
        if self.snapshots:
            self.snapshots.copy(source, destination)

    def move(
        self,
        sequence: int,
        bounds: tuple[int, int],
        new_position: Callable[[int], int],
        rotations: Sequence[KShift | None],
    ) -> None:
        """Give the cells within `bounds` new positions, with a K-shift to match. States do not change."""

        def k_shift(cell_ids: list[int], deltas: list[int]) -> None:
            self.kv_pool.k_shift(cell_ids, deltas, rotations)
            if pool := self.window_pool:
                held = {
                    own: by
                    for cell_id, by in zip(cell_ids, deltas, strict=True)
                    if (own := pool.find(cell_id)) is not None
                }
                pool.kv_pool.k_shift(list(held), list(held.values()), rotations)

        pages, length = self.pages, self.pages.length(sequence)
        if self._holds_patches:
            cells, span = pages.cells(sequence), pages.span(sequence, *bounds)
            targets = {cell.position: new_position(cell.position) for cell in cells[span.start : span.stop]}
            _require_apart([*({cell.position for cell in cells} - targets.keys()), *targets.values()])
        latest = self.snapshots.of(sequence).get(length) if self.snapshots else None
        last, last_moves = pages.position_range(sequence)[1], length - 1 in pages.span(sequence, *bounds)
        pages.move(sequence, bounds, new_position, k_shift)
        if self.snapshots and latest and not (last_moves and new_position(last) < 0):
            self.snapshots.put(sequence, pages.length(sequence), latest)

    def clear(self, *, erase: bool) -> None:
        """Remove every sequence. With `erase`, also overwrite every page and state that was ever used."""
        self.pages.clear()
        if pool := self.window_pool:
            pool.keep_only(())
            pool.kv_pool.erase(pool.n_touched if erase else 0)
        if erase:
            self.kv_pool.erase(self.pages.n_touched)
            self.states.erase()
