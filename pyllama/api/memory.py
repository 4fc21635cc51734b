"""The sequences in a context's cache. Ranges of positions are [p0, p1), and a negative bound is no bound."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from pyllama.api.handles import Handle, unwrap
from pyllama.core.context import Context
from pyllama.core.memory.kv_cache import KvCache
from pyllama.errors import ArgumentError, UnsupportedError


class llama_memory_t(Handle[Context]):
    __slots__ = ()


@contextmanager
def _cache(mem: llama_memory_t, *numbers: int) -> Iterator[KvCache]:
    if not all(isinstance(number, Integral) for number in numbers):
        raise ArgumentError(f"sequences and positions must be integers, but got {numbers}")
    context = unwrap(mem, llama_memory_t)
    with context.lock.held():
        yield context.cache


def llama_memory_clear(mem: llama_memory_t, data: bool) -> None:
    """Remove every sequence. With `data`, also overwrite the keys and values."""
    with _cache(mem) as cache:
        cache.clear(erase=data)


def llama_memory_seq_rm(mem: llama_memory_t, seq_id: int, p0: int, p1: int) -> bool:
    """A negative `seq_id` means every sequence. The other cells keep their positions. Always true for a KV cache."""
    with _cache(mem, seq_id, p0, p1) as cache:
        for sequence in range(cache.pages.n_sequences) if seq_id < 0 else [seq_id]:
            cache.pages.remove(sequence, p0, p1)
    return True


def llama_memory_seq_cp(mem: llama_memory_t, seq_id_src: int, seq_id_dst: int, p0: int, p1: int) -> None:
    """The two sequences share the cells, which count once against n_ctx."""
    with _cache(mem, seq_id_src, seq_id_dst, p0, p1) as cache:
        cache.pages.copy(seq_id_src, seq_id_dst, p0, p1)


def llama_memory_seq_keep(mem: llama_memory_t, seq_id: int) -> None:
    """Remove every other sequence."""
    with _cache(mem, seq_id) as cache:
        cache.pages.length(seq_id)  # refuses a wrong id before anything is lost
        for sequence in range(cache.pages.n_sequences):
            if sequence != seq_id:
                cache.pages.truncate(sequence, 0)


def llama_memory_seq_pos_min(mem: llama_memory_t, seq_id: int) -> int:
    """-1 if the sequence is empty."""
    with _cache(mem, seq_id) as cache:
        return cache.pages.position_range(seq_id)[0]


def llama_memory_seq_pos_max(mem: llama_memory_t, seq_id: int) -> int:
    """-1 if the sequence is empty."""
    with _cache(mem, seq_id) as cache:
        return cache.pages.position_range(seq_id)[1]


def llama_memory_can_shift(mem: llama_memory_t) -> bool:
    unwrap(mem, llama_memory_t)
    return False


def llama_memory_seq_add(mem: llama_memory_t, seq_id: int, p0: int, p1: int, delta: int) -> None:
    raise UnsupportedError("this cache cannot be shifted")
