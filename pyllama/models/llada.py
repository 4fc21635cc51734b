"""LLaDA and LLaDA 1.5: Llama as a diffusion model."""

from pyllama.core.layers.diffusion import DiffusionTransformer


class Llada(DiffusionTransformer):
    name = "llada"
    rope_style = "interleaved"
    block_length = 32
    unused = (".rope_freqs.weight", ".attn_output.bias", ".ffn_gate.bias", ".ffn_up.bias", ".ffn_down.bias")
