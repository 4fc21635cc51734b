"""Each kind of Hugging Face tokenizer as GGUF has it: the tokens, and the keys that say how to use them."""

import base64
import re
from dataclasses import dataclass

import numpy as np

from pyllama.convert.tokenizer.pretokenizer_names import pre_tokenizer_keys
from pyllama.convert.tokenizer.tokenizer_files import Json, TokenizerFiles, unsupported_step
from pyllama.core.tokenizer.encoder import SPACE
from pyllama.core.tokenizer.sentencepiece_proto import Entry, SentencePieceModel
from pyllama.core.tokenizer.special import Attr
from pyllama.errors import UnsupportedError


@dataclass(frozen=True)
class TokenizerModel:
    entries: dict[int, Entry]
    keys: Json


def read_model(files: TokenizerFiles) -> TokenizerModel:
    if files.model_type == "WordPiece":
        return _wordpiece(files)
    if files.model_type == "Unigram":
        return _unigram(files)
    if files.model_type != "BPE":
        raise UnsupportedError(f"tokenizers of type {files.model_type} are not supported")
    if any(step["type"] == "ByteLevel" for step in files.steps("pre_tokenizer")):
        keys = {"model": "gpt2", **pre_tokenizer_keys(files), "merges": _merges(files)}
        return TokenizerModel(_unscored_entries(files), keys)
    if [step["type"] for step in files.steps("pre_tokenizer")] == ["Whitespace"]:
        return TokenizerModel(_unscored_entries(files), _whitespace_keys(files))
    if _is_mmberts(files):
        return TokenizerModel(
            _byte_fallback_entries(files), {"model": "gpt2", "pre": "mmbert", "merges": _merges(files)}
        )
    if (files.folder / "tokenizer.model").is_file():
        model = SentencePieceModel.parse((files.folder / "tokenizer.model").read_bytes())
        # User-defined pieces are merged like any other, as llama.cpp's converter has it.
        plain = [
            (text, score, Attr.NORMAL if attr == Attr.USER_DEFINED else attr) for text, score, attr in model.entries
        ]
        return TokenizerModel(dict(enumerate(plain)), _llama_keys(files, model.space_prefix))
    if files.model.get("byte_fallback"):
        steps = files.steps("normalizer", "pre_tokenizer")
        keys = _llama_keys(files, not steps or any(step["type"] in ("Prepend", "Metaspace") for step in steps))
        if keys.get("add_space_prefix") is False and files.role_text("bos") == "<bos>":  # Gemma's keeps its merges
            keys = {"model": "gemma4", "merges": _merges(files), "add_space_prefix": False}
        return TokenizerModel(_byte_fallback_entries(files), keys)
    raise UnsupportedError(
        f"{files.folder} has no byte-level BPE tokenizer.json, and no SentencePiece or WordPiece vocabulary"
    )


def _merges(files: TokenizerFiles) -> list[str]:
    return [" ".join(pair) for pair in files.merges()]


def _is_mmberts(files: TokenizerFiles) -> bool:
    """Gemma's vocabulary, with a space before each text, and cut into words at spaces."""
    steps = [step for step in files.steps("pre_tokenizer") if step["type"] == "Metaspace"]
    cuts = any(step.get("prepend_scheme") == "always" and step.get("split") for step in steps)
    return cuts and bool(files.model.get("byte_fallback")) and "<bos>" in files.model["vocab"]


def _whitespace_keys(files: TokenizerFiles) -> Json:
    steps = {step["type"]: step for step in files.steps("normalizer")}
    for name in steps.keys() - {"NFC", "Lowercase"}:
        raise unsupported_step(steps[name])
    keys = {"model": "whitespace", "pre": "whitespace", "merges": _merges(files), "pre_exact": True}
    return keys | {"normalizer.nfc": "NFC" in steps, "normalizer.lowercase": "Lowercase" in steps}


def _unscored_entries(files: TokenizerFiles) -> dict[int, Entry]:
    return {token: (text, 0.0, Attr.NORMAL) for text, token in files.model["vocab"].items()}


