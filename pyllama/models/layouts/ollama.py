"""The layouts of Ollama's library, which llama.cpp does not read.

Such a file differs in names, leaves out keys that Ollama's code assumes, and may hold a vision model too. A file in
the usual layout is left as it is.
"""

import base64
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pyllama.core.loading.layout import TOKEN_TYPES, TOKENS, Layout

_PRE = "tokenizer.ggml.pre"
_BYTE_TOKENS, _BYTE_TYPE = {f"<0x{byte:02X}>" for byte in range(256)}, 6
_GEMMA3_MARKS = ("vision.block_count", "mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
_OTHER_PARTS = ("v.", "mm.", "a.", "s.", "mtp.", "model.vision_tower.")  # vision, audio, and unconverted MTP layers
_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.swa.freq_base": "rope.freq_base_swa",
    "rope.swa.dimension_count": "rope.dimension_count_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def _bert(file: Layout) -> None:
    if isinstance(letters := file.get(key := "tokenizer.ggml.precompiled_charsmap"), list):
        with suppress(ValueError):  # the tokenizer then names the key
            file.set({key: np.frombuffer(base64.b64decode("".join(letters), validate=True), np.uint8)})


def _deepseek_ocr(file: Layout) -> None:
    file.become("deepseek2-ocr")
    file.assume({"attention.layer_norm_rms_epsilon": 1e-6})
    routed, shared = (file.tensors.get(f"blk.1.ffn_down_{kind}.weight") for kind in ("exps", "shexp"))
    if routed and shared:
        width = routed.shape[-1]
        file.assume({"expert_feed_forward_length": width, "expert_shared_count": shared.shape[-1] // width})


def _gemma3(file: Layout) -> None:
    if "dense.0.weight" in file.tensors:
        file.become("gemma-embedding")
        file.set({"attention.causal": False, "attention.sliding_window_pattern": 6})
        for old, new in {"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"}.items():
            file.rename(f"^{old}(?=.weight)", new)
    elif any(file.get(key) is not None for key in (*_GEMMA3_MARKS, "tokenizer.ggml.add_padding_token")):
        file.assume({"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6})
        file.assume({"tokenizer.chat_template": "gemma"})
        if isinstance(length := file.in_file("context_length"), int) and length >= 131072:  # all but the 1B
            file.assume({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
        file.keep_tokens("token_embd.weight")
    if (base := file.get("rope.local.freq_base")) not in (None, 10000):
        file.assume({"rope.freq_base_swa": base})


def _gemma3n(file: Layout) -> None:
    if width := file.get("head_dim"):
        file.assume({"attention.key_length": width, "attention.value_length": width})
    tables = (file.tensors.get(f"{prefix}token_embd.weight") for prefix in ("", "per_layer_"))
    if width or len({table.shape[0] for table in tables if table}) > 1:
        file.assume({"tokenizer.chat_template": "gemma"})
        file.set({"tokenizer.ggml.model": "llama"})
        file.keep_tokens("per_layer_token_embd.weight")
        _mark_byte_tokens(file)


def _mark_byte_tokens(file: Layout) -> None:
    """Filed as normal ones, they would be written out as "<0xF0>"."""
    tokens, types = file.get(TOKENS), file.get(TOKEN_TYPES)
    if isinstance(tokens, list) and isinstance(types, np.ndarray) and len(tokens) == len(types):
        is_byte = np.fromiter(map(_BYTE_TOKENS.__contains__, tokens), bool)
        file.set({TOKEN_TYPES: np.where(is_byte, _BYTE_TYPE, types).astype(np.int32)})


def _gemma4(file: Layout) -> None:
    if (file.in_file("tokenizer.ggml.model"), file.in_file(_PRE)) == ("llama", "gemma4"):
        file.set({"tokenizer.ggml.model": "gemma4"})
    file.rename(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _glm4_moe_lite(file: Layout) -> None:
    """Its keys for the width of a head, and for that of the latent cache, have changed places."""
    file.become("deepseek2")
    keys = ("attention.key_length", "attention.value_length", "attention.kv_lora_rank", "rope.dimension_count")
    key, value, latent, rotated = (file.metadata.count(file.key(name)) for name in keys)
    file.set({"attention.key_length": latent + rotated, "attention.value_length": latent, _PRE: "glm4"})
    file.set({"attention.key_length_mla": key, "attention.value_length_mla": value, "attention.head_count_kv": 1})


def _glm_ocr(file: Layout) -> None:
    file.become("glm4")
    file.set({_PRE: "chatglm-bpe"})
    for old, new in {"attn_out": "attn_output", "post_attn": "post_attention", "post_ffn": "post_ffw"}.items():
        file.rename(rf"\.{old}(?=\.|_norm)", f".{new}")


def _gpt_oss(file: Layout) -> None:
    file.become("gpt-oss")
    file.set({_PRE: "gpt-4o"})
    file.assume({"rope.scaling.type": "yarn", "tokenizer.chat_template": "gpt-oss"})
    if experts := file.tensors.get("blk.0.ffn_down_exps.weight"):
        file.assume(dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), experts.shape[-1]))
    file.rename(r"attn_out\.", "attn_output.")
    file.rename("attn_sinks$", "attn_sinks.weight")
    file.rename("ffn_norm", "post_attention_norm")


def _lfm2(file: Layout) -> None:
    if "output_norm.weight" in file.tensors and (gate := file.tensors.get("blk.0.ffn_gate.weight")):
        file.rename("^output_norm", "token_embd_norm")
        file.set({_PRE: "lfm2", "feed_forward_length": gate.shape[0]})


def _llama(file: Layout) -> None:
    tokens = file.get(TOKENS)
    if isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"] and file.get(_PRE) == "default":
        file.set({_PRE: "llama-bpe"})


def _mistral3(file: Layout) -> None:
    if file.get("vision.block_count") and file.get(_PRE) in (None, "default"):
        file.set({_PRE: "tekken"})


def _mllama(file: Layout) -> None:
    """Its last embeddings are of tokens that have no logit, such as <|image|>."""
    table, head = (file.tensors.get(f"{name}.weight") for name in ("token_embd", "output"))
    if table and head and table.shape[0] > head.shape[0]:
        file.tensors[table.name] = replace(table, shape=(head.shape[0], *table.shape[1:]))
        file.keep_tokens(head.name)
        if file.get(_PRE) in (None, "default"):
            file.set({_PRE: "llama-bpe"})
        file.assume({"tokenizer.chat_template": "llama3"})


def _nemotron_h(file: Layout) -> None:
    if file.name == "nemotron_h_omni":
        file.become("nemotron_h_moe" if file.get("expert_count") else "nemotron_h")
    file.rename("ffn_latent_in", "ffn_latent_down")
    file.rename("ffn_latent_out", "ffn_latent_up")
    if latent := next((each for name, each in file.tensors.items() if name.endswith("latent_down.weight")), None):
        file.assume({"moe_latent_size": latent.shape[0]})


def _qwen35(file: Layout) -> None:
    """Key heads are given for each layer, with none for those of the delta rule."""
    file.rename("ssm_dt$", "ssm_dt.bias")
    if isinstance(heads := file.in_file("attention.head_count_kv"), np.ndarray) and heads.any():
        file.set({"attention.head_count_kv": heads.max()})
        if not heads.all():
            file.assume({"attention.recurrent_layers": heads == 0})
    if file.get("feed_forward_length") == 0 and (shared := file.get("expert_shared_feed_forward_length")):
        file.set({"feed_forward_length": shared})


def _qwen3vl(file: Layout) -> None:
    if isinstance(layers := file.get("vision.deepstack_visual_indexes"), np.ndarray):
        file.assume({"rope.dimension_sections": np.array([24, 20, 20, 0], np.int32), "n_deepstack_layers": len(layers)})


_MENDS: dict[str, Callable[[Layout], None]] = {
    "bert": _bert,
    "deepseekocr": _deepseek_ocr,
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "glmocr": _glm_ocr,
    "gptoss": _gpt_oss,
    "laguna": lambda file: file.rename(r"attn_g\.", "attn_gate."),
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "mllama": _mllama,
    **dict.fromkeys(("nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
    "olmo3": lambda file: file.become("olmo2"),
    "qwen25vl": lambda file: file.become("qwen2vl"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen35),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen3vl),
}


def mend_ollama_layout(file: Layout) -> None:
    file.assume({new: file.get(old) for old, new in _KEY_NAMES.items() if file.get(old) is not None})
    if mend := _MENDS.get(file.name):
        mend(file)
    file.tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_OTHER_PARTS)}
