"""A context: one cache of sequences over a model, and the decoding of batches into it."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from pyllama.core.activations import ActivationSums
from pyllama.core.batch import Batch, BatchRequest
from pyllama.core.builder import GraphBuilder, GraphShape, Inputs
from pyllama.core.layers.rope import Rope
from pyllama.core.lock import ContextLock
from pyllama.core.memory.kv_cache import CacheTypes, KvCache
from pyllama.core.model import Model
from pyllama.errors import ArgumentError, ComputeError
from pyllama.ggml import Backend, Program, Scheduler
from pyllama.ggml.graph import Feeds
from pyllama.ggml.types import Floats

log = logging.getLogger(__name__)

MAX_SEQUENCES = 256
_KEPT_PROGRAMS = 64


class Outcome(IntEnum):
    DONE = 0
    NO_ROOM = 1
    ABORTED = 2


@dataclass(frozen=True)
class ContextOptions:
    n_ctx: int
    n_batch: int
    n_ubatch: int
    n_seq_max: int
    rope: Rope | None
    cache_types: CacheTypes

    def __post_init__(self) -> None:
        for name in ("n_ctx", "n_batch", "n_ubatch", "n_seq_max"):
            largest = MAX_SEQUENCES if name == "n_seq_max" else 2**30
            if not 1 <= getattr(self, name) <= largest:
                raise ArgumentError(f"{name} must be from 1 to {largest}, but is {getattr(self, name)}")


@dataclass
class Timings:
    """Batches of one token count as generation, and larger ones as prompts."""

    started: float = field(default_factory=time.perf_counter)
    prompt_seconds: float = 0.0
    prompt_tokens: int = 0
    generation_seconds: float = 0.0
    generated_tokens: int = 0
    programs_reused: int = 0

    def add(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            self.generated_tokens += 1
            self.generation_seconds += seconds
        else:
            self.prompt_tokens += tokens
            self.prompt_seconds += seconds


class Context:
    """Hold `lock` for each use. `backends(batched)` gives the devices for a prompt or a single token, CPU last."""

    def __init__(self, model: Model, options: ContextOptions, backends: Callable[[bool], list[Backend]]) -> None:
        self.model, self.options, self._backends = model, options, backends
        self.lock = ContextLock()
        self.cache = KvCache(model.hparams, backends(False)[0], options.n_ctx, options.n_seq_max, options.cache_types)
        self._n_pages = self.cache.pages.n_pages
        self.should_abort: Callable[[], bool] | None = None
        self.timings = Timings()
        self._programs: dict[GraphShape, tuple[Program, Inputs]] = {}  # least recently used first
        self._logits: list[Floats] = []  # one row for each output of the last batch
        self._outputs: list[bool] = []
        self._sums: ActivationSums | None = None
        if options.n_ctx > model.hparams.n_ctx_train * options.n_seq_max:
            log.warning("n_ctx is %d, but the model was trained on %d tokens", options.n_ctx, model.hparams.n_ctx_train)

    def forget_programs(self) -> None:
        """Call this when `backends` would compile differently."""
        self._programs.clear()

    def sum_activations(self, wanted: Callable[[str], bool]) -> ActivationSums:
        """From now on, sum the squared inputs of the weights whose names are `wanted`. The logits stay the same."""
        self._sums = ActivationSums(wanted, self._backends(True)[0])
        self.forget_programs()
        return self._sums

    def decode(self, request: BatchRequest) -> Outcome:
        """An abort or an interrupt keeps the finished micro-batches. Any other failure leaves the cache as it was."""
        started, pages = time.perf_counter(), self.cache.pages
        batch = request.checked(pages, self.model.hparams.n_vocab, self.model.architecture.n_positions)
        if not pages.has_room(len(batch.tokens)):
            return Outcome.NO_ROOM
        if len(batch.tokens) > self.options.n_batch:
            raise ArgumentError(f"the batch has {len(batch.tokens)} tokens, but n_batch is {self.options.n_batch}")

        before = {member: pages.length(member) for members in set(batch.sequences) for member in members}
        keep = before
        logits: list[Floats] = []
        try:
            for part in batch.micro_batches(self.options.n_ubatch):
                if self.should_abort and self.should_abort():
                    self._logits, self._outputs = [], []
                    return Outcome.ABORTED
                logits.extend(self._run(part))
                keep = {member: pages.length(member) for member in before}
        except KeyboardInterrupt:
            self._logits, self._outputs = [], []
            raise
        except Exception:
            keep = before
            raise
        finally:
            for member, length in keep.items():
                pages.truncate(member, length)
        self._logits, self._outputs = logits, batch.outputs
        self.timings.add(len(batch.tokens), time.perf_counter() - started)
        return Outcome.DONE

    def _run(self, batch: Batch) -> list[Floats]:
        placed = self.cache.place(batch)
        rows = [row for row, wanted in enumerate(batch.outputs) if wanted]
        program, inputs = self._program(GraphShape(len(batch.tokens), len(rows), placed.table_shape))
        feeds: Feeds = {
            inputs.tokens: batch.tokens,
            inputs.positions: batch.positions,
            inputs.slots: placed.slots,
            inputs.output_rows: rows,
            inputs.tables: placed.tables,
            inputs.sees.table: placed.table,
            inputs.sees.last: placed.last,
        }
        results = program.run(feeds)
        if not results:
            return []
        if not math.isfinite(results[0].item(results[0].argmax())):  # finds a NaN first, and is quicker than max
            raise ComputeError("the logits are NaN or infinite: a weight is damaged, or a value overflowed")
        results[0].flags.writeable = False
        return list(results[0])

    def _program(self, shape: GraphShape) -> tuple[Program, Inputs]:
        if self._n_pages != self.cache.pages.n_pages:  # the cache has grown, and is in new tensors
            self._n_pages = self.cache.pages.n_pages
            self.forget_programs()
        compiled = self._programs.pop(shape, None)
        if compiled:
            self.timings.programs_reused += 1
        else:
            builder = GraphBuilder(self.model, self.cache, self.options.rope, shape)
            compiled = Scheduler(self._backends(shape.n_tokens > 1)).compile(builder.build(self._sums)), builder.inputs
            if len(self._programs) >= _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[shape] = compiled
        return compiled

    def logits(self, index: int) -> Floats:
        """Those of token `index` of the last batch. A negative index counts outputs, from the last."""
        if -len(self._logits) <= index < 0:
            return self._logits[index]
        if 0 <= index < len(self._outputs) and self._outputs[index]:
            return self._logits[self._outputs[:index].count(True)]
        raise ArgumentError(
            f"there are no logits for index {index}: the last batch had {len(self._outputs)} tokens, "
            f"and asked for the logits of {len(self._logits)}"
        )

    def all_logits(self) -> Floats:
        """(outputs, vocabulary)."""
        stacked = np.array(self._logits, np.float32).reshape(-1, self.model.hparams.n_vocab)
        stacked.flags.writeable = False
        return stacked
