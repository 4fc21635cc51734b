"""RND1: Qwen3's mixture of experts as a diffusion model."""

from pyllama.core.layers.diffusion import DiffusionMoe


class Rnd1(DiffusionMoe):
    name = "rnd1"
    rope_style = "halves"
    shifts_logits = True
    normalize = "always"
