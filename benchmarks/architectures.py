"""Time models of about 1B parameters with random weights, in turns with llama.cpp."""

import argparse
import re
import statistics
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import engines, files, pages
from pyllama.convert.quantize.choice import QuantizeOptions
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import Entry, SourceModel
from pyllama.core.weights import TensorSpec
from pyllama.ggml import GgmlType, GgufFile, Tensor, constant
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import index_constant, stored
from pyllama.ggml.types import Bytes
from pyllama.models import find_architecture

_USUAL = {"vocab_size": 49152, "max_position_embeddings": 8192, "hidden_size": 2048, "intermediate_size": 6144}
_QWEN = _USUAL | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
# The widths are near those of published models, with fewer layers and experts. Each has its recipe.
MODELS = {
    "qwen3": ("Q4_K_M", _QWEN | {"num_hidden_layers": 19, "num_key_value_heads": 8}),
    "qwen3:Q2_0": ("Q2_0", _QWEN | {"num_hidden_layers": 19, "num_key_value_heads": 8}),
    "gemma3": (
        "Q4_K_M",
        _USUAL
        | {"num_hidden_layers": 24, "hidden_size": 1536, "intermediate_size": 6912, "sliding_window": 512}
        | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
    ),
    "gemma3n": (  # llama.cpp shares the keys of every layer after the twentieth
        "Q4_K_M",
        _USUAL
        | {"num_hidden_layers": 25, "num_kv_shared_layers": 5, "hidden_size": 1536, "intermediate_size": 4096}
        | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 256, "sliding_window": 512},
    ),
    "qwen3moe": (
        "Q4_K_M",
        _QWEN
        | {
            "num_hidden_layers": 6,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
    ),
    "qwen35": (
        "Q4_K_M",
        _USUAL
        | {"num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
        | {
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "full_attention_interval": 4,
            "partial_rotary_factor": 0.25,
        },
    ),
    "deepseek4": (
        "Q4_K_M",
        _USUAL
        | {"num_hidden_layers": 7, "compress_ratios": [0, 0, 4, 128, 4, 128, 4], "num_hash_layers": 1}
        | {"num_attention_heads": 16, "q_lora_rank": 512, "o_groups": 2, "o_lora_rank": 1024, "index_n_heads": 32}
        | {"n_routed_experts": 32, "num_experts_per_tok": 6, "moe_intermediate_size": 512},
    ),
    "kimi-linear": (
        "Q4_K_M",
        _USUAL
        | {"num_hidden_layers": 5, "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 32}
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 1024, "n_shared_experts": 1}
        | {"first_k_dense_replace": 1, "linear_attn_config": {"full_attn_layers": [4]}},
    ),
    "qwen4exp": (
        "Q4_K_M",
        _USUAL
        | {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
        | {"partial_rotary_factor": 0.25, "output_gate_type": "sigmoid", "ple_layer_ids": [2], "eos_token_id": 2}
        | {"num_experts": 20, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
        | {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4},
    ),
    "gpt-oss": (
        "MXFP4_MOE",
        _USUAL
        | {"num_hidden_layers": 4, "intermediate_size": 2048, "num_local_experts": 16, "num_experts_per_tok": 4}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    ),
}
# Optional tensors that llama.cpp requires.
_ALSO = {"gpt-oss": r"^output\.weight|attn_(q|k|v|output)\.bias", "gemma3n": r"attn_(k|v|k_norm)\.weight"}
_ALSO["kimi-linear"] = r"^output\.weight|exp_probs_b"
# Keys that a checkpoint has as tensors.
_FROM_TENSORS = {
    "qwen4exp": {
        "ple.layer_multipliers": np.array([2**45 + 17, 3**29, 5**19], np.uint64),
        "ple.head_vocab_sizes": np.full(16, 20_011, np.uint64),
        "ple.head_offsets": np.arange(16, dtype=np.uint64) * 20_011,
    }
}


@cache
def _noise() -> Bytes:
    return (np.random.default_rng(0).standard_normal(3_000_017) * 0.02).astype(np.float16).view(np.uint8)


class _Noise(Buffer):
    def __init__(self, name: str, nbytes: int) -> None:
        self._offset, self._nbytes = 2 * zlib.crc32(name.encode()), nbytes

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        span = range(self._nbytes)[start:stop]
        return np.resize(np.roll(_noise(), -(self._offset + span.start)), len(span))


def _tensor(spec: TensorSpec) -> Tensor:
    if spec.limit:  # different experts in each row
        rows = np.random.default_rng(0).random((spec.shape[0], spec.limit)).argsort()[:, : spec.shape[1]]
        return replace(index_constant(rows, spec.limit), name=spec.name)
    noise = stored(_Noise(spec.name, 2 * int(np.prod(spec.shape))), spec.shape, GgmlType.F16, spec.name)
    if spec.role != "vector" and not spec.keep_f32:
        return noise
    center = 1 if "norm" in spec.name else -1 if spec.name.endswith("ssm_a") else 0  # a state must decay
    return constant(noise.numpy().astype(np.float32) + center, name=spec.name)


def _is_wanted(spec: TensorSpec, name: str) -> bool:
    return spec.required or (name in _ALSO and bool(re.search(_ALSO[name], spec.name)))


def random_model(name: str, recipe: str, config: dict[str, Any]) -> Path:
    """With SmolLM2's vocabulary. What follows a colon tells apart the models of one architecture."""
    path, name = files.FOLDER / f"random-{name.replace(':', '-')}.gguf", name.partition(":")[0]
    kind = find_architecture(name)
    if not path.exists():
        vocabulary = GgufFile(files.model("135M", "Q8_0"))
        keys = {key: value for key, value in vocabulary.typed_keys.items() if key.startswith("tokenizer.")}
        own = kind.keys_from_hf(Metadata({**kind.hf_defaults, **config}))
        keys |= {
            f"{name}.{key}": value
            for key, value in (own | _FROM_TENSORS.get(name, {})).items()
            if "tokenizer." not in key
        }
        keys["general.architecture"] = name
        entries = [
            Entry(_tensor(spec), spec.name) for spec in kind(Metadata(keys)).tensor_specs() if _is_wanted(spec, name)
        ]
        Quantization(SourceModel(keys, entries, [vocabulary.path]), QuantizeOptions(RECIPES[recipe])).write(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="ARCHITECTURE")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args, rows, tests = parser.parse_args(), [], ("pp512", "tg64")
    for name in args.names:
        path = random_model(name, *MODELS[name])
        row = [
            name.partition(":")[0],
            MODELS[name][0],
            f"{sum(t.size for t in GgufFile(path).tensors.values()) / 1e9:.2f}B",
        ]
        with engines.libraries(path, args.threads, tests) as timers:
            for test in tests:
                speeds = engines.take_turns(timers, test, args.rounds)
                ratio = engines.median_ratio(speeds["pyllama"], engines.faster_llama_cpp(speeds))
                row += [f"{statistics.median(speeds['pyllama']):.1f}", f"{ratio:.2f}"]
        print(row, flush=True)
        rows.append(row)
    table = pages.table(["Architecture", "Type", "Parameters", "pp512", "Ratio", "tg64", "Ratio"], rows, text_columns=2)
    pages.replace_section("performance.md", "architectures", f"{pages.setting(args)}\n\n{table}")


if __name__ == "__main__":
    main()
