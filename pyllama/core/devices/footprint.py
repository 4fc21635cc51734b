"""The memory that a model and its context take on a device, found by building their graphs with no storage."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pyllama.core.builder import GraphBuilder, GraphShape, RowBuilder
from pyllama.core.devices.logits_store import store_rows
from pyllama.core.devices.placement import MIN_CONTEXT, ContextBudget
from pyllama.core.memory.cross_cache import MIN_PAGES, CrossCache
from pyllama.core.memory.kv_cache import CacheOptions, KvCache
from pyllama.core.model import Model
from pyllama.ggml import GgmlType, Graph, Tensor, ops, placeholder
from pyllama.ggml.buffer import HostBuffer
from pyllama.ggml.graph import ancestry
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.scheduling.allocator import lay_out
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Shape, ceil_div, round_up

_ALIGNMENT, _PADDING = 256, 16


def weight_bytes(tensor: Tensor) -> int:
    """At most; a device pads matrices, and aligns every tensor."""
    *stack, rows, columns = tensor.shape if len(tensor.shape) > 1 else (0, *tensor.shape)
    padded = int(np.prod(stack)) * round_up(rows, _PADDING) * round_up(tensor.type.nbytes(columns), _PADDING)
    return round_up(max(padded, tensor.nbytes), _ALIGNMENT)


def _counting(totals: Counter[int]) -> Callable[[int, Shape, GgmlType], Tensor]:
    def zeros(layer: int, shape: Shape, type: GgmlType) -> Tensor:
        tensor = stored(HostBuffer(np.zeros(0, np.uint8)), shape, type)
        totals[layer] += round_up(tensor.nbytes, _ALIGNMENT)
        return tensor

    return zeros


def _scratch(graph: Graph) -> int:
    """A quarter more than the graph's temporaries, since a backend orders them its own way, and rounded inputs."""
    rounded = max((node.sources[0].size for node in graph.nodes if isinstance(node.op, ops.Matmul)), default=0)
    return lay_out(graph, graph.levels()).nbytes * 5 // 4 + 2 * rounded


class Footprint:
    """The bytes that a model and its context need on a device. `cells` and `states` are by layer."""

    def __init__(self, model: Model, budget: ContextBudget) -> None:
        self.model, self.budget, trained = model, budget, model.hparams.n_ctx_train
        self.n_ctx = min(trained, MIN_CONTEXT) if budget.n_ctx is None else max(budget.n_ctx, 0) or trained
        self.weights = {name: weight_bytes(tensor) for name, tensor in model.tensors.items()}
        self.cells: Counter[int] = Counter()
        self.states: Counter[int] = Counter()
        self.inputs: set[str] = set()  # the weights that are read ahead of the last layer
        self.scratch = self._measure(model)
        self.output_scratch = self.output_extra = 0
        if model.architecture.encoder:
            self.scratch = max(self.scratch, self._measure(model.encoder))
        if model.architecture.generates:
            g, x = RowBuilder(model.graph_config()), placeholder((self._n_ubatch, model.hparams.n_embd))
            self.output_scratch = _scratch(Graph([model.architecture.head(g, g.weights, x)]))
            n_vocab = model.hparams.n_vocab  # the store, and half as much for choosing its rows' candidates
            self.output_scratch += 6 * n_vocab * store_rows(n_vocab, max(budget.n_seq_max, 1), self._n_ubatch)
        if budget.has_mtp_layer:
            last = f"blk.{model.hparams.n_layer - 1}."
            layer = sum(size for name, size in self.weights.items() if name.startswith(last))
            own = sum(map(weight_bytes, model.unread.values()))
            self.output_extra = max(own, layer) + max(self.cells.values(), default=0)

    @property
    def _n_ubatch(self) -> int:
        return max(min(self.budget.n_ubatch or self.n_ctx, self.n_ctx), 1)

    def _measure(self, model: Model) -> int:
        """Adds the model's cache, and gives the scratch of its layers."""
        architecture, budget, n_layer = model.architecture, self.budget, model.hparams.n_layer
        n_tokens, n_sequences, n_ctx = self._n_ubatch, max(budget.n_seq_max, 1), self.n_ctx
        if not architecture.has_memory:  # it keeps nothing, and computes each text whole
            n_ctx = n_tokens = max(n_tokens, min(n_ctx, model.hparams.n_ctx_train))
        options = CacheOptions(n_ctx, n_tokens, n_sequences, budget.cache_types, 0, budget.swa_full)
        cache = KvCache(architecture, _counting(self.cells), _counting(self.states), options)
        config = model.graph_config(architecture.layer_ropes(architecture.rope, n_ctx))
        if architecture.encoder:
            layers = architecture.attentions.values()
            cross = CrossCache(layers, budget.cache_types, _counting(self.cells), n_sequences, MIN_PAGES)
            config = replace(config, cross=cross)
        tables = n_sequences, 2 * ceil_div(n_ctx, PAGE_CELLS)
        shape = GraphShape(n_tokens, 0, tables, (n_layer - 1, n_layer), False)
        graph = architecture.graph(GraphBuilder(config, cache, shape))
        self.inputs |= {tensor.name for tensor in ancestry(graph.outputs[:1]) if tensor.buffer}
        return _scratch(graph)
