"""Models with the names and shapes of real ones, and no data: enough to ask which types a recipe would choose."""

import os

import numpy as np

from pyllama.convert.quantize.imatrix_file import Importance, ImportanceMatrix, write_importance
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.ggml import GgmlType
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf

# Layers, width, query heads, key heads, experts, and whether the output is tied.
SKELETONS = {
    "plain": (17, 256, 4, 4, 0, False),
    "grouped": (9, 256, 8, 2, 0, False),
    "narrow-tied": (16, 384, 6, 2, 0, True),
    "tied": (3, 256, 4, 2, 0, True),
    "70b": (80, 256, 8, 1, 0, False),
    "four-experts": (9, 256, 4, 4, 4, False),
    "eight-experts": (17, 256, 8, 2, 8, False),
    "falcon-180b": (80, 256, 8, 2, 0, True),
}
FLAGS = [
    "--pure Q4_K_M",
    "--leave-output-tensor Q3_K_S",
    "--output-tensor-type q5_1 Q4_0",
    "--token-embedding-type q4_1 Q6_K",
    "--output-tensor-type q8_0 --token-embedding-type q5_k Q2_K",
    r"--tensor-type blk\.[02]\.ffn_down=q8_0 --tensor-type attn_[qk]=iq4_xs Q4_K_M",
    "--prune-layers 1,2 Q4_K_M",
    "COPY",
]


def _shapes(layers, width, heads, key_heads, experts, tied):
    yield from {"token_embd": (4, width), "output_norm": (width,)}.items()
    yield from {} if tied else {"output": (4, width)}.items()
    block = {"attn_norm": (width,), "ffn_norm": (width,)} | {f"attn_{x}": (2, width) for x in ("q", "k", "v", "output")}
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    block |= {
        f"ffn_{x}{suffix}": (*stack, 2, columns) for x, columns in (("up", width), ("gate", width), ("down", 512))
    }
    block |= {"ffn_gate_inp": (experts, width)} if experts else {}
    yield from ((f"blk.{layer}.{name}", shape) for layer in range(layers) for name, shape in block.items())


def write(folder, name):
    """The model, and an importance matrix for it."""
    layers, width, heads, key_heads, experts, _ = SKELETONS[name]
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": 512, "context_length": 64}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": key_heads, "vocab_size": 4}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "expert_count": experts, "expert_used_count": min(experts, 2)}
    sizes |= {"attention.layer_norm_epsilon": 1e-5}
    tensors, entries = [], {}
    for part, shape in _shapes(*SKELETONS[name]):
        type, stacked = GgmlType.F16 if len(shape) > 1 else GgmlType.F32, shape[0] if len(shape) == 3 else 1
        zeros = np.zeros(type.nbytes(int(np.prod(shape))), np.uint8)
        tensors.append(PlannedTensor(f"{part}.weight", shape, type, lambda zeros=zeros: [zeros]))
        if part.startswith("blk") and len(shape) > 1:
            entries[f"{part}.weight"] = Importance(
                np.ones((stacked, shape[-1]), np.float32), np.ones(stacked, np.int64)
            )
    paths = folder / f"{name}.gguf", folder / f"{name}-importance.gguf"
    arch = "falcon" if name.startswith("falcon") else "llama"
    write_gguf(paths[0], {"general.architecture": arch} | {f"{arch}.{k}": v for k, v in sizes.items()}, tensors)
    write_importance(paths[1], ImportanceMatrix(entries, ["none"], 1, 1))
    return paths


def dry_runs(folder, name):
    """The arguments of each run that is recorded, by its label. On narrow rows, llama.cpp fails with those flags."""
    (model, importance), recipes = write(folder, name), [one for one in RECIPES if one != "Q2_0"]  # build 9222 lacks it
    lines = {flags: flags.split() for flags in recipes + ([] if name.startswith("narrow") else FLAGS)}
    lines |= {f"{recipe} with importance": ["--imatrix", os.fspath(importance), recipe] for recipe in recipes}
    return {label: ["--dry-run", *words[:-1], os.fspath(model), words[-1]] for label, words in lines.items()}
