"""Recognizes a BPE pre-tokenizer by what it does, so a fine-tune is known whatever tokens it added."""

from pyllama.convert.tokenizer.tokenizer_files import Json, TokenizerFiles, unsupported_step
from pyllama.core.tokenizer import pretokenizers as known
from pyllama.errors import UnsupportedError

# Parts of patterns as checkpoints write them, and what means the same in the table.
_SYNONYMS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)": known.CONTRACTIONS,
    "'(?i:[sdmt]|ll|ve|re)": known.CONTRACTIONS,
    r"?+\p{L}": r"?\p{L}",
    r"]++[": r"]+[",
    r"\p{N}{1}|": r"\p{N}|",
    r"[^\s\p{L}\p{N}\r\n]": r"[^\s\p{L}\p{N}]",
    r"|\s*[\r\n]|": f"|{known.LINE_ENDS}|",
    rf"{known.LINE_ENDS}|\s{{512}}": rf"{known.LINE_ENDS_ONCE}|\s{{512}}",
    r"\d{1,3}(?=(?:\d{3})*\b)": known.THOUSANDS,
    r" ?[^(\s|[.,!?…。，、।۔،])]+": known.BLOOM_WORDS,
    r"\s+$": known.TRAILING_SPACES,
    r"[^\r\n\p{L}\p{N}]?(?:\p{L}|\p{M}|\u200C|\u200D)+": known.JOINED_LETTERS,
    "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z": "IMGIMG[A-I]{1,4}Z",
    r"([\t\n]|    |  )": r"[\t\n]|    |  ",
    r"[^\n]+|[\n]+": r"[^\n]+|\n+",
}
_LIST_OF_CASED_LETTERS = r"\s?[A-Za-zµÀ-ÖØ-öø-ƺ"
_DIGITS_IN_THREES = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
# These cut as another does that more builds of llama.cpp know, and keys can say the rest.
_NOT_WRITTEN = ("lfm2", "dbrx", "glm4", "glm5", "chatglm-bpe", "inkling2", "granite-embed-multi-97m")
_FALCON = (known.PUNCTUATION, known.GPT2_WORDS, known.DIGITS, known.TRIPLES)


def pre_tokenizer_keys(files: TokenizerFiles) -> Json:
    """The name, and what it leaves unsaid."""
    steps, families = files.steps("normalizer", "pre_tokenizer"), known.PRE_TOKENIZERS
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    patterns = families["falcon"].patterns if patterns == _FALCON else patterns
    plain = {name: pre for name, pre in families.items() if pre.byte_level and pre.normalize is str}
    names = [
        name for name, pre in plain.items() if patterns in (pre.patterns, pre.original) and name not in _NOT_WRITTEN
    ]
    if not patterns or not names:
        raise UnsupportedError(f"no supported pre-tokenizer cuts text as this one does: {list(patterns)}")
    whole_words, cleans = bool(files.model.get("ignore_merges")), files.settings.get("clean_up_tokenization_spaces")
    is_roberta = any(step["type"] == "RobertaProcessing" for step in files.steps("post_processor"))

    def misfit(name: str) -> tuple[bool, ...]:
        pre = families[name]
        return pre.whole_words != whole_words, pre.add_sep != is_roberta, pre.clean_spaces != cleans

    keys: Json = {"pre": min(names, key=misfit)}
    family = families[keys["pre"]]
    if family.whole_words != whole_words:
        keys["ignore_merges"] = whole_words
    if any(step["type"] == "NFC" for step in steps):
        keys["normalizer.nfc"] = True
    if any(step["type"] == "NFKC" for step in steps):
        keys["normalizer.nfkc"] = True
    if patterns == family.original or "normalizer.nfc" in keys:
        keys["pre_exact"] = True
    return keys


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "NFC" | "NFKC"}:
            return []
        case {"type": "Digits"}:
            return [known.DIGIT if step.get("individual_digits") else known.DIGITS]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [known.PUNCTUATION]
        case {"type": "Punctuation", "behavior": "Isolated"}:
            return [known.ONE_PUNCTUATION_MARK]
        case {"type": "Split", "pattern": {"Regex": pattern}} if _isolates(step, pattern):
            whole_numbers = pattern.replace(_DIGITS_IN_THREES, known.DIGITS)  # cut afterwards, in linear time
            return [_respelled(whole_numbers)] + [known.THREES] * (whole_numbers != pattern)
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [known.GPT2_WORDS] if step.get("use_regex", True) else []
        case _:
            raise unsupported_step(step)


def _isolates(split: Json, pattern: str) -> bool:
    """Tokenizers from tiktoken keep only the matches. That is the same, because their patterns leave no gaps."""
    keeps_matches = split["behavior"] == "Removed" and bool(split.get("invert"))
    return split["behavior"] == "Isolated" or (keeps_matches and pattern.endswith(r"|\s+"))


def _respelled(pattern: str) -> str:
    if pattern.startswith(_LIST_OF_CASED_LETTERS):
        return known.CASED_LETTERS
    for theirs, ours in _SYNONYMS.items():
        pattern = pattern.replace(theirs, ours)
    return pattern
