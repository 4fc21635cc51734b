"""Models with several residual streams, and ZAYA1."""

import numpy as np

from tests.support import tiny
from tests.support.architectures import Case, FileCase, usual

STREAMS = {"hyper_connection.count": 4}
SINKHORN = STREAMS | {"hyper_connection.sinkhorn_iterations": 3, "hyper_connection.epsilon": 1e-3}
EXPERTS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 96, "expert_shared_count": 1}
EXPERTS |= {"expert_weights_norm": True, "expert_weights_scale": 1.5}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
PRIMES = np.array([101, 103, 107, 109, 113, 127, 131, 137], np.uint64)
MAMBA = {
    "ssm.inner_size": 128,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 2,
}


def _decaying(tensors):
    for name in tensors:
        if name.endswith("ssm_a"):
            tensors[name] = -np.exp(tensors[name])


def _hashed(tensors):
    for name, values in tensors.items():
        if name.endswith("tid2eid"):
            tensors[name] = np.random.RandomState(0).rand(len(values), 5).argsort()[:, :2].copy()


def _balanced(tensors):
    """So that every class of the router is sometimes chosen."""
    for name in tensors:
        if name.endswith("balancing_biases"):
            tensors[name] *= 0.05
        elif name.endswith("out_proj.weight"):
            tensors[name] *= 3


CASES = {
    "deepseek4": Case(
        usual("DeepseekV4ForCausalLM", "deepseek_v4", num_hidden_layers=3, num_key_value_heads=1, head_dim=32)
        | {"compress_ratios": [0, 4, 128], "sliding_window": 21, "qk_rope_head_dim": 8, "compress_rope_theta": 2000.0}
        | {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}}
        | {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "index_n_heads": 32, "index_head_dim": 64}
        | {"index_topk": 8, "hc_sinkhorn_iters": 3, "hc_eps": 1e-3, "swiglu_limit": 1.0, "num_hash_layers": 1}
        | {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
        edit=_hashed,
        converter_fails="it takes only experts that are packed as MXFP4",
    ),
    "deepseek41": FileCase(
        "deepseek41",
        SINKHORN
        | EXPERTS
        | YARN
        | {"block_count": 5, "expert_gating_func": 4, "swiglu_clamp_exp": 1.0, "hash_layer_count": 0}
        | {"attention.head_count_kv": 1, "attention.key_length": 32, "attention.value_length": 32}
        | {"attention.sliding_window": 21, "rope.dimension_count": 8, "attention.compress_rope_freq_base": 2000.0}
        | {"attention.q_lora_rank": 32, "attention.output_group_count": 2, "attention.output_lora_rank": 32}
        | {
            "attention.compress_ratios": np.array([0, 2, 2, 1, 1], np.uint32),
            "attention.kv_source_layers": np.array([1, 3], np.uint32),
            "attention.indexer.source_layers": np.array([1, 3, 4], np.uint32),
            "attention.indexer.head_count": 32,
            "attention.indexer.key_length": 64,
            "attention.indexer.top_k": 32,
            "attention.indexer.candidate_source_layer": np.int32(3),
            "attention.indexer.candidate_top_k_blocks": 12,
            "attention.indexer.candidate_block_size": 4,
        }
        | {
            "ple.layers": np.array([0, 2], np.uint32),
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": 2,
            "ple.layer_multipliers": np.arange(1, 7, dtype=np.uint64) * 76632096046245 | 1,
            "ple.head_vocab_sizes": PRIMES,
            "ple.head_offsets": PRIMES.cumsum() - PRIMES,
            "embedding_length_per_layer_input": 32,
            "engram.token_map": np.arange(tiny.N_VOCAB, dtype=np.int32) % 7,
            "engram.pad_token_id": 9,
        },
    ),
    "xing4_0": FileCase(
        "xing4_0",
        SINKHORN
        | EXPERTS
        | YARN
        | {"leading_dense_block_count": 1, "expert_gating_func": 2, "rope.scaling.yarn_log_multiplier": 0.1}
        | {"attention.q_lora_rank": 32, "attention.kv_lora_rank": 32, "rope.dimension_count": 8}
        | {"attention.head_count_kv": 1, "attention.key_length": 40, "attention.value_length": 32}
        | {"attention.key_length_mla": 24, "attention.value_length_mla": 16},
        optional=r"output\.weight|.*exp_probs_b\.bias",
    ),
    "metis16": FileCase(
        "metis16",
        STREAMS
        | MAMBA
        | {"block_count": 4, "attention.head_count_kv": np.array([0, 2, 0, 2], np.int32), "ssm.norm_epsilon": 0.1}
        | {"expert_count": 5, "expert_used_count": 2, "moe_latent_size": 64}
        | {"expert_feed_forward_length": 96, "expert_shared_feed_forward_length": 96, "attention.pass_lora_rank": 32}
        | {"metis.pass_count": 2, "metis.memory_length": 32, "metis.route_length": 32}
        | {"metis.continuation_logit_limit": 1.0},
        optional=r"output\.weight|.*ssm_conv1d\.bias",
        edit=_decaying,
    ),
    "zaya1": Case(
        usual("ZayaForCausalLM", "zaya", head_dim=16, moe_intermediate_size=96, num_experts=3, router_hidden_size=32)
        | {"tie_word_embeddings": True, "num_experts_per_tok": 1, "cca_time0": 2, "cca_time1": 2}
        | {"rope_parameters": {"hybrid": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}}},
        edit=_balanced,
        converter_fails="it takes only a tokenizer like Gemma's",
    ),
}
