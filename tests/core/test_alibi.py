import numpy as np
import pytest

from pyllama.core.positions.alibi import alibi_slopes


@pytest.mark.parametrize(
    ("heads", "max_bias", "exponents"),
    [
        (1, 8.0, [8]),
        (8, 8.0, [1, 2, 3, 4, 5, 6, 7, 8]),
        (12, 8.0, [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]),
        (6, 16.0, [4, 8, 12, 16, 2, 6]),
    ],
)
def test_alibi_slopes_are_those_of_transformers(heads, max_bias, exponents):
    np.testing.assert_allclose(alibi_slopes(heads, max_bias), 0.5 ** np.array(exponents), rtol=1e-6)
