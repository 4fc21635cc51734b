"""InternLM 2 and 2.5: the Llama block."""

from pyllama.core.layers.transformer import Transformer


class InternLm2(Transformer):
    name = "internlm2"
    rope_style = "interleaved"
