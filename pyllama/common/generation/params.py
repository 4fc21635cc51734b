"""GenerationParams, which every front end fills in, and the sampler that is built from it."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import IntEnum

from pyllama.common.generation.reasoning_budget import Reasoning, ReasoningBudget
from pyllama.common.sampling import SamplingOptions
from pyllama.core.adapters import Adapters
from pyllama.core.grammar import ConstrainedSampler, Constraint, GrammarSampler
from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.choosers import Greedy
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Floats

StopRule = Callable[[list[int], Floats], bool]  # given all the tokens, and the last one's logits


class UnmaskingOrder(IntEnum):
    """Which masks a diffusion model fills first. The numbers are those of llama.cpp's --diffusion-algorithm."""

    ORIGIN = 0  # as RANDOM
    ENTROPY = 1  # the lowest
    MARGIN = 2  # the widest, between the two likeliest tokens
    RANDOM = 3
    CONFIDENCE = 4  # the likeliest of the sampled tokens


@dataclass(frozen=True)
class DiffusionParams:
    """How a diffusion model unmasks its reply. A 0 stands for what is usual for the model."""

    length: int = 0  # masks, unless `max_tokens` or the context allows fewer
    steps: int = 0
    block_length: int = 0  # unmask from the left, in blocks of so many tokens
    eps: float = 0.0  # or else anywhere, as time falls from 1 to this
    order: int = UnmaskingOrder.CONFIDENCE
    order_temp: float = 0.0
    cfg_scale: float = 0.0  # of classifier-free guidance
    on_step: Callable[[int, int, list[int]], None] | None = None  # given the steps taken, all steps, and the reply

    def __post_init__(self) -> None:
        limits = {"length": 2**31, "steps": 2**31, "block_length": 2**31, "eps": 1, "order": len(UnmaskingOrder)}
        for name, limit in (limits | {"order_temp": math.inf, "cfg_scale": 1000}).items():
            if not 0 <= (value := getattr(self, name)) < limit:
                raise ArgumentError(f"diffusion's {name} must be at least 0 and below {limit}, but is {value}")
        if self.block_length and self.eps:
            raise ArgumentError("diffusion takes a block length or an eps, but not both")


@dataclass(frozen=True)
class GenerationParams:
    """How a reply to a prompt is generated: sampling, limits, constraint, reasoning budget, logprobs and caching."""

    sampling: SamplingOptions | None = None  # None takes the largest logit
    penalizes_prompt: bool = True  # repetition penalties count the prompt's tokens too
    constraint: Constraint | None = None
    reasoning_budget: int = -1  # tokens of reasoning, after which it is ended; negative for no limit
    reasoning: Reasoning | None = None  # how it is marked; None to tell from the prompt's text
    wrap_sampler: Callable[[Sampler], Sampler] | None = None  # for logits processors, and the like

    max_tokens: int = -1  # negative for no limit
    stops: Sequence[str] = ()
    stop_rule: StopRule | None = None
    n_keep: int | None = None  # if set, a context shift drops the older half of what follows this many tokens
    max_drafted: int | None = None  # a lower limit on draft tokens than the engine's

    shown: Container[int] = ()  # the control tokens that are spelled out in the text
    logprobs: int | None = None  # if set, each token comes with its logprob, and this many top logprobs
    prompt_logprobs: bool = False  # so does each token of the prompt but the first
    returns_logits: bool = False  # with a `max_tokens` of 0: the reply gets those that follow the prompt
    on_logits: Callable[[int, Floats], None] | None = None  # given each position's logits, from `logits_from` on
    logits_from: int = 0
    on_image: Callable[[int, int], None] | None = None  # before each chunk: how many are encoded, and of how many

    adapters: Adapters | None = None  # if set, the context is switched to these once no job needs others
    slot: int | None = None  # the sequence to run in, once it is free
    reuses_cache: bool = True  # prefix caching
    owner: str = ""  # nothing that is cached for one owner serves another, who could tell from the time or the counts
    diffusion: DiffusionParams = DiffusionParams()


def build_sampler(
    params: GenerationParams, vocab: Vocab, history: Sequence[int] = (), grammar: GrammarSampler | None = None
) -> Sampler:
    """The sampler of one reply, which follows the tokens of `history`. `grammar` is the constraint, if compiled."""
    sampler: Sampler = params.sampling.chain(vocab) if params.sampling else Greedy()
    for token in history if params.sampling and params.penalizes_prompt else ():
        sampler.accept(token)
    if params.constraint:
        sampler = ConstrainedSampler(sampler, grammar or GrammarSampler(vocab, params.constraint))
    if params.reasoning_budget >= 0:
        reasoning = params.reasoning or Reasoning.after(b"".join([vocab.piece(token, True) for token in history]))
        sampler = ReasoningBudget(sampler, vocab, reasoning, params.reasoning_budget)
    return params.wrap_sampler(sampler) if params.wrap_sampler else sampler
