"""What llama.cpp's completion routes add to generation: two ways to stop, and the probabilities after sampling."""

import re
import time

from pyllama.common.generation import TokenLogprobs
from pyllama.core.grammar import ConstrainedSampler
from pyllama.core.sampling.base import Chain, Sampler, WrappingSampler
from pyllama.core.sampling.candidates import Candidates, Logits
from pyllama.core.sampling.choosers import Greedy
from pyllama.core.tokenizer import Vocab
from pyllama.ggml.types import Floats


class Margin:
    """Passes text on until a new line has fewer than `indent` spaces or tabs. Those it has are the last to pass."""

    def __init__(self, indent: int) -> None:
        self._indent, self.is_crossed = indent, False
        self._blank_start = ""  # the last line end and what follows it, while that is only indentation

    def push(self, text: str) -> str:
        if self.is_crossed or not self._indent:
            return "" if self.is_crossed else text
        joined, seen = self._blank_start + text, len(self._blank_start)
        self._blank_start = ""
        for start in re.finditer("\n[ \t]*", joined):
            if start.end() == len(joined):
                self._blank_start = start[0]
            elif len(start[0]) - 1 < self._indent:
                self.is_crossed = True
                return joined[seen : start.end()]
        return text


class LineRule:
    """Stops at a line that is indented too little, or at the first line end after `seconds`. Zero turns either off."""

    def __init__(self, vocab: Vocab, indent: int, seconds: float) -> None:
        self._vocab, self._margin, self._seconds = vocab, Margin(indent), seconds
        self._since: float | None = None

    def __call__(self, tokens: list[int], _: Floats) -> bool:
        text, now = self._vocab.piece(tokens[-1], True).decode("latin-1"), time.perf_counter()
        self._since = self._since or now
        self._margin.push(text)
        return self._margin.is_crossed or ("\n" in text and 0 < self._seconds < now - self._since)


class PostSamplingProbs(WrappingSampler):
    """Notes the probabilities that each token was drawn with. In `probs` they are not logarithms."""

    name = "observed"

    def __init__(self, sampler: Sampler, count: int) -> None:
        super().__init__(sampler)
        self._count, chain = count, sampler
        while isinstance(chain, ConstrainedSampler | WrappingSampler):
            chain = chain.sampler
        self._is_greedy = isinstance(chain, Chain) and isinstance(chain.samplers[-1], Greedy)
        self.probs: list[TokenLogprobs] = []

    def apply(self, candidates: Candidates) -> None:
        self.sampler.apply(candidates)
        self._note(candidates)

    def apply_to_row(self, logits: Logits) -> Candidates:
        self._note(candidates := self.sampler.apply_to_row(logits))
        return candidates

    def _note(self, candidates: Candidates) -> None:
        token = candidates.id.item(candidates.selected)
        if self._is_greedy:
            self.probs.append(TokenLogprobs(token, 1.0, [(token, 1.0)]))
            return
        top = [(candidates.id.item(at), candidates.p.item(at)) for at in candidates.top(self._count).tolist()]
        self.probs.append(
            TokenLogprobs(token, candidates.p.item(candidates.selected), [pair for pair in top if pair[1]])
        )
