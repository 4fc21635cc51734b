"""T5: an encoder, and a decoder whose layers are like the encoder's, but also attend to what that gives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import layer_count
from pyllama.core.weights import Layer, Matrix, TensorSpec, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.t5encoder import T5Encoder


class T5(T5Encoder):
    name = "t5"
    hf_classes = ("T5WithLMHeadModel", *(f"{family}ForConditionalGeneration" for family in ("T5", "MT5", "UMT5")))
    hf_layers, layer_prefix = "decoder.block", "dec.blk"
    hf_claims_a_tie = True
    generates, has_decoder = True, True
    encoder: T5Encoder

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.encoder = T5Encoder(Metadata({key.replace("t5.", "t5encoder.", 1): metadata[key] for key in metadata}))
        if "t5.decoder_block_count" in metadata:
            self.hparams = replace(self.hparams, n_layer=layer_count(metadata, "t5.decoder_block_count"))
        self.decoder_start_token = metadata.integer("t5.decoder_start_token_id", -1)
        if not -1 <= self.decoder_start_token < self.hparams.n_vocab:
            raise ModelFileError(f"t5.decoder_start_token_id is {self.decoder_start_token}, which is no token")
        self._logit_scale = metadata.number("t5.logit_scale", 0.0)

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "dec.output_norm": Vector(hp.n_embd, hf="decoder.final_layer_norm"),
            "output": Matrix(hp.n_vocab, hp.n_embd, hf="lm_head", optional=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        return super().layer_weights(layer) | self.attention_weights("cross_attn", 1, "EncDecAttention")

    def tensor_specs(self) -> Iterator[TensorSpec]:
        yield from self.encoder.tensor_specs()
        yield from super().tensor_specs()

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = self.self_attention(g, w, x)
        q = g.linear(g.norm(x, w.cross_attn_norm), w.cross_attn_q).reshape(x.shape[0], self.hparams.n_head, -1)
        return self.feed_forward(g, w, x + g.linear(g.attend_input(q), w.cross_attn_o))

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, getattr(w, "dec.output_norm"))

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        """The first T5 ties its output, and scales it. llama.cpp's files show that only by having no output."""
        scale = self._logit_scale or (1.0 if w.get("output") else self.hparams.n_embd**-0.5)
        return super().head(g, w, ops.affine(x, scale))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        is_scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
        is_scaled = is_scaled and not config["architectures"][0].startswith("MT5")
        return super().keys_from_hf(config) | {
            "decoder_block_count": config.count("num_decoder_layers", config.count("num_layers")),
            "decoder_start_token_id": config.integer("decoder_start_token_id", config.integer("pad_token_id", 0)),
            "logit_scale": config.count("d_model") ** -0.5 if is_scaled else 1.0,
            "general.sampling.temp": 0.0,  # as in transformers: these models translate and answer, and do not ramble
        }

    def declared_name(self, hf_name: str) -> str | None:
        """Old checkpoints have a bias for cross-attention, which nothing reads."""
        return None if "EncDecAttention.relative_attention_bias" in hf_name else super().declared_name(hf_name)

    def skips(self, tensor: str) -> bool:
        return tensor.endswith(".cross_attn_rel_b.weight") or super().skips(tensor)
