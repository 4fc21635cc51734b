"""Batches of tokens, or of embeddings that stand for tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllama.core.architecture import Architecture
from pyllama.core.batch import BatchRequest
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Array, Floats
from pyllama.runtime.params import finite_floats, require_type

Ints = NDArray[np.int32]


@dataclass(slots=True)
class llama_batch:
    """The first `n_tokens` entries of each array count. A field left as None takes its default (see llama_decode)."""

    n_tokens: int = 0
    token: Ints | None = None
    embd: Floats | None = None  # (tokens, n_embd_inp), in place of `token`
    pos: Ints | None = None  # with `embd` and multi-axis RoPE, four runs of n_tokens: time, row, column and unused
    n_seq_id: Ints | None = None
    seq_id: Ints | None = None  # (tokens, n_seq_max)
    logits: NDArray[np.int8] | None = None


def _integers(name: str, values: ArrayLike, axes: int = 1) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:  # rows of unequal length
        array = np.empty(())
    if array.ndim != axes or (array.size and array.dtype.kind not in "iub"):
        raise ArgumentError(f"{name} must be {'rows' if axes == 2 else 'a sequence'} of integers, not {values!r:.60}")
    return array


def _int32(name: str, values: ArrayLike) -> Ints:
    if isinstance(values, list) and len(values) == 1 and type(values[0]) is int and 0 <= values[0] < 2**31:
        return np.array(values, np.int32)  # as for each token of a reply
    given = _integers(name, values)
    narrowed = given.astype(np.int32)
    if narrowed.tolist() != given.tolist():
        raise ArgumentError(f"{name} holds {given[narrowed != given][0]}, which is beyond 32 bits")
    return narrowed


def llama_batch_get_one(tokens: Sequence[int] | Ints) -> llama_batch:
    """Tokens that continue sequence 0, with logits for the last."""
    array = _int32("tokens", tokens)
    return llama_batch(len(array), array)


def llama_batch_init(n_tokens: int, embd: int, n_seq_max: int) -> llama_batch:
    """An empty batch with room for `n_tokens`, each in up to `n_seq_max` sequences.

    If `embd` is not 0, the batch has rows of that many floats in place of tokens.
    """
    if n_tokens < 0 or n_seq_max < 1:
        raise ArgumentError(f"a batch cannot have room for {n_tokens} tokens in {n_seq_max} sequences")
    if embd < 0:
        raise ArgumentError(f"a batch's embeddings cannot be {embd} wide")
    return llama_batch(
        token=None if embd else np.zeros(n_tokens, np.int32),
        embd=np.zeros((n_tokens, embd), np.float32) if embd else None,
        pos=np.zeros(n_tokens, np.int32),
        n_seq_id=np.ones(n_tokens, np.int32),
        seq_id=np.zeros((n_tokens, n_seq_max), np.int32),
        logits=np.zeros(n_tokens, np.int8),
    )


def llama_batch_add(batch: llama_batch, token: int, pos: int, seq_ids: Sequence[int], logits: bool) -> None:
    """Append a token to a batch from llama_batch_init."""
    require_type(batch, llama_batch)
    if (
        batch.token is None
        or batch.pos is None
        or batch.n_seq_id is None
        or batch.seq_id is None
        or batch.logits is None
    ):
        raise ArgumentError("tokens can be added only to a batch from llama_batch_init, with embd 0")
    at, members = batch.n_tokens, _int32("seq_ids", seq_ids)
    if not 0 <= at < len(batch.token):
        raise ArgumentError(f"the batch has room for {len(batch.token)} tokens, and n_tokens is {at}")
    if not 1 <= len(members) <= batch.seq_id.shape[1]:
        raise ArgumentError(f"a token of this batch takes 1 to {batch.seq_id.shape[1]} sequences, not {len(members)}")
    batch.token[at], batch.pos[at] = _int32("the token and its position", [token, pos])
    batch.n_seq_id[at], batch.seq_id[at, : len(members)], batch.logits[at] = len(members), members, bool(logits)
    batch.n_tokens += 1


def llama_batch_free(batch: llama_batch) -> None:
    batch.n_tokens = 0
    batch.token = batch.embd = batch.pos = batch.n_seq_id = batch.seq_id = batch.logits = None


def _embeddings(given: object, count: object) -> Floats:
    if not isinstance(given, np.ndarray) or given.ndim != 2:
        raise ArgumentError(f"embd must be an array of (tokens, n_embd), not {given!r:.60}")
    if not isinstance(count, int | np.integer) or not 0 <= count <= len(given):
        raise ArgumentError(f"n_tokens is {count!r}, but the batch's embd has {len(given)} rows")
    return finite_floats("embd", given[:count])


def _mrope_positions(given: ArrayLike, count: int, has_time_last: bool) -> Array:
    if len(runs := _integers("pos", given)) < 4 * count:
        raise ArgumentError(
            f"with this model's multi-axis RoPE, the pos of {count} embeddings must have four runs of {count} (time, "
            f"row, column and an unused one), but has {len(runs)} entries"
        )
    return runs[: 4 * count].reshape(4, count)[[3 if has_time_last else 0, 1, 2]].astype(np.int64)


def read_batch(batch: llama_batch, model: Architecture) -> BatchRequest:
    require_type(batch, llama_batch)
    if batch.embd is not None and batch.token is not None:
        raise ArgumentError("a batch has either token or embd, not both")
    if batch.embd is None and batch.token is None:
        raise ArgumentError("the batch has no tokens: it is empty, or has been freed")

    def column(name: str, values: ArrayLike, axes: int = 1) -> list:  # type: ignore[type-arg]
        array = _integers(name, values, axes)
        if not isinstance(batch.n_tokens, int | np.integer) or not 0 <= batch.n_tokens <= len(array):
            raise ArgumentError(f"n_tokens is {batch.n_tokens!r}, but the batch's {name} has {len(array)} entries")
        return array[: batch.n_tokens].tolist()  # type: ignore[no-any-return]

    sequences = None
    if batch.seq_id is not None:
        rows = column("seq_id", batch.seq_id, 2)
        counts = [1] * len(rows) if batch.n_seq_id is None else column("n_seq_id", batch.n_seq_id)
        if rows and not 1 <= min(counts) <= max(counts) <= len(rows[0]):
            raise ArgumentError(
                f"n_seq_id must be from 1 to {len(rows[0])}, but runs from {min(counts)} to {max(counts)}"
            )
        sequences = [tuple(sorted(set(row[:count]))) for row, count in zip(rows, counts, strict=True)]
    positions = None if batch.pos is None else column("pos", batch.pos)
    outputs = None if batch.logits is None else list(map(bool, column("logits", batch.logits)))
    if batch.token is not None:
        return BatchRequest(column("token", batch.token), positions, sequences, outputs)
    embeddings = _embeddings(batch.embd, batch.n_tokens)
    mrope_positions = None
    if model.mrope and batch.pos is not None:
        mrope_positions = _mrope_positions(batch.pos, len(embeddings), model.mrope.has_time_last)
    return BatchRequest([0] * len(embeddings), positions, sequences, outputs, embeddings, mrope_positions)
