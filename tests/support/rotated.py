"""Small models whose weights are stored rotated, as `prism.hadamard.*` keys describe."""

import json
import re
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine, probes, tiny, variants

RECORDING = probes.RECORDED / "rotated.npz"
TOKENS = tiny.TOKENS[:20]
_MATRIX = re.compile(
    r"output\.weight|blk\.\d\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_out)\.weight"
)
_HF_MATRIX = re.compile(r"(embed_tokens|lm_head|_proj|in_proj_(qkv|z))\.weight$")
_WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 64, "num_attention_heads": 16}


class Rotated(NamedTuple):
    case: str  # of tests.support.architectures or, with `sizes`, of tiny
    block: int = 32
    signs: bool = True
    embeddings: bool = True
    grouped: bool = False
    only: str = ""  # a part of the names of the matrices to rotate
    sizes: dict | None = None


CASES = {
    "llama": Rotated("llama"),
    "llama-some": Rotated("llama", block=4, signs=False, embeddings=False, only="attn_k"),
    "llama-tied": Rotated("llama", sizes={"tie_word_embeddings": True}),
    "llama-wide": Rotated("llama", block=1024, sizes=_WIDE | {"num_hidden_layers": 1}),
    "qwen3moe": Rotated("qwen3moe"),
    "qwen35": Rotated("qwen35", grouped=True),
    "qwen35moe": Rotated("qwen35moe"),
    "qwen3next": Rotated("qwen3next"),
}


def hadamard(size):
    """An entry is negative if its row and its column have an odd number of bits in common."""
    common = np.array([[(row & column).bit_count() for column in range(size)] for row in range(size)])
    return (-1.0) ** common / np.sqrt(size)


def write_plain(folder, name):
    case = CASES[name]
    if case.sizes:
        return engine.tiny_gguf(folder, case.case, sizes=case.sizes)
    return variants.write(folder, variants.Variant(case.case))


def write(folder, name, mtp=False):
    """The file of `write_plain`, rotated so that it computes the same. The fourth layer is the one for `mtp`."""
    case, file = CASES[name], GgufFile(path := write_plain(folder, name))
    matrices = [tensor for tensor in file.tensors if _MATRIX.fullmatch(tensor) and case.only in tensor]
    matrices = [tensor for tensor in matrices if mtp or not tensor.startswith("blk.3.")]
    tables, turn = ["token_embd.weight"] * case.embeddings, hadamard(case.block)
    widths = sorted({file.tensors[tensor].shape[-1] for tensor in matrices + tables}, reverse=True)
    signs = {width: np.random.RandomState(width).choice([-1, 1] if case.signs else [1], width) for width in widths}
    changed = {}
    for tensor in matrices + tables:
        values = file.tensors[tensor].numpy()
        if case.grouped and "ssm_out" in tensor:  # three value heads for each of two key heads
            values = values.reshape(len(values), 3, 2, -1).swapaxes(1, 2).reshape(values.shape)
        blocks = (values * signs[values.shape[-1]]).reshape(-1, case.block)
        changed[tensor] = constant((blocks @ turn).reshape(values.shape))
    is_tied = case.embeddings and "output.weight" not in file.tensors
    keys = {
        "version": 1 + is_tied,
        "tied_output": bool(is_tied) or None,
        "block_size": case.block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if case.signs else "identity",
        "weight_names": matrices,
        "inverse_weight_names": tables or None,
        "gdn_v_grouped": case.grouped or None,
    }
    if case.signs:
        keys |= {"sign_widths": np.int32(widths), "sign_values": np.int32(np.concatenate(list(signs.values())))}
    prefixed = {f"prism.hadamard.{key}": value for key, value in keys.items()}
    return engine.rewrite(path, folder / "rotated.gguf", prefixed, changed)


def write_checkpoints(folder, case):
    """A checkpoint with rotated weights and its hadamard_packing.json, and the plain one that computes the same."""
    own, plain = (architectures.write_checkpoint(folder / end, case, architectures.recorded(case)[0]) for end in "ab")
    tensors, signs, records = load_file(own / "model.safetensors"), {}, []
    for name, values in tensors.items():
        if _HF_MATRIX.search(name) and values.shape[-1] % 32 == 0 and not name.startswith("mtp."):
            row = signs.setdefault(
                width := values.shape[-1], np.random.RandomState(width).choice([-1, 1], width).tolist()
            )
            tensors[name] = ((values * row).reshape(-1, 32) @ hadamard(32)).reshape(values.shape).astype(np.float32)
            records.append({"name": name, "axis": -1} | ({"role": "inverse-after-lookup"} if "embed" in name else {}))
    save_file(tensors, own / "model.safetensors", {"format": "pt"})
    transform = {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": 32, "sign_mode": "explicit"}
    manifest = {"schema_version": 2, "kind": "hadamard-weight-fold", "status": "requires-matching-runtime"}
    manifest |= {"transform": transform, "signs": signs, "tensors": records}
    if "lm_head.weight" not in tensors:
        manifest |= {"schema_version": 3, "tied_output": True}
    (own / "hadamard_packing.json").write_text(json.dumps(manifest))
    return own, plain


def recorded(name):
    with np.load(RECORDING) as arrays:
        return arrays[name]
