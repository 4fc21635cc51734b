"""From text to tokens, and back."""

from typing import Any

from pyllama.core.tokenizer import Vocab
from pyllama.errors import field_errors

from ..body import Fields, Integer
from ..call import Call, in_thread
from ..errors import Json
from ..prompts import PromptField, tokens_of


class TokenizeFields(Fields):
    content: PromptField = []
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    model: Any = None


class DetokenizeFields(Fields):
    tokens: list[Integer] = []
    model: Any = None


def _with_piece(vocab: Vocab, token: int) -> Json:
    piece = vocab.piece(token, True)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}


@in_thread
def tokenize(call: Call) -> Json:
    vocab, fields = call.service.vocab, TokenizeFields.parse(call.data)

    def opening(text: str) -> list[int]:
        return vocab.tokenize(text, fields.add_special, fields.parse_special)

    tokens = tokens_of(vocab, fields.content, "content", opening, fields.parse_special)
    if not fields.with_pieces:
        return {"tokens": tokens}
    entries = {token: _with_piece(vocab, token) for token in set(tokens)}
    return {"tokens": [entries[token] for token in tokens]}


@in_thread
def detokenize(call: Call) -> Json:
    """As in llama.cpp, the pieces are only joined, so a space that the tokenizer added stays."""
    vocab, fields = call.service.vocab, DetokenizeFields.parse(call.data)
    with field_errors("tokens"):
        return {"content": b"".join([vocab.piece(token, True) for token in fields.tokens]).decode(errors="replace")}
