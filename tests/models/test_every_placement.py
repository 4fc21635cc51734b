"""Every architecture, divided among devices in each way: the bits are the CPU's, and the crossings are few."""

from functools import cache

import numpy as np
import pytest

import include_api as api
from pyllama.api.model import core_model
from pyllama.ggml.scheduling import split_program
from tests.support import encoder_models, engine, mtp, tiny_encoders
from tests.support.architectures import CASES, TOKENS
from tests.support.fake_device import FakeDevice
from tools.flags.devices import experts_on_cpu

SIZES = {"n_threads": 1, "n_threads_batch": 1, "n_ctx": 128}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory, case_file):
    folder = tmp_path_factory.mktemp("placements")

    @cache
    def get(name):
        if name in encoder_models.CONFIGS:
            return encoder_models.gguf(folder, name, "Q8_0")
        if name == "bert":
            return tiny_encoders.gguf(folder)
        return case_file(name, "Q8_0")

    return get


@pytest.fixture
def segments(monkeypatch):
    """The names of the backends of each graph that is divided."""
    found, divide = [], split_program.divide

    def recording(graph, backends):
        found.append([segment.backend.name for segment in divide(graph, backends)])
        return divide(graph, backends)

    monkeypatch.setattr(split_program, "divide", recording)
    return found


def logits(model, **params):
    """Of a prompt's last token, and of one more."""
    ctx = engine.context(model, **SIZES, **params)
    if api.llama_model_has_encoder(model):
        encoder_models.encode(ctx, encoder_models.SOURCE[:20])
    assert api.llama_decode(ctx, api.llama_batch_get_one(TOKENS[:9])) == 0
    return np.concatenate([api.llama_get_logits(ctx), engine.decode_all(ctx, TOKENS[9:10])]), ctx


@pytest.mark.parametrize("name", [*CASES, *encoder_models.DECODERS])
def test_bits_and_crossings(file_of, segments, name):
    path, one, two = file_of(name), FakeDevice("A"), FakeDevice("B")
    plain = engine.load(path, devices=[])
    expected, kind = logits(plain)[0], core_model(plain).architecture
    n_layer, shared = (
        kind.n_stored_layers,
        sum((own.source, own.entry_source) != (None, None) for own in kind.attentions.values()),
    )
    returns = sum(kind.stored_layer(at) < kind.stored_layer(at - 1) for at in range(1, kind.hparams.n_layer))

    # Each of its layers reads the depth memory, whose weights lie on one device.
    visits = 2 * kind.hparams.n_layer if name == "metis16" else 0

    def check(model, allowed, **params):
        segments.clear()
        found, ctx = logits(model, **params)
        np.testing.assert_array_equal(found, expected)
        assert len(segments) >= 2 if len(allowed) > 1 else not segments
        for names in segments[-2:]:  # a layer that reads another device's keys goes there and back
            extra = visits + 2 * shared + (len(allowed) + 2) * returns  # a loop starts again, and its residual follows
            assert names == allowed or (extra and len(set(allowed)) > 1 and len(names) <= len(allowed) + extra)
        return ctx

    whole = engine.load(path, devices=[one])
    ctx = check(whole, ["A"])
    one.counts.clear()
    engine.decode_all(ctx, [5])
    assert one.counts.pop("fed") <= 4 * (16 + 2 * 8 + 8 * 64)  # indices: the token's, two tables', the cells' positions
    assert one.counts == {"runs": 1, "returned": 4 * kind.hparams.n_vocab}
    n_attentions = len(kind.attentions) * (2 if kind.encoder else 1)
    # Without an image, a cross-attention layer only stores, so nothing comes back from it.
    stores = ["CPU"] * bool(kind.cross_layers)
    check(whole, ["A", *["CPU", "A"] * (n_attentions - len(kind.cross_layers)), *stores], offload_kqv=False)
    assert {count for tensor, count in one.loaded.items() if tensor and "sinks" not in tensor} == {1}

    check(engine.load(path, devices=[one], n_gpu_layers=n_layer // 2 + 1), ["CPU", "A"])
    check(engine.load(path, devices=[one, two], tensor_split=[1, 2]), ["A", "B"])
    check(engine.load(path, devices=[one, two], n_gpu_layers=2, tensor_split=[1, 1]), ["CPU", "A", "B"])
    if with_experts := sum(tensor.endswith("down_exps.weight") for tensor in core_model(plain).tensors):
        model = engine.load(path, devices=[one], tensor_buft_overrides=experts_on_cpu(None))
        check(model, ["A", *["CPU", "A"] * with_experts])


@pytest.mark.parametrize("name", ["bert", *encoder_models.CONFIGS])
@pytest.mark.parametrize(("layers", "expected"), [(-2, []), (2, [["CPU", "Fake0"]])])
def test_encoders(file_of, segments, name, layers, expected):
    def states(**params):
        ctx = engine.context(engine.load(file_of(name), **params), embeddings=True, pooling_type=0, **SIZES)
        assert api.llama_encode(ctx, api.llama_batch_get_one([token % 50 for token in TOKENS[:20]])) == 0
        return api.llama_get_embeddings(ctx)

    np.testing.assert_array_equal(states(devices=[FakeDevice()], n_gpu_layers=layers), states(devices=[]))
    assert segments == expected


@pytest.mark.parametrize("name", mtp.NAMES)
@pytest.mark.parametrize("layers", [-2, 1])
def test_a_mtp_layer_joins_the_output(file_of, name, layers):
    def drafted(**params):
        loop = mtp.mtp_engine(engine.load(file_of(name), **params), **SIZES)
        mtp.read(loop, TOKENS[: mtp.READ])
        return mtp.draft_logits(loop)

    device = FakeDevice()
    np.testing.assert_array_equal(drafted(devices=[device], n_gpu_layers=layers), drafted(devices=[]))
    assert any("nextn.eh_proj" in tensor for tensor in device.loaded)
