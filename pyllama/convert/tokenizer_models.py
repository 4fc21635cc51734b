"""Each kind of Hugging Face tokenizer as GGUF has it: the tokens, and the keys that say how to use them."""

import re
from dataclasses import dataclass
from pathlib import Path

from pyllama.convert.tokenizer_files import Json, TokenizerFiles
from pyllama.core.tokenizer.encoder import SPACE
from pyllama.core.tokenizer.pretokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS
from pyllama.core.tokenizer.special import Attr
from pyllama.errors import UnsupportedError

Entry = tuple[str, float, Attr]  # a token's text, score and type


@dataclass(frozen=True)
class TokenizerModel:
    entries: dict[int, Entry]
    keys: Json


def read_model(files: TokenizerFiles) -> TokenizerModel:
    if files.model_type == "WordPiece":
        return _wordpiece(files)
    if files.model_type != "BPE":
        raise UnsupportedError(f"tokenizers of type {files.model_type} are not supported")
    if any(step["type"] == "ByteLevel" for step in files.steps("pre_tokenizer")):
        merges = [" ".join(pair) for pair in files.merges()]
        keys = {"model": "gpt2", "pre": _pre_tokenizer_name(files), "merges": merges}
        return TokenizerModel(_unscored_entries(files), keys)
    if (files.folder / "tokenizer.model").is_file():
        return TokenizerModel(_sentencepiece_entries(files.folder / "tokenizer.model"), _llama_keys(files))
    if files.model.get("byte_fallback"):
        return TokenizerModel(_byte_fallback_entries(files), _llama_keys(files))
    raise UnsupportedError(
        f"{files.folder} has no byte-level BPE tokenizer.json, and no SentencePiece or WordPiece vocabulary"
    )


def unsupported_step(step: Json) -> UnsupportedError:
    return UnsupportedError(f"the tokenizer has a step that is not supported: {step!s:.300}")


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


def _pre_tokenizer_name(files: TokenizerFiles) -> str:
    """Recognized by what it does, so a fine-tune is known whatever tokens it added."""
    patterns = []
    for step in files.steps("normalizer", "pre_tokenizer"):
        match step:
            case {"type": "NFC"}:  # GGUF has no place for it, and it leaves nearly all text as it is
                pass
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                patterns.append(pattern)
            case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
            case _:
                raise unsupported_step(step)
    wanted = (tuple(patterns), bool(files.model.get("ignore_merges")))
    names = [name for name, pre in PRE_TOKENIZERS.items() if (pre.patterns, pre.whole_words) == wanted]
    if not names:
        raise UnsupportedError(f"no supported pre-tokenizer cuts text as this one does: {patterns}")
    cleans = files.settings.get("clean_up_tokenization_spaces")
    return next((name for name in names if PRE_TOKENIZERS[name].clean_spaces == cleans), names[0])


def _llama_keys(files: TokenizerFiles) -> Json:
    keys: Json = {"model": "llama", "pre": "default"}
    if any(step.get("prepend_scheme") == "never" for step in files.steps("pre_tokenizer")):
        keys["add_space_prefix"] = False
    if isinstance(files.settings.get("add_prefix_space"), bool):
        keys["add_space_prefix"] = files.settings["add_prefix_space"]
    return keys


def _sentencepiece_entries(path: Path) -> dict[int, Entry]:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    tests = {Attr.UNKNOWN: model.is_unknown, Attr.CONTROL: model.is_control, Attr.BYTE: model.is_byte}
    tests[Attr.UNUSED] = model.is_unused

    def kind(token: int) -> Attr:
        return next((attr for attr, test in tests.items() if test(token)), Attr.NORMAL)

    return {token: (model.id_to_piece(token), model.get_score(token), kind(token)) for token in range(len(model))}


def _byte_fallback_entries(files: TokenizerFiles) -> dict[int, Entry]:
    """A SentencePiece vocabulary saved without its scores. The order of its merges gives them back."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(files.merges())))}

    def kind(text: str) -> Attr:
        if text == files.model.get("unk_token"):
            return Attr.UNKNOWN
        return Attr.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Attr.NORMAL

    return {token: (text, -ranks.get(text, 1e9), kind(text)) for text, token in files.model["vocab"].items()}
