"""ALiBi's slopes, and the buckets of T5's relative position bias."""

import numpy as np

from pyllama.errors import ModelFileError
from pyllama.ggml.types import Array, Floats

_LONGEST_REACH = 1 << 16


def alibi_slopes(heads: int, max_bias: float) -> Floats:
    """Each head's slope. A power of two fall evenly to 2**-max_bias; others lie halfway between, steepest first."""
    regular = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(regular) + 1, np.arange(heads - regular) + 0.5])
    slopes: Floats = np.exp2(-max_bias * steps / regular).astype(np.float32)
    return slopes


def relative_position_buckets(n_buckets: int, reach: int, causal: bool) -> Array:
    """T5's bucket for each distance from `-reach` to `reach`. Unless `causal`, each direction has half of them.

    Of a direction's, half hold one distance each, and the others grow geometrically up to `reach`.
    """
    each = n_buckets if causal else n_buckets // 2
    if not 1 <= (exact := each // 2) < reach <= _LONGEST_REACH:
        raise ModelFileError(f"{n_buckets} buckets of relative positions cannot reach a distance of {reach}")
    distances = np.arange(-reach, reach + 1)
    far = np.maximum(-distances, 0) if causal else np.abs(distances)
    share = np.log(np.maximum(far, exact) / exact) / np.log(reach / exact)
    wide = exact + (share * (each - exact) + 1e-9).astype(int)  # a bucket may start exactly at a distance
    buckets: Array = np.where(far < exact, far, np.minimum(wide, each - 1)) + (0 if causal else each * (distances > 0))
    return buckets
