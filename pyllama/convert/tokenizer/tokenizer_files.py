"""Reads a checkpoint's tokenizer files, and gives the older forms the shape of tokenizer.json."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from pyllama.convert.json_files import read_json
from pyllama.core.tokenizer.bpe import spelled
from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from pyllama.core.tokenizer.sentencepiece_proto import SentencePieceModel
from pyllama.core.tokenizer.special import Attr
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.files import read_text
from pyllama.ggml.gguf.metadata import Metadata

Json = dict[str, Any]

_MAX_SENTINELS = 1 << 16
_MERGE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_ROBERTA_START = ["<s>", "<pad>", "</s>", "<unk>"]
_ROBERTA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
_ROBERTA_ROLES |= {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")}
_BERT_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_QWEN_END = "<|endoftext|>"
_EXTRAS = [f"<|extra_{number}|>" for number in range(205)]
_QWEN_SPECIAL = [_QWEN_END, "<|im_start|>", "<|im_end|>", *_EXTRAS]
_HUNYUAN_SPECIAL = ["<|endoftext|>", "<|startoftext|>", "<|bos|>", "<|eos|>", "<|pad|>", *_EXTRAS]


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    tokenizer: Json  # tokenizer.json; empty if there is only a SentencePiece BPE model
    settings: Json  # tokenizer_config.json

    @classmethod
    def read(cls, folder: Path) -> "TokenizerFiles":
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        tokenizer = (
            read_json(folder / "tokenizer.json")
            or _from_gpt2_files(folder)
            or _from_bert_file(folder)
            or _from_tiktoken_file(folder)
            or _from_unigram_file(folder, settings)
        )
        return cls(folder, tokenizer, _usual_roles(tokenizer) | settings)

    @property
    def model(self) -> Json:
        return self.tokenizer["model"] if self.tokenizer else {}

    @property
    def model_type(self) -> str:
        return _model_type(self.model)

    def steps(self, *stages: str) -> list[Json]:
        """The steps of the normalizer, pre-tokenizer or post-processor, with sequences flattened."""
        return [step for stage in stages for step in _flattened(self.tokenizer.get(stage))]

    def merges(self) -> list[list[str]]:
        return [merge.split(" ") if isinstance(merge, str) else merge for merge in self.model["merges"]]

    def role_text(self, role: str) -> str | None:
        named = self.settings.get(f"{role}_token")
        return named.get("content") if isinstance(named, dict) else named

    def added_tokens(self) -> dict[int, Json]:
        plain = [{"id": token, "content": text} for text, token in read_json(self.folder / "added_tokens.json").items()]
        listed = {added["id"]: added for added in (*plain, *(self.tokenizer.get("added_tokens") or ()))}
        return listed | {
            int(token): added for token, added in (self.settings.get("added_tokens_decoder") or {}).items()
        }


def unsupported_step(step: Json) -> UnsupportedError:
    return UnsupportedError(f"the tokenizer has a step that is not supported: {step!s:.300}")


def _model_type(model: Json) -> str:
    """Early files leave it out."""
    if "type" in model:
        return str(model["type"])
    return "WordPiece" if "max_input_chars_per_word" in model else "Unigram" if "unk_id" in model else "BPE"


def _usual_roles(tokenizer: Json) -> Json:
    """Early checkpoints leave them to the tokenizer's class."""
    if tokenizer and _model_type(tokenizer["model"]) == "WordPiece":
        return _BERT_ROLES
    first = [added["content"] for added in (tokenizer.get("added_tokens") or ())[:4]]
    return _ROBERTA_ROLES if first == _ROBERTA_START else tokenizer.get("roles", {})


def _flattened(stage: Json | None) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or ():
            yield from _flattened(step)
    elif stage:
        yield stage


def _lines(path: Path) -> list[str]:
    """Unlike str's own methods, this spares the rarer line ends and spaces, which can be tokens."""
    if not (text := read_text(path).rstrip("\r\n \t")):
        raise ModelFileError(f"{path} is empty")
    return [line.strip(" \t") for line in re.split(r"\r?\n|\r", text)]


def _from_gpt2_files(folder: Path) -> Json:
    if not (folder / "vocab.json").is_file() or not (folder / "merges.txt").is_file():
        return {}
    merges = [line for line in _lines(folder / "merges.txt") if line and not line.startswith("#version")]
    return {
        "model": {"vocab": read_json(folder / "vocab.json"), "merges": merges},
        "pre_tokenizer": {"type": "ByteLevel"},
    }


