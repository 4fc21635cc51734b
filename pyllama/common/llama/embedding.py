"""A Llama's embeddings, rankings and hidden states. They leave cached prompts as they are."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyllama.common import embedding
from pyllama.common.llama.base import LlamaBase
from pyllama.common.llama.calls import Json, TextOrTokens
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Floats
from pyllama.runtime import constants as c

log = logging.getLogger(__name__)


class Embedding(LlamaBase):
    def pooling_type(self) -> int:
        return int(self.engine.context.options.pooling)

    def _vectors(self, inputs: list[list[int]]) -> list[Floats]:
        vectors, options = embedding.embed(self.engine.context, inputs), self._options
        if options.embedding or options.pooling_type != c.LLAMA_POOLING_TYPE_UNSPECIFIED:
            return vectors
        return [vector.mean(axis=0) if vector.ndim > 1 else vector for vector in vectors]

    def _input_tokens(self, given: TextOrTokens, truncate: bool) -> list[int]:
        is_text = isinstance(given, str | bytes)
        tokens = self._vocab.tokenize(given, True, True) if is_text else self._prompt_tokens(given)  # type: ignore[arg-type]
        kept = embedding.truncated(self.engine.context, tokens) if truncate else tokens
        if len(kept) < len(tokens):
            log.warning("an input of %d tokens is cut to %d; truncate=False refuses it instead", len(tokens), len(kept))
        return kept

    def embed(
        self,
        input: TextOrTokens | Sequence[TextOrTokens],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """A list of floats for each input or, with no pooling, for each of its tokens. One input gives one result."""
        is_single = _is_single(input)
        inputs = [self._input_tokens(one, truncate) for one in ([input] if is_single else input)]  # type: ignore[arg-type]
        vectors = self._vectors(inputs)
        results = [(embedding.normalize(vector, 2) if normalize else vector).tolist() for vector in vectors]
        result = results[0] if is_single else results
        return (result, sum(map(len, inputs))) if return_count else result

    def create_embedding(
        self, input: TextOrTokens | Sequence[TextOrTokens], model: str | None = None, truncate: bool = False
    ) -> Json:
        """A generative model that was opened without `embedding` gives the mean over each input's tokens."""
        inputs = [input] if _is_single(input) else input
        vectors, count = self.embed(inputs, truncate=truncate, return_count=True)  # type: ignore[arg-type]
        return {
            "object": "list",
            "data": [{"object": "embedding", "embedding": vector, "index": at} for at, vector in enumerate(vectors)],
            "model": self.model_path if model is None else model,
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        """A reranking model's score for each document. Higher is more relevant."""
        return embedding.rerank(self.engine.context, query, documents)

    def hidden_states(self, prompt: TextOrTokens, layer: int = -1) -> Floats:
        """(tokens, n_embd). As in transformers, 0 is the embedding, i follows block i, and the last is normalized."""
        tokens = self._input_tokens(prompt, truncate=False)
        return embedding.hidden_states(self.engine.context, tokens, [layer])[0]


def _is_single(given: object) -> bool:
    if isinstance(given, str | bytes):
        return True
    if not isinstance(given, Sequence | np.ndarray):
        raise ArgumentError(f"the input must be text or a list, not {given!r:.60}")
    return len(given) > 0 and isinstance(given[0], int | np.integer)
