"""The context of a model with an encoder and a decoder, where each sequence also has an encoded input."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from pyllama.core.batch import BatchRequest
from pyllama.core.builder import RowBuilder
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.programs import Programs
from pyllama.core.memory.cross_cache import MIN_PAGES, CrossCache
from pyllama.core.memory.snapshots import SnapshotRequest
from pyllama.core.model import Model
from pyllama.core.running.context import Context, ContextOptions, Outcome
from pyllama.core.running.outputs import Embeddings
from pyllama.core.running.steps import Steps
from pyllama.core.weights import Layer
from pyllama.errors import ArgumentError
from pyllama.ggml import Graph, Tensor, index_input, placeholder
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import Array, Floats, ceil_div


class EncoderDecoderContext(Context):
    """A context that also runs an encoder. A sequence's cells were always computed under its present input."""

    def __init__(self, model: Model, options: ContextOptions, backends: Backends) -> None:
        super().__init__(model, options, backends)
        self.inputs: dict[int, Floats] = {}  # by sequence, the encoder's final states
        # An encoder keeps nothing, so its n_ctx is only the size that its scratch starts at.
        self._encoder = Context(model.encoder, replace(options, n_ctx=1), backends)
        self._fillers: Programs[tuple[Tensor, Tensor]] = Programs(backends)

    def forget_programs(self) -> None:
        self._config = replace(self._config, cross=None)
        self._fillers.clear()
        super().forget_programs()
        self._encoder.adapt(self.adapters)
        self._encoder.forget_programs()

    def hidden_state_steps(self, request: BatchRequest, depths: tuple[int, ...]) -> Steps[list[Floats] | None]:
        """Compute the encoder's hidden states."""
        self._encoder.should_abort, self._encoder.timings = self.should_abort, self.timings
        return self._encoder.hidden_state_steps(request, depths)

    def encode(self, request: BatchRequest) -> Outcome:
        """Give the batch's sequences their inputs. Each loses the cells that it had decoded."""
        model = self._encoder.model
        batch = request.checked(self._encoder.cache.pages, model.architecture, True)
        if len(batch.tokens) > self.options.n_batch:
            raise self._too_many(batch)
        rows: dict[frozenset[int], list[int]] = {}
        for row, members in enumerate(batch.sequences):
            rows.setdefault(frozenset(members), []).append(row)
        if sum(map(len, rows)) > len(frozenset().union(*rows)):
            raise ArgumentError("sequences that share a token of their inputs must share them all")
        once: list[tuple[int, ...]] = [(min(members),) for members in batch.sequences]
        found = self.hidden_states(replace(request, sequences=once), (-1,))
        if found is None:
            self.outputs.clear()
            return Outcome.ABORTED
        self.outputs.set(batch.outputs, [], Embeddings(batch, found[0], self.options.pooling, self._encoder.heads))
        for group, own in rows.items():
            self._start(group, found[0][own])
        return Outcome.DONE

    def encode_prompt(self, sequence: int, tokens: list[int]) -> Outcome:
        """As `encode`, for one input of any length, and leaving the outputs alone."""
        if found := self.hidden_states(BatchRequest(tokens), (-1,)):
            self._start([sequence], found[0])
        return Outcome.DONE if found else Outcome.ABORTED

    def _start(self, sequences: Iterable[int], states: Floats) -> None:
        for sequence in sequences:
            self.cache.pages.truncate(sequence, 0)
            self.inputs[sequence] = states

    def share_input(self, source: int, destination: int) -> None:
        """Give `destination` the source's encoded input. Call this before the source's cells are copied."""
        if source in self.inputs:
            if self.cache.pages.length(destination):
                self._require_one_input((source, destination))
            self.inputs[destination] = self.inputs[source]

    def _require_one_input(self, sequences: Collection[int]) -> None:
        for sequence in sequences:
            if sequence not in self.inputs:
                self.cache.pages.length(sequence)  # refuses a wrong id
                name = self.model.architecture.name
                raise ArgumentError(f"sequence {sequence} has no input, which a {name} model needs from llama_encode")
        for one, other in pairwise(sequences):
            if self.inputs[one] is not self.inputs[other] and not np.array_equal(self.inputs[one], self.inputs[other]):
                raise ArgumentError(f"sequences {one} and {other} have different inputs, so they cannot share tokens")

    def decode(
        self, request: BatchRequest, snapshots: dict[int, SnapshotRequest] | None = None, defers_logits: bool = False
    ) -> Outcome:
        groups = set(request.sequences or [(0,)])
        for members in groups:
            self._require_one_input(members)
        sequences = {member for members in groups for member in members}
        longest, cross = max((len(self.inputs[sequence]) for sequence in sequences), default=0), self._config.cross
        if cross is None or cross.max_input < longest:
            cross = self._new_cross_cache(longest)
        cross.prepare(sequences, self.inputs, partial(self._fill, cross))
        return super().decode(request, snapshots, defers_logits)

    def _new_cross_cache(self, longest: int) -> CrossCache:
        n_pages = max(MIN_PAGES, 1 << (ceil_div(longest, PAGE_CELLS) - 1).bit_length())
        options, layers = self.options, self.model.architecture.attentions.values()
        cross = CrossCache(layers, options.cache_types, self.backends.cells, options.n_seq_max, n_pages)
        self._config = replace(self._config, cross=cross)
        self._fillers.clear()
        super().forget_programs()
        return cross

    def _fill(self, cross: CrossCache, states: Floats, cell_ids: Array) -> None:
        def build(count: int) -> tuple[Graph, tuple[Tensor, Tensor]]:
            g, x = RowBuilder(self._config), placeholder((count, states.shape[1]))
            ids, stores = index_input((count,), cross.n_cells), []
            for layer in range(len(self._architecture.attentions)):
                w = Layer(self.model.tensors, f"{self._architecture.layer_prefix}.{layer}.")
                stores += cross.store(layer, g.linear(x, w.cross_attn_k), g.linear(x, w.cross_attn_v), ids)
            return Graph([], stores), (x, ids)

        program, (x, ids) = self._fillers.for_rows(len(states), build)
        program.run({x: states, ids: cell_ids})
