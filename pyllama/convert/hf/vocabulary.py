"""The tokenizer keys of a GGUF file, from a checkpoint's tokenizer files."""

import logging
import re
import struct
from pathlib import Path

import numpy as np

from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.convert.hf.generation_config import generation_keys, read_generation_config
from pyllama.convert.json_files import read_json
from pyllama.convert.source import TEMPLATE_FOLDER
from pyllama.convert.tokenizer.rwkv_vocabulary import WORLD_FILE, world_keys
from pyllama.convert.tokenizer.tokenizer_files import Json, TokenizerFiles
from pyllama.convert.tokenizer.tokenizer_models import read_model, wordpiece_spelling
from pyllama.core.tokenizer.encoder import KEY, SPACE
from pyllama.core.tokenizer.sentencepiece_proto import Entry
from pyllama.core.tokenizer.special import KNOWN_EOG_TEXTS, TOKEN_TYPES, Attr
from pyllama.errors import LlamaError, ModelFileError
from pyllama.files import read_text

log = logging.getLogger(__name__)

_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_STAND_INS = {"bos": "cls", "eos": "sep"}
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
_SHOWN = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)  # in replies
_ADDED_SCORE = -1000.0


def vocabulary_keys(checkpoint: Checkpoint, n_tokens: int | None = None) -> Json:
    """The tokenizer's keys, and those that say how its tokens are sampled. By default each embedding has a token."""
    try:
        keys = _vocabulary_keys(checkpoint, n_tokens)
        return keys | generation_keys(checkpoint.folder, len(keys[f"{KEY}.tokens"]))
    except LlamaError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, IndexError, OverflowError, struct.error) as error:
        raise ModelFileError(f"the tokenizer files in {checkpoint.folder} are not as expected: {error!r}") from error


def _vocabulary_keys(checkpoint: Checkpoint, n_tokens: int | None) -> Json:
    files = TokenizerFiles.read(checkpoint.folder)
    if (world := checkpoint.folder / WORLD_FILE).is_file():
        own = {f"{KEY}.{key}": value for key, value in world_keys(world, _checked_size(checkpoint)).items()}
        return own | {"tokenizer.chat_template": "rwkv-world"} | _template_keys(files.folder, files.settings)
    model = read_model(files)
    texts, scores, types = zip(*_all_entries(model.entries, files, checkpoint, n_tokens), strict=True)
    for token, text in enumerate(texts):
        if not isinstance(text, str):
            raise ModelFileError(f"token {token} in {checkpoint.folder} must be a string, but is {text!r:.60}")
    keys = model.keys | {"tokens": list(texts), "token_type": np.array(list(map(TOKEN_TYPES.index, types)), np.int32)}
    keys |= _role_keys(texts, files, checkpoint) | _eog_keys(texts, types, files, checkpoint)
    keys |= _frame_keys(files) | _strip_keys(files, len(texts))
    if keys["model"] in ("llama", "t5"):
        keys["scores"] = np.array(scores, np.float32)
    if keys["model"] in ("llama", "gemma4"):  # these tokens are looked for in the text as it is, and shown as they are
        pairs = zip(texts, types, strict=True)
        keys["tokens"] = [text.replace(SPACE, " ") if attr == Attr.USER_DEFINED else text for text, attr in pairs]
    if keys["model"] == "bert":
        keys["tokens"] = [wordpiece_spelling(text, attr, files) for text, attr in zip(texts, types, strict=True)]
    return {f"{KEY}.{key}": value for key, value in keys.items()} | _template_keys(files.folder, files.settings)


def _all_entries(
    own: dict[int, Entry], files: TokenizerFiles, checkpoint: Checkpoint, n_tokens: int | None
) -> list[Entry]:
    """The model's tokens and the added ones, padded to one for each row of the embedding."""
    entries, size = dict(own), n_tokens or checkpoint.config.count("vocab_size")
    extra = files.added_tokens()
    if wrong := [token for token in (*own, *extra) if type(token) is not int or token < 0]:
        raise ModelFileError(f"the tokenizer has the id {wrong[0]!r:.40}, which is no whole number from 0 up")
    for token, added in extra.items():
        text = added["content"]
        if token >= size:
            log.warning("the added token %r has id %d, for which the model has no row, so it is left out", text, token)
        elif token not in entries or entries[token][2] not in (Attr.UNKNOWN, Attr.CONTROL):
            is_control = (added.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(text)) and not _SHOWN.fullmatch(text)
            entries[token] = (text, _ADDED_SCORE, Attr.CONTROL if is_control else Attr.USER_DEFINED)
    if max(entries) >= size:
        raise ModelFileError(f"the tokenizer has ids up to {max(entries)}, but config.json's vocab_size is {size}")
    padding = range(_checked_size(checkpoint))[:size]
    return [entries.get(token) or (f"[PAD{token}]", _ADDED_SCORE, Attr.UNUSED) for token in padding]


