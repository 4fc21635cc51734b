"""Quantized checkpoints, each with a twin of floats that holds the same values."""

import json
import shutil
from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from pyllama.ggml import GgufFile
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


def _nvfp4_and_mxfp8(rng, name, values):
    """As Inkling 2 Mini is published: a stack of experts is in one or the other."""
    if not name.endswith(("w13_weight", "w2_weight")):
        return None
    if "layers.1." in name:
        codes = (values * 99).astype(ml_dtypes.float8_e4m3fn)
        exponents = rng.integers(118, 123, (*values.shape[:2], values.shape[2] // 32), np.uint8)
        floats = codes.astype(np.float32) * (2 ** (exponents - np.float32(127))).repeat(32, axis=2)
        return {name: codes, f"{name}_scale": exponents}, floats
    codes, largest = rng.integers(0, 16, values.shape, np.uint8), rng.uniform(0.5, 2, len(values)).astype(np.float32)
    scales = rng.uniform(1, 448, (*values.shape[:2], values.shape[2] // 16)).astype(ml_dtypes.float8_e4m3fn)
    floats = np.concatenate([E2M1, -E2M1])[codes] * scales.astype(np.float32).repeat(16, axis=2)
    parts = {name: codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scale": scales, f"{name}_amax": largest}
    parts[f"{name}_outer_scale_denominator"] = np.float32([2688])
    return parts, floats * (largest / np.float32(2688))[:, None, None]


def _trits(multiplies, rng, name, values):
    if "_proj" not in name:
        return None
    codes, size = rng.integers(0, 3, values.shape, np.uint8), 2.0 ** rng.integers(-4, -1)
    packed = sum(quarter << 2 * at for at, quarter in enumerate(np.split(codes, 4)))
    scale = np.array([size if multiplies else 1 / size], ml_dtypes.bfloat16)
    return {name: packed, f"{name}_scale": scale}, ((codes - 1.0) * size).astype(np.float32)


def _words(codes, bits):
    """Along the last axis, the first lowest."""
    shifted = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits, np.uint32)
    return shifted.sum(-1, np.uint32).view(np.int32)


def _integers(rng, shape, bits):
    """Codes, each column's group, and the groups' zero points and scales. A group's 16 columns are scattered."""
    groups = rng.permutation(shape[1]).astype(np.int32) // 16
    zeros = rng.integers(1, 2**bits, (shape[0], shape[1] // 16))
    return rng.integers(0, 2**bits, shape), groups, zeros, (rng.uniform(0.1, 0.3, zeros.shape) / 2**bits).astype("f2")


def _gptq(bits, less, rng, module, values):
    codes, groups, zeros, scales = _integers(rng, values.shape, bits)
    parts = {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(zeros.T - less, bits),
        "scales": scales.T,
        "g_idx": groups,
    }
    return parts, (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]


def _pack_quantized(rng, module, values):
    codes, _, zeros, scales = _integers(rng, values.shape, 4)
    parts = {"weight_packed": _words(codes, 4), "weight_scale": scales, "weight_shape": np.int64(values.shape)}
    if "mlp" in module:
        parts["weight_zero_point"] = _words(zeros.T, 4).T
    return parts, (codes - (zeros.repeat(16, 1) if "mlp" in module else 8)).astype(np.float32) * scales.repeat(16, 1)


def _eight_bits(element, by_row, rng, module, values):
    codes = (values * 99).astype(element)
    scales = rng.uniform(0.005, 0.02, (len(values), 1) if by_row else ()).astype(np.float32)
    unused = {} if element == np.int8 else {"input_scale": np.ones((), np.float32)}
    return {"weight": codes, "weight_scale": scales, **unused}, codes.astype(np.float32) * scales


def _mxfp8(rng, module, values):
    codes = (values * 99).astype(ml_dtypes.float8_e4m3fn)
    exponents = rng.integers(118, 123, (len(values), values.shape[1] // 32), np.uint8)
    floats = codes.astype(np.float32) * 2 ** (exponents.repeat(32, 1) - np.float32(127))
    return {"weight": codes, "weight_scale_inv": exponents}, floats


def _four_bit_floats(kind, rng, module, values):
    codes, group = rng.integers(0, 16, values.shape, np.uint8), 32 if kind == "mxfp4" else 16
    shape, packed = (len(values), values.shape[1] // group), codes[:, ::2] | codes[:, 1::2] << 4
    floats = np.concatenate([E2M1, -E2M1])[codes]
    if kind == "mxfp4":
        exponents = rng.integers(120, 124, shape, np.uint8)
        return {"weight_packed": packed, "weight_scale": exponents}, floats * 2 ** (
            exponents.repeat(32, 1) - np.float32(127)
        )
    scales, factor = rng.uniform(1, 9, shape).astype(ml_dtypes.float8_e4m3fn), np.float32([2.0 ** rng.integers(-8, -5)])
    own = (
        {"weight": packed, "weight_scale_2": factor}
        if kind == "modelopt"
        else {"weight_packed": packed, "weight_global_scale": 1 / factor}
    )
    return own | {"weight_scale": scales}, floats * scales.astype(np.float32).repeat(16, 1) * factor


def _projections(pack, *arguments, multiple=32):
    def packed(rng, name, values):
        if not name.endswith("_proj.weight") or values.shape[1] % multiple:
            return None
        parts, floats = pack(*arguments, rng, module := name.removesuffix(".weight"), values)
        return {f"{module}.{end}": np.array(part, order="C") for end, part in parts.items()}, floats

    return packed


def _compressed(form, **weights):
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}


_FP8, _GPTQ = ml_dtypes.float8_e4m3fn, {"quant_method": "gptq", "group_size": 16}
METHODS = {
    "gptq": ("qwen3", _projections(_gptq, 4, 1), _GPTQ | {"bits": 4}),
    "gptq-2": ("qwen3", _projections(_gptq, 2, 1), _GPTQ | {"bits": 2}),
    "gptq-v2": ("qwen3", _projections(_gptq, 8, 0), _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
    "pack-quantized": (
        "llama",
        _projections(_pack_quantized),
        _compressed("pack-quantized", num_bits=4, group_size=16, strategy="group"),
    ),
    "int-quantized": (
        "llama",
        _projections(_eight_bits, np.int8, True),
        _compressed("int-quantized", strategy="channel"),
    ),
    "fp8-rows": (
        "llama",
        _projections(_eight_bits, _FP8, True),
        _compressed("float-quantized", strategy="channel", type="float", num_bits=8),
    ),
    "fp8-e5m2": ("llama", _projections(_eight_bits, ml_dtypes.float8_e5m2, True), {"quant_method": "fp8"}),
    "mxfp8": ("llama", _projections(_mxfp8), {"weight_block_size": [1, 32]}),
    "fp8-tensor": (
        "qwen3moe",
        _projections(_eight_bits, _FP8, False),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "nvfp4": (
        "qwen3moe",
        _projections(_four_bit_floats, "modelopt"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "nvfp4-packed": (
        "llama",
        _projections(_four_bit_floats, "nvfp4", multiple=64),
        _compressed("nvfp4-pack-quantized"),
    ),
    "nvfp4-delta": (
        "qwen35",
        _projections(_four_bit_floats, "modelopt"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "mxfp4-packed": ("llama", _projections(_four_bit_floats, "mxfp4"), _compressed("mxfp4-pack-quantized")),
    "mxfp4": ("gpt-oss", _mxfp4, {}),
    "fp8": ("deepseek2-v3", _fp8, {"weight_block_size": [20, 24]}),
    "fp8-and-fp4": ("deepseek4", _fp8_and_fp4, {"quant_method": "fp8", "weight_block_size": [32, 16]}),
    "nvfp4-and-mxfp8": ("inkling2", _nvfp4_and_mxfp8, {"quant_method": "modelopt"}),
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


def values(path):
    """A file's weights as floats, times any scale."""
    found = {name: tensor.numpy() for name, tensor in GgufFile(path).tensors.items() if "input_scale" not in name}
    for name in [name for name in found if name.endswith(".scale")]:
        weight, scale = name.replace(".scale", ".weight"), found.pop(name)
        found[weight] = found[weight] * (scale[:, None, None] if found[weight].ndim == 3 else scale)
    return found
