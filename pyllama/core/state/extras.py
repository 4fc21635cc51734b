"""The parts of saved state that only some models have: recurrent states, windowed cells, entries and encoded inputs."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from pyllama.core.memory.kv_cache import KvCache
from pyllama.core.memory.kv_pool import KvPool
from pyllama.core.memory.pages import Cell, Listing
from pyllama.core.memory.snapshots import Snapshot
from pyllama.core.running.context import Context
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.core.state.container import Section, UnpackedState, count, integers, require
from pyllama.errors import ContextFullError, StateError
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.ops.paged import PagedCache, runs_of
from pyllama.ggml.types import Floats

_FLOAT = np.dtype("<f4")


def _parts(kv_pool: KvPool) -> Iterator[tuple[str, PagedCache]]:
    for layer in kv_pool.layers:
        yield f"{layer}.keys", kv_pool.keys[layer]
        if kv_pool.values[layer] is not kv_pool.keys[layer]:
            yield f"{layer}.values", kv_pool.values[layer]


def row_sections(kv_pool: KvPool, cell_ids: list[int]) -> dict[str, Section]:
    runs = runs_of(cell_ids)
    return {
        name: Section(len(cell_ids) * part.heads * part.row_bytes, partial(part.read, runs))
        for name, part in _parts(kv_pool)
    }


def require_rows(kv_pool: KvPool, state: UnpackedState, n_rows: int) -> None:
    for name, part in _parts(kv_pool):
        require(state.size_of(name) == n_rows * part.heads * part.row_bytes, f"{name} has the wrong size")


def write_rows(kv_pool: KvPool, state: UnpackedState, places: list[tuple[int, int]]) -> None:
    """Each place is a row of the sections, and the cell id that it goes to."""
    indices, runs = [index for index, _ in places], runs_of([cell_id for _, cell_id in places])
    in_order = indices == list(range(len(indices)))
    for name, part in _parts(kv_pool):
        rows = state.read(name).reshape(-1, part.heads, part.row_bytes)
        part.write(runs, rows if in_order else rows[indices])


def entry_sections(kv_pool: KvPool, cell_ids: list[int]) -> dict[str, Section]:
    """Each has a row for each of those cells that has one."""
    sections = {}
    for (layer, name), part in kv_pool.entries.items():
        rows = part.rows(cell_ids)
        sections[f"{layer}.{name}"] = Section(len(rows) * part.row_bytes, partial(part.read, runs_of(rows)))
    return sections


def entry_places(kv_pool: KvPool, state: UnpackedState, listings: Sequence[Listing]) -> dict[int, dict[int, int]]:
    """By stride, the row of the sections for each cell that has one. For use while `parsing`."""
    places: dict[int, dict[int, int]] = {}
    for (layer, name), part in kv_pool.entries.items():
        if (stride := part.stride) not in places:
            with_rows = {index for listing in listings for index in listing.indices[stride - 1 :: stride]}
            places[stride] = {index: row for row, index in enumerate(sorted(with_rows))}
        fits = state.size_of(f"{layer}.{name}") == len(places[stride]) * part.row_bytes
        require(fits, f"{layer}.{name} has the wrong size")
    return places


def write_entries(
    kv_pool: KvPool, state: UnpackedState, rows: dict[int, dict[int, int]], places: list[tuple[int, int]]
) -> None:
    """`rows` are `entry_places`, and each place is a cell's index and its id."""
    for (layer, name), part in kv_pool.entries.items():
        own = [rows[part.stride][index] for index, cell_id in places if part.has_row(cell_id)]
        saved = state.read(f"{layer}.{name}").reshape(-1, 1, part.row_bytes)
        part.write(runs_of(part.rows([cell_id for _, cell_id in places])), saved[own])


def digest(cache: KvCache, sequence: int, length: int) -> int:
    """Of the last cell's keys and values, and of the last entries, which depend on all the tokens before them."""
    cell_ids = cache.pages.cell_ids(sequence)[:length]
    rows = [part.read(runs_of(cell_ids[-1:])) for part in cache.kv_pool.parts]
    for part in cache.kv_pool.entries.values():
        rows.append(part.read(runs_of(part.rows(cell_ids[part.config.ratio - 1 :: part.config.ratio][-1:]))))
    return zlib.crc32(b"".join(one.tobytes() for one in rows))


def _state_section(name: tuple[int, str]) -> str:
    return f"{name[0]}.state.{name[1]}"


def save_extras(
    cache: KvCache, chosen: list[int], index: dict[Cell, int], *, latest_only: bool
) -> tuple[list[dict[str, Any]], dict[str, Section]]:
    """More keys for each sequence's entry in the header, and more sections. `index` numbers the saved cells."""
    if not cache.snapshots:
        return [{} for _ in chosen], {}
    entries, pool = [], cache.window_pool
    states: dict[int, int] = {}  # by state id
    windowed: dict[int, int] = {}  # the cell id of each cell, by its index
    for sequence in chosen:
        cells, own = cache.pages.cells(sequence), sorted(cache.snapshots.of(sequence).items())
        own = [(length, one) for length, one in own if length == len(cells) or (one.lasts and not latest_only)]
        listed = [[length, states.setdefault(one.state_id, len(states)), int(one.lasts)] for length, one in own]
        entries.append({"snapshots": listed})
        if pool and cells:
            cell_ids = cache.pages.cell_ids(sequence)
            ends = {len(cells) - 1, len(cells), *(length for length, _ in own)}
            spans = [range(pool.first_seen(cells, end), end) for end in ends]
            for span in spans if cache.trims_windows or latest_only else [range(len(cells))]:
                windowed |= {
                    index[cells[at]]: cell_id for at in span if (cell_id := pool.find(cell_ids[at])) is not None
                }
    sections = {
        _state_section(name): Section(
            len(states) * cache.states.state_bytes(name), partial(cache.states.read, name, list(states))
        )
        for name in cache.states.tensors
    }
    if pool:
        sections["windowed"] = integers(sorted(windowed))
        sections |= row_sections(pool.kv_pool, [windowed[at] for at in sorted(windowed)])
    return entries, sections


