"""The sequences in a context's cache. Ranges of positions are [p0, p1), and a negative bound is no bound."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from pyllama.api.handles import Handle, unwrap
from pyllama.core.memory.kv_cache import KvCache
from pyllama.core.running.context import Context
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.errors import ArgumentError
from pyllama.runtime.k_shift import k_shift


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
    """Remove every sequence. With `data`, also overwrite the keys, values and states."""
    with _cache(mem) as cache:
        cache.clear(erase=data)


def llama_memory_seq_rm(mem: llama_memory_t, seq_id: int, p0: int, p1: int) -> bool:
    """A negative `seq_id` means every sequence. The other cells keep their positions.

    False, with nothing removed, if a sequence would then lack the recurrent states or the window to go on from.
    """
    with _cache(mem, seq_id, p0, p1) as cache:
        sequences = range(cache.pages.n_sequences) if seq_id < 0 else [seq_id]
        if not all(cache.can_remove(sequence, p0, p1) for sequence in sequences):
            return False
        for sequence in sequences:
            cache.pages.remove(sequence, p0, p1)
    return True


def llama_memory_seq_cp(mem: llama_memory_t, seq_id_src: int, seq_id_dst: int, p0: int, p1: int) -> None:
    """The two sequences share the cells, which count once against n_ctx."""
    with _cache(mem, seq_id_src, seq_id_dst, p0, p1) as cache:
        if isinstance(context := unwrap(mem, llama_memory_t), EncoderDecoderContext):
            context.share_input(seq_id_src, seq_id_dst)
        cache.copy(seq_id_src, seq_id_dst, p0, p1)


def llama_memory_seq_keep(mem: llama_memory_t, seq_id: int) -> None:
    """Remove every other sequence."""
    with _cache(mem, seq_id) as cache:
        cache.pages.length(seq_id)  # refuses a wrong id before anything is lost
        for sequence in range(cache.pages.n_sequences):
            if sequence != seq_id:
                cache.pages.truncate(sequence, 0)


def llama_memory_seq_pos_min(mem: llama_memory_t, seq_id: int) -> int:
    """The first position that every layer still has, which for recurrent states is the last. -1 if it is empty."""
    with _cache(mem, seq_id) as cache:
        return cache.first_position(seq_id)


def llama_memory_seq_pos_max(mem: llama_memory_t, seq_id: int) -> int:
    """-1 if the sequence is empty."""
    with _cache(mem, seq_id) as cache:
        return cache.pages.position_range(seq_id)[1]


def llama_memory_can_shift(mem: llama_memory_t) -> bool:
    """Whether llama_memory_seq_add and llama_memory_seq_div work. They need relative positions, and every cell."""
    return unwrap(mem, llama_memory_t).can_shift


def llama_memory_seq_add(mem: llama_memory_t, seq_id: int, p0: int, p1: int, delta: int) -> None:
    """Add `delta` to the positions. Cells that go below 0 are removed. A sequence that shared them keeps its own."""
    with _cache(mem, seq_id, p0, p1, delta):
        k_shift(unwrap(mem, llama_memory_t), seq_id, (p0, p1), lambda position: position + int(delta))


def llama_memory_seq_div(mem: llama_memory_t, seq_id: int, p0: int, p1: int, d: int) -> None:
    """Divide the positions by `d`, rounding down. A sequence that shared the cells keeps its own."""
    with _cache(mem, seq_id, p0, p1, d):
        if d < 1:
            raise ArgumentError(f"positions can be divided only by 1 or more, but d is {d}")
        k_shift(unwrap(mem, llama_memory_t), seq_id, (p0, p1), lambda position: position // int(d))
