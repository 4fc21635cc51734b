"""Quantized checkpoints, each with a twin of floats that holds the same values."""

import json
import shutil
from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import architectures

E2M1 = np.array(
    [0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32
)  # from the OCP's Microscaling Formats; a fourth bit is the sign


def _mxfp4(rng, name, values):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    count, columns, rows = values.shape
    codes = rng.integers(0, 16, (count, rows, columns // 32, 32), np.uint8)
    exponents = rng.integers(120, 125, codes.shape[:-1], np.uint8)
    floats = np.concatenate([E2M1, -E2M1])[codes] * 2 ** (exponents[..., None] - np.float32(127))
    parts = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
    return parts, floats.reshape(count, rows, columns).swapaxes(1, 2)


def _fp8(rng, name, values):
    if "_proj" not in name:
        return None
    rows, columns = values.shape
    codes = (values * 99).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.005, 0.02, (-(-rows // 20), -(-columns // 24))).astype(np.float32)
    floats = codes.astype(np.float32) * np.kron(scales, np.ones((20, 24), np.float32))[:rows, :columns]
    return {name: codes, f"{name}_scale_inv": scales}, floats


def _fp8_and_fp4(rng, name, values):
    """As DeepSeek-V4 is published: each scale is a power of two, and the routed experts have four bits."""
    scale = name.removesuffix("weight") + "scale"
    if ".ffn.experts." in name:
        parts, floats = _mxfp4(rng, "down_proj", values.T[None])
        codes, exponents = (part[0] for part in parts.values())
        packed = codes.reshape(len(codes), -1).view(np.int8)
        return {name: packed, scale: exponents.view(ml_dtypes.float8_e8m0fnu)}, floats[0].T
    if not name.endswith(("wq_b.weight", "wo_a.weight")):
        return None
    codes = (values * 99).astype(ml_dtypes.float8_e4m3fn)
    scales = 2.0 ** rng.integers(-8, -5, (len(values) // 32, values.shape[1] // 16))
    floats = codes.astype(np.float32) * np.kron(scales, np.ones((32, 16))).astype(np.float32)
    return {name: codes, scale: scales.astype(ml_dtypes.float8_e8m0fnu)}, floats


def _trits(multiplies, rng, name, values):
    if "_proj" not in name:
        return None
    codes, size = rng.integers(0, 3, values.shape, np.uint8), 2.0 ** rng.integers(-4, -1)
    packed = sum(quarter << 2 * at for at, quarter in enumerate(np.split(codes, 4)))
    scale = np.array([size if multiplies else 1 / size], ml_dtypes.bfloat16)
    return {name: packed, f"{name}_scale": scale}, ((codes - 1.0) * size).astype(np.float32)


METHODS = {
    "mxfp4": ("gpt-oss", _mxfp4, {}),
    "fp8": ("deepseek2-v3", _fp8, {"weight_block_size": [20, 24]}),
    "fp8-and-fp4": ("deepseek4", _fp8_and_fp4, {"quant_method": "fp8", "weight_block_size": [32, 16]}),
    "autobitlinear": ("bitnet", partial(_trits, True), {"quant_method": "bitnet", "linear_class": "autobitlinear"}),
    "bitlinear": ("llama", partial(_trits, False), {"quant_method": "bitnet"}),
}


def write_twins(folder, method, edit=None):
    """The folders of the quantized checkpoint, and of the floats."""
    (case, pack, settings), rng = METHODS[method], np.random.default_rng(0)
    twin = architectures.write_checkpoint(folder / "floats", case, architectures.recorded(case)[0])
    packed, floats = {}, {}
    for name, values in sorted(load_file(twin / "model.safetensors").items()):
        parts, exact = pack(rng, name, values) or ({name: values}, values)
        packed, floats[name] = packed | parts, np.ascontiguousarray(exact)
    if edit:
        edit(packed)
    own = shutil.copytree(twin, folder / method)
    for home, tensors in ((own, packed), (twin, floats)):
        save_file(tensors, home / "model.safetensors", {"format": "pt"})
    config = architectures.CASES[case].config | {"quantization_config": {"quant_method": method} | settings}
    (own / "config.json").write_text(json.dumps(config))
    return own, twin
