"""Saves a context's sequences, and restores them. Hold the context's lock for both."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from pyllama.core.memory.kv_cache import KvCache
from pyllama.core.memory.pages import Cell, Listing
from pyllama.core.running.context import MAX_SEQUENCES, Context
from pyllama.core.state.container import Packed, Section, UnpackedState, count, integers, require
from pyllama.core.state.digest import fingerprint, model_digest
from pyllama.core.state.extras import (
    Extras,
    digest,
    entry_places,
    entry_sections,
    read_inputs,
    replace_inputs,
    require_rows,
    row_sections,
    save_extras,
    saved_inputs,
    write_entries,
    write_rows,
)
from pyllama.errors import ContextFullError, StateError
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.ops.paged import PagedCache

_ROPE_TOLERANCE = 1e-6  # machines round a power differently
_DIGEST_BYTES = 32


def _layers(cache: KvCache) -> list[dict[str, Any]]:
    """What each layer keeps, with equal neighbours as one entry."""

    def rows(part: PagedCache) -> dict[str, Any]:
        mixed = {"hadamard": part.mixed} if part.mixed > 1 else {}
        return {"type": part.tensor.type.name.lower(), "heads": part.heads, "width": part.width} | mixed

    kinds = ("kv" if layer in cache.kv_pool.layers else "window" for layer in cache.layers)
    parts = zip(kinds, cache.keys, cache.values, strict=True)
    each = ({"kind": kind, "keys": rows(keys), "values": rows(values)} for kind, keys, values in parts)
    return [layer | {"count": len(list(alike))} for layer, alike in groupby(each)]


def _rope(context: Context) -> list[float]:
    """Of each kind of layer, the magnitude and the frequencies, which are all that RoPE's settings come to."""
    numbers: list[float] = []
    for rope in dict.fromkeys(filter(None, context.ropes)):
        numbers += [rope.magnitude(), *rope.divided(context.model.tensors).astype(np.float32).tolist()]
    return numbers


def _has_parts(cache: KvCache) -> bool:
    """Whether some layers keep every cell, and others do not."""
    return bool(cache.snapshots and (cache.kv_pool.layers or cache.kv_pool.entries))


def save(
    context: Context, sequence: int | None, tokens: Sequence[int] = (), *, partial_only: bool = False, owner: str = ""
) -> Packed:
    """Pack one sequence, or all, as saved state. The result reads the cache as it is written.

    `partial_only` leaves out the layers that keep every cell, if there are others.
    """
    cache, pages = context.cache, context.cache.pages
    is_partial = partial_only and _has_parts(cache)
    chosen = [s for s in range(pages.n_sequences) if pages.length(s)] if sequence is None else [sequence]
    cell_ids: dict[Cell, int] = {}
    for member in chosen:
        cell_ids.update(zip(pages.cells(member), pages.cell_ids(member), strict=True))
    index = {cell: at for at, cell in enumerate(cell_ids)}
    rank = {cell: at for at, cell in enumerate(sorted(cell_ids))}
    entries, more = save_extras(cache, chosen, index, latest_only=partial_only)
    header = {
        "model": fingerprint(context.model),
        "adapters": context.adapter_fingerprint.hex(),
        "rope": _rope(context),
        "layers": _layers(context.cache),
        "scope": "context" if sequence is None else "sequence",
        "room": min(len(cell_ids), pages.n_cells),  # the free cells that a reader needs
        "sequences": [
            {"id": s if sequence is None else 0, "cells": pages.length(s), "unmoved": pages.unmoved_length(s)} | entry
            for s, entry in zip(chosen, entries, strict=True)
        ],
    }
    if owner:
        header["owner"] = owner
    sections = {
        "digest": Section(_DIGEST_BYTES, lambda: np.frombuffer(model_digest(context.model), np.uint8)),
        "tokens": integers(tokens),
        "positions": integers([cell.position for cell in cell_ids]),
        "ranks": integers([rank[cell] for cell in cell_ids]),
        "members": integers([index[cell] for member in chosen for cell in pages.cells(member)]),
    }
    if is_partial:
        header["partial"] = [digest(cache, member, pages.length(member)) for member in chosen]
    else:
        sections |= row_sections(cache.kv_pool, list(cell_ids.values()))
        sections |= entry_sections(cache.kv_pool, list(cell_ids.values()))
    readers, inputs = saved_inputs(context, sequence)
    return Packed(header | readers, sections | more | inputs)


