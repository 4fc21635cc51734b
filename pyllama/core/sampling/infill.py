"""The sampler for filling in the middle of code, which would rather stop than guess."""

import copy
import math
from bisect import bisect_left, bisect_right
from typing import Self

import numpy as np

from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.core.tokenizer.vocab import Vocab
from pyllama.errors import NoCandidateError
from pyllama.ggml.types import Array

_EAGERNESS_TO_END = 3
_MIN_PROBABILITY = 0.2


class Infill(Sampler):
    """Leaves only the EOG tokens if they are at all likely, and otherwise the texts that are likely enough."""

    name = "infill"

    def __init__(self, vocab: Vocab) -> None:
        self._vocab, self._eog = vocab, list(vocab.roles.eog)

    def clone(self) -> Self:
        return copy.copy(self)

    def apply(self, candidates: Candidates) -> None:
        candidates.softmax()
        is_eog = self._is_eog(candidates)
        if _EAGERNESS_TO_END * candidates.size * candidates.p[is_eog].sum() > candidates.p[~is_eog].sum():
            _keep_and_rescale(candidates, is_eog)
            candidates.keep_top(candidates.size)
            return
        candidates.keep_top(candidates.size)
        self._pool_prefixes(candidates)
        is_eog = self._is_eog(candidates)
        is_likely = (candidates.p >= _MIN_PROBABILITY) & ~is_eog
        if not is_likely.any():
            self._end(candidates)
            return
        _keep_and_rescale(candidates, is_likely | is_eog)
        least = 1 / (int(is_likely.sum()) + 1)
        _keep_and_rescale(candidates, (candidates.p >= least) | self._is_eog(candidates))

    def _is_eog(self, candidates: Candidates) -> Array:
        return np.isin(candidates.id, self._eog)

    def _pool_prefixes(self, candidates: Candidates) -> None:
        """Where one candidate's text begins another's, the likelier takes both probabilities. The best go first."""
        pieces = [self._vocab.piece(token, False) for token in candidates.id.tolist()]
        by_text = sorted(range(len(pieces)), key=pieces.__getitem__)  # the texts with one beginning are neighbours
        texts = [pieces[at] for at in by_text]
        p, is_gone = candidates.p.tolist(), (candidates.logit == -math.inf).tolist()
        for short, piece in enumerate(pieces):
            if not piece or is_gone[short]:
                continue
            first = bisect_left(texts, piece)
            last = bisect_right(texts, piece, first, key=lambda text: text[: len(piece)])
            for long in sorted(by_text[first:last]):
                if long != short and not is_gone[long] and not is_gone[short]:
                    winner, loser = (long, short) if p[long] > p[short] else (short, long)
                    p[winner], p[loser], is_gone[loser] = p[winner] + p[loser], 0.0, True
        candidates.p = np.array(p, np.float32)
        candidates.logit = np.where(is_gone, np.float32(-math.inf), candidates.logit)
        candidates.sorted = False

    def _end(self, candidates: Candidates) -> None:
        end_of_turn = self._vocab.roles.tokens["eot"]
        token = self._vocab.eos if end_of_turn == NO_TOKEN else end_of_turn
        if token == NO_TOKEN:
            raise NoCandidateError(
                "no token can be chosen: no text is likely enough, and the vocabulary has no EOT or EOS"
            )
        candidates.id = np.array([token], np.int32)
        candidates.logit, candidates.p = np.ones(1, np.float32), np.ones(1, np.float32)


def _keep_and_rescale(candidates: Candidates, which: Array) -> None:
    candidates.keep(which)
    candidates.p = candidates.p / candidates.p.sum()
