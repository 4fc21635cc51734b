import gguf
import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend
from pyllama.errors import UnsupportedError
from pyllama.ggml import GgmlType, constant
from pyllama.ggml.quants import FORMATS, dequantize
from tests.support.op_cases import random_rows


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
@pytest.mark.parametrize("fill", [None, 0x00, 0x80, 0xFF])
def test_each_format_decodes_as_the_gguf_package_does(type, fill):
    data = random_rows(np.random.default_rng(0), type, 9, 512, fill)
    expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType(type))
    np.testing.assert_array_equal(dequantize(data, type), expected)
    assert (FORMATS[type].weights, FORMATS[type].nbytes) == (type.block_size, type.block_bytes)


def test_types_have_the_numbers_and_sizes_of_the_gguf_package():
    for known, sizes in gguf.GGML_QUANT_SIZES.items():
        if known.name in GgmlType.__members__ and known.name != "Q8_1":  # there it has ggml's old float32 scales
            type = GgmlType[known.name]
            assert (type.value, type.block_size, type.block_bytes) == (known.value, *sizes)


def test_a_format_without_a_description_is_named():
    with pytest.raises(UnsupportedError, match="Q2_K"):
        dequantize(np.zeros(84, np.uint8), GgmlType.Q2_K)


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_a_repacked_matrix_reads_back_as_it_was(type):
    matrix = constant(random_rows(np.random.default_rng(0), type, 21, 256), type)
    [repacked] = CpuBackend().load([matrix], {matrix})
    assert repacked.buffer is not matrix.buffer
    np.testing.assert_array_equal(repacked.buffer.read(), matrix.buffer.read())
