"""Saves a context's sequences, and restores them. Hold the context's lock for both."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from pyllama.core.context import MAX_SEQUENCES, Context
from pyllama.core.memory.fingerprint import fingerprint
from pyllama.core.memory.kv_cache import KvCache
from pyllama.core.memory.pages import Cell, Listing
from pyllama.core.memory.state_format import Packed, Section, Unpacked, count, require
from pyllama.errors import ContextFullError, StateError
from pyllama.ggml.paged import PagedCache, runs_of

_INTEGER = np.dtype("<i4")
_ROPE_TOLERANCE = 1e-6  # machines round a power differently


def _parts(cache: KvCache) -> Iterator[tuple[str, PagedCache]]:
    for layer, keys, values in zip(cache.layers, cache.keys, cache.values, strict=True):
        yield f"{layer}.keys", keys
        yield f"{layer}.values", values


def _layers(cache: KvCache) -> list[dict[str, Any]]:
    """What each layer keeps, with equal neighbours as one entry."""

    def rows(part: PagedCache) -> dict[str, Any]:
        mixed = {"hadamard": part.mixed} if part.mixed > 1 else {}
        return {"type": part.tensor.type.name.lower(), "heads": part.heads, "width": part.width} | mixed

    each = ({"kind": "kv", "keys": rows(k), "values": rows(v)} for k, v in zip(cache.keys, cache.values, strict=True))
    return [layer | {"count": len(list(alike))} for layer, alike in groupby(each)]


def _rope(context: Context) -> list[float]:
    """Of each kind of layer, the magnitude and the frequencies, which are all that RoPE's settings come to."""
    numbers: list[float] = []
    for rope in dict.fromkeys(filter(None, context.ropes)):
        numbers += [rope.magnitude(), *rope.divided(context.model.tensors).astype(np.float32).tolist()]
    return numbers


def _integers(values: Sequence[int]) -> Section:
    return Section(_INTEGER.itemsize * len(values), lambda: np.array(values, _INTEGER))


def save(context: Context, sequence: int | None, tokens: Sequence[int] = ()) -> Packed:
    """One sequence, or all. The result reads the cache as it is written."""
    pages = context.cache.pages
    chosen = [s for s in range(pages.n_sequences) if pages.length(s)] if sequence is None else [sequence]
    slots: dict[Cell, int] = {}
    for member in chosen:
        slots.update(zip(pages.cells(member), pages.slots(member), strict=True))
    index = {cell: at for at, cell in enumerate(slots)}
    rank = {cell: at for at, cell in enumerate(sorted(slots))}
    header = {
        "model": fingerprint(context.model),
        "adapters": context.adapter_fingerprint.hex(),
        "rope": _rope(context),
        "layers": _layers(context.cache),
        "scope": "context" if sequence is None else "sequence",
        "room": min(len(slots), pages.n_cells),
        "sequences": [
            {"id": s if sequence is None else 0, "cells": pages.length(s), "unmoved": pages.unmoved_length(s)}
            for s in chosen
        ],
    }
    sections = {
        "tokens": _integers(tokens),
        "positions": _integers([cell.position for cell in slots]),
        "ranks": _integers([rank[cell] for cell in slots]),
        "members": _integers([index[cell] for member in chosen for cell in pages.cells(member)]),
    }
    runs = runs_of(list(slots.values()))
    for name, part in _parts(context.cache):
        sections[name] = Section(len(slots) * part.heads * part.row_bytes, partial(part.read, runs))
    return Packed(header, sections)


def restore(context: Context, state: Unpacked, sequence: int | None) -> list[int]:
    """Replace one sequence, or all, and return the tokens that were saved. Everything is checked first."""
    cache, pages = context.cache, context.cache.pages
    room = pages.n_cells if sequence is None else pages.room_without(sequence)
    with state.parsing():
        _require_same_meaning(context, state, "context" if sequence is None else "sequence")
        tokens = _read_integers(state, "tokens", context.model.hparams.n_vocab)
        cells, listings = _read_sequences(context, state)
        require(sequence is None or len(listings) == 1, "it should have one sequence")
        for name, part in _parts(cache):
            require(state.size_of(name) == len(cells) * part.heads * part.row_bytes, f"{name} has the wrong size")
        needed = count(state.header["room"], len(cells))
    if needed > room:
        raise ContextFullError(
            f"{state.name} has {len(cells)} cells, but there is room for {room}: n_ctx is {pages.n_cells}"
        )
    if sequence is not None:
        listings = [listings[0]._replace(sequence=sequence)]
    elif (last := max((listing.sequence for listing in listings), default=0)) >= pages.n_sequences:
        raise StateError(f"{state.name} has sequence {last}, but n_seq_max is {pages.n_sequences}")

    empty = pages.clear if sequence is None else partial(pages.truncate, sequence, 0)
    empty()
    try:
        indices, slots = np.array(pages.restore(cells, listings), np.intp).reshape(-1, 2).T
        runs, in_order = runs_of(slots), np.array_equal(indices, np.arange(len(cells)))
        for name, part in _parts(cache):
            rows = state.read(name).reshape(len(cells), part.heads, part.row_bytes)
            part.write(runs, rows if in_order else rows[indices])
    except BaseException:
        empty()  # rather than keep cells that were never filled
        raise
    return tokens


def _require_same_meaning(context: Context, state: Unpacked, scope: str) -> None:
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
        fault = f"is that of a {header['scope']}, not of a {scope}"
    if fault:
        raise StateError(f"{state.name} {fault}")


def _read_integers(state: Unpacked, section: str, limit: int) -> list[int]:
    values: list[int] = state.read(section).view(_INTEGER).tolist()
    require(not values or 0 <= min(values) <= max(values) < limit, f"its {section} should be from 0 to {limit - 1}")
    return values


def _read_sequences(context: Context, state: Unpacked) -> tuple[list[Cell], list[Listing]]:
    positions = _read_integers(state, "positions", context.model.architecture.n_positions)
    ranks, members = (_read_integers(state, section, len(positions)) for section in ("ranks", "members"))
    require(len(set(ranks)) == len(ranks) == len(positions), "each cell should have a rank of its own")
    cells, unread, listings = list(map(Cell, positions, ranks)), iter(members), []
    for entry in state.header["sequences"]:
        indices = list(islice(unread, count(entry["cells"], len(cells))))
        require(all(cells[one] < cells[other] for one, other in pairwise(indices)), "a sequence is out of order")
        listings.append(Listing(count(entry["id"], MAX_SEQUENCES - 1), indices, count(entry["unmoved"], len(indices))))
    require(sum(entry["cells"] for entry in state.header["sequences"]) == len(members), "its sequences do not add up")
    require(len({listing.sequence for listing in listings}) == len(listings), "a sequence comes twice")
    return cells, listings
