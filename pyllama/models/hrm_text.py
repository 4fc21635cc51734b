"""HRM-Text and DFM Mimir: a low and a high stack of layers that take turns, with a KV cache for each pass.

Each of `h_cycles` runs the low stack `l_cycles` times and then the high one. A stack reads the sum of both states.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import matrix_part
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_BY_PASS = tuple(f"attn_{name}.scale" for name in ("q", "k", "v", "qkv", "output"))


class HrmText(Transformer):
    name = "hrm_text"
    hf_classes = ("HrmTextForCausalLM",)
    hf_defaults: ClassVar = {"head_dim": 128}
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.embedding_scale = metadata.number("hrm_text.embedding_scale", 0.0) or 1.0
        self._scales_by_pass = metadata.flag("hrm_text.hrm.scales_by_pass", False)
        self._depth, h_cycles, self._l_cycles = (
            metadata.count(f"hrm_text.hrm.{key}") for key in ("layers_per_stack", "h_cycles", "l_cycles")
        )
        if (passes := self._depth * h_cycles * (self._l_cycles + 1)) != self.hparams.n_layer:
            raise ModelFileError(f"hrm_text.block_count is {self.hparams.n_layer}, but its cycles run {passes} layers")

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """A file that llama.cpp has saved may have the scales of attention's matrices for each pass."""
        last = metadata.count("hrm_text.block_count") - 1
        return {"hrm.scales_by_pass": f"blk.{last}.attn_output.scale" in tensors}

    def _is_high(self, layer: int) -> bool:
        return layer // self._depth % (self._l_cycles + 1) == self._l_cycles

    def stored_layer(self, layer: int) -> int:
        """A file has the low stack, and then the high one."""
        return layer % self._depth + self._depth * self._is_high(layer)

    def model_weights(self) -> Weights:
        weights = super().model_weights() | {
            "hrm.z_l_init": Values((self.hparams.n_embd,), hf="z_L_init", hf_suffix="")
        }
        del weights["output_norm"]
        return weights | {name: Values((1,), optional=True) for name in self._pass_scales()}

    def layer_weights(self, layer: int) -> Weights:
        """Published checkpoints join the matrices that read the same input."""
        hp = self.hparams
        weights = (
            self.attention_weights(layer) | self.gate_weights(layer, "self_attn.gate_proj") | self.ffn_weights(layer)
        )
        for hf, names, rows in (
            ("self_attn.gqkv_proj", ("attn_gate", "attn_q", "attn_k", "attn_v"), hp.n_head * hp.head_dim),
            ("mlp.gate_up_proj", ("ffn_gate", "ffn_up"), hp.n_ff),
        ):
            for at, name in enumerate(names):
                weights[name] = replace(weights[name], otherwise=matrix_part(hf, (rows, hp.n_embd), at, len(names)))
        return weights

    def _pass_scales(self) -> list[str]:
        later = range(2 * self._depth, self.hparams.n_layer) if self._scales_by_pass else ()
        return [f"blk.{layer}.{name}" for layer in later for name in _BY_PASS]

    def skips(self, tensor: str) -> bool:
        """Such a file also has scales for the passes of other matrices, which llama.cpp never reads."""
        found = re.fullmatch(r"blk\.([0-9]{1,9})\.(\w+\.(?:input_)?scale)", tensor)
        if found and self._scales_by_pass and int(found[1]) >= 2 * self._depth:
            return found[2] not in _BY_PASS
        return super().skips(tensor)

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        high, low, states = self.embed(g, g.weights), g.weights.values("hrm.z_l_init"), []
        x = high + low
        for w in g.layers():
            states.append(x)
            by_pass = {name: g.weights.tensor(f"blk.{g.layer}.{name}") for name in _BY_PASS}
            x = g.steer(self.block(g, w.with_tensors(by_pass) if self._scales_by_pass else w, x))
            if (g.layer + 1) % self._depth == 0:
                high, low = (g.norm(x, None), low) if self._is_high(g.layer) else (high, g.norm(x, None))
                x = high + low
        return [*states, high]

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        if not (found := re.fullmatch(r"([LH])_module\.layers\.([0-9]{1,9})\.(?:(attn)\.)?(.+)", name or "")):
            return name
        stack, layer, attention, rest = found.groups()
        return f"layers.{int(layer) + self._depth * (stack == 'H')}.{'self_attn.' if attention else ''}{rest}"

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        depth = config.count("num_layers_per_stack", keys["block_count"])
        h_cycles, l_cycles = config.count("H_cycles", 2), config.count("L_cycles", 3)
        return keys | {
            "block_count": depth * h_cycles * (l_cycles + 1),
            "attention.head_count_kv": keys["attention.head_count"],
            "embedding_scale": config.number("embedding_scale", 1 / (config.number("initializer_range", 0.0) or 0.02)),
            "hrm.layers_per_stack": depth,
            "hrm.h_cycles": h_cycles,
            "hrm.l_cycles": l_cycles,
            "hrm.prefix_lm": config.flag("prefix_lm", True),
        }
