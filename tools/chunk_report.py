"""What llama-perplexity and llama-imatrix print as they prefill chunks, in llama.cpp's layout."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from pyllama.common.evaluation.chunks import Chunks
from pyllama.common.evaluation.divergence import Comparison
from pyllama.common.evaluation.perplexity import Estimate

from .console import note, write

T = TypeVar("T")

_DIVERGENCE_PERCENTILES = (100, 99.9, 99, 95, 90, 50, 10, 5, 1, 0.1, 0)
_DELTA_P_PERCENTILES = (100, 99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1, 0)
_PERCENTILE_NAMES: dict[float, str] = {100: "Maximum", 50: "Median", 0: "Minimum"}
_MIN_TOKENS_FOR_STATISTICS = 100
_COLUMNS = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence              Δp RMS"
    "            Same top p\n"
)


def _with_forecast(results: Iterable[T], chunks: Chunks) -> Iterator[T]:
    """The running figures show the progress. A bar would draw over their unfinished line."""
    started = time.monotonic()
    for index, result in enumerate(results):
        if index == 0 and chunks.count > 1:
            minutes = (time.monotonic() - started) * (chunks.count - 1) / 60
            note(f"Reading {chunks.count} chunks of {chunks.size} tokens: about {minutes:.1f} minutes left")
        yield result


def print_perplexity(surprises: Iterable[Estimate], chunks: Chunks, *, as_table: bool = False) -> None:
    perplexity = None
    for index, surprise in enumerate(_with_forecast(surprises, chunks)):
        perplexity = surprise.exp()
        if not as_table:
            write(f"[{index + 1}]{perplexity.value:.4f},")
        else:
            more = f"  {surprise.value:f}  {surprise.error:f}" if chunks.stride == chunks.size else ""
            write(f"{index * chunks.stride:8d}  {perplexity.value:.4f}{more}\n")
    assert perplexity, "there is always a chunk"
    write(f"\nFinal estimate: PPL = {perplexity.value:.4f} +/- {perplexity.error:.5f}\n")


def _both(estimate: Estimate, form: str = "10.6f") -> str:
    return f"{estimate.value:{form}} ± {estimate.error:{form}}"


def _percent(estimate: Estimate, error_width: int = 5) -> str:
    return f"{100 * estimate.value:6.3f} ± {100 * estimate.error:{error_width}.3f} %"


def _percentiles(values: Iterable[float], points: tuple[float, ...]) -> Iterator[tuple[str, float]]:
    for point, value in zip(points, np.percentile(np.fromiter(values, float), points), strict=True):
        yield _PERCENTILE_NAMES.get(point, f"{point:4.1f}%").ljust(7), value


def _summary(c: Comparison) -> Iterator[str]:
    yield "====== Perplexity statistics ======"
    yield f"Mean PPL(Q)                   : {_both(c.surprise.estimate().exp())}"
    yield f"Mean PPL(base)                : {_both(c.base_surprise.estimate().exp())}"
    yield f"Cor(ln(PPL(Q)), ln(PPL(base))): {100 * c.correlation():6.2f}%"
    yield f"Mean ln(PPL(Q)/PPL(base))     : {_both(c.extra_surprise.estimate())}"
    yield f"Mean PPL(Q)/PPL(base)         : {_both(c.extra_surprise.estimate().exp())}"
    yield f"Mean PPL(Q)-PPL(base)         : {_both(c.extra_perplexity())}"
    yield "\n====== KL divergence statistics ======"
    yield f"Mean    KLD: {_both(c.divergence.estimate())}"
    yield from (f"{name} KLD: {value:10.6f}" for name, value in _percentiles(c.divergences, _DIVERGENCE_PERCENTILES))
    yield "\n====== Token probability statistics ======"
    yield f"Mean    Δp: {_percent(c.delta_p.estimate())}"
    yield from (f"{name} Δp: {100 * value:6.3f}%" for name, value in _percentiles(c.delta_ps, _DELTA_P_PERCENTILES))
    yield f"RMS Δp    : {_percent(c.rms_delta_p())}"
    yield f"Same top p: {_percent(c.same_top.estimate())}"


def print_comparison(comparisons: Iterable[Comparison], chunks: Chunks) -> None:
    c = None
    for index, c in enumerate(_with_forecast(comparisons, chunks)):
        cells = (
            f"{index + 1:4d}",
            _both(c.surprise.estimate().exp(), "9.4f"),
            _both(c.extra_surprise.estimate(), "10.5f"),
            _both(c.divergence.estimate(), "10.5f"),
            _percent(c.rms_delta_p(), 6),
            _percent(c.same_top.estimate(), 6),
        )
        write(_COLUMNS * (index == 0) + "    ".join(cells) + "\n")
    assert c, "there is always a chunk"
    if c.surprise.count < _MIN_TOKENS_FOR_STATISTICS:
        note(f"Only {c.surprise.count} tokens were scored, and the statistics need {_MIN_TOKENS_FOR_STATISTICS}.")
    else:
        write("".join(f"\n{line}" for line in _summary(c)) + "\n")
