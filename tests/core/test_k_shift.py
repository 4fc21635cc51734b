import numpy as np
import pytest

from pyllama.core.positions.rope import KShift
from pyllama.ggml import Graph, ReferenceBackend, constant, index_input, ops


@pytest.mark.parametrize("interleaved", [True, False])
def test_shifted_keys_equal_those_rotated_at_the_new_position(interleaved):
    """Only 10 of each head's 24 elements rotate, and the magnitude is not 1."""
    keys, frequencies = np.random.default_rng(0).standard_normal((3, 2, 24)), np.geomspace(1, 1e-3, 5, dtype=np.float32)
    positions = index_input((3,), 2**31)
    rotated = ops.rope(constant(keys), ops.rope_table(positions, constant(frequencies), 1.3), interleaved=interleaved)
    program = ReferenceBackend().compile(Graph([rotated], []))
    [old], [new] = (program.run({positions: at}) for at in ([5, 900_000, 7], [0, 3, 70]))
    np.testing.assert_allclose(KShift(frequencies, interleaved).by([-5, -899_997, 63])(old), new, atol=2e-6)
