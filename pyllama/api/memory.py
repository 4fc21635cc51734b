"""The sequences in a context's cache. Ranges of positions are [p0, p1), and a negative bound is no bound."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyllama.api.handles import Handle, unwrap
from pyllama.core.context import Context
from pyllama.core.memory.kv_cache import KvCache
from pyllama.errors import ContextFullError


class llama_memory_t(Handle[Context]):
    __slots__ = ()


@contextmanager
def _cache(mem: llama_memory_t) -> Iterator[KvCache]:
    context = unwrap(mem, llama_memory_t)
    with context.lock:
        yield context.cache


def llama_memory_clear(mem: llama_memory_t, data: bool) -> None:
    """Remove every sequence. With `data`, also overwrite the keys and values."""
    with _cache(mem) as cache:
        cache.clear(erase=data)


def llama_memory_seq_rm(mem: llama_memory_t, seq_id: int, p0: int, p1: int) -> bool:
    """A negative `seq_id` means every sequence.

    Cells after the range move to fresh pages. False means that there were too few, and that sequence is unchanged.
    """
    with _cache(mem) as cache:
        try:
            for sequence in range(cache.pages.n_sequences) if seq_id < 0 else [seq_id]:
                cache.pages.remove(sequence, p0, p1)
        except ContextFullError:
            return False
    return True


def llama_memory_seq_cp(mem: llama_memory_t, seq_id_src: int, seq_id_dst: int, p0: int, p1: int) -> None:
    """The two sequences share the cells, which count once against n_ctx."""
    with _cache(mem) as cache:
        cache.pages.copy(seq_id_src, seq_id_dst, p0, p1)


def llama_memory_seq_keep(mem: llama_memory_t, seq_id: int) -> None:
    """Remove every other sequence."""
    with _cache(mem) as cache:
        cache.pages.length(seq_id)  # refuses a wrong id before anything is lost
        for sequence in range(cache.pages.n_sequences):
            if sequence != seq_id:
                cache.pages.truncate(sequence, 0)


def llama_memory_seq_pos_min(mem: llama_memory_t, seq_id: int) -> int:
    """-1 if the sequence is empty."""
    with _cache(mem) as cache:
        return cache.pages.position_range(seq_id)[0]


def llama_memory_seq_pos_max(mem: llama_memory_t, seq_id: int) -> int:
    """-1 if the sequence is empty."""
    with _cache(mem) as cache:
        return cache.pages.position_range(seq_id)[1]
