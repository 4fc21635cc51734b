"""What llama-embedding prints, in each of llama.cpp's formats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pyllama.common.embedding import normalize
from pyllama.core.pooling import Pooling
from pyllama.ggml.types import Floats

FORMATS = ("", "array", "json", "json+", "raw")

_MAX_SHOWN = 16  # numbers of each embedding, where there are several
_ENDS_SHOWN = 3  # at each end of a token's


@dataclass(frozen=True)
class Report:
    prompts: Sequence[str]
    rows: Floats  # one for each prompt or, without pooling, for each token
    pooling: Pooling
    labels: Sequence[str]
    whole_numbers: bool

    def pieces(self, format: str) -> Iterator[str]:
        if format == "raw":
            yield from (self._exact(row, " ") + "\n" for row in self.rows)
        elif format == "array":
            yield "[" + ",".join(f"[{self._exact(row, ',')}]" for row in self.rows) + "]\n"
        elif format:
            yield from self._json(with_similarities=format == "json+" and len(self.prompts) > 1)
        else:
            yield "\n"
            yield from self._ranks() if self.pooling == Pooling.RANK else self._readable()
        yield "\n"

    def _exact(self, row: Floats, separator: str) -> str:
        return separator.join(format(value, ".0f" if self.whole_numbers else ".7f") for value in row.tolist())

    def _aligned(self, row: Floats) -> str:
        return "".join(format(value, "6.0f" if self.whole_numbers else "9.6f") + " " for value in row.tolist())

    def _similarities(self) -> Iterator[list[str]]:
        units = normalize(self.rows, 2).astype(np.float64)
        for unit in units:
            yield [f"{cosine:6.2f}" for cosine in (units @ unit).tolist()]

    def _json(self, with_similarities: bool) -> Iterator[str]:
        yield '{\n  "object": "list",\n  "data": ['
        for at, row in enumerate(self.rows):
            fields = ('"object": "embedding"', f'"index": {at}', f'"embedding": [{self._exact(row, ",")}]')
            yield ("," if at else "") + "\n    {\n      " + ",\n      ".join(fields) + "\n    }"
        yield "\n  ]"
        if with_similarities:
            yield ',\n  "cosineSimilarity": ['
            for at, cosines in enumerate(self._similarities()):
                yield ("," if at else "") + f"\n    [{', '.join(cosines)} ]"
            yield "\n  ]"
        yield "\n}\n"

    def _ranks(self) -> Iterator[str]:
        for at, scores in enumerate(self.rows.tolist()):
            for index, score in enumerate(scores):
                label = f" [{self.labels[index] or index}]" if len(scores) > 1 else ""
                yield f"rerank score {at}: {score:8.3f}{label}\n"

    def _readable(self) -> Iterator[str]:
        is_pooled, is_alone = self.pooling != Pooling.NONE, len(self.prompts) == 1
        for at, row in enumerate(self.rows):
            if is_pooled:
                yield f"embedding {at}: {self._aligned(row if is_alone else row[:_MAX_SHOWN])}\n"
            else:
                yield f"embedding {at}: {self._aligned(row[:_ENDS_SHOWN])} ... {self._aligned(row[-_ENDS_SHOWN:])}\n"
        if is_pooled and not is_alone:
            yield "\ncosine similarity matrix:\n\n" + "".join(f"{prompt:>6.6} " for prompt in self.prompts) + "\n"
            for prompt, cosines in zip(self.prompts, self._similarities(), strict=True):
                yield f"{' '.join(cosines)} {prompt:1.10}\n"
