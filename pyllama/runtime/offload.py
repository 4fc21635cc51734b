"""Reads the fields of the parameter structs that say where a model goes."""

import logging
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from pyllama.backends import devices as found
from pyllama.core.devices.placement import ALL_LAYERS, AS_MANY_AS_FIT, ContextBudget, Offload, Override
from pyllama.core.memory.kv_cache import CacheTypes
from pyllama.errors import PATTERN_FAULTS, ArgumentError
from pyllama.ggml.backend import Device
from pyllama.runtime import constants as c
from pyllama.runtime.params import (
    llama_context_params,
    llama_model_params,
    llama_model_tensor_buft_override,
    require_type,
)

log = logging.getLogger(__name__)

_BY_LAYER = {c.LLAMA_SPLIT_MODE_ROW: "row", c.LLAMA_SPLIT_MODE_TENSOR: "tensor"}


def _device(given: Any) -> Device:
    if isinstance(given, str):
        return found.named_device(given)
    if not all(hasattr(given, name) for name in ("name", "memory", "backend")):
        raise ArgumentError(f"expected a device or its name, such as CUDA0, but got {given!r:.80}")
    device: Device = given
    return device


def _listed(field: str, given: Any) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise ArgumentError(f"{field} must be a list, but is {given!r:.80}")
    return list(given)


def _devices(params: llama_model_params, split: list[float]) -> list[Device]:
    if params.devices is None:
        is_on_one = params.split_mode == c.LLAMA_SPLIT_MODE_NONE
        if not params.n_gpu_layers or (is_on_one and params.main_gpu < 0):
            return []
        # A GPU that is chosen by its index counts as named: to pass one over would renumber the others.
        is_by_index = params.main_gpu > 0 if is_on_one else any(split)
        return (is_by_index and found.default_devices()) or found.devices_for_model()
    given = params.devices.split(",") if isinstance(params.devices, str) else _listed("devices", params.devices)
    if any(isinstance(one, str) and one.strip().lower() == "none" for one in given):
        if len(given) > 1:
            raise ArgumentError("the device none stands for the CPU alone, and cannot be listed with others")
        return []
    devices = [_device(one.strip() if isinstance(one, str) else one) for one in given]
    if twice := [device.name for device in devices if devices.count(device) > 1]:
        raise ArgumentError(f"the device {twice[0]} is listed twice")
    return devices


def _override(given: llama_model_tensor_buft_override) -> Override:
    require_type(given, llama_model_tensor_buft_override)
    require_type(given.pattern, str, "regular expression")
    try:
        pattern = re.compile(given.pattern)
    except PATTERN_FAULTS as error:
        raise ArgumentError(f"the tensor pattern {given.pattern!r:.80} is no regular expression: {error}") from None
    return pattern, None if isinstance(given.buft, str) and given.buft.upper() == "CPU" else _device(given.buft)


def _checked_split(given: Sequence[float] | None) -> list[float]:
    shares = [] if given is None else _listed("tensor_split", given)
    if not all(isinstance(share, numbers.Real) and 0 <= float(share) < math.inf for share in shares):
        raise ArgumentError(f"tensor_split takes numbers from 0 up, not {given!r:.80}")
    return shares


def _shares(shares: list[float], n_devices: int) -> list[float]:
    """As in llama.h, zeros alone leave the split to free memory."""
    if not n_devices or not any(shares):
        return []
    if not any(shares[:n_devices]):
        raise ArgumentError(f"tensor_split gives no share to any of the {n_devices} devices")
    if any(shares[n_devices:]):
        log.warning("tensor_split has %d shares, but only the first %d have a device", len(shares), n_devices)
    return [float(share) / float(max(shares)) for share in [*shares, *[0] * n_devices][:n_devices]]


def _among_ranks(params: llama_model_params, budget: ContextBudget) -> Offload:
    from pyllama.runtime.mpi import current_job

    ranks = current_job().free_memory()
    if len(ranks) == 1:
        return read_offload(replace(params, devices=[device for device in ranks if device], tensor_split=None), budget)
    if params.tensor_buft_overrides:
        raise ArgumentError(
            "tensors cannot be overridden, as by -ot or --cpu-moe, in a model that is split among ranks"
        )
    devices, shares = [device for device in ranks if device], _shares(_checked_split(params.tensor_split), len(ranks))
    return Offload(devices, ALL_LAYERS, shares, budget=budget, ranks=ranks)


def read_offload(params: llama_model_params, budget: ContextBudget) -> Offload:
    """The devices, layer count and tensor split that the parameters ask for."""
    given_names = params.devices if isinstance(params.devices, list | tuple) else [params.devices]
    if len(given_names) == 1 and str(given_names[0]).strip().upper() == "MPI":
        return _among_ranks(params, budget)
    mode, main = params.split_mode, params.main_gpu
    if mode not in (c.LLAMA_SPLIT_MODE_NONE, c.LLAMA_SPLIT_MODE_LAYER, *_BY_LAYER):
        raise ArgumentError(f"split_mode is {mode}, which is no LLAMA_SPLIT_MODE")
    given = () if params.tensor_buft_overrides is None else params.tensor_buft_overrides
    overrides = [_override(one) for one in _listed("tensor_buft_overrides", given)]
    split = _checked_split(params.tensor_split)
    devices = _devices(params, split)
    if devices and main >= len(devices):
        names = ", ".join(device.name for device in devices)
        raise ArgumentError(f"main_gpu is {main}, but must be below {len(devices)}: the devices are {names}")
    if mode == c.LLAMA_SPLIT_MODE_NONE:
        devices = devices[main : main + 1] if main >= 0 else []
    if shares := _shares(split, 0 if mode == c.LLAMA_SPLIT_MODE_NONE else len(devices)):
        devices, shares = list(compress(devices, shares)), list(filter(None, shares))  # the others stay unopened
    if not devices and params.n_gpu_layers not in (0, AS_MANY_AS_FIT):
        log.info("n_gpu_layers=%d has no effect here: there is no GPU to use", params.n_gpu_layers)
    if mode in _BY_LAYER:
        log.info("the split mode %s has no effect here: models are split by layer", _BY_LAYER[mode])
    if main and mode != c.LLAMA_SPLIT_MODE_NONE:
        log.info("main_gpu=%d has no effect unless the split mode is none", main)
    asked = Offload(devices, max(int(params.n_gpu_layers), ALL_LAYERS), shares, overrides, budget)
    for device in asked.candidates:
        found.require_proven(device)
    return asked


def budget_of(params: llama_context_params) -> ContextBudget:
    """The context budget: what a context of these parameters will ask of a model's devices."""
    n_ubatch = min(int(params.n_ubatch) or int(params.n_batch), int(params.n_batch))
    types = CacheTypes.from_numbers(params.type_k, params.type_v)
    sizes = int(params.n_ctx), n_ubatch, int(params.n_seq_max) or 1
    return ContextBudget(*sizes, types, bool(params.swa_full), bool(params.offload_kqv))