def _from_bert_file(folder: Path) -> Json:
    if not (folder / "vocab.txt").is_file():
        return {}
    return {
        "model": {"type": "WordPiece", "vocab": {text: id for id, text in enumerate(_lines(folder / "vocab.txt"))}},
        "normalizer": {"type": "BertNormalizer"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }


def _from_unigram_file(folder: Path, settings: Json) -> Json:
    """With what transformers adds to it: XLM-RoBERTa's other numbering and its mask, or T5's sentinels."""
    names = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")  # the last is no BPE, despite its name
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if not path or not (model := SentencePieceModel.parse(path.read_bytes())).is_unigram or model.has_bytes:
        return {}
    if path.name == "sentencepiece.bpe.model":
        start = [(name, 0.0, Attr.UNKNOWN if name == "<unk>" else Attr.CONTROL) for name in _ROBERTA_START]
        entries = [*start, *model.entries[3:], ("<mask>", 0.0, Attr.CONTROL)]
        frame: Json = {"type": "RobertaProcessing"}
    else:
        count = Metadata(settings).count("extra_ids", limit=_MAX_SENTINELS) if settings.get("extra_ids") else 0
        sentinels = reversed(range(count))
        entries = [*model.entries, *((f"<extra_id_{number}>", 0.0, Attr.CONTROL) for number in sentinels)]
        ends: list[Json] = [{"SpecialToken": {}}, {"Sequence": {}}]  # T5 ends a text with a token; others start it so
        frame = {"type": "TemplateProcessing", "single": ends[::-1] if path.name == "spiece.model" else ends}
    rules = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.charsmap)}
    return {
        "model": {
            "type": "Unigram",
            "vocab": [(text, score) for text, score, _ in entries],
            "unk_id": [attr for _, _, attr in entries].index(Attr.UNKNOWN),
        },
        "added_tokens": [
            {"id": token, "content": text, "special": attr != Attr.USER_DEFINED}
            for token, (text, _, attr) in enumerate(entries)
            if attr in (Attr.CONTROL, Attr.UNKNOWN, Attr.USER_DEFINED)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [rules, *[_MERGE_SPACES] * model.merge_spaces]},
        "pre_tokenizer": {"type": "Metaspace", "add_prefix_space": model.space_prefix},
        "post_processor": frame,
    }


def _from_tiktoken_file(folder: Path) -> Json:
    """The first Qwen's file, and Hunyuan's, have only ranks. The rest is what their tokenizers' code adds."""
    if (path := folder / "qwen.tiktoken").is_file():
        ranks = dict(_ranked_tokens(path))
        merges = [_halves(token, ranks) for token in sorted(ranks, key=ranks.__getitem__) if len(token) > 1]
        roles = dict.fromkeys(("bos", "eos", "unk"), _QWEN_END)
        return _like_qwens({"vocab": ranks, "merges": merges}, _QWEN_SPECIAL, roles)
    if (path := folder / "hy.tiktoken").is_file():
        # Its code numbers the distinct tokens anew. A token may come before its parts, so any two of them merge.
        ranks = {token: rank for rank, token in enumerate(dict(_ranked_tokens(path)))}
        splits = ([token[:at], token[at:]] for token in ranks for at in range(1, len(token)))
        merges = [pair for pair in splits if pair[0] in ranks and pair[1] in ranks]
        roles = {role: f"<|{role}|>" for role in ("bos", "eos", "pad")}
        return _like_qwens({"vocab": ranks, "merges": merges, "ignore_merges": True}, _HUNYUAN_SPECIAL, roles)
    return {}


def _ranked_tokens(path: Path) -> Iterator[tuple[str, int]]:
    lines = filter(None, map(str.split, read_text(path).splitlines()))
    return ((spelled(base64.b64decode(token, validate=True)), int(rank)) for token, rank in lines)


def _like_qwens(model: Json, special: list[str], roles: dict[str, str]) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        for pattern in PRE_TOKENIZERS["qwen2"].patterns
    ]
    return {
        "model": model,
        "added_tokens": [
            {"id": at, "content": text, "special": True} for at, text in enumerate(special, len(model["vocab"]))
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, {"type": "ByteLevel", "use_regex": False}]},
        "roles": {f"{role}_token": text for role, text in roles.items()},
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
