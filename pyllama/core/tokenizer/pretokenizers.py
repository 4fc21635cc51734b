"""How each family of BPE vocabularies cuts text into words, by its tokenizer.ggml.pre name."""

import re
from collections.abc import Callable
from typing import NamedTuple

from pyllama.errors import UnsupportedError

# Spaces at which a word may not start. What lies between two of the others is tokenized once, and remembered.
_NOT_AFTER_TEXT, _NOT_BESIDE_LETTER, _ALL = r" (?<!\S )", r" (?<![A-Za-z] )(?!(?<=\S )[A-Za-z])", " "


class PreTokenizer(NamedTuple):
    """Each pattern in turn cuts every piece into its matches and the gaps between them. All take linear time."""

    patterns: tuple[str, ...]
    original: tuple[str, ...] = ()  # the model's own patterns, where llama.cpp only approximates them
    unsure_spaces: str = _NOT_AFTER_TEXT
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    normalize: Callable[[str], str] = str  # comes before the patterns
    byte_level: bool = True  # otherwise tokens are plain characters
    space: str = "▁"  # as plain characters spell it
    has_byte_tokens: bool = True  # otherwise a character that is no token is unknown
    whole_line_ends: bool = False  # a run of line ends that is a token is not merged
    add_bos: bool = False
    needs_bos: bool = False  # whatever the file says
    add_sep: bool = False
    has_bos: bool = True  # there is a default id for it
    clean_spaces: bool = False  # detokenizing drops the space before punctuation
    eog_texts: tuple[str, ...] = ()  # of tokens that end generation only in this family


FROM_THE_RIGHT = "(?r)"
DIGIT, DIGITS, UP_TO_3_DIGITS, TRIPLES = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
THOUSANDS = rf"{FROM_THE_RIGHT}\d{{1,3}}(?:(?![\w²³¹¼-¾--\u200c\u200d])|\G)"  # of a number that ends a word
THREES = rf"{FROM_THE_RIGHT}{UP_TO_3_DIGITS}"
RUNS_OF_A_KIND = r"\w+|[^\w\s]+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
BLOOM_WORDS = r" ?[^(\s|.,!?…。，、।۔،)]+"
PUNCTUATION = r"[\p{P}$+<=>^~|`]+"
ONE_PUNCTUATION_MARK = r"[\p{P}!-/:-@\[-`{-~]"
CONTRACTIONS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
LINE_ENDS = r"\s*[\r\n]+"
LINE_ENDS_ONCE = rf"(?<![^\S\r\n]){LINE_ENDS}"  # does not search again in the middle of a run of spaces
TRAILING_SPACES = r"(?<!\s)\s+$"
CASED_LETTERS = (  # of the scripts that DeepSeek's list has
    r"\s?[[\p{LC}\u0295]--[\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    r"\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff]]+"
)

WHITE_SPACE = re.compile(r"[^\S\x1c-\x1f]+")  # by Unicode; Python counts those four too

_LEAD = r"[^\r\n\p{L}\p{N}]?"
JOINED_LETTERS = rf"'ſ|{_LEAD}[\p{{L}}\p{{M}}\u200C\u200D]+"  # llama.cpp folds the long s only beside these
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = rf"{LINE_ENDS}|\s+(?!\S)|\s+"
_MARKS_AND_SPACES = rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
_SPACES_IN_POWERS_OF_2 = "|".join(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)) + r"|\s{1,2}(?!\S)|\s{1}"
_LINES = r"[^\n]+|\n+"
_THOUSANDS_AFTER_TEXT = rf"{FROM_THE_RIGHT}\P{{N}}*\p{{N}}{{1,3}}"  # the first group stays with the text before it

