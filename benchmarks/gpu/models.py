"""Models of published shapes with random weights, written directly as quantized blocks."""

import hashlib
import math
import zlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyllama.convert.quantize.choice import QuantizeOptions, choose_types
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import Entry, SourceModel
from pyllama.ggml import GgmlType, Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from pyllama.ggml.quants import FORMATS, dequantize
from pyllama.ggml.tensor import Stored
from pyllama.ggml.types import Bytes
from pyllama.models import find_architecture

# Weights repeat after a prime number of blocks or floats, which is more than any matrix has rows, so no two are equal.
_BLOCKS, _FLOATS = 262_147, 4_194_319
_SAMPLE = 4096  # blocks from which the spread of their weights is found
# The layers together add about as much to the residual stream as an embedding has. Any more, and what attention
# averages over the tokens takes over, so that all of them go to the same experts.
_BRANCH_VARIANCE = 1.0


class RandomModel(NamedTuple):
    """`config` has the fields of a checkpoint's config.json."""

    name: str
    architecture: str
    recipe: str
    config: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.name} {self.recipe}"

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    def tiny(self) -> "RandomModel":
        """The same kinds of layer and of weight, at a size that an emulation can run."""
        sizes = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
        sharing = min(self.config["num_attention_heads"] // self.config["num_key_value_heads"], 4)
        sizes |= {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 4 // sharing}
        if self.has_experts:
            sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        return self._replace(config=self.config | sizes)

    def path(self, folder: Path) -> Path:
        """Named after its sizes too, so that a tiny one is never taken for the real one."""
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return folder / f"random-{self.name}-{self.recipe}-{digest[:8]}.gguf"

    def cache_bytes(self, cells: int) -> int:
        """In F16."""
        return 4 * cells * math.prod(self.config[n] for n in ("num_hidden_layers", "num_key_value_heads", "head_dim"))

    def keys(self) -> dict[str, Any]:
        kind = find_architecture(self.architecture)
        own = kind.keys_from_hf(Metadata(self.config | {"architectures": [kind.hf_classes[0]]}))
        general = {"architecture": self.architecture, "name": f"random {self.name}", "quantization_version": 2}
        general["file_type"] = RECIPES[self.recipe].number
        groups = {"general": general, self.architecture: own, "tokenizer.ggml": _vocabulary(self.config["vocab_size"])}
        return {f"{group}.{key}": value for group, keys in groups.items() for key, value in keys.items()}

    def tensors(self) -> list[PlannedTensor]:
        """With the types that llama-quantize would give them."""
        keys, is_tied = self.keys(), self.config.get("tie_word_embeddings", False)
        entries = [
            Entry(Tensor(spec.shape, GgmlType.F32, Stored(), name=spec.name), spec.name)
            for spec in find_architecture(self.architecture)(Metadata(keys)).tensor_specs()
            if spec.required or (spec.name == "output.weight" and not is_tied)
        ]
        layers, planned = self.config["num_hidden_layers"], []
        for choice in choose_types(SourceModel(keys, entries, []), layers, QuantizeOptions(RECIPES[self.recipe])):
            name, shape = choice.entry.name, choice.entry.tensor.shape
            if len(shape) == 1:  # a norm. Tied embeddings are too large for logits, unless the last one shrinks them.
                value = shape[0] ** -0.5 if is_tied and name == "output_norm.weight" else 1.0
                pieces = partial(iter, [np.full(shape, value, np.float32).view(np.uint8)])
            else:
                pieces = partial(random_weights, name, choice.type, math.prod(shape), _spread(name, shape[-1], layers))
            planned.append(PlannedTensor(name, shape, choice.type, pieces))
        return planned

    def write(self, path: Path) -> None:
        write_gguf(path, self.keys(), self.tensors())


def _spread(name: str, columns: int, layers: int) -> float:
    """The standard deviation of a matrix's weights, which keeps activations near 1."""
    if name == "token_embd.weight":
        return 1.0
    adds_to_residual = "attn_output" in name or "ffn_down" in name
    return math.sqrt((_BRANCH_VARIANCE / layers if adds_to_residual else 1.0) / columns)


@cache
def _vocabulary(size: int) -> dict[str, Any]:
    """SentencePiece's control tokens and bytes, and then words that mean nothing. So llama-cli can run the model."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = np.ones(size, np.int32)
    types[: len(tokens)] = [2, 3, 3, *[6] * 256]
    tokens += ["▁", *(f"▁w{at}" for at in range(len(tokens) + 1, size))]
    return {"model": "llama", "tokens": tokens, "scores": np.zeros(size, np.float32), "token_type": types}


@cache
def _period(type: GgmlType, count: int, spread: float) -> Bytes:
    """That many blocks of random codes, with scales that give their weights a mean of 0 and that standard deviation."""
    rng = np.random.default_rng([type.value, count])
    if type.block_size == 1:
        values = rng.standard_normal(count, np.float32) * np.float32(spread)
        return values.astype({GgmlType.F32: np.float32, GgmlType.F16: np.float16}[type]).view(np.uint8)
    blocks = np.frombuffer(bytearray(rng.bytes(count * type.block_bytes)), np.uint8).reshape(count, -1)
    described, signs = FORMATS[type], rng.choice([-1.0, 1.0], (count, 1))

    def set_scales(d: float) -> None:
        for name, factor in (("d", 1), ("dmin", (2**described.bits - 1) / 2)):  # which centres the codes
            if name in described.fields:
                offset, _ = described.items()[name, 0]
                blocks[:, offset : offset + 2] = (signs * d * factor).astype(np.float16).view(np.uint8)

    set_scales(1.0)
    set_scales(spread / dequantize(blocks[:_SAMPLE], type).std())
    return blocks.reshape(-1)


def random_weights(name: str, type: GgmlType, size: int, spread: float) -> Iterator[Bytes]:
    """A tensor's bytes, as pieces of one period of noise. Its name decides where in that it starts."""
    count = _FLOATS if type.block_size == 1 else _BLOCKS
    period, left = _period(type, count, spread), type.nbytes(size)
    start = zlib.crc32(name.encode()) % count * type.block_bytes
    while left:
        yield (piece := period[start : start + left])
        start, left = 0, left - piece.size


def _config(vocabulary: int, layers: int, width: int, ffn: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    """The context is not the published one, but has room for the tests at depth."""
    sizes = {"vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": ffn}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": kv_heads, "head_dim": width // 32}
    return sizes | {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 5e5} | others


_QWEN = {"head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "norm_topk_prob": True}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# Llama 2 7B, Llama 3 8B, Qwen3-30B-A3B and Llama 3.2 1B.
MODELS = {
    model.name: model
    for model in (
        RandomModel("7B", "llama", "Q4_0", _config(32000, 32, 4096, 11008, 32, rope_theta=1e4)),
        RandomModel("8B", "llama", "Q4_K_M", _config(128256, 32, 4096, 14336, 8)),
        RandomModel("30B-A3B", "qwen3moe", "Q4_K_M", _config(151936, 48, 2048, 6144, 4, **_QWEN)),
        RandomModel("1B", "llama", "F16", _config(128256, 16, 2048, 8192, 8, tie_word_embeddings=True)),
    )
}
