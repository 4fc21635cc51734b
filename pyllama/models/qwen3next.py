"""Qwen3-Next, the forerunner of Qwen3.5's mixture of experts. The delta rule's heads and inputs lie differently."""

from pyllama.models.qwen35moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    name = "qwen3next"
    hf_classes = ("Qwen3NextForCausalLM",)
    groups_heads = True
    rope_sections = ()
