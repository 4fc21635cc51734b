"""RWKV's World vocabulary, which comes as text: on each line an id, a Python literal, and its length in bytes."""

import ast
import re
from pathlib import Path

import numpy as np

from pyllama.convert.tokenizer.tokenizer_files import Json
from pyllama.core.tokenizer.special import TOKEN_TYPES, Attr
from pyllama.errors import ModelFileError
from pyllama.files import read_text

WORLD_FILE = "rwkv_vocab_v20230424.txt"
_LINE = re.compile(r"""(\d+) (b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")) (\d+)""")
_TURN_END = r"\n\n"


def _spelling(path: Path, token: int, line: str) -> str:
    """As a GGUF file has it."""
    try:
        if match := _LINE.fullmatch(line):
            piece = ast.literal_eval(match[2])
            data = piece.encode() if isinstance(piece, str) else piece
            if (int(match[1]), int(match[3])) == (token, len(data)):
                return repr(data)[2:-1]
    except (SyntaxError, ValueError):
        pass
    raise ModelFileError(f"line {token} of {path} is not its number, a token and that token's length: {line!r:.80}")


def world_keys(path: Path, size: int) -> Json:
    """Token 0, which has no line, starts and ends a text."""
    lines = re.split(r"\r?\n", read_text(path).rstrip())
    texts = ["<s>", *(_spelling(path, token, line) for token, line in enumerate(lines, 1))]
    if len(texts) > size:
        raise ModelFileError(f"the tokenizer has ids up to {len(lines)}, but config.json's vocab_size is {size}")
    types = [Attr.CONTROL, *[Attr.NORMAL] * len(lines), *[Attr.UNUSED] * (size - len(texts))]
    return {
        "model": "rwkv",
        "tokens": texts + [f"[PAD{token}]" for token in range(len(texts), size)],
        "token_type": np.array(list(map(TOKEN_TYPES.index, types)), np.int32),
        "bos_token_id": 0,
        "eos_token_id": 0,
    } | ({"eot_token_id": texts.index(_TURN_END)} if _TURN_END in texts else {})
