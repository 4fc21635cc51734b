import gguf
import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend
from pyllama.errors import UnsupportedError
from pyllama.ggml import GgmlType, constant
from pyllama.ggml.quants import FORMATS, dequantize
from pyllama.ggml.quants.codec import TensorBlocks
from pyllama.ggml.quants.description import byte
from pyllama.ggml.quants.packing import pack
from tests.support.op_cases import QUANTS, random_rows


@pytest.mark.parametrize("type", [type for type in FORMATS if type != GgmlType.Q1_0], ids=lambda type: type.name)
@pytest.mark.parametrize("fill", [None, 0x00, 0x80, 0xFF])
def test_each_format_decodes_as_the_gguf_package_does(type, fill):
    data = random_rows(np.random.default_rng(0), type, 9 if fill is not None else 400, 512, fill)
    expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType(type))
    np.testing.assert_array_equal(dequantize(data, type), expected)
    assert (FORMATS[type].weights, FORMATS[type].nbytes) == (type.block_size, type.block_bytes)


@pytest.mark.parametrize("type", [GgmlType.MXFP4, GgmlType.NVFP4], ids=lambda type: type.name)
def test_every_eight_bit_scale_decodes_as_the_gguf_package_does(type):
    data = random_rows(np.random.default_rng(0), type, 256, type.block_size)
    data[:, 0] = range(256)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(dequantize(data, type), gguf.quants.dequantize(data, type.value))


@pytest.mark.parametrize("type", QUANTS, ids=lambda type: type.name)
def test_packing_undoes_reading(type):
    described, data = FORMATS[type], random_rows(np.random.default_rng(0), type, 500, type.block_size)
    blocks, scales = TensorBlocks(data, described), described.scale_parts()

    def part(name, index):
        if name in scales:
            return scales[name].read(blocks, index)
        return described.code_part(name, index, lambda at: byte(described.codes(blocks, at // 4), at % 4), blocks)

    items = [value.astype(f"<u{size}")[:, None].view(np.uint8) for _, size, value in pack(described, part)]
    np.testing.assert_array_equal(dequantize(np.hstack(items), type), dequantize(data, type))


def test_types_have_the_numbers_and_sizes_of_the_gguf_package():
    for known, sizes in gguf.GGML_QUANT_SIZES.items():
        if known.name in GgmlType.__members__ and known.name != "Q8_1":  # there it has ggml's old float32 scales
            type = GgmlType[known.name]
            assert (type.value, type.block_size, type.block_bytes) == (known.value, *sizes)


def test_a_format_without_a_description_is_named():
    with pytest.raises(UnsupportedError, match="Q8_K"):
        dequantize(np.zeros(292, np.uint8), GgmlType.Q8_K)


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_a_repacked_matrix_reads_back_as_it_was(type):
    matrix = constant(random_rows(np.random.default_rng(0), type, 21, 256), type)
    [repacked] = CpuBackend().load([matrix], {matrix})
    assert repacked.buffer is not matrix.buffer
    np.testing.assert_array_equal(repacked.buffer.read(), matrix.buffer.read())
