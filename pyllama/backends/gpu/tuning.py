"""The kernels' parameters that change their speed and not their meaning. `python -m benchmarks.gpu` sweeps them."""

from collections.abc import Container
from typing import NamedTuple

from pyllama.backends.gpu.language import Features
from pyllama.ggml.extent import FEW_ROWS

MAX_FUSED = FEW_ROWS  # tokens; up to so many, a kernel repeats a little work in each group to save a launch


class Tuning(NamedTuple):
    """Where a field can be 0, that leaves the choice to the shapes."""

    max_untiled: int = MAX_FUSED  # tokens; more are multiplied in tiles, where that keeps the bits or need not
    min_tiled_run: int = 4  # tokens for each expert, on average, from which experts' matmuls are
    tokens_together: int = 8  # that share a read of the weights in an untiled matmul, above MAX_FUSED
    slices: int = 0  # threads or warps that share a quantized row
    unroll: int = 0  # blocks, or runs of plain weights, that a thread of an untiled matmul reads at once
    matvec_groups: int = 2  # for each unit, which share out a quantized matrix's rows; with 0, each has one tile
    prefetched_kib: int = 64  # of weights, that a matvec's group asks the cache for ahead of their use
    rounding_team: int = 4  # threads that share a span of x, in a matvec that rounds it
    attention_rows: int = 0  # query rows in a group, as far as its memory allows
    groups_per_unit: int = 4  # attention's pages are split until there are so many groups
    max_splits: int = 64
    norm_team: int = 0  # threads that share a row of a norm


DEFAULT_TUNING = Tuning()

# What the kernels can take in each field.
TUNING_VALUES: dict[str, Container[int]] = {
    "max_untiled": range(1 << 16),
    "min_tiled_run": range(1 << 16),
    "tokens_together": range(1, 9),
    "slices": (0, 1, 2, 4, 8),
    "unroll": range(9),
    "matvec_groups": range(17),
    "prefetched_kib": range(1025),
    "rounding_team": (1, 2, 4, 8),
    "attention_rows": (0, 4, 8, 16, 32, 64, 128),
    "groups_per_unit": range(1, 257),
    "max_splits": range(1, 1025),
    "norm_team": (0, 32, 64, 128),
}


class Target(NamedTuple):
    """All that lowering knows of a device."""

    features: Features
    units: int  # that run groups side by side
    tuning: Tuning = DEFAULT_TUNING
