"""Overrides of a model's keys, from plain values."""

import numbers
from collections.abc import Mapping

from pyllama.errors import ArgumentError
from pyllama.runtime import constants as c
from pyllama.runtime.params import llama_model_kv_override


def _override(key: str, value: object) -> llama_model_kv_override:
    if isinstance(value, bool):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_BOOL, key, val_bool=value)
    if isinstance(value, numbers.Integral):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_INT, key, val_i64=int(value))
    if isinstance(value, numbers.Real):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_FLOAT, key, val_f64=float(value))
    if isinstance(value, str):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_STR, key, val_str=value)
    raise ArgumentError(f"the override of {key} must be a bool, a number or a string, not {value!r:.60}")


def kv_overrides(values: Mapping[str, object]) -> list[llama_model_kv_override]:
    return [_override(key, value) for key, value in values.items()]
