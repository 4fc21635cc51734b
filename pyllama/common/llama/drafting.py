"""The objects that a Llama takes as `draft_model`, other than a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyllama.common.generation import Speculation, ngram_lookup
from pyllama.common.generation.speculative.cost_model import DraftSource
from pyllama.common.generation.speculative.draft_tokens import DraftToken
from pyllama.common.llama.extras import TokenArray
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError
from pyllama.files import StrPath

_CALLERS = DraftSource("caller", 0.6)


class LlamaDraftModel(ABC):
    @abstractmethod
    def __call__(self, input_ids: TokenArray, /, **kwargs: Any) -> TokenArray:
        """Draft tokens: those that are likely to follow."""


@dataclass
class LlamaPromptLookupDecoding(LlamaDraftModel):
    """N-gram lookup. `max_ngram_size` has no effect, as the longest match is taken."""

    max_ngram_size: int = 2
    num_pred_tokens: int = 10

    def __call__(self, input_ids: TokenArray, /, **kwargs: Any) -> TokenArray:
        draft_tokens = ngram_lookup(np.asarray(input_ids).tolist(), self.num_pred_tokens)
        return np.array([one.token for one in draft_tokens], np.int32)


@dataclass
class LlamaMultiTokenPrediction:
    """Drafts with the model's MTP layer, or with that of the file at `path`."""

    num_pred_tokens: int = Speculation.n_max
    path: StrPath | None = None


def speculation_by(drafter: object, vocab: Vocab) -> Speculation:
    if drafter is None:
        return Speculation()
    if type(drafter) is LlamaPromptLookupDecoding:
        return Speculation(drafter.num_pred_tokens, ngram_lookup)
    if not callable(drafter):
        kinds = "a path, a Llama, a LlamaDraftModel or a LlamaMultiTokenPrediction"
        raise ArgumentError(f"draft_model must be {kinds}, not {drafter!r:.60}")

    def lookup(tokens: list[int], n_max: int) -> list[DraftToken]:
        return [
            DraftToken(int(vocab.checked(token)), _CALLERS) for token in drafter(np.array(tokens, np.int32))[:n_max]
        ]

    return Speculation(lookup=lookup)
