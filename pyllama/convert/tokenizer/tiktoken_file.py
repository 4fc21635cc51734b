"""Reads the first Qwen's qwen.tiktoken, which has only ranks. The rest is what its tokenizer's code adds."""

import base64
from itertools import pairwise
from pathlib import Path
from typing import Any

from pyllama.core.tokenizer.bpe import spelled
from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from pyllama.errors import ModelFileError
from pyllama.files import read_text

_END = "<|endoftext|>"
_SPECIAL = [_END, "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]


def from_tiktoken_file(folder: Path) -> dict[str, Any]:
    """In the shape of tokenizer.json, with `roles` beside. Empty if there is no such file."""
    if not (path := folder / "qwen.tiktoken").is_file():
        return {}
    lines = filter(None, map(str.split, read_text(path).splitlines()))
    ranks = {spelled(base64.b64decode(token, validate=True)): int(rank) for token, rank in lines}
    merges = [_halves(token, ranks) for token in sorted(ranks, key=ranks.__getitem__) if len(token) > 1]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        for pattern in PRE_TOKENIZERS["qwen2"].patterns
    ]
    return {
        "model": {"vocab": ranks, "merges": merges},
        "added_tokens": [{"id": at, "content": text, "special": True} for at, text in enumerate(_SPECIAL, len(ranks))],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, {"type": "ByteLevel", "use_regex": False}]},
        "roles": {f"{role}_token": _END for role in ("bos", "eos", "unk")},
    }


def _halves(token: str, ranks: dict[str, int]) -> list[str]:
    """What is left of a token's letters after all the merges that come before its own."""
    parts, own = list(token), ranks[token]
    while len(parts) > 2:
        rank, at = min((ranks.get(left + right, own), at) for at, (left, right) in enumerate(pairwise(parts)))
        if rank >= own:
            raise ModelFileError(f"in qwen.tiktoken, no two earlier tokens make token {own}")
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