def restore(context: Context, state: UnpackedState, sequence: int | None) -> list[int]:
    """Replace one sequence, or all, and return the tokens that were saved. Everything is checked first."""
    cache, pages = context.cache, context.cache.pages
    free = pages.n_cells if sequence is None else pages.free_without(sequence)
    with state.parsing():
        _require_same_meaning(context, state, "context" if sequence is None else "sequence")
        n_cells, is_partial = state.count_of("positions"), "partial" in state.header
        needed = count(state.header["room"], n_cells)
        if not is_partial:
            require_rows(cache.kv_pool, state, n_cells)
    if needed > free and not is_partial:  # before the cells become objects, which are far larger than their bytes
        raise ContextFullError(
            f"{state.name} has {n_cells} cells, but there is room for {free}: n_ctx is {pages.n_cells}"
        )
    with state.parsing():
        tokens = state.integers("tokens", context.model.hparams.n_vocab)
        cells, listings = _read_sequences(context, state)
        require(sequence is None or len(listings) == 1, "it should have one sequence")
        digests = [count(one, 2**32) for one in state.header.get("partial", ())]
        if is_partial:
            require(_has_parts(cache) and len(digests) == len(listings), "it should not be partial")
        extras = Extras.read(cache, state, n_cells)
        entry_rows = {} if is_partial else entry_places(cache.kv_pool, state, listings)
    inputs = read_inputs(context, state, sequence)
    if sequence is not None:
        listings = [listings[0]._replace(sequence=sequence)]
    elif (last := max((listing.sequence for listing in listings), default=0)) >= pages.n_sequences:
        raise StateError(f"{state.name} has sequence {last}, but n_seq_max is {pages.n_sequences}")

    if is_partial:
        for listing, expected in zip(listings, digests, strict=True):
            _require_the_rest(cache, state, listing.sequence, [cells[at].position for at in listing.indices], expected)

    empty = pages.clear if sequence is None else partial(pages.truncate, sequence, 0)
    try:
        if is_partial:
            lengths = {listing.sequence: len(listing.indices) for listing in listings}
            for member in range(pages.n_sequences) if sequence is None else [sequence]:
                pages.truncate(member, lengths.get(member, 0))
        else:
            empty()
            replace_inputs(context, inputs, sequence)
            places = pages.restore(cells, listings)
            write_rows(cache.kv_pool, state, places)
            write_entries(cache.kv_pool, state, entry_rows, places)
            if cache.window_pool:
                for page in {cell_id // PAGE_CELLS for _, cell_id in places}:
                    cache.window_pool.drop(page)  # it stood in for the cells that were there before
        extras.write(cache, state, listings)
    except BaseException:
        empty()  # rather than keep cells that were never filled
        raise
    return tokens


def _require_the_rest(cache: KvCache, state: UnpackedState, sequence: int, positions: list[int], expected: int) -> None:
    held = [cell.position for cell in cache.pages.cells(sequence)[: len(positions)]]
    if held != positions or (positions and digest(cache, sequence, len(positions)) != expected):
        raise StateError(
            f"{state.name} is partial, and sequence {sequence} does not start with the {len(positions)} cells "
            "that it was saved with"
        )


def _require_same_meaning(context: Context, state: UnpackedState, scope: str) -> None:
    header, rope, layers = state.header, _rope(context), _layers(context.cache)
    fault = None
    if header["model"] != fingerprint(context.model):
        fault = "was saved with another model"
    elif header["adapters"] != context.adapter_fingerprint.hex():
        fault = "was saved with other adapters, scales or control vectors than this context has"
    elif len(header["rope"]) != len(rope) or not np.allclose(header["rope"], rope, _ROPE_TOLERANCE, 0):
        fault = "was saved with other RoPE settings than this context has"
    elif header["layers"] != layers:
        saved, own = (
            " and ".join(each[0][part]["type"] for part in ("keys", "values")) for each in (header["layers"], layers)
        )
        fault = (
            f"has keys and values of types {saved}, but this context has {own}"
            if saved != own
            else "has other kinds of layer than this context"
        )
    elif header["scope"] != scope:
        fault = f"is that of a {header['scope']!s:.40}, not of a {scope}"
    elif "digest" in state and state.read("digest").tobytes() != model_digest(context.model):  # last, as it is slow
        fault = "was saved with another model, which differs from this one in a few weights or keys"
    if fault:
        raise StateError(f"{state.name} {fault}")


def _read_sequences(context: Context, state: UnpackedState) -> tuple[list[Cell], list[Listing]]:
    lengths = [count(entry["cells"], state.count_of("positions")) for entry in state.header["sequences"]]
    require(len(lengths) <= MAX_SEQUENCES, "it has too many sequences")
    require(sum(lengths) == state.count_of("members") >= state.count_of("positions"), "its sequences do not add up")
    require(state.count_of("ranks") == state.count_of("positions"), "each cell should have a rank")
    positions = state.integers("positions", context.model.architecture.n_positions)
    ranks, members = (state.integers(section, len(positions)) for section in ("ranks", "members"))
    require(len(set(ranks)) == len(ranks), "each cell should have a rank of its own")
    cells, unread, listings = list(map(Cell, positions, ranks)), iter(members), []
    for entry, length in zip(state.header["sequences"], lengths, strict=True):
        indices = list(islice(unread, length))
        require(all(cells[one] < cells[other] for one, other in pairwise(indices)), "a sequence is out of order")
        listings.append(Listing(count(entry["id"], MAX_SEQUENCES - 1), indices, count(entry["unmoved"], len(indices))))
    require(len({listing.sequence for listing in listings}) == len(listings), "a sequence comes twice")
    return cells, listings
