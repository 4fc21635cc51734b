"""The vocabulary, and tokenization."""

from collections.abc import Sequence

from pyllama.api.handles import Handle, unwrap
from pyllama.core.tokenizer import Vocab
from pyllama.runtime import constants as c
from pyllama.runtime.model import VOCAB_TYPES


class llama_vocab(Handle[Vocab]):
    __slots__ = ()


def _vocab(vocab: llama_vocab) -> Vocab:
    return unwrap(vocab, llama_vocab)


def llama_tokenize(vocab: llama_vocab, text: str | bytes, add_special: bool, parse_special: bool) -> list[int]:
    """`add_special` adds BOS and EOS if the model wants them. `parse_special` reads control tokens in the text."""
    return _vocab(vocab).tokenize(text, bool(add_special), bool(parse_special))


def llama_token_to_piece(vocab: llama_vocab, token: int, lstrip: int, special: bool) -> bytes:
    """Drops up to `lstrip` leading spaces. Control tokens are empty unless `special`. May be part of a character."""
    piece = _vocab(vocab).piece(token, special)
    return piece[:lstrip].lstrip(b" ") + piece[lstrip:] if lstrip > 0 else piece


def llama_detokenize(vocab: llama_vocab, tokens: Sequence[int], remove_special: bool, unparse_special: bool) -> bytes:
    """`remove_special` drops the BOS and EOS that tokenizing adds. `unparse_special` spells out control tokens."""
    return _vocab(vocab).detokenize(tokens, remove_special, unparse_special)


def llama_vocab_type(vocab: llama_vocab) -> int:
    return VOCAB_TYPES[_vocab(vocab).kind]


def llama_vocab_n_tokens(vocab: llama_vocab) -> int:
    return len(_vocab(vocab))


def llama_vocab_get_text(vocab: llama_vocab, token: int) -> str:
    """The token as the file spells it."""
    return _vocab(vocab).texts[_vocab(vocab).checked(token)]


def llama_vocab_get_score(vocab: llama_vocab, token: int) -> float:
    return float(_vocab(vocab).scores[_vocab(vocab).checked(token)])


def llama_vocab_get_attr(vocab: llama_vocab, token: int) -> int:
    return int(_vocab(vocab).attrs[_vocab(vocab).checked(token)])


def llama_vocab_is_eog(vocab: llama_vocab, token: int) -> bool:
    """Whether the token ends generation."""
    return token in _vocab(vocab).roles.eog


def llama_vocab_is_control(vocab: llama_vocab, token: int) -> bool:
    return bool(llama_vocab_get_attr(vocab, token) & c.LLAMA_TOKEN_ATTR_CONTROL)


def llama_vocab_nl(vocab: llama_vocab) -> int:
    return _vocab(vocab).newline


def llama_vocab_get_add_bos(vocab: llama_vocab) -> bool:
    return _vocab(vocab).add_bos


def llama_vocab_get_add_eos(vocab: llama_vocab) -> bool:
    return _vocab(vocab).add_eos


def llama_vocab_get_add_sep(vocab: llama_vocab) -> bool:
    return _vocab(vocab).add_sep


def llama_vocab_bos(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["bos"]


def llama_vocab_eos(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["eos"]


def llama_vocab_eot(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["eot"]


def llama_vocab_sep(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["sep"]


def llama_vocab_pad(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["pad"]


def llama_vocab_mask(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["mask"]


def llama_vocab_fim_pre(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["fim_pre"]


def llama_vocab_fim_suf(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["fim_suf"]


def llama_vocab_fim_mid(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["fim_mid"]


def llama_vocab_fim_pad(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["fim_pad"]


def llama_vocab_fim_rep(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["fim_rep"]


def llama_vocab_fim_sep(vocab: llama_vocab) -> int:
    return _vocab(vocab).roles.tokens["fim_sep"]
