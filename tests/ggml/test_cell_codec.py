import gguf
import numpy as np
import pytest

from pyllama.ggml import GgmlType
from pyllama.ggml.ops.attention_ops import CELL_TYPES
from pyllama.ggml.ops.paged import decode_cells, encode_cells, hadamard
from tests.support.op_cases import hard_cells


@pytest.mark.parametrize("type", CELL_TYPES, ids=lambda type: type.name)
def test_cells_round_as_ggml_does(type):
    values = np.concatenate([hard_cells(np.random.default_rng(seed), 96) for seed in range(20)]) + 0.0
    expected = gguf.quantize(values, gguf.GGMLQuantizationType(type))
    assert encode_cells(values, type, 1).tobytes() == expected.tobytes()


def test_the_transform_is_sylvesters():
    matrix = np.ones((1, 1))
    for _ in range(6):
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    x = np.random.default_rng(0).standard_normal((3, 2, 128))
    np.testing.assert_allclose(hadamard(x, 64), (x.reshape(-1, 64) @ matrix / 8).reshape(x.shape), atol=1e-12)


def test_the_transform_spreads_an_outlier():
    x = np.random.default_rng(0).standard_normal((50, 64), np.float32)
    x[:, [5, 40]] = 20
    plain, mixed = (decode_cells(encode_cells(x, GgmlType.Q4_0, size), GgmlType.Q4_0, size) - x for size in (1, 64))
    assert np.linalg.norm(mixed) < 0.6 * np.linalg.norm(plain)
