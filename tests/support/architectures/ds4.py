"""Models with several residual streams, and ZAYA1."""

from tests.support.architectures import Case, usual


def _balanced(tensors):
    """So that every class of the router is sometimes chosen."""
    for name in tensors:
        if name.endswith("balancing_biases"):
            tensors[name] *= 0.05
        elif name.endswith("out_proj.weight"):
            tensors[name] *= 3


CASES = {
    "zaya1": Case(
        usual("ZayaForCausalLM", "zaya", head_dim=16, moe_intermediate_size=96, num_experts=3, router_hidden_size=32)
        | {"tie_word_embeddings": True, "num_experts_per_tok": 1, "cca_time0": 2, "cca_time1": 2}
        | {"rope_parameters": {"hybrid": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}}},
        edit=_balanced,
        converter_fails="it takes only a tokenizer like Gemma's",
    ),
}
