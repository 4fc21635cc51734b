"""No new count builds a graph. tests/models/test_every_architecture.py checks that of each architecture."""

from unittest.mock import patch

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.backends.cpu import host
from pyllama.backends.cpu.pool import Pool
from pyllama.core.devices.backends import Backends
from pyllama.ggml import constant, ops
from pyllama.ggml.tensor import index_constant
from pyllama.models.llama import Llama
from tests.support import encoder_models, engine, rotated, tiny, tiny_adapters
from tests.support.fake_device import FakeDevice
from tests.support.lengths import SIZES, assert_one_graph_serves_all, decode_batches, graphs_and_result


def test_page_tables_widen_and_attention_splits_within_one_graph(tiny_path, monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda: 8)

    def work():
        ctx = engine.context(engine.load(tiny_path), n_ctx=1200, n_ubatch=128, n_threads=3, n_threads_batch=4)
        return np.concatenate([engine.decode_all(ctx, tiny.TOKENS[:n]) for n in (300, 1, 250, 1, 5, 300, 200, 3, 6, 1)])

    assert_one_graph_serves_all(work)


@pytest.mark.parametrize("layers", [1, 2, -2])
def test_a_model_on_a_device_that_compiles_for_each_count(tiny_path, layers):
    def work(**params):
        return decode_batches(engine.context(engine.load(tiny_path, **params), **SIZES))

    count, found = graphs_and_result(lambda: work(devices=[FakeDevice()], n_gpu_layers=layers))
    assert count == 2
    np.testing.assert_array_equal(found, work(devices=[]))


@pytest.mark.parametrize("name", rotated.CASES)
def test_rotated_weights(tmp_path, name):
    model = engine.load(rotated.write(tmp_path, name))
    assert_one_graph_serves_all(lambda: decode_batches(engine.context(model, **SIZES)))


def test_an_adapter(tmp_path, tiny_path):
    model = engine.load(tiny_path)
    adapter = api.llama_adapter_lora_init(model, tiny_adapters.lora_gguf(tmp_path, tiny_path))

    def work():
        ctx = engine.context(model, **SIZES)
        api.llama_set_adapters_lora(ctx, [adapter], [0.5])
        return decode_batches(ctx)

    assert_one_graph_serves_all(work)


def test_sums_of_activations_count_each_row_once(tmp_path):
    model = engine.load(rotated.write_plain(tmp_path, "qwen3moe"))

    def work():
        ctx = engine.context(model, **SIZES)
        sums = core_context(ctx).sum_activations(bool)
        decode_batches(ctx)
        return np.concatenate([part.ravel() for taken in sums.take().values() for part in taken if part is not None])

    assert_one_graph_serves_all(work)


def test_the_head_alone(tiny_path):
    model = engine.load(tiny_path)
    states = np.random.default_rng(0).standard_normal((70, api.llama_model_n_embd(model)), np.float32)

    def work():
        head = core_context(engine.context(model, **SIZES)).heads.logits
        return np.concatenate([head(states[:rows]) for rows in (1, 70, 3, 5, 33)])

    assert_one_graph_serves_all(work)


@pytest.mark.parametrize("name", encoder_models.CONFIGS)
def test_encoders(tmp_path, name):
    model = engine.load(encoder_models.gguf(tmp_path, name))

    def work():
        ctx, found = engine.context(model, embeddings=True, pooling_type=0, **SIZES), []
        for count in (9, 1, 16, 4, 5):
            assert api.llama_encode(ctx, api.llama_batch_get_one([token % 50 for token in tiny.TOKENS[:count]])) == 0
            found.append(api.llama_get_embeddings(ctx))
        return np.concatenate(found)

    assert_one_graph_serves_all(work)


@pytest.mark.parametrize("name", encoder_models.DECODERS)
def test_a_decoder_with_inputs_of_several_lengths(tmp_path, name):
    model = engine.load(encoder_models.gguf(tmp_path, name))

    def work():
        ctx = engine.context(model, **SIZES)
        for sequence, count in enumerate((7, 12)):
            encoder_models.encode(ctx, encoder_models.SOURCE[:count], sequence)
        return decode_batches(ctx)

    assert_one_graph_serves_all(work, n_graphs=4)  # also the encoder's, and the one that stores its keys and values


def test_one_token_and_several_share_a_graph_but_keep_their_own_threads(tiny_path, monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda: 8)
    ctx = engine.context(engine.load(tiny_path, devices=[]), n_ctx=64, n_threads=1, n_threads_batch=3)
    with patch.object(Pool, "run", autospec=True, side_effect=Pool.run) as running:
        count, _ = graphs_and_result(lambda: [engine.decode_all(ctx, tiny.TOKENS[:n]) for n in (1, 2, 1, 4)])
    assert (count, [call.args[1].threads for call in running.call_args_list]) == (1, [1, 3, 1, 3])


@pytest.mark.parametrize(
    "unchanged",
    [
        lambda x: x * constant(np.ones((x.shape[0], 1))),
        lambda x: ops.get_rows(x, index_constant(np.arange(x.shape[0]), x.shape[0])),
        lambda x: x.reshape(int(x.shape[0]), -1),
        lambda x: ops.affine(x.reshape(1, -1), 1, low=-1e30).reshape(*x.shape),
    ],
)
def test_a_model_that_takes_the_count_for_a_plain_number_gets_a_graph_for_each(tiny_path, monkeypatch, unchanged):
    def work():
        return decode_batches(engine.context(engine.load(tiny_path), **SIZES))

    expected, block = work(), Llama.block
    monkeypatch.setattr(Llama, "block", lambda self, g, w, x: block(self, g, w, unchanged(x)))
    count, found = graphs_and_result(work)
    assert count > 4
    np.testing.assert_array_equal(found, expected)


def test_a_large_micro_batch_has_room_for_its_logits_only_when_they_are_asked_for(tiny_path, monkeypatch):
    """A GPU refuses a node by its size at the capacity, which would send the head to the CPU."""
    rows, real = [], Backends.compile
    monkeypatch.setattr(
        Backends, "compile", lambda own, graph: rows.append(graph.outputs[0].shape[0]) or real(own, graph)
    )
    ctx = engine.context(engine.load(tiny_path), n_ctx=8192, n_batch=8192, n_ubatch=8192)
    api.llama_decode(ctx, api.llama_batch_get_one(tiny.TOKENS[:10]))
    assert len(engine.decode_all(ctx, [5] * 600)) == 600
    assert rows == [512, 1024]
