"""Mamba and Falcon-Mamba: each layer is one mixer, with no attention and no feed-forward block."""

from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.mamba import Mamba1Mixer, Mamba2Mixer, mixer_keys, step_rank_from_hf
from pyllama.core.layers.standard import embedding_weights, require_setting
from pyllama.core.weights import Layer, Table, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape


class Mamba(Architecture):
    name = "mamba"
    hf_classes: ClassVar[tuple[str, ...]] = ("MambaForCausalLM", "MambaLMHeadModel", "FalconMambaForCausalLM")
    hf_prefix = "backbone."
    sizes_vary = True
    mixer_kind: ClassVar[type[Mamba1Mixer | Mamba2Mixer]] = Mamba1Mixer

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mixer = self.mixer_kind.read(metadata, self.name)

    def states(self, layer: int) -> dict[str, Shape]:
        return self.mixer.states()

    def model_weights(self) -> Weights:
        hp = self.hparams
        older = Table(hp.n_vocab, hp.n_embd, hf="embedding")
        return embedding_weights(hp) | {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="embeddings", otherwise=older),
            "output_norm": Vector(hp.n_embd, hf="norm_f"),
        }

    def layer_weights(self, layer: int) -> Weights:
        return {"attn_norm": Vector(self.hparams.n_embd, hf="norm"), **self.mixer.weights(self.hparams.n_embd, "mixer")}

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return x + self.mixer(g, w, g.norm(x, w.attn_norm))

    def declared_name(self, hf_name: str) -> str | None:
        return super().declared_name(hf_name.removeprefix("model."))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        return {
            "block_count": config.count("num_hidden_layers"),
            "context_length": 1 << 20,  # it has no limit
            "embedding_length": config.count("hidden_size"),
            "feed_forward_length": 0,
            "attention.head_count": 0,
            "attention.layer_norm_rms_epsilon": config.number("layer_norm_epsilon", 1e-5),
            **cls.mixer_keys_from_hf(config),
        }

    @classmethod
    def mixer_keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        inner = config.count("intermediate_size", config.count("expand", 2) * config.count("hidden_size"))
        rank, is_falcon = step_rank_from_hf(config, "time_step_rank"), config.get("model_type") == "falcon_mamba"
        keys = mixer_keys(Mamba1Mixer(inner, config.count("conv_kernel", 4), config.count("state_size", 16), rank))
        norms = {"ssm.dt_b_c_rms_epsilon": config.number("mixer_rms_eps", 1e-6)} if is_falcon else {}
        return keys | {"ssm.dt_b_c_rms": is_falcon} | norms
