"""The seeded models that the stored files belong to. Never change them.

Saved state holds a fingerprint of its model's bytes. So these are written by the gguf package, from whole numbers, and
depend neither on pyllama's converter nor on how a CPU rounds.
"""

import zlib

import gguf
import numpy as np

from tests.support.tiny import CONTROL, byte_letters, byte_tokens

TEXT = "The stored files stay."
TOKENS = byte_tokens(TEXT.encode())

_VOCABULARY = [*CONTROL, *byte_letters(), "AA"]
_KEYS = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-4,
    "rope.freq_base": 500.0,
}
_HYBRID_KEYS = {
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.group_count": 1,
    "ssm.inner_size": 64,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 2,
}
_ENDS = {"token_embd": (len(_VOCABULARY), 64), "output_norm": (64,), "output": (len(_VOCABULARY), 64)}
_EVERY_LAYER = {"attn_norm": (64,), "ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
_ATTENTION = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64)}
_GATED_ATTENTION = _ATTENTION | {"attn_q": (128, 64), "attn_q_norm": (32,), "attn_k_norm": (32,)}
_DELTA_RULE = {"attn_qkv": (128, 64), "attn_gate": (64, 64), "ssm_alpha": (2, 64), "ssm_beta": (2, 64)}
_DELTA_RULE |= {"ssm_conv1d": (128, 4), "ssm_dt": (2,), "ssm_a": (2,), "ssm_norm": (32,), "ssm_out": (64, 64)}
_ENDINGS = {"ssm_a": "", "ssm_dt": ".bias"}

# The architecture, its keys, and its layers. The hybrid's first layer has two recurrent states in place of keys.
KINDS = {
    "plain": ("llama", _KEYS, [_ATTENTION | {"ffn_norm": (64,)}] * 2),
    "hybrid": (
        "qwen35",
        _KEYS | _HYBRID_KEYS,
        [mixer | {"post_attention_norm": (64,)} for mixer in (_DELTA_RULE, _GATED_ATTENTION)],
    ),
}


def _drawn(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).randint(-256, 257, shape, np.int32) / 1024
    if name.endswith("ssm_a"):
        return -np.abs(values)  # so that the state decays slowly
    return values + name.endswith("norm.weight")


def write_model(folder, kind):
    architecture, keys, layers = KINDS[kind]
    writer = gguf.GGUFWriter(path := folder / f"{kind}.gguf", architecture)
    for key, value in keys.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_VOCABULARY)
    writer.add_token_types([gguf.TokenType.CONTROL if t in CONTROL else gguf.TokenType.NORMAL for t in _VOCABULARY])
    writer.add_token_merges(["A A"])
    writer.add_eos_token_id(0)
    for prefix, shapes in [("", _ENDS), *((f"blk.{at}.", _EVERY_LAYER | own) for at, own in enumerate(layers))]:
        for stem, shape in shapes.items():
            name = prefix + stem + _ENDINGS.get(stem, ".weight")
            writer.add_tensor(name, _drawn(name, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
