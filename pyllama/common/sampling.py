"""The usual sampling options, and the chain that they make."""

import math
from dataclasses import dataclass, replace
from typing import Self

from pyllama.core.sampling.base import RANDOM_SEED, Chain
from pyllama.core.sampling.choosers import Dist
from pyllama.core.sampling.filters import MinP, TopK, TopP
from pyllama.core.sampling.reweighting import LogitBias, Penalties, Temperature
from pyllama.core.tokenizer import Vocab
from pyllama.ggml.metadata import Metadata


@dataclass(frozen=True)
class SamplingOptions:
    seed: int = RANDOM_SEED
    temp: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    penalty_last_n: int = 64
    penalty_repeat: float = 1.0
    penalty_freq: float = 0.0
    penalty_present: float = 0.0
    ignore_eos: bool = False

    def with_advice(self, metadata: Metadata) -> Self:
        """Take the values that a model's authors put in its general.sampling keys."""
        key = "general.sampling"
        return replace(
            self,
            temp=metadata.number(f"{key}.temp", self.temp),
            top_k=metadata.integer(f"{key}.top_k", self.top_k),
            top_p=metadata.number(f"{key}.top_p", self.top_p),
            min_p=metadata.number(f"{key}.min_p", self.min_p),
            penalty_last_n=metadata.integer(f"{key}.penalty_last_n", self.penalty_last_n),
            penalty_repeat=metadata.number(f"{key}.penalty_repeat", self.penalty_repeat),
        )

    def chain(self, vocab: Vocab) -> Chain:
        return Chain(
            LogitBias(dict.fromkeys(vocab.roles.endings if self.ignore_eos else (), -math.inf)),
            Penalties(self.penalty_last_n, self.penalty_repeat, self.penalty_freq, self.penalty_present),
            TopK(self.top_k),
            TopP(self.top_p, 0),
            MinP(self.min_p, 0),
            Temperature(self.temp),
            Dist(self.seed),
        )
