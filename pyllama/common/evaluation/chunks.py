"""Cuts a long text into chunks as llama.cpp does, and prefills each from an empty cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Context, Outcome
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, LlamaError
from pyllama.ggml.types import Floats, ceil_div, round_up

USUAL_CHUNK_SIZE = 512
SMALLEST_CHUNK = 3  # whose second half has a token to predict
_LOGITS_BYTES = 64 << 20  # that one batch may ask for
_WINDOW_STEP = 256


@dataclass(frozen=True)
class Chunks:
    """A text in chunks to evaluate. Chunk i is `size` tokens from `i * stride`, and its last `scored` are scored."""

    tokens: Sequence[int]
    size: int
    stride: int
    count: int
    scored: int
    starts_with_bos: bool  # in place of its first token, if the vocabulary adds BOS

    def chunk(self, index: int, vocab: Vocab) -> list[int]:
        tokens = list(self.tokens[index * self.stride : index * self.stride + self.size])
        if self.starts_with_bos and vocab.add_bos:
            tokens[0] = vocab.bos
        return tokens


def second_half(size: int) -> int:
    """How many tokens of a chunk are scored. The first half is only their context."""
    return size - 1 - size // 2


def separate_chunks(tokens: Sequence[int], size: int, limit: int | None = None, skipped: int = 0) -> Chunks:
    """Cut a text into chunks that lie side by side. Tokens that fill no whole chunk are left over."""
    _require_length(tokens, size, skipped)
    count = len(tokens) // size - skipped
    return Chunks(tokens[skipped * size :], size, size, min(count, limit or count), second_half(size), True)


def sliding_chunks(tokens: Sequence[int], n_ctx: int, stride: int, limit: int | None = None) -> Chunks:
    """Cut a text into overlapping chunks whose scored ends lie side by side. As in llama.cpp, they get no BOS."""
    size = round_up(n_ctx + stride // 2, _WINDOW_STEP)
    if stride >= size:
        raise ArgumentError(f"a stride of {stride} leaves no context in a window of {size} tokens")
    _require_length(tokens, size)
    count = ceil_div(len(tokens) - size, stride)
    return Chunks(tokens, size, stride, min(count, limit or count), stride, False)


def _require_length(tokens: Sequence[int], size: int, skipped: int = 0) -> None:
    if len(tokens) < (needed := (skipped + 2) * size):
        after = f" after the first {skipped}" if skipped else ""
        raise ArgumentError(f"the text has {len(tokens)} tokens, but two chunks of {size}{after} need {needed}")


def predictions(context: Context, tokens: list[int], scored: int) -> Iterator[tuple[Floats, int]]:
    """Prefill `tokens` as sequence 0. For each of the last `scored`, give the logits that predict it, and the token."""
    first, last = len(tokens) - 1 - scored, len(tokens) - 1  # of the positions whose logits are needed
    max_outputs = max(1, _LOGITS_BYTES // (4 * context.model.hparams.n_vocab))
    start = 0
    while start < len(tokens):
        stop = min(start + context.options.n_batch, len(tokens))
        if min(stop, last) - max(start, first) > max_outputs:
            stop = max(start, first) + max_outputs
        outputs = range(max(start, first), min(stop, last))
        request = BatchRequest(tokens[start:stop], outputs=[at in outputs for at in range(start, stop)])
        with context.lock.held():
            context.cache.pages.truncate(0, start)
            if (outcome := context.decode(request)) != Outcome.DONE:
                raise LlamaError(f"decoding stopped: {outcome.name.lower().replace('_', ' ')}")
            rows = [context.logits(at - outputs.stop) for at in outputs]
        yield from zip(rows, tokens[outputs.start + 1 : outputs.stop + 1], strict=True)
        start = stop