@dataclass(frozen=True)
class Extras:
    snapshots: list[dict[int, Snapshot]]  # of each sequence, by length; a state id is a row of the sections
    n_states: int
    windowed: dict[int, int]  # the row of each cell, by its index

    @classmethod
    def read(cls, cache: KvCache, state: UnpackedState, n_cells: int) -> Self:
        """For use while `parsing`."""
        snapshots: list[dict[int, Snapshot]] = []
        for entry in state.header["sequences"] if cache.snapshots else ():
            own = {
                count(length, entry["cells"]): Snapshot(count(row, state.nbytes), bool(count(lasts, 1)))
                for length, row, lasts in entry["snapshots"]
            }
            require(0 not in own, "a snapshot has no cell")
            snapshots.append(own)
        rows = {snapshot.state_id for own in snapshots for snapshot in own.values()}
        require(rows == set(range(len(rows))), "its snapshots should number their states from 0")
        for name in cache.states.tensors:
            fits = state.size_of(_state_section(name)) == len(rows) * cache.states.state_bytes(name)
            require(fits, f"{_state_section(name)} has the wrong size")
        windowed = state.integers("windowed", n_cells) if cache.window_pool else []
        if cache.window_pool:
            require_rows(cache.window_pool.kv_pool, state, len(windowed))
        return cls(snapshots, len(rows), {index: row for row, index in enumerate(windowed)})

    def write(self, cache: KvCache, state: UnpackedState, listings: Sequence[Listing]) -> None:
        """Once the sequences have their cells."""
        if not cache.snapshots:
            return
        state_ids = list(islice(cache.snapshots.unused_states(), self.n_states))
        for name in cache.states.tensors:
            cache.states.write(name, state_ids, state.read(_state_section(name)))
        for listing, own in zip(listings, self.snapshots, strict=True):
            for length, (row, lasts) in own.items():
                cache.snapshots.put(listing.sequence, length, Snapshot(state_ids[row], lasts))
        if pool := cache.window_pool:
            rows = {
                cell_id: self.windowed[index]
                for listing in listings
                for index, cell_id in zip(listing.indices, cache.pages.cell_ids(listing.sequence), strict=True)
                if index in self.windowed
            }
            if cache.trims_windows:
                pool.keep_only(kept := cache.window_pages())
                rows = {cell_id: row for cell_id, row in rows.items() if cell_id // PAGE_CELLS in kept}
            write_rows(pool.kv_pool, state, [(row, pool.add(cell_id)) for cell_id, row in rows.items()])


def saved_inputs(context: Context, sequence: int | None) -> tuple[dict[str, Any], dict[str, Section]]:
    """What encoded inputs add to the header, and their sections. An input that sequences share is saved once."""
    if not isinstance(context, EncoderDecoderContext):
        return {}, {}
    readers: dict[int, list[int]] = {}
    sections: dict[str, Section] = {}
    for member, states in sorted(context.inputs.items()):
        if sequence in (None, member):
            if id(states) not in readers:
                sections[f"input.{len(readers)}"] = Section(states.nbytes, partial(np.asarray, states, _FLOAT))
            readers.setdefault(id(states), []).append(member if sequence is None else 0)
    return {"inputs": list(readers.values())}, sections


def read_inputs(context: Context, state: UnpackedState, sequence: int | None) -> dict[int, Floats]:
    """By the sequence that each goes to."""
    if not isinstance(context, EncoderDecoderContext):
        return {}
    inputs: dict[int, Floats] = {}
    with state.parsing():
        for at, readers in enumerate(state.header["inputs"]):
            states = state.read(f"input.{at}").view(_FLOAT).astype(np.float32).reshape(-1, context.model.hparams.n_embd)
            require(len(states), "an input is empty")
            inputs |= {count(member, 2**31 if sequence is None else 0): states for member in readers}
        has_cells = {entry["id"] for entry in state.header["sequences"] if entry["cells"]}
        require(has_cells <= inputs.keys(), "a sequence has cells, but no input")
    if (longest := max(map(len, inputs.values()), default=0)) > context.max_seq_len:
        raise ContextFullError(f"{state.name} has an input of {longest} tokens, but n_ctx is {context.max_seq_len}")
    if (last := max(inputs, default=0)) >= context.options.n_seq_max:
        raise StateError(f"{state.name} has sequence {last}, but n_seq_max is {context.options.n_seq_max}")
    return inputs if sequence is None or not inputs else {sequence: inputs[0]}


def replace_inputs(context: Context, inputs: Mapping[int, Floats], sequence: int | None) -> None:
    if isinstance(context, EncoderDecoderContext):
        kept = {member: states for member, states in context.inputs.items() if sequence not in (None, member)}
        context.inputs = {**kept, **inputs}
