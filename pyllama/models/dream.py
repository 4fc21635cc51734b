"""Dream, Dream-Coder and DiffuCoder: Qwen2 as a diffusion model."""

from pyllama.core.layers.diffusion import DiffusionTransformer


class Dream(DiffusionTransformer):
    name = "dream"
    rope_style = "halves"
    shifts_logits = True
    unused = (".output.bias",)
