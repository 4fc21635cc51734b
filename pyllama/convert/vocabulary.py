"""The tokenizer keys of a GGUF file, from a checkpoint's tokenizer files."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.convert.checkpoint import Checkpoint, read_json
from pyllama.core.tokenizer.pretokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS
from pyllama.core.tokenizer.special import KNOWN_ENDINGS, TOKEN_TYPES, Attr
from pyllama.errors import LlamaError, ModelFileError, UnsupportedError
from pyllama.files import read_text

log = logging.getLogger(__name__)

Json = dict[str, Any]
Entry = tuple[str, float, Attr]  # a token's text, score and type

_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
_ADDED_SCORE = -1000.0


def vocabulary_keys(checkpoint: Checkpoint) -> Json:
    try:
        return _vocabulary_keys(checkpoint)
    except LlamaError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise ModelFileError(f"the tokenizer files in {checkpoint.folder} are not as expected: {error!r}") from error


def _vocabulary_keys(checkpoint: Checkpoint) -> Json:
    folder = checkpoint.folder
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokenizer = read_json(folder / "tokenizer.json") or _from_gpt2_files(folder)
    keys: Json = {"model": "llama", "pre": "default"}
    if tokenizer and tokenizer["model"].get("type", "BPE") != "BPE":
        raise UnsupportedError(f"tokenizers of type {tokenizer['model']['type']} are not supported")
    if any(step["type"] == "ByteLevel" for step in _steps(tokenizer.get("pre_tokenizer"))):
        entries = {token: (text, 0.0, Attr.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
        merges = [" ".join(pair) for pair in _merges(tokenizer)]
        keys = {"model": "gpt2", "pre": _pre_tokenizer_name(tokenizer, settings), "merges": merges}
    elif (folder / "tokenizer.model").is_file():
        entries = _sentencepiece_entries(folder / "tokenizer.model")
    elif tokenizer and tokenizer["model"].get("byte_fallback"):
        entries = _byte_fallback_entries(tokenizer)
    else:
        raise UnsupportedError(f"{folder} has neither a byte-level BPE tokenizer.json nor a SentencePiece vocabulary")

    size = checkpoint.config.count("vocab_size")
    for token, text, is_special in _added_tokens(folder, tokenizer, settings):
        if token >= size:
            log.warning("the added token %r has id %d, for which the model has no row, so it is left out", text, token)
        elif token not in entries or entries[token][2] not in (Attr.UNKNOWN, Attr.CONTROL):
            is_control = is_special or _LOOKS_LIKE_CONTROL.fullmatch(text)
            entries[token] = (text, _ADDED_SCORE, Attr.CONTROL if is_control else Attr.USER_DEFINED)
    if max(entries) >= size:
        raise ModelFileError(f"the tokenizer has ids up to {max(entries)}, but config.json's vocab_size is {size}")
    if not any(shape[:1] == (size,) for shape in checkpoint.shapes.values()):
        raise ModelFileError(f"config.json's vocab_size is {size}, but no tensor has that many rows")
    padded = (entries.get(token) or (f"[PAD{token}]", _ADDED_SCORE, Attr.UNUSED) for token in range(size))
    texts, scores, types = zip(*padded, strict=True)
    keys |= {"tokens": list(texts), "token_type": np.array(list(map(TOKEN_TYPES.index, types)), np.int32)}
    if keys["model"] == "llama":
        keys["scores"] = np.array(scores, np.float32)
        if any(step.get("prepend_scheme") == "never" for step in _steps(tokenizer.get("pre_tokenizer"))):
            keys["add_space_prefix"] = False
        if isinstance(settings.get("add_prefix_space"), bool):
            keys["add_space_prefix"] = settings["add_prefix_space"]
    keys |= _role_keys(texts, tokenizer, settings, checkpoint)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(folder, settings)


def _from_gpt2_files(folder: Path) -> Json:
    """Before tokenizer.json there were vocab.json and merges.txt."""
    if not (folder / "vocab.json").is_file() or not (folder / "merges.txt").is_file():
        return {}
    lines = re.split(r"[\r\n]+", read_text(folder / "merges.txt"))
    merges = [line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#version")]
    return {
        "model": {"vocab": read_json(folder / "vocab.json"), "merges": merges},
        "pre_tokenizer": {"type": "ByteLevel"},
    }


def _steps(stage: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _merges(tokenizer: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def _pre_tokenizer_name(tokenizer: Json, settings: Json) -> str:
    """Recognized by what it does, so a fine-tune is known whatever tokens it added."""
    patterns = []
    for step in (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))):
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
                raise UnsupportedError(f"the tokenizer has a step that is not supported: {step}")
    wanted = (tuple(patterns), bool(tokenizer["model"].get("ignore_merges")))
    names = [name for name, pre in PRE_TOKENIZERS.items() if (pre.patterns, pre.whole_words) == wanted]
    if not names:
        raise UnsupportedError(f"no supported pre-tokenizer cuts text as this one does: {patterns}")
    cleans = settings.get("clean_up_tokenization_spaces")
    return next((name for name in names if PRE_TOKENIZERS[name].clean_spaces == cleans), names[0])


def _sentencepiece_entries(path: Path) -> dict[int, Entry]:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    tests = {Attr.UNKNOWN: model.is_unknown, Attr.CONTROL: model.is_control, Attr.BYTE: model.is_byte}
    tests[Attr.UNUSED] = model.is_unused

    def kind(token: int) -> Attr:
        return next((attr for attr, test in tests.items() if test(token)), Attr.NORMAL)

    return {token: (model.id_to_piece(token), model.get_score(token), kind(token)) for token in range(len(model))}


def _byte_fallback_entries(tokenizer: Json) -> dict[int, Entry]:
    """A SentencePiece vocabulary saved without its scores. The order of its merges gives them back."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(_merges(tokenizer))))}

    def kind(text: str) -> Attr:
        if text == tokenizer["model"].get("unk_token"):
            return Attr.UNKNOWN
        return Attr.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Attr.NORMAL

    return {token: (text, -ranks.get(text, 1e9), kind(text)) for text, token in tokenizer["model"]["vocab"].items()}


