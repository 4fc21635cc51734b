"""llama-bench's tests, and the timing of them. Tokens are random, and nothing is sampled."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from pyllama.api.batch import llama_batch, llama_batch_get_one
from pyllama.api.context import (
    core_context,
    llama_decode,
    llama_free,
    llama_get_memory,
    llama_init_from_model,
)
from pyllama.api.memory import llama_memory_seq_rm
from pyllama.api.model import llama_model, llama_model_get_vocab
from pyllama.api.state import llama_state_seq_get_data_ext, llama_state_seq_set_data_ext
from pyllama.api.vocab import llama_vocab_n_tokens
from pyllama.backends.cpu.profile import Profile
from pyllama.core.memory.kv_cache import CACHE_TYPES
from pyllama.errors import LlamaError
from pyllama.runtime.constants import LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
from pyllama.runtime.context import backends_of
from pyllama.runtime.params import llama_context_params

from ..flags.model import require_continuation


@dataclass(frozen=True)
class Test:
    """The counts of tokens are for each of its `n_parallel` sequences."""

    n_batch: int
    n_ubatch: int
    n_threads: int
    type_k: str
    type_v: str
    flash_attn: bool
    n_prompt: int
    n_gen: int
    n_depth: int
    no_kv_offload: bool = False
    no_op_offload: int = 0
    n_parallel: int = 1

    @property
    def n_tokens(self) -> int:
        """Those that are timed."""
        return self.n_parallel * (self.n_prompt + self.n_gen)

    def context_params(self) -> llama_context_params:
        return llama_context_params(
            n_ctx=self.n_parallel * self.n_depth + self.n_tokens,
            n_batch=self.n_batch,
            n_ubatch=self.n_ubatch,
            n_seq_max=self.n_parallel,
            n_threads=self.n_threads,
            n_threads_batch=self.n_threads,
            type_k=CACHE_TYPES[self.type_k],
            type_v=CACHE_TYPES[self.type_v],
            offload_kqv=not self.no_kv_offload,
            op_offload=not self.no_op_offload,
        )


def by_context(tests: Sequence[Test]) -> Iterator[list[Test]]:
    """The tests, in runs that share a context. Reading a depth may take far longer than the tests that follow it."""
    for _, alike in groupby(tests, lambda test: replace(test, n_prompt=0, n_gen=0) if test.n_depth else test):
        yield list(alike)


class Bench:
    """A context that is filled to the depth of some tests. The CPU's ops are recorded in any `profile`."""

    def __init__(self, model: llama_model, tests: Sequence[Test], profile: Profile | None = None) -> None:
        require_continuation(model)
        self._test = test = max(tests, key=lambda one: one.n_tokens)
        self._ctx = ctx = llama_init_from_model(model, test.context_params())
        backends_of(core_context(ctx)).cpu.profile = self._profile = profile
        self._vocabulary = range(llama_vocab_n_tokens(llama_model_get_vocab(model)))
        self._sequences = range(test.n_parallel)
        self._read(test.n_depth)
        keeps = test.n_depth and core_context(ctx).cache.snapshots
        self._at_depth = [
            llama_state_seq_get_data_ext(ctx, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) if keeps else b""
            for sequence in self._sequences
        ]

    def _decode(self, sequences: Sequence[int], *, all_logits: bool = False) -> None:
        """A token for each entry, in batches that the context takes."""
        for start in range(0, len(sequences), self._test.n_batch):
            own = sequences[start : start + self._test.n_batch]
            batch: llama_batch = llama_batch_get_one(random.choices(self._vocabulary, k=len(own)))
            if len(self._sequences) > 1:
                batch.seq_id = np.array(own, np.int32)[:, None]
                batch.logits = np.ones(len(own), np.int8) if all_logits else None
            if llama_decode(self._ctx, batch):
                raise LlamaError("a batch did not fit in the context")

    def _read(self, count: int) -> None:
        self._decode([sequence for sequence in self._sequences for _ in range(count)])

    def run(self, n_prompt: int, n_gen: int) -> int:
        """The nanoseconds that those tokens take, from the depth."""
        memory = llama_get_memory(self._ctx)
        for sequence, at_depth in enumerate(self._at_depth):
            if not llama_memory_seq_rm(memory, sequence, self._test.n_depth, -1):  # a state or a window cannot go back
                llama_state_seq_set_data_ext(self._ctx, at_depth, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
        started = time.perf_counter_ns()
        self._read(n_prompt)
        for _ in range(n_gen):
            self._decode(self._sequences, all_logits=True)
        return time.perf_counter_ns() - started

    def samples(self, test: Test, repetitions: int, *, warm_up: bool) -> list[int]:
        """Nanoseconds for each repetition."""
        if warm_up:
            self.run(test.n_prompt, min(test.n_gen, 1))
        if self._profile:
            self._profile.clear()
        return [self.run(test.n_prompt, test.n_gen) for _ in range(repetitions)]

    def close(self) -> None:
        llama_free(self._ctx)