def _checked_size(checkpoint: Checkpoint) -> int:
    size = checkpoint.config.count("vocab_size")
    if not any(shape[:1] == (size,) for shape in checkpoint.shapes.values()):
        raise ModelFileError(f"config.json's vocab_size is {size}, but no tensor has that many rows")
    return size


def _role_token(role: str, texts: tuple[str, ...], files: TokenizerFiles, checkpoint: Checkpoint) -> int | None:
    text = files.role_text(role) or files.role_text(_STAND_INS.get(role, role))
    token = texts.index(text) if text in texts else checkpoint.config.get(f"{role}_token_id")
    token = token[0] if isinstance(token, list) and token else token
    return token if isinstance(token, int) and 0 <= token < len(texts) else None


def _role_keys(texts: tuple[str, ...], files: TokenizerFiles, checkpoint: Checkpoint) -> Json:
    tokens = {stem: _role_token(role, texts, files, checkpoint) for role, stem in _ROLE_KEYS.items()}
    return {f"{stem}_token_id": token for stem, token in tokens.items() if token is not None}


def _eog_keys(texts: tuple[str, ...], types: tuple[Attr, ...], files: TokenizerFiles, checkpoint: Checkpoint) -> Json:
    """The further tokens that end generation, where their text does not give them away."""
    given = [source.get("eos_token_id") for source in (checkpoint.config, read_generation_config(checkpoint.folder))]
    listed = [ids for ids in given if isinstance(ids, list)]
    # A single id may be a config class's default, which is some ordinary token here.
    last = given[0] if given[1] is None else given[1]
    if type(last) is int and 0 <= last < len(texts) and types[last] in (Attr.CONTROL, Attr.USER_DEFINED):
        listed.append([last])
    eos = _role_token("eos", texts, files, checkpoint)
    eog = {token for ids in listed for token in ids if 0 <= token < len(texts) and token != eos}
    unknown = sorted(token for token in eog if texts[token] not in KNOWN_EOG_TEXTS)
    keys: Json = dict(zip(("eot_token_id", "eom_token_id"), unknown, strict=False))  # all that llama.cpp reads
    return keys | ({"eog_token_ids": np.array(unknown, np.int32)} if unknown[2:] else {})


def _frame_keys(files: TokenizerFiles) -> Json:
    """Which special tokens go around a text, and whether one more goes between the two of a pair."""
    steps = files.steps("post_processor")
    is_roberta = any(step["type"] == "RobertaProcessing" for step in steps)
    always = is_roberta or files.model_type == "WordPiece" or any(step["type"] == "BertProcessing" for step in steps)
    templates = [step for step in steps if "single" in step]
    keys: Json = {}
    for role, end in (("bos", 0), ("eos", -1)):
        if isinstance(files.settings.get(f"add_{role}_token"), bool):
            keys[f"add_{role}_token"] = files.settings[f"add_{role}_token"]
        elif files.tokenizer:
            keys[f"add_{role}_token"] = always or any("SpecialToken" in step["single"][end] for step in templates)
    if keys.get("add_eos_token"):
        between = [["Sequence" in part for part in step.get("pair") or ()] for step in templates]
        keys["add_sep_token"] = is_roberta or any(pair[-5:] == [True, False, False, True, False] for pair in between)
    return keys


def _strip_keys(files: TokenizerFiles, n_tokens: int) -> Json:
    """The added tokens that take the white space on their left, and on their right."""
    added = [(token, flags) for token, flags in files.added_tokens().items() if token < n_tokens]
    sides = {side: [token for token, flags in added if flags.get(side)] for side in ("lstrip", "rstrip")}
    return {f"{side}_token_ids": np.array(tokens, np.int32) for side, tokens in sides.items() if tokens}


def _template_keys(folder: Path, settings: Json) -> Json:
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja")
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    named = template if isinstance(template, list) else [{"name": "default", "template": template}] if template else []
    templates = {entry["name"]: str(entry["template"]) for entry in named}
    templates |= {path.stem: read_text(path) for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/[!.]*.jinja"))}
    keys: Json = {"tokenizer.chat_template": templates.pop("default")} if "default" in templates else {}
    others = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}  # as llama.cpp spells them
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in others.items()}
    return keys | ({"tokenizer.chat_templates": list(others)} if others else {})
