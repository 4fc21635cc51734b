"""From text to tokens, and back."""

from typing import Any

from starlette.responses import Response

from pyllama.core.tokenizer import Vocab

from ..body import Fields, Integer
from ..call import Call, Outcome, Route, aside, encoded
from ..errors import Json, blaming
from ..prompts import Prompt, tokens_of

_ENCODED_AT_ONCE = 4096  # tokens: the JSON encoder keeps the GIL until it is done


class TokenizeFields(Fields):
    content: Prompt = []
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


def _tokenized(call: Call) -> Response:
    vocab, fields = call.service.vocab, TokenizeFields.parse(call.data)

    def opening(text: str) -> list[int]:
        return vocab.tokenize(text, fields.add_special, fields.parse_special)

    tokens, parts = tokens_of(vocab, fields.content, "content", opening, fields.parse_special), []
    for start in range(0, len(tokens), _ENCODED_AT_ONCE):
        some = tokens[start : start + _ENCODED_AT_ONCE]
        parts.append(encoded([_with_piece(vocab, token) for token in some] if fields.with_pieces else some)[1:-1])
    return Response(b'{"tokens":[%b]}' % b",".join(parts), media_type="application/json")


def _detokenized(call: Call) -> Json:
    """As in llama.cpp, the pieces are only joined, so a space that the tokenizer added stays."""
    vocab, fields = call.service.vocab, DetokenizeFields.parse(call.data)
    with blaming("tokens"):
        return {"content": b"".join([vocab.piece(token, True) for token in fields.tokens]).decode(errors="replace")}


async def tokenize(call: Call) -> Outcome:
    return await aside(lambda: _tokenized(call))


async def detokenize(call: Call) -> Outcome:
    return await aside(lambda: _detokenized(call))


ROUTES = [Route("POST", "/tokenize", tokenize), Route("POST", "/detokenize", detokenize)]
