"""Reads a checkpoint's tokenizer files, and gives the older forms the shape of tokenizer.json."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyllama.convert.checkpoint import read_json
from pyllama.files import read_text

Json = dict[str, Any]

_BERT_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    tokenizer: Json  # tokenizer.json; empty if there is only a SentencePiece model
    settings: Json  # tokenizer_config.json

    @classmethod
    def read(cls, folder: Path) -> "TokenizerFiles":
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        tokenizer = read_json(folder / "tokenizer.json") or _from_gpt2_files(folder) or _from_bert_file(folder)
        is_bert = tokenizer and _model_type(tokenizer["model"]) == "WordPiece"
        return cls(folder, tokenizer, _BERT_ROLES | settings if is_bert else settings)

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


def _model_type(model: Json) -> str:
    """Early files leave it out."""
    if "type" in model:
        return str(model["type"])
    return "WordPiece" if "max_input_chars_per_word" in model else "Unigram" if "unk_id" in model else "BPE"


def _flattened(stage: Json | None) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or ():
            yield from _flattened(step)
    elif stage:
        yield stage


def _lines(path: Path) -> list[str]:
    """Unlike str.splitlines, this spares the rarer line ends, which can be tokens."""
    return re.split(r"\r?\n|\r", read_text(path).rstrip("\r\n"))


def _from_gpt2_files(folder: Path) -> Json:
    if not (folder / "vocab.json").is_file() or not (folder / "merges.txt").is_file():
        return {}
    lines = _lines(folder / "merges.txt")
    merges = [line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#version")]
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