def _wordpiece(files: TokenizerFiles) -> TokenizerModel:
    lowercase, strip_accents, ideographs = False, False, False
    for step in files.steps("normalizer", "pre_tokenizer"):
        match step["type"]:
            case "BertNormalizer":  # as in transformers, tokenizer_config.json has the last word
                lowercase = bool(files.settings.get("do_lower_case", step.get("lowercase", True)))
                stated = files.settings.get("strip_accents", step.get("strip_accents"))
                strip_accents = lowercase if stated is None else stated
                ideographs = bool(files.settings.get("tokenize_chinese_chars", step.get("handle_chinese_chars", True)))
            case "Lowercase":
                lowercase = True
            case "StripAccents":
                strip_accents = True
            case "BertPreTokenizer" | "NFD" | "NFC":
                pass
            case _:
                raise unsupported_step(step)
    keys = {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": bool(strip_accents),
        "normalizer.split_ideographs": ideographs,
        "max_word_length": int(files.model.get("max_input_chars_per_word", 100)),
    }
    special = {files.role_text(role) for role in ("unk", "sep", "pad", "cls", "mask", "bos", "eos")}
    vocab = files.model["vocab"].items()
    entries = {token: (text, 0.0, Attr.CONTROL if text in special else Attr.NORMAL) for text, token in vocab}
    return TokenizerModel(entries, keys)


def wordpiece_spelling(text: str, attr: Attr, files: TokenizerFiles) -> str:
    """GGUF marks the pieces that start a word, where Hugging Face marks the others."""
    inner = files.model.get("continuing_subword_prefix", "##")
    if attr == Attr.CONTROL:
        return text
    return text.removeprefix(inner) if text.startswith(inner) and text != inner else SPACE + text


def _unigram(files: TokenizerFiles) -> TokenizerModel:
    if files.model.get("byte_fallback"):
        raise UnsupportedError("Unigram tokenizers that fall back on bytes are not supported")
    keys: Json = {"model": "t5", "pre": "default", "add_space_prefix": False, "remove_extra_whitespaces": False}
    for step in files.steps("normalizer", "pre_tokenizer"):
        match step:
            case {"type": "Precompiled"}:
                if rules := base64.b64decode(step.get("precompiled_charsmap") or ""):
                    keys["precompiled_charsmap"] = np.frombuffer(rules, np.uint8)
            case {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Strip"}:  # it comes with the merging of spaces, which strips them too
                pass
            case {"type": "Metaspace"} if step.get("replacement", SPACE) == SPACE:
                keys["add_space_prefix"] = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
            case _:
                raise unsupported_step(step)
    unknown = files.model.get("unk_id")
    entries = {
        token: (text, score, Attr.UNKNOWN if token == unknown else Attr.NORMAL)
        for token, (text, score) in enumerate(files.model["vocab"])
    }
    return TokenizerModel(entries, keys | ({} if unknown is None else {"unknown_token_id": unknown}))


def _llama_keys(files: TokenizerFiles, space_prefix: bool) -> Json:
    keys: Json = {"model": "llama", "pre": "default"}
    if not space_prefix or any(step.get("prepend_scheme") == "never" for step in files.steps("pre_tokenizer")):
        keys["add_space_prefix"] = False
    if isinstance(files.settings.get("add_prefix_space"), bool):
        keys["add_space_prefix"] = files.settings["add_prefix_space"]
    is_first = any(step.get("prepend_scheme") == "first" for step in files.steps("pre_tokenizer"))
    if is_first and keys.get("add_space_prefix", True) and not files.settings.get("legacy"):
        keys |= {"metaspace.prepend_scheme": "first", "pre_exact": True}
    return keys


def _byte_fallback_entries(files: TokenizerFiles) -> dict[int, Entry]:
    """A SentencePiece vocabulary saved without its scores. The order of its merges gives them back."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(files.merges())))}

    def kind(text: str) -> Attr:
        if text == files.model.get("unk_token"):
            return Attr.UNKNOWN
        return Attr.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Attr.NORMAL

    return {token: (text, -ranks.get(text, 1e9), kind(text)) for text, token in files.model["vocab"].items()}
