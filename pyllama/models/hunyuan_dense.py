"""Hunyuan 0.5B to 7B and Hunyuan-MT: QK norms that follow RoPE, whose base is raised by NTK-aware scaling."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import hf_rope_parameters, ntk_base
from pyllama.core.weights import Weights
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata


class HunyuanDense(Transformer):
    name = "hunyuan-dense"
    hf_classes: ClassVar[tuple[str, ...]] = ("HunYuanDenseV1ForCausalLM",)
    hf_defaults: ClassVar[dict[str, Any]] = {"rms_norm_eps": 1e-5}
    hf_q_norm, hf_k_norm = "self_attn.query_layernorm", "self_attn.key_layernorm"
    rope_style = "halves"
    qk_norm_after_rope = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        if 0 < (alpha := metadata.number(key := f"{self.name}.rope.scaling.alpha", 0.0)) < 1:
            raise ModelFileError(f"{key} is {alpha:g}, but must be 0, or at least 1")
        self.rope = replace(self.rope, base=ntk_base(self.rope.base, alpha, self.hparams.head_dim))

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "use_cla", False)
        config = (
            Metadata({"head_dim": config["attention_head_dim"], **config}) if "attention_head_dim" in config else config
        )
        kind, given = hf_rope_parameters(config)
        if kind not in ("dynamic", "xdrope"):
            return super().keys_from_hf(config)
        keys = super().keys_from_hf(Metadata({**config, "rope_parameters": {**given, "rope_type": "default"}}))
        keys |= cls.ntk_keys(keys, given.number("alpha", 0.0))
        return keys | {
            "rope.scaling.type": "none",
            "rope.scaling.factor": 1.0,
            "rope.scaling.original_context_length": keys["context_length"],
        }

    @classmethod
    def ntk_keys(cls, keys: dict[str, Any], alpha: float) -> dict[str, Any]:
        """How a file records the scaling."""
        return {"rope.freq_base": ntk_base(keys["rope.freq_base"], alpha, keys["attention.key_length"])}