_KANJI_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CJK_BUT_SPACES = rf"[{_DEEPSEEK_CJK[:-1]}--\s]+"  # llama.cpp finds no Unicode space in a range
_YOUTU_CJK = (
    f"[\uac00-\ud7a3\u3131-\u318e]+|[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_KANJI_AND_KANA}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"

# The capital and the small letters: by Unicode, and in two of llama.cpp's readings.
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"[[\p{L}\p{M}]--[a-z]]", r"[[\p{L}\p{M}]--[A-Z]]"
_NO_CASES = r"[\p{L}\p{M}]", r"[\p{L}\p{M}]"


def _gpt4_words(
    digits: str, letters: str = r"\p{L}+", symbols: str = rf"{_SYMBOLS}[\r\n]*", spaces: str = _SPACES
) -> tuple[str]:
    return (f"{CONTRACTIONS}|{_LEAD}{letters}|{digits}|{symbols}|{spaces}",)


def _camel_case(cases: tuple[str, str], suffix: str = f"{CONTRACTIONS}?") -> str:
    upper, lower = cases
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _camel_words(cases: tuple[str, str], digits: str, suffix: str = f"{CONTRACTIONS}?") -> str:
    return rf"{_camel_case(cases, suffix)}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


def _flint(cases: tuple[str, str]) -> tuple[str, ...]:
    return UP_TO_3_DIGITS, _KANJI_AND_KANA, f"{_camel_case(cases)}|{_MARKS_AND_SPACES}"


def _deepseek_words(rest: str = _MARKS_AND_SPACES) -> str:
    name = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    return rf"{name}|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+|{rest}"


def _deepseek_coder(cjk: str) -> tuple[str, ...]:
    return r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", cjk, DIGIT


def _deepseek_llm(stops: str, cjk: str) -> tuple[str, ...]:
    return r"[\r\n]", CASED_LETTERS, rf"\s?[!-/:-~！-／：-～‘-‟{stops}]+", TRAILING_SPACES, cjk, DIGITS


def lowercase(text: str) -> str:
    """Each character by itself, so that a last sigma is like any other."""
    return text.replace("Σ", "σ").lower()


def _lowercase_with_single_spaces(text: str) -> str:
    return WHITE_SPACE.sub(" ", lowercase(text))


def _with_a_space_before_lines(text: str) -> str:
    return re.sub("(?m)^(?=[^\n ▁])", " ", text)


def _without_non_joiners_after_brackets(text: str) -> str:
    return re.sub("(?<=[<[])\u200c", "", text)


_GPT2 = PreTokenizer((GPT2_WORDS,))
_STARCODER = PreTokenizer((DIGIT, GPT2_WORDS))
_BLOOM = PreTokenizer((BLOOM_WORDS,), unsure_spaces=_NOT_BESIDE_LETTER)
_LLAMA3 = PreTokenizer(_gpt4_words(UP_TO_3_DIGITS))
_QWEN2 = PreTokenizer(_gpt4_words(DIGIT))
_GPT4O = PreTokenizer((_camel_words(_ASCII_CASES, UP_TO_3_DIGITS),), (_camel_words(_CASES, UP_TO_3_DIGITS),))
_TEKKEN = PreTokenizer(
    (_camel_words(_ASCII_CASES, DIGIT, ""),), (_camel_words(_CASES, DIGIT, ""),), whole_words=True, add_bos=True
)
_BY_LINES = PreTokenizer((_LINES,), byte_level=False)

# Where several names fit a checkpoint, conversion writes the first.
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum modern-bert": (
        _GPT2._replace(clean_spaces=True)
    ),
    "roberta-bpe jina-v1-en jina-v2-code": _GPT2._replace(add_sep=True, clean_spaces=True),
    "trillion granite-docling exaone4": _GPT2,
    "smollm command-r mellum2": _STARCODER,
    "starcoder refact codeshell exaone minerva-7b": _STARCODER._replace(clean_spaces=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano": (
        _LLAMA3._replace(whole_words=True, add_bos=True, clean_spaces=True)
    ),
    "smaug-bpe": _LLAMA3._replace(clean_spaces=True),
    "lfm2": _LLAMA3._replace(whole_words=True, add_bos=True),
    "dbrx": _LLAMA3,
    "glm4 glm5": _LLAMA3._replace(whole_words=True, has_bos=False),
    "chatglm-bpe": _LLAMA3._replace(has_bos=False),
    "minicpm5": PreTokenizer((UP_TO_3_DIGITS, *_gpt4_words(DIGITS)), whole_words=True),
    "k2-horizon": PreTokenizer((rf"{CONTRACTIONS}|{JOINED_LETTERS}|{UP_TO_3_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}",)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 hunyuan solar-open grok-2": _QWEN2,
    "bailingmoe bailingmoe2 llada-moe domyn-edge": _QWEN2,
    "stablelm2 megrez": _QWEN2._replace(clean_spaces=True),
    "qwen35": PreTokenizer(_gpt4_words(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "laguna": PreTokenizer((_LINES, *_QWEN2.patterns)),
    "ufakzeka": PreTokenizer((_QWEN2.patterns[0].removeprefix(f"{CONTRACTIONS}|"),)),
    "seed-coder": PreTokenizer(_gpt4_words(DIGIT, symbols=_SYMBOLS)),
    "exaone-moe": PreTokenizer(
        _gpt4_words(DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", rf"{_SYMBOLS}[\r\n/]?"),
        unsure_spaces=_ALL,
        clean_spaces=True,
    ),
    "jais-2": PreTokenizer(
        _gpt4_words(UP_TO_3_DIGITS, spaces=f"{LINE_ENDS_ONCE}|{_SPACES_IN_POWERS_OF_2}"), clean_spaces=True
    ),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": _TEKKEN._replace(
        patterns=(_camel_words(_ASCII_CASES, DIGITS, ""), THREES), original=(_camel_words(_CASES, DIGITS, ""), THREES)
    ),
    "nemotron-3.5-embed": _TEKKEN._replace(normalize=_without_non_joiners_after_brackets, clean_spaces=True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": _GPT4O,
    "granite-embed-multi-97m": _GPT4O._replace(whole_words=True),
    "inkling2": _GPT4O._replace(whole_words=True, has_bos=False),
    "flint": PreTokenizer(_flint(_NO_CASES), _flint(_CASES), eog_texts=("<|user|>", "<|observation|>")),
    "tiny_aya cohere2moe": PreTokenizer(
        (_THOUSANDS_AFTER_TEXT, _camel_words(_NO_CASES, UP_TO_3_DIGITS)),
        (THOUSANDS, _camel_words(_CASES, UP_TO_3_DIGITS)),
    ),
    "youtu": PreTokenizer(
        (_YOUTU_CJK, _camel_words(_NO_CASES, DIGIT)), (_YOUTU_CJK, _camel_words(_CASES, DIGIT)), whole_words=True
    ),
    "kimi-k2": PreTokenizer(
        (rf"[{_HAN}]+|{_LEAD}[^\P{{L}}{_HAN}]+{CONTRACTIONS}?|{UP_TO_3_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}",)
    ),
    "deepseek-coder": PreTokenizer(
        _deepseek_coder(_DEEPSEEK_CJK_BUT_SPACES), _deepseek_coder(_DEEPSEEK_CJK), _NOT_BESIDE_LETTER
    ),
    "deepseek-llm": PreTokenizer(
        _deepseek_llm("、。", _DEEPSEEK_CJK_BUT_SPACES), _deepseek_llm("\u3000-。", _DEEPSEEK_CJK), _NOT_BESIDE_LETTER
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((UP_TO_3_DIGITS, _KANJI_AND_KANA, _deepseek_words())),
    "spark2_5": PreTokenizer(
        (UP_TO_3_DIGITS, _KANJI_AND_KANA, _deepseek_words(r" ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"), DIGIT)
    ),
    "afmoe": PreTokenizer((_THOUSANDS_AFTER_TEXT, _AFMOE_SCRIPTS, _deepseek_words())),
    "bloom gpt3-finnish": _BLOOM._replace(clean_spaces=True),
    "poro-chat": _BLOOM,
    "viking": _BLOOM._replace(patterns=(BLOOM_WORDS, DIGIT)),
    "superbpe": PreTokenizer((DIGITS, rf"{FROM_THE_RIGHT}(?:[0-9]{{3}}|^)\p{{N}}*?"), unsure_spaces=_ALL),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",), unsure_spaces=_ALL),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, ONE_PUNCTUATION_MARK, GPT2_WORDS),
        add_bos=True,
    ),
    "gemma4 granite-embed-multi-311m": _BY_LINES._replace(whole_line_ends=True, needs_bos=True),
    "sarvam-moe": _BY_LINES,
    "domyn-small": _BY_LINES._replace(clean_spaces=True),
    "mmbert": _BY_LINES._replace(
        patterns=(_LINES, "[ ▁][^ ▁]*"), normalize=_with_a_space_before_lines, whole_line_ends=True, clean_spaces=True
    ),
    "whitespace": PreTokenizer((r"\S+",), (RUNS_OF_A_KIND,), byte_level=False, space=" ", clean_spaces=True),
    "soprano": PreTokenizer(
        (DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        normalize=_lowercase_with_single_spaces,
        byte_level=False,
        space=" ",
        has_byte_tokens=False,
        clean_spaces=True,
    ),
    "falcon": PreTokenizer((PUNCTUATION, GPT2_WORDS, TRIPLES), clean_spaces=True),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, DIGITS, TRIPLES), clean_spaces=True),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"the pre-tokenizer {name!r} is not supported; those that are: {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name]
