"""What the checks of multi-token prediction share."""

import re

import numpy as np

import include_api as api
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation
from pyllama.ggml import GgufFile, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models import find_architecture
from pyllama.runtime.model import open_mtp_layer
from tests.support import architectures, engine, probes
from tests.support.architectures import EXACT, TOKENS

NAMES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2-glm", "hy_v3", "mellum", "cohere2moe", "deepseek32")
# Conversion leaves out the MTP layers of these. For each key by layer, the value that llama.cpp's converter gives one.
ADDED = {
    "step35": {"attention.head_count": 4, "attention.sliding_window_pattern": True},
    "mimo2": {"attention.head_count_kv": 2, "attention.sliding_window_pattern": True},
    "bailingmoe3": {"attention.head_count_kv": 1},
    "nemotron_h_moe": {"attention.head_count_kv": 2, "feed_forward_length": 32},
}
READ, N_DRAFTED = 50, 3  # of TOKENS: those that the model reads, and those that the MTP layer then goes on with
RECORDING = probes.RECORDED / "mtp.npz"


def with_mtp_layer(folder, name):
    """The case's file, with a drawn MTP layer if it has none."""
    path = architectures.gguf(folder, name)
    if name not in ADDED:
        return path
    metadata = GgufFile(path).metadata
    n_layer = metadata[f"{name}.block_count"]
    keys = {f"{name}.block_count": n_layer + 1, f"{name}.nextn_predict_layers": 1}
    for key, values in metadata.items():
        if isinstance(values, np.ndarray) and len(values) == n_layer:
            is_sparse = name not in ("step35", "mimo2")
            last = (ADDED[name] | {"expert_layers": is_sparse}).get(key.removeprefix(f"{name}."), values[-1])
            keys[key] = np.append(values, values.dtype.type(last))
    extras = "attn_(._norm|gate|sinks).weight|exp_probs_b.bias|"
    extras += "layer_output_norm.weight" if name in ("mimo2", "bailingmoe3") else "nextn.shared_head_.*.weight"
    extras += "|attn_qkv.weight" * (name == "mimo2")
    specs = find_architecture(name)(Metadata({**metadata, **keys})).mtp_tensor_specs()
    kept = {spec.name: spec for spec in specs if spec.required or re.fullmatch(rf"blk.\d+.({extras})", spec.name)}
    if name == "nemotron_h_moe":
        del kept[f"blk.{n_layer}.nextn.shared_head_head.weight"]
    tensors = {
        tensor: constant(architectures.drawn(tensor, spec.shape).astype(np.float32))
        for tensor, spec in kept.items()
        if spec.replaced_by not in kept
    }
    return engine.rewrite(path, folder / f"{name}-mtp.gguf", keys, tensors)


def mtp_engine(model, n_max=4, **sizes):
    layer = open_mtp_layer(core_model(model), api.llama_model_default_params())
    return Engine(core_context(engine.context(model, **sizes)), Speculation(n_max, mtp_layer=layer))


def read(loop, tokens, slot=0):
    return loop.run([(tokens, GenerationParams(max_tokens=1, slot=slot))])[0]


def draft_logits(loop, slot=0):
    """After the slot has read TOKENS[:READ]."""
    drafter = loop._speculator._mtp_drafter
    assert drafter.catch_up({slot: TOKENS[: READ + 1]}, N_DRAFTED)
    return np.stack([drafter.logits({slot: TOKENS[: READ + 1 + depth]})[slot] for depth in range(N_DRAFTED)])


def fresh_draft_logits(path):
    loop = mtp_engine(engine.load(path), **EXACT)
    read(loop, TOKENS[:READ])
    return draft_logits(loop)
