"""What the engine gives back: text, tokens and logprobs."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np

from pyllama.core.sampling.candidates import Candidates, Logits, whole_row

FinishReason = Literal[
    "end of generation", "stop string", "stop rule", "token limit", "context full", "cancelled", "failed"
]


class TokenLogprobs(NamedTuple):
    """A token's logprob, and the top logprobs at its position. They are the model's own, before any sampler."""

    token: int
    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, token: int, row: Logits, count: int) -> Self:
        logits = whole_row(row)
        largest = logits.max()
        total = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
        top = Candidates.from_logits(logits).top(count).tolist() if count else []
        return cls(token, logits.item(token) - total, [(other, logits.item(other) - total) for other in top])


class ReplyChunk(NamedTuple):
    """Text that is safe to show, and the tokens since the last chunk, with their logprobs."""

    text: str
    logprobs: list[TokenLogprobs]
    tokens: list[int]


@dataclass
class Reply:
    """A job's result. It is filled in as generation goes, so it is also true of one that was interrupted."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    eog_logprobs: TokenLogprobs | None = None  # of a token that ends generation, which is not in `logprobs`
    finish_reason: FinishReason | None = None
    stop: str | None = None
    error: Exception | None = None
    cached_tokens: int = 0  # of the prompt, which needed no prefill
    slot: int = -1  # where it last ran
    was_shifted: bool = False
    drafted: int = 0  # draft tokens that were checked
    accepted: int = 0  # those that were right
    prompt_seconds: float = 0.0
    decoding_seconds: float = 0.0  # from the end of the prompt, with sampling and output
    logits: Logits | None = None  # see `GenerationParams.returns_logits`
