"""LLaDA-MoE: a diffusion model with experts, and a norm on each query and key head."""

from pyllama.core.layers.diffusion import DiffusionMoe


class LladaMoe(DiffusionMoe):
    name = "llada-moe"
    rope_style = "halves"
    block_length = 32
