"""How each family of byte-level BPE vocabularies cuts text into words, by its tokenizer.ggml.pre name."""

from dataclasses import dataclass

from pyllama.errors import UnsupportedError


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern in turn cuts every piece into its matches and the gaps between them."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    add_bos: bool = False
    clean_spaces: bool = False  # detokenizing drops the space before punctuation


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TRIPLES = "[0-9][0-9][0-9]"


def _gpt4_words(digits: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACES}"


_LLAMA3 = (_gpt4_words(r"\p{N}{1,3}"),)
_QWEN2 = (_gpt4_words(DIGIT),)
_TEKKEN = (rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)
_DEEPSEEK_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)

# Where several names fit a checkpoint, conversion writes the first.
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais": PreTokenizer((GPT2_WORDS,), clean_spaces=True),
    "trillion granite-docling": PreTokenizer((GPT2_WORDS,)),
    "smollm command-r": PreTokenizer((DIGIT, GPT2_WORDS)),
    "starcoder refact codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2_WORDS), clean_spaces=True),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer(_LLAMA3, whole_words=True, add_bos=True, clean_spaces=True),
    "smaug-bpe": PreTokenizer(_LLAMA3, clean_spaces=True),
    "dbrx": PreTokenizer(_LLAMA3),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_QWEN2),
    "stablelm2 megrez": PreTokenizer(_QWEN2, clean_spaces=True),
    "tekken pixtral": PreTokenizer(_TEKKEN, whole_words=True, add_bos=True),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, _TRIPLES), clean_spaces=True),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", _TRIPLES), clean_spaces=True),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"the pre-tokenizer {name!r} is not supported; those that are: {', '.join(PRE_TOKENIZERS)}"
        )
    return PRE_TOKENIZERS[name]
