"""llama-bench's tests, and the timing of them. Tokens are random, and nothing is sampled."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, cast

from pyllama.backends.cpu.profile import Profile
from pyllama.core.batch import BatchRequest
from pyllama.core.memory.kv_cache import CACHE_TYPES
from pyllama.core.model import Model
from pyllama.core.running.context import Outcome
from pyllama.errors import LlamaError
from pyllama.runtime.context import backends_of, open_context
from pyllama.runtime.params import llama_context_params
from pyllama.runtime.state import get_state, set_state

from ..flags.model import require_continuation


@dataclass(frozen=True)
class Test:
    """One measurement. The counts of tokens are for each of its `n_parallel` sequences."""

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
    """The tests, in runs that share a context. Prefilling a depth may take far longer than the tests after it."""
    for _, alike in groupby(tests, lambda test: replace(test, n_prompt=0, n_gen=0) if test.n_depth else test):
        yield list(alike)


class Bench:
    """A context that is filled to the depth of some tests. The CPU's ops are recorded in any `profile`."""

    def __init__(self, model: Model, tests: Sequence[Test], profile: Profile | None = None) -> None:
        require_continuation(cast(Any, model))
        self._test = test = max(tests, key=lambda one: one.n_tokens)
        self._context = context = open_context(model, test.context_params())
        backends_of(context).cpu.profile = self._profile = profile
        self._vocabulary, self._sequences = range(len(model.vocab)), range(test.n_parallel)
        self._prefill(test.n_depth)
        keeps = test.n_depth and context.cache.snapshots
        self._at_depth = [get_state(context, at, partial_only=True) if keeps else b"" for at in self._sequences]

    def _decode(self, sequences: Sequence[int], *, all_logits: bool = False) -> None:
        """A token for each entry, in batches that the context takes."""
        for start in range(0, len(sequences), self._test.n_batch):
            own = sequences[start : start + self._test.n_batch]
            request = BatchRequest(random.choices(self._vocabulary, k=len(own)))
            if len(self._sequences) > 1:
                request.sequences = [(sequence,) for sequence in own]
                request.outputs = [True] * len(own) if all_logits else None
            with self._context.lock.held():
                if self._context.decode(request) != Outcome.DONE:
                    raise LlamaError("a batch did not fit in the context")

    def _prefill(self, count: int) -> None:
        self._decode([sequence for sequence in self._sequences for _ in range(count)])

    def run(self, n_prompt: int, n_gen: int) -> int:
        """The nanoseconds that those tokens take, from the depth."""
        cache, depth = self._context.cache, self._test.n_depth
        for sequence, at_depth in enumerate(self._at_depth):
            if cache.can_remove(sequence, depth, -1):
                cache.pages.remove(sequence, depth, -1)
            else:  # a recurrent state or a window cannot go back
                set_state(self._context, at_depth, sequence)
        started = time.perf_counter_ns()
        self._prefill(n_prompt)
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
        del self._context