def _added_tokens(folder: Path, tokenizer: Json, settings: Json) -> Iterator[tuple[int, str, bool]]:
    for text, token in read_json(folder / "added_tokens.json").items():
        yield token, text, False
    for added in tokenizer.get("added_tokens") or ():
        yield added["id"], added["content"], bool(added.get("special"))
    for token, added in (settings.get("added_tokens_decoder") or {}).items():
        yield int(token), added["content"], bool(added.get("special"))


def _role_keys(texts: tuple[str, ...], tokenizer: Json, settings: Json, checkpoint: Checkpoint) -> Json:
    keys: Json = {}
    for role, stem in _ROLE_KEYS.items():
        named = settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        token = texts.index(text) if text in texts else checkpoint.config.get(f"{role}_token_id")
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and 0 <= token < len(texts):
            keys[f"{stem}_token_id"] = token
    generation = read_json(checkpoint.folder / "generation_config.json")
    listed = [
        ids for ids in (checkpoint.config.get("eos_token_id"), generation.get("eos_token_id")) if isinstance(ids, list)
    ]
    endings = {token for ids in listed for token in ids if 0 <= token < len(texts)} - {keys.get("eos_token_id")}
    unknown = sorted(token for token in endings if texts[token] not in KNOWN_ENDINGS)
    keys |= dict(zip(("eot_token_id", "eom_token_id"), unknown, strict=False))
    if unknown[2:]:
        log.warning("GGUF has no place for more tokens that end generation, so %s will not", unknown[2:])
    templates = [step["single"] for step in _steps(tokenizer.get("post_processor")) if "single" in step]
    for role, end in (("bos", 0), ("eos", -1)):
        if isinstance(settings.get(f"add_{role}_token"), bool):
            keys[f"add_{role}_token"] = settings[f"add_{role}_token"]
        elif tokenizer:
            keys[f"add_{role}_token"] = any("SpecialToken" in template[end] for template in templates)
    return keys


def _template_keys(folder: Path, settings: Json) -> Json:
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja")
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    named = template if isinstance(template, list) else [{"name": "default", "template": template}] if template else []
    return {
        f"tokenizer.chat_template.{entry['name']}".removesuffix(".default"): str(entry["template"]) for entry in named
    }
