import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend, encoder
from pyllama.backends.cpu.isa import host_isas
from pyllama.errors import ModelFileError
from pyllama.ggml import GgmlType, constant
from pyllama.ggml.quants import dequantize
from tests.support import probes
from tests.support.op_cases import QUANTS, fenced, random_rows

RECORDED = probes.recorded("encodings")
ALWAYS_BY_RULE = ("Q8_0", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "MXFP4", "F8_E4M3")
BY_RULE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", *ALWAYS_BY_RULE, *(f"{name} with importance" for name in ALWAYS_BY_RULE))


def encode(values, type, importance=None, source=None, **options):
    tensor = constant(fenced(values), source)
    pieces = [piece.copy() for piece in encoder.encode(CpuBackend(**options), tensor, type, importance)]
    return np.concatenate(pieces).reshape(*values.shape[:-1], -1)


def check_against_ggml(label, **options):
    type, (values, _) = GgmlType[label.split()[0]], probes.weights_and_importance()
    importance = probes.importances()[label.removeprefix(type.name)]
    data = encode(values, type, importance, **options)
    error = probes.squared_error(dequantize(data, type), values, importance)
    assert error <= 1.01 * RECORDED[label]["error"]
    if label in BY_RULE:  # the same bytes must also decode alike, which checks what the gguf package lacks
        assert probes.digest(data.tobytes(), brief=True) == RECORDED[label]["bytes"]
        assert error == pytest.approx(RECORDED[label]["error"], rel=1e-9)


@pytest.mark.parametrize("label", RECORDED)
def test_the_error_is_no_more_than_ggmls(label):
    check_against_ggml(label)


@pytest.mark.parametrize("isa", [isa.name for isa in host_isas()[1:]])
@pytest.mark.parametrize("label", ["Q5_1", "Q8_0", "Q4_K with importance", "IQ4_XS", "IQ3_XXS"])
def test_on_the_other_instruction_sets_too(label, isa):
    check_against_ggml(label, isa=isa)


@pytest.mark.parametrize("type", QUANTS, ids=lambda type: type.name)
def test_odd_rows_and_odd_importance_give_finite_weights_near_the_originals(type):
    normal = np.random.default_rng(0).standard_normal(256)
    largest = 2000 if type == GgmlType.NVFP4 else 60000
    spike = np.eye(256)[7]
    rows = [0 * normal, 1e-40 * normal, 1e-12 * normal, np.ones(256), -np.ones(256), np.abs(normal) + 5, spike]
    values = np.array([*rows, largest * np.sign(normal), normal + 1000 * spike], np.float32)
    for importance in (np.zeros(256), spike, 1e30 * np.exp(4 * normal), np.full(256, 1e-38)):
        decoded = dequantize(encode(values, type, importance.astype(np.float32)), type)
        assert np.isfinite(decoded).all()
        assert np.abs(decoded[:3]).max() < 1e-6
        weighing = importance if importance.any() and type.name not in ALWAYS_BY_RULE else 1.0
        for made, row in zip(decoded[3:], values[3:], strict=True):
            assert probes.squared_error(made, row, weighing) <= probes.squared_error(0 * row, row, weighing)


def test_a_ternary_matrix_is_kept_exactly():
    values = np.random.default_rng(0).integers(-1, 2, (3, 512)).astype(np.float32) * 0.375
    for type in (GgmlType.TQ1_0, GgmlType.TQ2_0, GgmlType.Q2_0):
        np.testing.assert_array_equal(dequantize(encode(values, type), type), values)


def test_pieces_threads_and_stacking_change_no_byte(monkeypatch):
    values, importance = probes.weights_and_importance()
    each = [encode(values, GgmlType.Q4_K, weighing, threads=1) for weighing in (importance, importance[::-1])]
    monkeypatch.setattr(encoder, "_WEIGHTS_PER_THREAD", 1)
    stacked = encode(np.stack([values, values]), GgmlType.Q4_K, np.append(importance, importance[::-1]), threads=2)
    np.testing.assert_array_equal(stacked, each)
    assert not np.array_equal(*each)


@pytest.mark.parametrize("source", [GgmlType.BF16, GgmlType.Q4_K, GgmlType.IQ2_XS], ids=lambda type: type.name)
def test_any_format_can_be_the_source(source):
    data = random_rows(np.random.default_rng(0), source, 11, 512)
    np.testing.assert_array_equal(encode(data, GgmlType.F32, source=source).view(np.float32), dequantize(data, source))


def test_floats_round_to_even():
    values = np.array([[1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, -3e-8]], np.float32)
    np.testing.assert_array_equal(encode(values, GgmlType.F16).view(np.float16), values.astype(np.float16))
    assert dequantize(encode(values, GgmlType.BF16), GgmlType.BF16)[0, :3].tolist() == [1, 1 + 2**-6, 1]


def test_eight_bit_floats_round_to_even_and_stay_in_range():
    codes = np.arange(0x7F, dtype=np.uint8)
    sizes = dequantize(codes, GgmlType.F8_E4M3)
    middles = (sizes[:-1] + sizes[1:]) / 2
    values = np.array([sizes[1:], middles, np.nextafter(middles, 0), np.nextafter(middles, 512)])
    expected = np.array([codes[1:], codes[1:] & 0xFE, codes[:-1], codes[1:]])
    np.testing.assert_array_equal(encode(np.vstack([values, -values]), GgmlType.F8_E4M3), [*expected, *expected | 0x80])
    with pytest.raises(ModelFileError, match="449, which F8_E4M3 cannot store"):
        encode(np.full((1, 8), 449, np.float32), GgmlType.F8_E4M3)
    with pytest.raises(ModelFileError, match="NaN"):
        encode(np.full((1, 8), 0xFF, np.uint8), GgmlType.F32, source=GgmlType.F8_E4M3)


@pytest.mark.parametrize(("bad", "words"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e5, "Q4_K cannot store")])
def test_a_weight_that_the_type_cannot_hold_is_refused(bad, words):
    values = np.ones((21, 256), np.float32)
    values[20, 255] = bad
    with pytest.raises(ModelFileError, match=words):
        encode(values, GgmlType.Q4_K)
