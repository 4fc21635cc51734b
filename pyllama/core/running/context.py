"""A context: one cache of sequences over a model, and the decoding of batches into it."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np

from pyllama.core.adapters import Adapters
from pyllama.core.batch import Batch, BatchRequest
from pyllama.core.devices.backends import Backends
from pyllama.core.imatrix import ImatrixSums
from pyllama.core.memory.kv_cache import CacheOptions, KvCache
from pyllama.core.memory.snapshots import SnapshotRequest
from pyllama.core.model import Model
from pyllama.core.pooling import Pooling
from pyllama.core.positions.rope import RopeConfig
from pyllama.core.running.heads import OutputHeads
from pyllama.core.running.lock import ContextLock
from pyllama.core.running.outputs import DeferredLogits, Embeddings, Outputs
from pyllama.core.running.runner import Runner, Timings
from pyllama.core.running.steps import Steps, run_steps
from pyllama.core.sampling.candidates import Logits
from pyllama.core.spec import ANY_POSITION, BEFORE_NORM
from pyllama.errors import ArgumentError, ContextFullError
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import Floats, ceil_div

log = logging.getLogger(__name__)

MAX_SEQUENCES = 256
_SMALL_BATCH = 16  # tokens, such as a draft, whose scratch fits in the margin that a device keeps


class Outcome(IntEnum):
    DONE = 0
    CACHE_FULL = 1
    ABORTED = 2


@dataclass(frozen=True)
class ContextOptions(CacheOptions):
    n_batch: int
    rope: RopeConfig | None
    pooling: Pooling = Pooling.NONE

    def __post_init__(self) -> None:
        for name in ("n_ctx", "n_batch", "n_ubatch", "n_seq_max"):
            largest = MAX_SEQUENCES if name == "n_seq_max" else 2**30
            if not 1 <= getattr(self, name) <= largest:
                raise ArgumentError(f"{name} must be from 1 to {largest}, but is {getattr(self, name)}")
        if self.n_rs_seq < 0:
            raise ArgumentError(f"n_rs_seq cannot be negative, but is {self.n_rs_seq}")


class Context:
    """A model with a KV cache, which decodes batches: llama.cpp's `llama_context`. Hold `lock` for each use."""

    def __init__(self, model: Model, options: ContextOptions, backends: Backends) -> None:
        self.model, self.options, self.backends = model, options, backends
        self._architecture = model.architecture
        self.lock = ContextLock()
        longest = min(model.architecture.n_positions, model.architecture.max_seq_length)
        self.max_seq_len = min(options.n_ctx, longest)  # for one sequence
        self.causal, self.gives_embeddings = model.architecture.causal, False
        self.gives_states = False  # beside the logits, in `outputs.states`: those that an MTP layer reads
        self.should_abort: Callable[[], bool] | None = None
        self.timings = Timings()
        self._fitting: list[tuple[int, int]] = []  # the tokens and outputs of the largest batches that have run
        self.outputs = Outputs(model.hparams.n_vocab)
        self.logits, self.all_logits = self.outputs.logits, self.outputs.all_logits
        self.ropes = model.architecture.layer_ropes(options.rope, options.n_ctx)
        self._config = model.graph_config(self.ropes)
        self.heads = OutputHeads(model, self._config, backends)
        if options.pooling == Pooling.RANK:
            self.heads.require_classifier()
        self.runner = self._new_runner(None if model.architecture.has_memory else 1)
        self._scratch: dict[Runner, bool] = {}  # for batches that leave nothing in the cache, and whether each is busy
        self.cache = self.runner.cache
        if min(options.n_ctx, model.architecture.max_seq_length) > model.hparams.n_ctx_train * options.n_seq_max:
            log.warning("n_ctx is %d, but the model was trained on %d tokens", options.n_ctx, model.hparams.n_ctx_train)

    def _new_runner(self, n_pages: int | None) -> Runner:
        """A device commits a cache at once, so there one that seldom fills starts at `n_pages`, and grows."""
        backends, n_pages = self.backends, n_pages if self.model.placement.devices else None
        cache = KvCache(self._architecture, backends.cells, backends.states, self.options, n_pages)
        return Runner(self._architecture, self._config, cache, backends)

    @property
    def has_relative_positions(self) -> bool:
        """Whether cells mean the same at other positions, after a K-shift. Learned ones are limited."""
        return self._architecture.n_positions == ANY_POSITION

    @property
    def can_shift(self) -> bool:
        return self.has_relative_positions and not (self.cache.trims_windows or self.cache.groups_cells)

    def beside(self, model: Model) -> "Context":
        """A context of the same sizes and threads, for batches of any size. Hold this one's lock for each use."""
        return Context(model, replace(self.options, n_batch=2**30, pooling=Pooling.NONE), self.backends)

    def require_fit(self, count: int, name: str) -> None:
        if count > self.max_seq_len:
            is_model = self.max_seq_len < self.options.n_ctx
            limit = (
                f"the model has {self.max_seq_len} positions" if is_model else f"the context holds {self.max_seq_len}"
            )
            raise ContextFullError(f"{name} has {count} tokens, but {limit}")

    def forget_programs(self) -> None:
        """Drop the compiled programs. Call this when `backends` would compile differently."""
        self.heads = OutputHeads(self.model, self._config, self.backends)
        for runner in (self.runner, *self._scratch):
            runner.start_over(self._config)

    @property
    def adapters(self) -> Adapters:
        return self._config.adapters

    @property
    def adapter_fingerprint(self) -> bytes:
        return self.adapters.fingerprint

    def adapt(self, adapters: Adapters) -> None:
        """Set the LoRA adapters and control vectors of later batches. What is cached stays as it was computed."""
        is_new = adapters.fingerprint != self.adapter_fingerprint
        self._config = replace(self._config, adapters=adapters)
        if is_new:
            self.forget_programs()

    def sum_activations(self, selects: Callable[[str], bool]) -> ImatrixSums:
        """Start an imatrix: sum the squared inputs of the weights whose names it `selects`. Logits stay the same."""
        self.runner.imatrix = ImatrixSums(selects, self.backends.holding)
        self.forget_programs()
        return self.runner.imatrix

    def decode(
        self, request: BatchRequest, snapshots: dict[int, SnapshotRequest] | None = None, defers_logits: bool = False
    ) -> Outcome:
        """Run a batch, add its tokens to the cache, and leave its logits or embeddings in `outputs`.

        An abort or an interrupt keeps the finished micro-batches. Any other failure leaves the cache as it was.
        `snapshots` says, by sequence, where it may later have to go on from. A plain cache can do so from anywhere.
        With `defers_logits`, logits are computed a few rows at a time, as they are read.
        """
        started, pages, model = time.perf_counter(), self.cache.pages, self._architecture
        if not model.generates:
            raise model.cannot_generate()
        if model.is_diffusion:
            return self._decode_alone(request)
        batch = request.checked(pages, model, self.gives_embeddings)
        if not pages.has_free_cells(len(batch.tokens)):
            return Outcome.CACHE_FULL
        if len(batch.tokens) > self.options.n_batch and not request.is_atomic:
            raise self._too_many(batch)

        causal = self.causal and request.causal
        needs_states = self.gives_embeddings or self.gives_states or defers_logits  # and not logits, from the graph
        before = {member: pages.length(member) for members in set(batch.sequences) for member in members}
        rollback = before  # the lengths that the sequences go back to, if the batch stops here
        before_norm = self.gives_states and self._architecture.drafts_before_norm
        depths = (model.hparams.n_layer, *[BEFORE_NORM] * before_norm)
        states: list[list[Floats]] = []  # by micro-batch, then by depth
        logits: list[Logits] = []
        try:
            if self.cache.snapshots:
                for member, length in before.items():
                    self.cache.require_resumable(member, length)
                self.cache.snapshots.begin(batch, snapshots or {})

            # Logits on a device are downloaded before a batch overwrites them, unless they are given up. They are worth
            # that only where the batch may fail for lack of memory, which leaves all as it was.
            uses_store = not needs_states and self.runner.store is not None
            may_not_fit = uses_store and not self._is_known_to_fit(batch)
            if uses_store and not may_not_fit:
                self.outputs.clear()

            for part in self._micro_batches(batch, causal, needs_states):
                if self.should_abort and self.should_abort():
                    self.backends.finish()
                    self.outputs.clear()
                    return Outcome.ABORTED
                if needs_states:
                    states.append(self.runner.states(part, causal, depths, self.timings))
                else:
                    logits += self.runner.run(part, causal, self.timings)
                if not request.is_atomic:
                    rollback = {member: pages.length(member) for member in before}
            self.backends.finish()

            if needs_states:
                by_depth = [np.concatenate(parts) for parts in zip(*states, strict=True)]
                self._give_from_states(batch, by_depth[0], defers_logits)
                self.outputs.states = by_depth[-1]
            else:
                self.outputs.set(batch.outputs, logits)
            if may_not_fit:
                self._record_fit(batch)
            rollback = {}
        except KeyboardInterrupt:
            self.outputs.clear()
            raise
        except Exception:
            rollback = before
            raise
        finally:
            self.backends.abandon()
            for member, length in rollback.items():
                pages.truncate(member, length)
            if self.cache.snapshots:
                self.cache.snapshots.end()
        self.timings.add(len(batch.tokens), time.perf_counter() - started)
        return Outcome.DONE

    def _micro_batches(self, batch: Batch, causal: bool, needs_states: bool) -> Iterable[Batch]:
        """Divide a batch. A prefill across ranks takes smaller parts, so that they work at the same time."""
        size = self.options.n_ubatch
        if batch.n_patches:
            return batch.patches_apart(size)
        if not causal:
            return batch.whole_sequences(size)
        if self.backends.queued and not needs_states and not all(batch.outputs):
            size = min(size, self.backends.pipelined_size(len(batch.tokens)))
        return batch.micro_batches(size)

    def _give_from_states(self, batch: Batch, states: Floats, defers_logits: bool) -> None:
        """Set the outputs from every token's final hidden state: embeddings, or else logits now or on demand."""
        self.outputs.states = states
        if self.gives_embeddings:
            self._give_embeddings(batch, states)
        elif defers_logits:
            n_vocab = self.model.hparams.n_vocab
            self.outputs.set(batch.outputs, DeferredLogits(states[batch.outputs], self.heads, n_vocab))
        else:
            rows = list(self.heads.logits(states[batch.outputs])) if any(batch.outputs) else []
            self.outputs.set(batch.outputs, rows)

    def _is_known_to_fit(self, batch: Batch) -> bool:
        if len(batch.tokens) <= _SMALL_BATCH:
            return True
        n_tokens, n_outputs = len(batch.tokens), sum(batch.outputs)
        return any(n_tokens <= tokens and n_outputs <= outputs for tokens, outputs in self._fitting)

    def _record_fit(self, batch: Batch) -> None:
        n_tokens, n_outputs = len(batch.tokens), sum(batch.outputs)
        larger = [(tokens, outputs) for tokens, outputs in self._fitting if tokens > n_tokens or outputs > n_outputs]
        self._fitting = [(n_tokens, n_outputs), *larger]

    def encode(self, request: BatchRequest) -> Outcome:
        """Give the embeddings of a batch that stands alone: it neither sees the cache nor changes it."""
        return self._give_alone(*self._standing_alone(request), self._give_embeddings)

    def _decode_alone(self, request: BatchRequest) -> Outcome:
        """As `encode`, for logits too."""
        runner, batch = self._standing_alone(request, self.gives_embeddings)
        return self._give_alone(runner, batch, partial(self._give_from_states, defers_logits=False))

    def _give_alone(self, runner: Runner, batch: Batch, give: Callable[[Batch, Floats], None]) -> Outcome:
        if len(batch.tokens) > self.options.n_batch:
            raise self._too_many(batch)
        found = run_steps(self._run_alone(runner, batch, (self.model.hparams.n_layer,)))
        if found is None:
            self.outputs.clear()
            return Outcome.ABORTED
        give(batch, found[0])
        return Outcome.DONE

    def hidden_states(self, request: BatchRequest, depths: tuple[int, ...]) -> list[Floats] | None:
        """The hidden states of a batch of any size, which stands alone as in `encode`. None if it was aborted."""
        return run_steps(self.hidden_state_steps(request, depths))

    def hidden_state_steps(self, request: BatchRequest, depths: tuple[int, ...]) -> Steps[list[Floats] | None]:
        """As `hidden_states`. The context is free during each pause, and the work has a cache of its own meanwhile."""
        return (yield from self._run_alone(*self._standing_alone(request), depths))

    def _standing_alone(self, request: BatchRequest, all_outputs: bool = True) -> tuple[Runner, Batch]:
        if all(self._scratch.values()):
            self._scratch[self._new_runner(ceil_div(self.options.n_ubatch, PAGE_CELLS))] = False
        runner = next(runner for runner, is_busy in self._scratch.items() if not is_busy)
        batch = request.checked(runner.cache.pages, self._architecture, all_outputs)
        if types := self._architecture.n_token_types:  # only a classifier takes pairs of texts
            batch.mark_segments(self.model.vocab.roles.tokens["sep"] if types > 1 and self.model.classifies else -1)
        return runner, batch

    def _run_alone(self, runner: Runner, batch: Batch, depths: tuple[int, ...]) -> Steps[list[Floats] | None]:
        started, size, self._scratch[runner] = time.perf_counter(), self.options.n_ubatch, True
        is_final = depths in ((-1,), (self.model.hparams.n_layer,))
        by_layer = (
            is_final and self._architecture.layers_stand_alone and not (self.causal or self._architecture.generates)
        )
        parts: list[list[Floats]] = []
        try:
            for part in (batch.micro_batches if self.causal else batch.whole_sequences)(size):
                if parts:
                    yield
                if self.should_abort and self.should_abort():
                    return None
                if by_layer and len(part.tokens) > size:
                    parts.append((yield from runner.run_by_layer(part, self.timings)))
                else:
                    parts.append(runner.states(part, self.causal, depths, self.timings))
        finally:
            self.backends.abandon()
            runner.cache.clear(erase=False)
            self._scratch[runner] = False
        self.timings.add(len(batch.tokens), time.perf_counter() - started)
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    def _give_embeddings(self, batch: Batch, states: Floats) -> None:
        self.outputs.set(batch.outputs, [], Embeddings(batch, states, self.options.pooling, self.heads))

    def _too_many(self, batch: Batch) -> ArgumentError:
        return ArgumentError(f"the batch has {len(batch.tokens)} tokens, but n_batch is {self.options.n_batch}")
