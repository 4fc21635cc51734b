"""Embeddings, ranks and hidden states of whole inputs. None of them reads or changes the context's memory."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from pyllama.api.context import core_context, llama_context
from pyllama.core.batch import BatchRequest
from pyllama.core.pooling import Pooling
from pyllama.core.running.context import Context
from pyllama.core.running.steps import Steps, run_steps
from pyllama.core.tokenizer import Vocab
from pyllama.core.tokenizer.vocab import Fragment, as_text, join_texts
from pyllama.errors import ArgumentError, CancelledError
from pyllama.ggml.types import Floats

_INT16_RANGE = 32760


def _context(ctx: llama_context | Context) -> Context:
    """Programs on the flat API give a handle."""
    return ctx if isinstance(ctx, Context) else core_context(ctx)


def embed(
    ctx: llama_context | Context, inputs: Sequence[Sequence[int]], pooling: Pooling | None = None
) -> list[Floats]:
    """Embed each input, pooled by default as the context is: (n_embd,), (tokens, n_embd) or (n_cls_out,) for ranks."""
    context = _context(ctx)
    return _pooled(context, inputs, context.options.pooling if pooling is None else pooling, "input {}")


def rerank(ctx: llama_context | Context, query: str, documents: Sequence[str]) -> list[float]:
    """The classifier's first output for the query beside each document. Special tokens in the texts stay text."""
    context = _context(ctx)
    context.heads.require_classifier()
    if isinstance(documents, str | bytes):
        raise ArgumentError("the documents must be a list of texts, not one text")
    pairs = [joined_tokens(context.model.vocab, [query, document]) for document in documents]
    return [float(scores[0]) for scores in _pooled(context, pairs, Pooling.RANK, "the query with document {}")]


def joined_tokens(vocab: Vocab, texts: Sequence[str | bytes], parse_special: bool = False) -> list[int]:
    """Texts as one input of a classifier: BERT's `[CLS] a [SEP] b [SEP]`, or RoBERTa's `<s> a </s> </s> b </s>`.

    A model that has a prompt for ranking gets a query and a document in that.
    """
    if vocab.ranking_prompt and len(texts) == 2:
        return _prompted(vocab, {"{query}": as_text(texts[0]), "{document}": as_text(texts[1])}, parse_special)
    tokens, *others = (vocab.tokenize(text, True, parse_special) for text in texts)
    separator = vocab.roles.tokens["sep"]
    between = [separator] if separator >= 0 and vocab.doubles_sep else []
    for other in others:
        tokens += between + other[len(vocab.opening) :]
    return tokens


def _prompted(vocab: Vocab, texts: dict[str, str], parse_special: bool) -> list[int]:
    fragments: list[Fragment] = []
    for part in re.split(r"(\{query\}|\{document\})", vocab.ranking_prompt):
        fragments += vocab.split_special(texts.get(part, part), parse_special or part not in texts)
    return vocab.encode_fragments(join_texts(fragments), starts_text=True)  # a word takes the prompt's space before it


def hidden_states(ctx: llama_context | Context, tokens: Sequence[int], layers: Sequence[int]) -> list[Floats]:
    """The hidden states, (tokens, n_embd), at each of `layers`, which index transformers' `hidden_states`.

    So 0 is the input of the first layer, i is the output of the i-th, and the last has had the model's final norm.
    """
    context = _context(ctx)
    count = context.model.encoder.hparams.n_layer + 1
    for layer in layers:
        if not isinstance(layer, int | np.integer) or not -count <= layer < count:
            raise ArgumentError(f"there is no hidden state {layer!r}: this model has {-count} to {count - 1}")
    request = BatchRequest(checked_input(context, tokens, "the input"))
    depths = tuple(int(layer) % count for layer in layers)
    with context.lock.held():
        return _unless_aborted(context.hidden_states(request, depths)) if depths else []


def truncated(context: Context, tokens: list[int]) -> list[int]:
    """The input cut to what the context holds, as sentence-transformers cuts it: a closing special token stays."""
    vocab, length = context.model.vocab, context.max_seq_len
    if len(tokens) <= length:
        return tokens
    closing = tokens[-1:] if tokens[-1] in (vocab.eos, vocab.roles.tokens["sep"]) else []
    return tokens[: length - len(closing)] + closing


def normalize(vectors: ArrayLike, kind: int) -> Floats:
    """Normalize the last axis. -1 changes nothing, 0 scales the largest magnitude to 32760, and p the p-norm to 1."""
    if not isinstance(kind, int | np.integer) or kind < -1:
        raise ArgumentError(f"the normalization must be -1, 0 or the p of a p-norm, but is {kind!r}")
    values = np.array(vectors, np.float64)
    if kind >= 0:
        largest = np.abs(values).max(axis=-1, keepdims=True, initial=0)
        values /= np.where(largest > 0, largest, 1)  # first, so that no power overflows
        if kind == 0:
            values *= _INT16_RANGE
        else:
            values /= np.maximum(np.linalg.norm(values, int(kind), axis=-1, keepdims=True), 1)  # 0 stays 0
    return values.astype(np.float32)


def checked_input(context: Context, tokens: Sequence[int], name: str) -> list[int]:
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Sequence | np.ndarray):
        raise ArgumentError(f"{name} must be a list of tokens, but is {tokens!r:.60}")
    if len(tokens) == 0:
        raise ArgumentError(f"{name} is empty")
    context.require_fit(len(tokens), name)
    try:
        return [int(context.model.vocab.checked(token)) for token in tokens]
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None


def packed(context: Context, inputs: list[list[int]]) -> Iterator[list[list[int]]]:
    """Group inputs into runs that fill a micro-batch. A longer input goes by itself."""
    group: list[list[int]] = []
    for tokens in inputs:
        if group and (
            len(group) == context.options.n_seq_max or sum(map(len, group)) + len(tokens) > context.options.n_ubatch
        ):
            yield group
            group = []
        group.append(tokens)
    if group:
        yield group


def _pooled(context: Context, inputs: Sequence[Sequence[int]], pooling: Pooling, name: str) -> list[Floats]:
    results: list[Floats] = []
    for group in packed(context, [checked_input(context, tokens, name.format(at)) for at, tokens in enumerate(inputs)]):
        with context.lock.held():
            results += run_steps(pooling_steps(context, group, pooling))
    return results


def pooling_steps(context: Context, group: list[list[int]], pooling: Pooling) -> Steps[list[Floats]]:
    """Embed a group from `packed`. Hold the context's lock for each step."""
    sequences: list[tuple[int, ...]] = [(at,) for at, tokens in enumerate(group) for _ in tokens]
    request = BatchRequest([token for tokens in group for token in tokens], sequences=sequences)
    [states] = _unless_aborted((yield from context.hidden_state_steps(request, (-1,))))
    ends = list(accumulate(map(len, group)))
    return [context.heads.embeddings(own, pooling) for own in np.split(states, ends[:-1])]


def _unless_aborted(states: list[Floats] | None) -> list[Floats]:
    if states is None:
        raise CancelledError("the abort callback stopped the computation")
    return states
