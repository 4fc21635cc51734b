"""What is asked of the engine, and what it gives back."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np

from pyllama.core.adapters import Adapters
from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.logits import Logits, whole_row
from pyllama.ggml.types import Floats

Ending = Literal["end of generation", "stop string", "stop rule", "token limit", "context full", "cancelled", "failed"]


@dataclass(frozen=True)
class Limits:
    max_tokens: int = -1  # negative for no limit
    stops: Sequence[str] = ()
    stop_rule: Callable[[list[int], Floats], bool] | None = None  # given all the tokens, and the last one's logits
    keep: int | None = None  # if set, a full context drops the older half of what follows this many tokens


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]  # it may hold images: see media.py
    sampler: Sampler  # this request's own, which has already been told of the prompt
    limits: Limits = Limits()
    shown: Container[int] = ()  # the control tokens that are spelled out in the text
    odds: int | None = None  # if set, each token comes with its odds, and those of this many likeliest others
    prompt_odds: bool = False  # so does each token of the prompt but the first
    watch: Callable[[int, Floats], None] | None = None  # given each position's logits, from `watch_from` on
    watch_from: int = 0
    adapters: Adapters | None = None  # if set, the context is switched to these once no job needs others
    slot: int | None = None  # the sequence to run in, once it is free
    reuses_cache: bool = True
    max_drafted: int | None = None  # a lower limit than the engine's
    on_image: Callable[[int, int], None] | None = None  # before each chunk: how many are read, and of how many
    owner: str = ""  # nothing that is cached for one owner serves another, who could tell from the time or the counts
    returns_logits: bool = False  # with a `max_tokens` of 0: the reply gets those that follow the prompt


class Odds(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any sampler."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]

    @classmethod
    def of(cls, token: int, row: Logits, count: int) -> Self:
        logits = whole_row(row)
        largest = logits.max()
        total = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
        top = Candidates.from_logits(logits).top(count).tolist() if count else []
        return cls(token, logits.item(token) - total, [(other, logits.item(other) - total) for other in top])


class Chunk(NamedTuple):
    """Text that is safe to show, and the tokens since the last chunk, with their odds."""

    text: str
    odds: list[Odds]
    tokens: list[int]


@dataclass
class Reply:
    """Filled in as generation goes, so it is also true of one that was interrupted."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    odds: list[Odds] = field(default_factory=list)
    prompt_odds: list[Odds] = field(default_factory=list)
    ending_odds: Odds | None = None  # of a token that ends generation, which is not in `odds`
    ending: Ending | None = None
    stop: str | None = None
    error: Exception | None = None
    cached_tokens: int = 0  # of the prompt, which were not read again
    slot: int = -1  # where it last ran
    was_shifted: bool = False
    drafted: int = 0  # guesses that were checked
    accepted: int = 0  # those that were right
    prompt_seconds: float = 0.0
    decoding_seconds: float = 0.0  # from the end of the prompt, with sampling and output
    logits: Logits | None = None  # see `Request.returns_logits`
