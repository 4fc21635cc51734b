"""Inkling 2 Mini: Inkling 2 with a core of layers that runs several times, each pass reading the one before."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import MAX_LAYERS, require_setting
from pyllama.core.layers.classic import section
from pyllama.core.weights import Layer, Matrix, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats
from pyllama.models.inkling2 import Inkling2, block_states, retrieved

_HF_CONTROLLERS = {"q": "attn", "k": "k", "v": "v", "ffn": "mlp"}  # in the order of a layer's message queries


def _message_queries(both: Floats, index: int) -> Floats:
    """A checkpoint has one matrix for the core's queries and feed-forwards, and one for its keys and values."""
    (q, ffn), (k, v) = both[:, 2 * index : 2 * index + 2]
    return np.stack([q, k, v, ffn])


def _with_message(g: GraphBuilder, w: Layer, part: str, x: Tensor) -> Tensor:
    """`(1 - forget) * x + gain * message`, with the message that this part of the layer has from the pass before."""
    message = g.kept[f"{part} message"]
    narrow = g.linear(ops.concat(g.norm(x, None), g.norm(message, None)), getattr(w, f"loop_{part}_ctrl_down"))
    gain, forget = (g.linear(narrow, getattr(w, f"loop_{part}_ctrl_{name}")) for name in ("gain", "forget"))
    return x * ops.affine(ops.activate(forget, "tanh"), -1, 1) + ops.activate(gain, "tanh", message)


class Inkling2Loop(Inkling2):
    """Every pass starts from the same residuals, and has its own KV cache and convolution states."""

    name = "inkling2_loop"
    hf_classes = ("Inkling2LoopForConditionalGeneration", "Inkling2LoopForCausalLM")
    hf_defaults: ClassVar = {"log_scaling_n_floor": 8192}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        name, n_layer = self.name, self.hparams.n_layer
        require_setting(metadata, f"{name}.nextn_predict_layers", 0)
        start, end = (metadata.count(f"{name}.loop.{key}", limit=n_layer) for key in ("start", "end"))
        if start >= end or start % self.block_size or end % self.block_size:
            raise ModelFileError(f"{name}.loop is from {start} to {end}, but must be whole blocks of {self.block_size}")
        self._core, self._rank = range(start, end), metadata.count(f"{name}.loop.gate_rank")
        n_passes = metadata.count(f"{name}.loop.count", limit=1 + (MAX_LAYERS - n_layer) // len(self._core))
        self._order: list[int] = [*range(start), *[*self._core] * n_passes, *range(end, n_layer)]
        self._repeats = range(end, start + n_passes * len(self._core))
        self.hparams = replace(self.hparams, n_layer=len(self._order))

    def stored_layer(self, layer: int) -> int:
        return self._order[layer]

    def model_weights(self) -> Weights:
        """The message queries are here because a checkpoint has them outside its layers."""
        n_embd, hf = self.hparams.n_embd, "middle_cycle_cross_pass"
        queries = Values((4, n_embd), hf=f"{hf}_queries", hf_more=(f"{hf}_kv_queries",), hf_suffix="")
        queries = replace(queries, hf_shape=(2 * len(self._core), n_embd))
        return super().model_weights() | {
            f"blk.{layer}.loop_msg_query.weight": replace(queries, from_hf=partial(_message_queries, index=index))
            for index, layer in enumerate(self._core)
        }

    def layer_weights(self, layer: int) -> Weights:
        weights, n_embd = super().layer_weights(layer), self.hparams.n_embd
        shapes = {"down": (self._rank, 2 * n_embd), "gain": (n_embd, self._rank), "forget": (n_embd, self._rank)}
        for part, hf in _HF_CONTROLLERS.items() if layer in self._core else ():
            for name, shape in shapes.items():
                matrix = Matrix(*shape, hf=f"controllers.{hf}.{name}", hf_suffix="_weight", keep_f32=True)
                weights[f"loop_{part}_ctrl_{name}"] = matrix
        return weights

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if g.layer == self._core.start:
            g.kept |= {"prelude": x, "prelude blocks": g.kept["blocks"]}
        elif self.stored_layer(g.layer) == self._core.start:
            states, shared = block_states(g, x), g.kept["prelude blocks"].shape[1] + x.shape[1]
            g.kept |= {"last pass": ops.columns(states, shared, states.shape[1]), "blocks": g.kept["prelude blocks"]}
            x = g.kept["prelude"]
        if g.layer in self._repeats:
            messages = retrieved(g.kept["last pass"], w.values("loop_msg_query.weight"))
            g.kept |= {f"{part} message": one for part, one in zip(_HF_CONTROLLERS, messages, strict=True)}
        return super().block(g, w, x)

    def attention_inputs(self, g: GraphBuilder, w: Layer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if g.layer in self._repeats:
            inputs = [_with_message(g, w, part, inputs[at % len(inputs)]) for at, part in enumerate("qkv")]
        return super().attention_inputs(g, w, inputs)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().feed_forward(g, w, _with_message(g, w, "ffn", x) if g.layer in self._repeats else x)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        loop = section(config, "loop_config")
        return super().keys_from_hf(config) | {
            "loop.start": loop.count("core_start", config.count("loop_layer_index_start", 6)),
            "loop.end": loop.count("core_end", config.count("loop_layer_index_end", 18)),
            "loop.count": loop.count("num_passes", config.count("loop_num_passes", 3)),
            "loop.gate_rank": loop.count("gate_rank", config.count("loop_gate_rank", 64)),
            "loop.varying": loop.flag("is_varloop", True),
        }
