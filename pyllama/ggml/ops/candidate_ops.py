"""The op that finds a sampler's top candidates, so that a device need not send whole rows of logits."""

from pyllama.ggml.ops import F32, is_kind, require
from pyllama.ggml.tensor import Op, Tensor

MAX_CANDIDATES = 256
MAX_COLUMNS = 1 << 24  # up to which float32 holds every integer


class TopCandidates(Op):
    pass


def top_candidates(logits: Tensor, store: Tensor, rows: int, k: int) -> Tensor:
    """(rows, 2, k): the `k` largest logits of each of the first `rows` rows, in falling order, and then their columns.

    Of equals the first wins, and NaN beats all. Those rows are also copied to the first rows of `store`.
    """
    fits = is_kind(logits, F32, 2) and is_kind(store, F32, 2) and logits.shape[1] == store.shape[1]
    fits = fits and store.buffer is not None and store.buffer.writable
    require(fits, "top_candidates", "F32 rows, and writable state that is as wide", logits, store)
    fits = 1 <= k <= min(logits.shape[1], MAX_CANDIDATES) and logits.shape[1] <= MAX_COLUMNS
    require(fits, "top_candidates", f"rows from which {k} can be chosen", logits)
    return checked_rows(Tensor((rows, 2, k), F32, TopCandidates(), (logits, store)))


def checked_rows(node: Tensor) -> Tensor:
    """A node's rows may vary by an axis of their own, so a backend checks them again for each count."""
    rows = node.shape[0]
    require(all(rows <= source.shape[0] for source in node.sources), "top_candidates", f"{rows} rows", *node.sources)
    return node
