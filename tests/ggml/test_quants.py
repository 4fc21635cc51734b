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

NOT_IN_THE_PACKAGE = (GgmlType.Q1_0, GgmlType.Q2_0, GgmlType.F8_E4M3)


@pytest.mark.parametrize(
    "type", [type for type in FORMATS if type not in NOT_IN_THE_PACKAGE], ids=lambda type: type.name
)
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


def test_q2_0_has_a_level_of_two_which_its_encoder_never_writes():
    block = np.array([0x00, 0x38, *[0b11100100] * 16], np.uint8)  # a scale of 0.5
    assert dequantize(block, GgmlType.Q2_0).tolist() == [-0.5, 0, 0.5, 1] * 16


def test_every_eight_bit_float_decodes_as_the_ocp_specification_says():
    exponent, mantissa = np.divmod(np.arange(127), 8)
    sizes = [*np.where(exponent, (1 + mantissa / 8) * 2.0 ** (exponent - 7), mantissa / 512), np.nan]
    decoded = dequantize(np.arange(256, dtype=np.uint8), GgmlType.F8_E4M3)
    np.testing.assert_array_equal(decoded, [*sizes, *np.negative(sizes)])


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
