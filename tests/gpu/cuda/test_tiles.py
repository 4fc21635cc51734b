"""Every tile that tensor cores take. Which one a node gets depends on the card's size, so here each is forced."""

from functools import partial

import numpy as np
import pytest

from pyllama.backends.gpu import attention, matmul
from pyllama.ggml import GgmlType, ops
from pyllama.ggml.quants import FORMATS
from pyllama.ggml.quants.codec import TensorBlocks
from tests.gpu.running import check_case
from tests.gpu.units import steps_of
from tests.support import op_cases
from tests.support.op_cases import QUANTS


def tiles_of(device, build):
    steps = steps_of(build, device.library.driver.features, device.library.driver.units)
    return {tile[1:] if isinstance(tile, matmul.Tile) else tile[:3] for step in steps for tile in _tiles(step)}


def _tiles(step):
    return [value for part in step.unit.parts for name, value in part.options if name == "tile"]


def products(c, type):
    """More than one tile each way, and a last chunk that is part full."""
    width = 5 * type.block_size if type in QUANTS else 176
    x = c.activations(135, width)
    gate, up, plain = (ops.matmul(x, c.matrix(type, rows, width)) for rows in (70, 70, 131))
    return [ops.activate(gate, "silu", up), plain + c.vector(131) + c.floats(135, 131)]


@pytest.mark.parametrize("type", [GgmlType.Q4_0, GgmlType.Q4_K, GgmlType.F16], ids=lambda type: type.name)
@pytest.mark.parametrize("shape", matmul._LARGE_SHAPES, ids=str)
def test_each_large_tile_is_right(device, monkeypatch, shape, type):
    monkeypatch.setattr(matmul, "_LARGE_SHAPES", [shape])
    build = partial(products, type=type)
    assert tiles_of(device, build) == {shape}
    check_case(device, build)


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_a_large_tile_takes_each_format(device, monkeypatch, type):
    monkeypatch.setattr(matmul, "_LARGE_SHAPES", matmul._LARGE_SHAPES[:2])
    width = op_cases.width_for(type)
    check_case(device, lambda c: [ops.matmul(c.activations(50, width), c.matrix(type, 37, width))])


@pytest.mark.parametrize("shape", attention._FLASH_SHAPES, ids=str)
def test_each_tile_of_flash_attention_is_right(device, monkeypatch, shape):
    monkeypatch.setattr(attention, "_FLASH_SHAPES", [shape, attention._FLASH_SHAPES[-1]])
    build = partial(op_cases.attention, heads=6, kv_heads=2, key_width=88, value_width=40)
    assert shape in tiles_of(device, build)
    check_case(device, build)


@pytest.mark.parametrize("type", QUANTS, ids=lambda type: type.name)
def test_scales_have_two_bits_to_spare(type):
    """Tiles multiply them by 1.5 times a power of two, and rely on that being exact."""
    described = FORMATS[type]
    blocks = TensorBlocks(op_cases.random_rows(np.random.default_rng(0), type, 4096, type.block_size), described)
    scales = np.array([described.scale(blocks, group) for group in range(described.weights // described.group)])
    assert scales.dtype == np.float32
    assert scales.any()
    assert not (scales.view(np.uint32) & 3).any()
