"""Placement on a device that drives a display, shares the CPU's memory, or limits the size of a tensor."""

import numpy as np
import pytest

import include_api as api
from pyllama.api.model import core_model
from pyllama.backends.cpu import host
from pyllama.core.devices.fitting import Fitter
from pyllama.core.devices.footprint import weight_bytes
from pyllama.core.devices.placement import ContextBudget, Offload
from pyllama.ggml.backend import DeviceLimits
from tests.support import engine, tiny
from tests.support.fake_device import FakeDevice

MIB, GIB = 1 << 20, 1 << 30
KEY_BYTES = 4 * 512 * 2  # of a token in one of the two layers


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    sizes = {"head_dim": 512, "num_key_value_heads": 4, "max_position_embeddings": 1 << 22}
    return engine.tiny_gguf(tmp_path_factory.mktemp("long"), sizes=sizes)


def limited(total=GIB, **limits):
    device = FakeDevice(total=total)
    device.limits = DeviceLimits(**limits)
    return device


def default_context(path, device):
    return api.llama_n_ctx(engine.context(engine.load(path, devices=[device]), n_ctx=0))


@pytest.mark.parametrize(
    ("total", "limits", "more"),
    [
        (4 * GIB, {"drives_display": True}, (512 - 128) * MIB),
        (24 * GIB, {"drives_display": True}, (1024 - 512) * MIB),
        (4 * GIB, {"drives_display": True, "is_unified": True}, 0),
    ],
)
def test_a_card_that_drives_a_display_keeps_more_free(long, monkeypatch, total, limits, more):
    monkeypatch.setattr(host, "total_memory", lambda: 1 << 40)
    given_up = default_context(long, limited(total)) - default_context(long, limited(total, **limits))
    assert abs(given_up - more // (4 * KEY_BYTES)) <= 256


def test_memory_that_the_cpu_shares_is_counted_once(long, monkeypatch):
    monkeypatch.setattr(host, "total_memory", lambda: 4 * GIB)
    apart, shared = (4 * KEY_BYTES * default_context(long, limited(4 * GIB, is_unified=own)) for own in (False, True))
    assert 2.5 * GIB < shared < 3 * GIB < 3.5 * GIB < apart


@pytest.mark.parametrize("is_unified", [False, True])
def test_tied_embeddings_are_kept_once_in_memory_that_the_cpu_shares(tmp_path, is_unified):
    path, device = engine.tiny_gguf(tmp_path, "llama-tied-biased"), limited(is_unified=is_unified)
    model, on_cpu = engine.load(path, devices=[device], n_gpu_layers=2), engine.load(path)
    assert (core_model(model).tied_head is None, device.loaded["token_embd.weight"]) == (is_unified, 1)
    np.testing.assert_array_equal(*(engine.decode_all(engine.context(one), tiny.TOKENS) for one in (model, on_cpu)))


def test_a_weight_larger_than_one_allocation_stays_on_the_cpu(tiny_path, tiny_model):
    sizes = {name: tensor.nbytes for name, tensor in core_model(tiny_model).tensors.items()}
    device = limited(max_weight_bytes=(limit := weight_bytes(core_model(tiny_model).tensors["blk.0.attn_q.weight"])))
    model = engine.load(tiny_path, devices=[device], n_gpu_layers=-2)
    assert {"output.weight", "blk.1.ffn_up.weight"} <= {name for name in sizes if sizes[name] > limit}
    assert set(device.loaded) == {name for name in sizes if sizes[name] <= limit}
    np.testing.assert_array_equal(*(engine.decode_all(engine.context(one), tiny.TOKENS) for one in (model, tiny_model)))


def test_the_default_context_keeps_a_layers_keys_within_a_kernels_reach(long):
    assert 8192 - 512 <= default_context(long, limited(max_state_bytes=8192 * KEY_BYTES)) <= 8192


def test_layers_whose_cache_is_out_of_reach_stay_on_the_cpu_with_a_warning(long, caplog):
    device = limited(max_state_bytes=2048 * KEY_BYTES)
    model = core_model(engine.load(long, devices=[device]))
    [message] = caplog.messages
    assert message.startswith("1 of 3 layers run on a GPU: a context of 4096 has 16 MiB of keys or values in one layer")
    for use in (ContextBudget(n_ctx=1024), ContextBudget(offload_kqv=False)):
        assert Fitter(model, Offload([device], budget=use)).placement().n_offloaded == 3
